"""Rewrite patterns for elementwise operations, casts, debug operations and default attribute values."""

import functools
import re

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade.rewriter import (
    PatternSet,
    RewriteResult,
    emit_binary,
    emit_constant,
    emit_conversion,
    emit_operation,
    extract_scalar,
    get_bit_width,
    get_element_type,
    replace_element_type,
)
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes, get_operation_name
from pallas_aot.compiler.toolchain.mosaic_features import TYPED_PLACEHOLDER

PATTERNS = PatternSet()
_FIRST_UNSIGNED_PREDICATE = 6  # The predicates of `arith.cmpi` from `ult` on are unsigned.
_GREATER_OR_EQUAL = "3 : i64"  # The predicate `oge` of `arith.cmpf`.
_SIGN_BIT = -(2**31)


def _drop_default(key: str, default: str, operation: ir.Operation) -> RewriteResult:
    if str(get_attributes(operation).get(key)) != default:
        return None
    del operation.attributes[key]
    return True


# A newer JAX writes these attributes explicitly. An older libtpu behaves as if they had the listed values.
for _operation, _key, _default in (
    ("tpu.reciprocal", "full_range", "true"),
    ("vector.multi_reduction", "fastmath", "#arith.fastmath<none>"),
):
    _feature = f"{_operation}:{_key}"
    PATTERNS.register(f"{_feature} is left at its default", _operation, feature=_feature)(
        functools.partial(_drop_default, _key, _default)
    )


@PATTERNS.register("tpu.trace_value", "tpu.trace_value", feature="tpu.trace_value", is_hint=True)
@PATTERNS.register("tpu.request_p_state", "tpu.request_p_state", feature="tpu.request_p_state", is_hint=True)
def _drop_operation(operation: ir.Operation) -> RewriteResult:
    return []


@PATTERNS.register("placeholders lose their type", "tpu.log", feature=TYPED_PLACEHOLDER)
def _strip_placeholder_types(operation: ir.Operation) -> RewriteResult:
    """Replace `$s0` with `$0` in a format string, since a placeholder without a type prints a signed integer."""
    tag, replacement_count = re.subn(r"\$s(?=\d)", "$", operation.attributes["tag"].value)
    if not replacement_count or str(get_attributes(operation).get("formatted")) != "true":
        return None
    operation.attributes["tag"] = ir.StringAttr.get(tag)
    return True


@PATTERNS.register("tpu.unpack_elementwise becomes shifts", "tpu.unpack_elementwise", feature="tpu.unpack_elementwise")
def _unpack_with_shifts(operation: ir.Operation) -> RewriteResult:
    """Rewrite `tpu.unpack_elementwise` of bf16 to f32 by moving the selected bf16 to the upper half of each word."""
    [words] = operation.operands
    result_type = operation.result.type
    element_types = (
        str(operation.attributes["source_type"]),
        get_element_type(words.type),
        get_element_type(result_type),
    )
    if element_types != ("bf16", "i32", "f32"):
        return None
    is_upper_half = operation.attributes["index"].value
    bits = emit_binary("arith.andi", words, -(2**16)) if is_upper_half else emit_binary("arith.shli", words, 16)
    return [emit_operation("tpu.bitcast", result_type, bits)]


@PATTERNS.register("tpu.pack_elementwise becomes shifts", "tpu.pack_elementwise", feature="tpu.pack_elementwise")
def _pack_with_shifts(operation: ir.Operation) -> RewriteResult:
    """Round both operands to bf16, and put the first in the lower and the second in the upper half of each word."""
    if (str(operation.attributes["target_type"]), get_element_type(operation.result.type)) != ("bf16", "i32"):
        return None
    rounded = (
        emit_conversion("arith.extf", emit_conversion("arith.truncf", operand, "bf16"), "f32")
        for operand in operation.operands
    )
    low, high = (emit_conversion("tpu.bitcast", operand, "i32") for operand in rounded)
    return [emit_binary("arith.ori", emit_binary("arith.shrui", low, 16), high)]


