"""The stock kernel `quantized_matmul_int8`, a matrix product with int8 weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_aot.stock.metadata import Sample, define_stock_kernel, make_candidates
from pallas_aot.stock.tiling import LANES, TRANSPOSED_RHS_DIMENSIONS, Ref, check_shape, pad_to, round_up
from pallas_aot.stock.torch_xla_sources import load_bundled_kernel


def _quantize_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantize each row of `x` symmetrically to int8. Return the int8 values and the scale of each row."""
    row_scales = jnp.abs(x).max(axis=-1, keepdims=True) / 127
    return jnp.round(x / jnp.where(row_scales == 0, 1, row_scales)).astype(jnp.int8), row_scales


def _multiply_with_xla(x: jax.Array, w: jax.Array, scalar: jax.Array, quantize_activation: bool) -> jax.Array:
    """Compute the product without Pallas. This is the reference, and the fallback for a shape with no block sizes."""
    if not quantize_activation:
        return (jnp.dot(x, w.T.astype(x.dtype), preferred_element_type=jnp.float32) * scalar).astype(x.dtype)
    quantized_x, row_scales = _quantize_rows(x)
    product = jnp.dot(quantized_x, w.T, preferred_element_type=jnp.int32)
    return (product.astype(jnp.float32) * scalar * row_scales).astype(x.dtype)


def _multiply_with_pallas(
    x: jax.Array, w: jax.Array, scalar: jax.Array, quantize_activation: bool, block_sizes: Sequence[int]
) -> jax.Array:
    """Compute the product with a Pallas kernel that replaces torch_xla's kernel on a newer JAX."""
    lhs, row_scales = _quantize_rows(x) if quantize_activation else (x, jnp.ones((len(x), 1)))
    padded_batch, padded_out, padded_in = (
        round_up(size, block) for size, block in zip((len(x), *w.shape), block_sizes)
    )
    accumulator_dtype = jnp.int32 if quantize_activation else jnp.float32

    def multiply_block(lhs: Ref, rhs: Ref, row_scale: Ref, column_scale: Ref, output: Ref, accumulator: Ref) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            accumulator[...] = jnp.zeros_like(accumulator)

        operands = lhs[...], rhs[...].astype(lhs.dtype)
        accumulator[...] += jax.lax.dot_general(
            *operands, TRANSPOSED_RHS_DIMENSIONS, preferred_element_type=accumulator_dtype
        )

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _() -> None:
            scaled = accumulator[...].astype(jnp.float32) * column_scale[...] * row_scale[...]
            output[...] = scaled.astype(output.dtype)

    batch_block, out_block, in_block = block_sizes
    call = pl.pallas_call(
        multiply_block,
        jax.ShapeDtypeStruct((padded_batch, padded_out), x.dtype),
        grid=(padded_batch // batch_block, padded_out // out_block, padded_in // in_block),
        in_specs=[
            pl.BlockSpec((batch_block, in_block), lambda i, j, k: (i, k)),
            pl.BlockSpec((out_block, in_block), lambda i, j, k: (j, k)),
            pl.BlockSpec((batch_block, 1), lambda i, j, k: (i, 0)),
            pl.BlockSpec((1, out_block), lambda i, j, k: (0, j)),
        ],
        out_specs=pl.BlockSpec((batch_block, out_block), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((batch_block, out_block), accumulator_dtype)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        name="quantized_matmul",
    )
    scales = (
        pad_to(row_scales.astype(jnp.float32), 0, padded_batch),
        pad_to(scalar.astype(jnp.float32)[None], 1, padded_out),
    )
    output = call(
        pad_to(pad_to(lhs, 0, padded_batch), 1, padded_in), pad_to(pad_to(w, 0, padded_out), 1, padded_in), *scales
    )
    return output[: len(x), : len(w)]


def _make_sample(scalar: jax.ShapeDtypeStruct) -> Sample:
    return {"scalar": jnp.linspace(0.005, 0.02, scalar.shape[0])}


_CANDIDATES = [
    {},
    *make_candidates(batch_block_size=(128, 512), out_block_size=(256, 512, 1024), in_block_size=(512, 1024, 2048)),
]


@define_stock_kernel(reference=_multiply_with_xla, sample=_make_sample, candidates=_CANDIDATES)
def quantized_matmul_int8(
    x: jax.Array,
    w: jax.Array,
    scalar: jax.Array,
    zero_point: jax.Array | None = None,
    quant_block_size: jax.Array | None = None,
    quantize_activation: bool = False,
    batch_block_size: int | None = None,
    out_block_size: int | None = None,
    in_block_size: int | None = None,
) -> jax.Array:
    """Compute `x @ w.T * scalar`.

    A block size of None is torch_xla's tuned size (with jax 0.7.1), or else 128. If no block size is set and the shape
    has no tuned sizes, the product is computed by XLA without a Pallas call, which is faster.

    Args:
        x: The activations, `[batch, in_features]`.
        w: The int8 weights, `[out_features, in_features]`.
        scalar: The scale of each row of `w`, `[out_features]`.
        zero_point: Unsupported, and must be None.
        quant_block_size: Unsupported, and must be None.
        quantize_activation: Whether to quantize each row of `x` to int8, and multiply in integers.
        batch_block_size: The block size along `batch`.
        out_block_size: The block size along `out_features`.
        in_block_size: The block size along `in_features`.

    Returns:
        A `[batch, out_features]` array with the dtype of `x`.

    Raises:
        NotImplementedError: `zero_point` or `quant_block_size` is set.
    """
    if zero_point is not None or quant_block_size is not None:
        raise NotImplementedError(
            "quantized_matmul_int8 does not support zero_point or quant_block_size. Pass None for both."
        )
    bundled_module = load_bundled_kernel("quantized_matmul_kernel")
    requested_sizes = batch_block_size, out_block_size, in_block_size
    tuned_sizes = None, None, None
    # torch_xla's lookup of tuned sizes works only for a device kind that starts with "TPU v".
    if bundled_module and not all(requested_sizes) and jax.devices()[0].device_kind.startswith("TPU v"):
        shape = x.shape[0], *w.shape
        tuned_sizes = bundled_module.get_tuned_block_sizes(
            bundled_module.TUNED_BLOCK_SIZES, *shape, x.dtype.name, quantize_activation
        )
    if not any(requested_sizes) and not all(tuned_sizes):
        return _multiply_with_xla(x, w, scalar, quantize_activation)
    block_sizes = [requested or tuned or LANES for requested, tuned in zip(requested_sizes, tuned_sizes)]
    if bundled_module is None:
        check_shape("w", w, (len(scalar), x.shape[1]), "a row for each scale, as long as a row of x")
        return _multiply_with_pallas(x, w, scalar, quantize_activation, block_sizes)
    # Without quantized activations, torch_xla's kernel accumulates in the dtype of `x`, and Mosaic requires 32 bits.
    lhs = x if quantize_activation else x.astype(jnp.float32)
    batch_block, out_block, in_block = block_sizes
    output = bundled_module.quantized_matmul_int8(
        lhs,
        w,
        scalar,
        quantize_activation=quantize_activation,
        batch_block_size=batch_block,
        out_block_size=out_block,
        in_block_size=in_block,
    )
    return output.astype(x.dtype)
