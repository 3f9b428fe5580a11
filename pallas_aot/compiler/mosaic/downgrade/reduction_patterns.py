"""Rewrite patterns for reductions to a scalar, for argmax and argmin, and for integer reductions across lanes."""

import functools
import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade.rewriter import (
    PatternSet,
    RewriteResult,
    emit_binary,
    emit_constant,
    emit_conversion,
    emit_operation,
    emit_reshape,
    extract_scalar,
    get_bit_width,
    get_defining_operation,
    get_element_type,
    replace_element_type,
)
from pallas_aot.compiler.mosaic.ir.attribute_parser import parse_enum_case
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes

PATTERNS = PatternSet()
# The predicates `oeq` and `one` of `arith.cmpf`. On a TPU, `one` is true for a NaN and itself.
_EQUAL, _NOT_EQUAL = "1 : i64", "6 : i64"
_INTEGER_EQUAL = "0 : i64"  # The predicate `eq` of `arith.cmpi`.
_EXTREMUM_KINDS = {"arg_max": "maximumf", "arg_min": "minimumf"}
_F32_SIGNIFICAND_BITS = 24
_F32_IDENTITIES = {"add": "0.0", "maximumf": "0xFF800000", "minimumf": "0x7F800000"}


@PATTERNS.register("a reduction to a scalar goes through a vector", "vector.multi_reduction", supported_since="0.0.53")
def _reduce_to_scalar(operation: ir.Operation) -> RewriteResult:
    """Rewrite a reduction to a scalar as a 32-bit reduction to a one-element vector, as JAX did until 0.12.0."""
    source, accumulator = operation.operands
    result_type = operation.result.type
    initial = get_defining_operation(accumulator, "arith.constant")
    is_float = isinstance(result_type, ir.FloatType)
    if isinstance(result_type, ir.VectorType) or initial is None or not (is_float or get_bit_width(result_type) == 32):
        return None
    initial_value = initial.attributes["value"]
    if is_float:
        source = emit_conversion("arith.extf", source, "f32")
        initial_value = ir.FloatAttr.get_f32(initial_value.value)
    rank = source.type.rank
    vector_type = ir.VectorType.get([1], source.type.element_type)
    accumulator = emit_operation(
        "arith.constant", vector_type, value=ir.DenseElementsAttr.get_splat(vector_type, initial_value)
    )
    new_attributes = get_attributes(operation) | {"reduction_dims": ir.DenseI64ArrayAttr.get(list(range(1, rank + 1)))}
    source = emit_reshape(source, [1, *source.type.shape])
    reduced = emit_operation("vector.multi_reduction", vector_type, source, accumulator, **new_attributes)
    scalar = extract_scalar(emit_reshape(reduced, [1] * (rank + 1)))
    return [emit_conversion("arith.truncf", scalar, str(result_type))]


@PATTERNS.register("tpu.reduce_index becomes two reductions", "tpu.reduce_index", supported_since="0.0.32")
def _reduce_to_index(operation: ir.Operation) -> RewriteResult:
    """Find the extremum, and then the lowest index at which it occurs. A NaN counts as the extremum.

    The second reduction is in f32, which represents each index exactly.
    """
    [source] = operation.operands
    axis = operation.attributes["axis"].value
    result_type = operation.result.type
    if (get_element_type(source.type), get_element_type(result_type)) != ("f32", "i32") or source.type.rank < 2:
        return None
    kind = _EXTREMUM_KINDS[parse_enum_case(operation.attributes["kind"])]
    keepdims_shape = [1 if index == axis else size for index, size in enumerate(source.type.shape)]
    extremum = emit_reshape(_emit_reduction(kind, source, [axis]), keepdims_shape)
    extremum = emit_reshape(extremum, source.type.shape, "vector.broadcast")
    mask_type = replace_element_type(source.type, "i1")
    is_extremum = emit_operation("arith.cmpf", mask_type, source, extremum, predicate=_EQUAL)
    is_nan = emit_operation("arith.cmpf", mask_type, source, source, predicate=_NOT_EQUAL)
    is_candidate = emit_binary("arith.ori", is_extremum, is_nan)
    iota = emit_operation("tpu.iota", replace_element_type(source.type, "i32"), dimensions=f"array<i32: {axis}>")
    indices = emit_conversion("arith.sitofp", iota, "f32")
    end_index = emit_constant(source.type, float(source.type.shape[axis]))
    candidates = emit_operation("arith.select", source.type, is_candidate, indices, end_index)
    lowest_index = emit_conversion("arith.fptosi", _emit_reduction("minimumf", candidates, [axis]), "i32")
    return [emit_reshape(lowest_index, result_type.shape)]