@PATTERNS.register("arith.bitcast of a scalar goes through a vector", "arith.bitcast", feature="arith.bitcast")
def _bitcast_scalar(operation: ir.Operation) -> RewriteResult:
    [source] = operation.operands
    result_type = operation.result.type
    if isinstance(result_type, ir.VectorType) or get_bit_width(result_type) != 32:
        return None
    vector = emit_operation("vector.broadcast", ir.VectorType.get([1, 1], source.type), source)
    return [extract_scalar(emit_conversion("tpu.bitcast", vector, str(result_type)))]


@PATTERNS.register("arith.uitofp goes through signed integers", "arith.uitofp", supported_since="0.0.40")
def _convert_unsigned_to_float(operation: ir.Operation) -> RewriteResult:
    """Convert a narrow integer through i32, and a 32-bit integer as the sum of its two 16-bit halves."""
    [source] = operation.operands
    element_type = get_element_type(operation.result.type)
    if get_bit_width(source.type) < 32:  # f32 represents every narrow integer exactly.
        extended = emit_conversion("arith.extui", source, "i32")
        return [emit_conversion("arith.truncf", emit_conversion("arith.sitofp", extended, "f32"), element_type)]
    if element_type != "f32":  # Converting a 32-bit integer to a narrower float through f32 would round twice.
        return None
    halves = emit_binary("arith.shrui", source, 16), emit_binary("arith.andi", source, 2**16 - 1)
    high, low = (emit_conversion("arith.sitofp", half, "f32") for half in halves)
    return [emit_binary("arith.addf", emit_binary("arith.mulf", high, 2.0**16), low)]


@PATTERNS.register("arith.fptoui goes through signed integers", "arith.fptoui", supported_since="0.0.40")
def _convert_float_to_unsigned(operation: ir.Operation) -> RewriteResult:
    """Convert with `arith.fptosi`, which saturates on a TPU as `arith.fptoui` does."""
    source = emit_conversion("arith.extf", operation.operands[0], "f32")
    result_type = operation.result.type
    small_result = emit_binary("arith.maxsi", emit_conversion("arith.fptosi", source, "i32"), 0)
    if get_bit_width(result_type) < 32:
        clamped = emit_binary("arith.minsi", small_result, 2 ** get_bit_width(result_type) - 1)
        return [emit_operation("arith.trunci", result_type, clamped)]
    threshold = emit_constant(source.type, 2.0**31)
    large_result = emit_binary(
        "arith.xori", emit_conversion("arith.fptosi", emit_binary("arith.subf", source, threshold), "i32"), _SIGN_BIT
    )
    is_large = emit_operation(
        "arith.cmpf", replace_element_type(result_type, "i1"), source, threshold, predicate=_GREATER_OR_EQUAL
    )
    return [emit_operation("arith.select", result_type, is_large, large_result, small_result)]


@PATTERNS.register(
    "narrow integers change width through i32", "arith.extsi", "arith.extui", "arith.trunci", feature=None
)
def _resize_through_i32(operation: ir.Operation) -> RewriteResult:
    [source] = operation.operands
    result_type = operation.result.type
    if 32 in (get_bit_width(source.type), get_bit_width(result_type)):
        return None
    wide = emit_conversion(
        "arith.extui" if get_operation_name(operation) == "arith.extui" else "arith.extsi", source, "i32"
    )
    return [emit_operation("arith.trunci", result_type, wide)]


@PATTERNS.register("narrow integers are compared as i32", "arith.cmpi", feature=None)
def _compare_as_i32(operation: ir.Operation) -> RewriteResult:
    predicate = operation.attributes["predicate"]
    if get_bit_width(operation.operands[0].type) in (1, 32):
        return None
    extension = "arith.extui" if predicate.value >= _FIRST_UNSIGNED_PREDICATE else "arith.extsi"
    wide_operands = (emit_conversion(extension, operand, "i32") for operand in operation.operands)
    return [emit_operation("arith.cmpi", operation.result.type, *wide_operands, predicate=predicate)]
