"""The libtpu, JAX and torch_tpu releases, and what each of them accepts.

releases          each libtpu with its JAX releases and Mosaic version, and the upgrades of older payloads
selection         the validation of targets, the torch_xla and torch_tpu releases, and the choice of lowering options
jax_changes       the first JAX release with each change that the patches depend on
mosaic_features   the Mosaic operations, attributes and types that each libtpu reads
backend_config    the `backend_config` keys that each libtpu reads
xla_features      the custom calls and operations that are accepted around the payloads
defects           the incorrect builds of earlier pallas-aot releases

Outside this package, only a rewrite pattern or a restriction in `mosaic/downgrade/` names a libtpu version.
"""
