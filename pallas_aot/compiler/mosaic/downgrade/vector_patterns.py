"""Rewrite patterns for reshapes, broadcasts, transpositions, slices and batched matrix products."""

import math

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade.rewriter import (
    PatternSet,
    RewriteResult,
    emit_concatenation,
    emit_constant,
    emit_operation,
    emit_reshape,
    emit_slice,
    get_bit_width,
    get_element_type,
    parse_dot_dimensions,
)
from pallas_aot.compiler.mosaic.downgrade.widening_patterns import (
    compute_in_32_bits,
    extend_to_32_bits,
    truncate_from_32_bits,
)
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes, get_operation_name

PATTERNS = PatternSet()
_SUBLANES = 8
_MAX_SCALARS = 64  # The longest vector that a pattern unrolls into scalar operations. A longer one is too expensive.
# Maps the dimension numbers of a product with one leading batch dimension to those of the product for one batch index.
_UNBATCHED_DIMENSIONS = {
    "[2], [1], [1], [2], [0, 0, 0, 1, 1, 2], [0], [0]": "[1], [0], [0], [1], [0, 0, 1, 1], [], []",
    "[2], [2], [1], [1], [0, 0, 0, 1, 1, 1], [0], [0]": "[1], [1], [0], [0], [0, 0, 1, 0], [], []",
    "[1], [1], [2], [2], [0, 0, 0, 2, 1, 2], [0], [0]": "[0], [0], [1], [1], [0, 1, 1, 1], [], []",
    "[1], [2], [2], [1], [0, 0, 0, 2, 1, 1], [0], [0]": "[0], [1], [1], [0], [0, 1, 1, 0], [], []",
}


@PATTERNS.register("tpu.reshape becomes vector.shape_cast", "tpu.reshape", feature="tpu.reshape")
def _replace_reshape(operation: ir.Operation) -> RewriteResult:
    return [emit_reshape(operation.operands[0], operation.result.type.shape)]


@PATTERNS.register("a short row becomes a leading axis element by element", "vector.shape_cast", feature=None)
def _move_row_to_leading_axis(operation: ir.Operation) -> RewriteResult:
    """Rewrite a shape cast from `[n]` to `[n, 1, ..., 1]` as a concatenation of broadcast scalars."""
    [source] = operation.operands
    shape = operation.result.type.shape
    is_leading = len(shape) > 2 and math.prod(shape) == shape[0]
    if not is_leading or source.type.rank != 1 or not 1 < shape[0] <= _MAX_SCALARS or get_bit_width(source.type) != 32:
        return None
    scalars = (
        emit_operation("vector.extract", source.type.element_type, source, static_position=f"array<i64: {index}>")
        for index in range(shape[0])
    )
    piece_type = ir.VectorType.get([1] * len(shape), source.type.element_type)
    return [emit_concatenation([emit_operation("vector.broadcast", piece_type, scalar) for scalar in scalars], 0)]


@PATTERNS.register("a broadcast of such an axis is made from its elements", "vector.broadcast", feature=None)
def _rewrite_broadcast_of_scalars(operation: ir.Operation) -> RewriteResult:
    """Rewrite a broadcast of the result of `_move_row_to_leading_axis` as a concatenation of full-size broadcasts.

    Mosaic does not treat the result of a concatenation as replicated across lanes, so it cannot broadcast that result
    along both of the last two axes.
    """
    [source] = operation.operands
    result_type = operation.result.type
    parts = _get_producer_operands(source, "tpu.concatenate")
    scalars = [
        operand
        for part in parts
        for operand in _get_producer_operands(part, "vector.broadcast")
        if operand.type == result_type.element_type
    ]
    if not scalars or source.type.shape != [len(scalars), *[1] * (result_type.rank - 1)] or len(scalars) != len(parts):
        return None
    piece_type = ir.VectorType.get([1, *result_type.shape[1:]], result_type.element_type)
    return [emit_concatenation([emit_operation("vector.broadcast", piece_type, scalar) for scalar in scalars], 0)]


def _get_producer_operands(value: ir.Value, name: str) -> list[ir.Value]:
    """Return the operands of the operation that defines `value`, or [] unless that operation is named `name`."""
    if isinstance(value.owner, ir.Block):
        return []
    producer_name = get_operation_name(value.owner.operation)
    operands = list(value.owner.operands)
    # JAX emits a shape cast before each broadcast, even if the shape does not change.
    if producer_name == "vector.shape_cast" and operands[0].type == value.type:
        return _get_producer_operands(operands[0], name)
    return operands if producer_name == name else []


