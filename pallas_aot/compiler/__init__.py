"""The compiler, which lowers the kernels of a manifest to stored modules. Only `worker` processes import JAX."""

# The timeout of one trace or run, in seconds. It is defined here so that `--help` needs no further imports.
DEFAULT_TIMEOUT = 600
