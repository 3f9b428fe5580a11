"""An MLIR context for Mosaic modules that needs only jaxlib, which starts several times faster than JAX."""

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mosaic.python import tpu


def make_decoding_context() -> ir.Context:
    """Return a single-threaded context that can parse and deserialize a payload."""
    dialects = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(dialects)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(dialects)
    context.load_all_available_dialects()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True  # The operations of a serialized payload have no registered dialect.
    return context