@PATTERNS.register("the second and third last axes are swapped as whole 32-bit tiles", "tpu.transpose", feature=None)
def _transpose_padded_tiles(operation: ir.Operation) -> RewriteResult:
    """Extend the source to 32 bits, pad both swapped axes to a multiple of the sublane count, transpose, and slice."""
    [source] = operation.operands
    permutation = operation.attributes["permutation"]
    result_type = operation.result.type
    rank = len(permutation)
    if list(permutation) != [*range(rank - 3), rank - 2, rank - 3, rank - 1]:
        return None
    if get_bit_width(result_type) == 32 and not any(size % _SUBLANES for size in result_type.shape[-3:-1]):
        return None
    source = extend_to_32_bits(source)
    zero = 0 if get_element_type(source.type) == "i32" else 0.0
    for axis in rank - 3, rank - 2:
        if padding_size := -source.type.shape[axis] % _SUBLANES:
            shape = [padding_size if index == axis else size for index, size in enumerate(source.type.shape)]
            source = emit_concatenation(
                [source, emit_constant(ir.VectorType.get(shape, source.type.element_type), zero)], axis
            )
    transposed_type = ir.VectorType.get([source.type.shape[axis] for axis in permutation], source.type.element_type)
    transposed = emit_operation("tpu.transpose", transposed_type, source, permutation=permutation)
    return [truncate_from_32_bits(emit_slice(transposed, [0] * rank, result_type.shape), result_type)]


@PATTERNS.register(
    "a slice of a broadcast becomes a broadcast of a slice", "vector.extract_strided_slice", feature=None
)
def _rewrite_slice_of_broadcast(operation: ir.Operation) -> RewriteResult:
    [broadcast] = operation.operands
    result_type = operation.result.type
    broadcast_operands = _get_producer_operands(broadcast, "vector.broadcast")
    if not broadcast_operands:
        return None
    [source] = broadcast_operands
    slice_offsets = operation.attributes["offsets"]
    if not getattr(source.type, "rank", 0) == result_type.rank == len(slice_offsets):
        return None
    offsets = [offset.value if size > 1 else 0 for size, offset in zip(source.type.shape, slice_offsets)]
    sizes = list(map(min, source.type.shape, result_type.shape))
    return [emit_operation("vector.broadcast", result_type, emit_slice(source, offsets, sizes))]


@PATTERNS.register("a batched product of narrow types becomes one for each batch", "tpu.matmul", feature=None)
def _unroll_batched_product(operation: ir.Operation) -> RewriteResult:
    operands = list(operation.operands)
    dimensions = ", ".join(map(str, parse_dot_dimensions(operation)))
    if dimensions not in _UNBATCHED_DIMENSIONS or all(get_bit_width(operand.type) == 32 for operand in operands):
        return None
    attributes = get_attributes(operation)
    attributes["dimension_numbers"] = f"#tpu.dot_dimension_numbers<{_UNBATCHED_DIMENSIONS[dimensions]}>"
    products = []
    # Mosaic can extract a matrix from a batch only for 32-bit types, so each operand is extended and truncated again.
    wide_operands = list(map(extend_to_32_bits, operands))
    for batch_index in range(operation.result.type.shape[0]):
        wide_matrices = [
            emit_reshape(emit_slice(operand, [batch_index, 0, 0], [1, *operand.type.shape[1:]]), operand.type.shape[1:])
            for operand in wide_operands
        ]
        lhs, rhs, accumulator = [
            truncate_from_32_bits(matrix, operand.type) for matrix, operand in zip(wide_matrices, operands)
        ]
        product = emit_operation("tpu.matmul", accumulator.type, lhs, rhs, accumulator, **attributes)
        products.append(emit_reshape(product, [1, *product.type.shape]))
    return [emit_concatenation(products, 0)]


@PATTERNS.register("part of a narrow vector is picked out as 32 bits", "vector.extract_strided_slice", feature=None)
def _widen_narrow_slice(operation: ir.Operation) -> RewriteResult:
    """Widen a slice that selects one index on each leading axis.

    The old compiler canonicalizes such a slice to `vector.extract`, which it supports only for 32-bit types.
    """
    [source] = operation.operands
    result_type = operation.result.type
    leading_rank = max(
        (axis + 1 for axis, size in enumerate(result_type.shape) if size != source.type.shape[axis]), default=0
    )
    if (
        not 0 < leading_rank < result_type.rank
        or math.prod(result_type.shape[:leading_rank]) > 1
        or get_bit_width(result_type) not in (8, 16)
    ):
        return None
    return compute_in_32_bits((8, 16), operation)
