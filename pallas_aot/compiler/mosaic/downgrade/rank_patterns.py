"""Rewrite patterns that reshape 1-D operands to 2-D, for operations that an older libtpu supports only in 2-D."""

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade.rewriter import (
    PatternSet,
    RewriteResult,
    emit_concatenation,
    emit_operation,
    emit_reshape,
    get_defining_operation,
    parse_dot_dimensions,
)
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes

PATTERNS = PatternSet()


def _reshape_to_row(vector: ir.Value) -> ir.Value:
    return emit_reshape(vector, [1, *vector.type.shape])


@PATTERNS.register("a 1-D concatenation becomes one of rows", "tpu.concatenate", supported_since="0.0.40")
def _concatenate_rows(operation: ir.Operation) -> RewriteResult:
    result_type = operation.result.type
    if result_type.rank != 1:
        return None
    return [emit_reshape(emit_concatenation(list(map(_reshape_to_row, operation.operands)), 1), result_type.shape)]


@PATTERNS.register("a 1-D gather becomes one in a row", "tpu.dynamic_gather", supported_since="0.0.41")
def _gather_in_row(operation: ir.Operation) -> RewriteResult:
    result_type = operation.result.type
    if result_type.rank != 1:
        return None
    row_type = ir.VectorType.get([1, *result_type.shape], result_type.element_type)
    row = emit_operation(
        "tpu.dynamic_gather", row_type, *map(_reshape_to_row, operation.operands), dimensions="array<i32: 1>"
    )
    return [emit_reshape(row, result_type.shape)]


@PATTERNS.register("the vector of a matrix-vector product becomes a row", "tpu.matmul", supported_since="0.0.32")
def _multiply_matrix_by_vector(operation: ir.Operation) -> RewriteResult:
    matrix, vector, _ = operation.operands
    if (matrix.type.rank, vector.type.rank) != (2, 1):
        return None
    return _multiply_row_by_matrix(operation, vector, matrix, parse_dot_dimensions(operation).lhs_contracting[0])


@PATTERNS.register("the vector of a vector-matrix product becomes a row", "tpu.matmul", supported_since="0.0.42")
def _multiply_vector_by_matrix(operation: ir.Operation) -> RewriteResult:
    vector, matrix, _ = operation.operands
    if (vector.type.rank, matrix.type.rank) != (1, 2):
        return None
    return _multiply_row_by_matrix(operation, vector, matrix, parse_dot_dimensions(operation).rhs_contracting[0])


def _multiply_row_by_matrix(
    operation: ir.Operation, vector: ir.Value, matrix: ir.Value, matrix_axis: int
) -> RewriteResult:
    """Emit the product of `vector`, as a row, with `matrix`, whose contracted dimension is `matrix_axis`."""
    result_type = operation.result.type
    row_type = ir.VectorType.get([1, *result_type.shape], result_type.element_type)
    old_accumulator = get_defining_operation(operation.operands[2], "arith.constant")
    if old_accumulator is None:
        return None
    splat = ir.DenseElementsAttr.get_splat(row_type, old_accumulator.attributes["value"].get_splat_value())
    accumulator = emit_operation("arith.constant", row_type, value=splat)
    free_axis = 1 - matrix_axis
    dimensions = f"#tpu.dot_dimension_numbers<[1], [{matrix_axis}], [0], [{free_axis}], [0, 0, 1, {free_axis}], [], []>"
    new_attributes = get_attributes(operation) | {"dimension_numbers": dimensions}
    product = emit_operation("tpu.matmul", row_type, _reshape_to_row(vector), matrix, accumulator, **new_attributes)
    return [emit_reshape(product, result_type.shape)]