@PATTERNS.register(
    "an i32 reduction across lanes is computed in f32", "vector.multi_reduction", supported_since="0.0.23"
)
def _reduce_integers_across_lanes(operation: ir.Operation) -> RewriteResult:
    """Rewrite an i32 reduction across lanes as f32 reductions of bit fields that f32 represents exactly."""
    source, accumulator = operation.operands
    result_type = operation.result.type
    axes = list(operation.attributes["reduction_dims"])
    if get_element_type(source.type) != "i32" or source.type.rank - 1 not in axes:
        return None
    kind = parse_enum_case(operation.attributes["kind"])
    if kind == "add":
        result = _sum_integers(source, axes)
    elif kind in ("maxsi", "minsi"):
        result = _find_integer_extremum(kind, source, axes)
    else:
        return None
    combiner = "arith.addi" if kind == "add" else f"arith.{kind}"
    return [emit_binary(combiner, emit_reshape(result, result_type.shape), accumulator)]


def _sum_integers(source: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Emit the sum of the i32 vector `source` over `axes`, in bit fields whose sums fit the significand of an f32."""
    term_count = math.prod(source.type.shape[axis] for axis in axes)
    field_width = min(_F32_SIGNIFICAND_BITS - (term_count - 1).bit_length(), 16)
    partial_sums = []
    for shift in range(0, 32, field_width):
        field = emit_binary("arith.andi", emit_binary("arith.shrui", source, shift), 2**field_width - 1)
        partial_sums.append(emit_binary("arith.shli", _reduce_small_integers("add", field, axes), shift))
    return functools.reduce(functools.partial(emit_binary, "arith.addi"), partial_sums)


def _find_integer_extremum(kind: str, source: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Find the extremum of the upper 16 bits, and then that of the lower 16 bits among the elements that tie."""
    float_kind, identity = ("maximumf", 0) if kind == "maxsi" else ("minimumf", 2**16 - 1)
    upper = emit_binary("arith.shrsi", source, 16)
    lower = emit_binary("arith.andi", source, 2**16 - 1)
    best_upper = _reduce_small_integers(float_kind, upper, axes)
    broadcast_upper = emit_reshape(best_upper, source.type.shape, "vector.broadcast")
    is_candidate = emit_operation(
        "arith.cmpi", replace_element_type(source.type, "i1"), upper, broadcast_upper, predicate=_INTEGER_EQUAL
    )
    candidates = emit_operation("arith.select", source.type, is_candidate, lower, emit_constant(source.type, identity))
    best_lower = _reduce_small_integers(float_kind, candidates, axes)
    return emit_binary("arith.ori", emit_binary("arith.shli", best_upper, 16), best_lower)


def _reduce_small_integers(float_kind: str, source: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Emit a reduction, in f32, of i32 values that f32 represents exactly. The result keeps `axes`, with size 1."""
    reduced = _emit_reduction(float_kind, emit_conversion("arith.sitofp", source, "f32"), axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(source.type.shape)]
    return emit_conversion("arith.fptosi", emit_reshape(reduced, shape), "i32")


def _emit_reduction(kind: str, source: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Emit a reduction of the f32 vector `source` that drops `axes`."""
    shape = [size for axis, size in enumerate(source.type.shape) if axis not in axes]
    result_type = ir.VectorType.get(shape, source.type.element_type)
    identity = emit_operation("arith.constant", result_type, value=f"dense<{_F32_IDENTITIES[kind]}> : {result_type}")
    new_attributes = {"kind": f"#vector.kind<{kind}>", "reduction_dims": ir.DenseI64ArrayAttr.get(list(axes))}
    return emit_operation("vector.multi_reduction", result_type, source, identity, **new_attributes)
