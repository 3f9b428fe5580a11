"""Functions that could leave state in a worker, for tests/compiler/test_trace_order.py."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash


def select_twice(x, scale):
    return (jnp.where(x > 0, np.float32(0), x) + jnp.where(x > 1, x.max(), x)) * scale


def sinc_and_nan_to_num(x, scale):
    return (jnp.sinc(x) + jnp.nan_to_num(x)) * scale


def clip_twice(x, scale):
    return (jnp.clip(x, np.float32(0), np.float32(1)) + jnp.clip(x, x.min(), x.max())) * scale


def divide_integers(x, scale):
    integers = x.astype(jnp.int32)
    return integers % np.int32(scale) + integers % integers.max() + integers // np.int32(7) // integers.min()


def select_in_gradient(x, scale):
    return jax.grad(lambda y: (jnp.where(y > 0, y, 0.0) * jnp.tril(y) + jnp.var(y) + jnp.std(y)).sum())(x) * scale


def select_in_kernel(x, scale):
    def body(x_ref, out_ref):
        step = pl.program_id(0) // scale + pl.program_id(0) % 3
        out_ref[...] = select_twice(x_ref[...], scale) + step.astype(x.dtype)

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(2,))(x)


def evaluate_while_tracing(x, scale):
    """Lower other modules before the kernel's, so that JAX creates its MLIR contexts in another order."""
    with jax.ensure_compile_time_eval():
        constant = float(jnp.arange(scale).sum())
    return select_in_kernel(x + constant, scale)


class WindowMask(splash.CausalMask):
    """A mask that inherits an `__eq__` which ignores `width`. JAX keeps processed masks in a `functools` cache."""

    def __init__(self, shape, width):
        super().__init__(shape)
        self.mask_function = lambda query, key: (query >= key) & (query - key < width)


def attend_in_window(x, scale):
    mask = splash.MultiHeadMask([WindowMask((len(x), len(x)), scale)])
    return splash.make_splash_mha_single_device(mask)(x[None], x[None], x[None])


def edit_tuning_table(x, scale):
    """Add an entry to a table of one of JAX's kernels, which this module has no reference to."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import tuned_block_sizes

    return x * tuned_block_sizes.TUNED_BLOCK_SIZES.setdefault("scale", scale)


def patch_jax_function(x, scale):
    if scale == 2:
        jax.nn.soft_sign = jnp.tanh
    return jax.nn.soft_sign(x)


def leave_context_open(x, scale):
    from jax.experimental.xla_metadata import set_xla_metadata

    if scale == 2:
        set_xla_metadata(scale="2").__enter__()
    return x * scale


def shard_alike(x, scale):
    """JAX numbers the groups of `shard_alike` with a global counter, in the releases that have it."""
    if importlib.util.find_spec("jax.experimental.shard_alike") is None:
        return x * scale
    return importlib.import_module("jax.experimental.shard_alike").shard_alike(x, x * scale)[1]


def call_by_name(x, name, scale):
    return globals()[name](x, scale)
