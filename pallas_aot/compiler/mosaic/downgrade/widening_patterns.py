"""Rewrite patterns that compute in 32 bits what an older libtpu cannot compute in a narrower type.

JAX's tests skip each of these forms for a libtpu built before some date. Each `supported_since` is the first libtpu
that is certain to have been built after that date.
"""

import functools
from typing import NamedTuple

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
    get_defining_operation,
    get_element_type,
    replace_element_type,
)
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes, get_operation_name

PATTERNS = PatternSet()
_UNSIGNED_OPERATIONS = frozenset({"arith.maxui", "arith.minui", "arith.shrui"})
_EQUAL, _NOT_EQUAL, _UNSIGNED_LESS, _UNSIGNED_GREATER = 0, 1, 6, 8  # Predicates of `arith.cmpi`.


class Widening(NamedTuple):
    """A group of operations that an older libtpu computes only in 32 bits."""

    subject: str  # The start of the pattern's name, which registries store and `inspect` shows.
    operations: tuple[str, ...]
    supported_since: str  # The oldest libtpu that computes the operations in the narrow types.
    bit_widths: tuple[int, ...] = (4, 8, 16)


_WIDENINGS = (
    Widening("narrow iota", ("tpu.iota",), "0.0.42", (4, 8)),
    Widening("narrow integer arithmetic", ("arith.addi", "arith.subi", "arith.muli"), "0.0.24"),
    Widening("a narrow integer extremum", ("arith.maxsi", "arith.minsi", "arith.maxui", "arith.minui"), "0.0.24"),
    Widening("narrow float negation", ("arith.negf",), "0.0.35"),
    Widening("narrow trigonometry", ("math.sin", "math.cos", "math.tan"), "0.0.37"),
    # On TPU v5, an older libtpu supports only one predicate of `arith.cmpf` for floats narrower than 32 bits.
    Widening("a narrow float comparison", ("arith.cmpf",), "0.0.40"),
    Widening("narrow rounding or a narrow root", ("math.ceil", "math.floor", "math.sqrt", "math.rsqrt"), "0.0.41"),
    Widening("narrow log1p or integer abs", ("math.log1p", "math.absi"), "0.0.42"),
    Widening("a narrow rotation", ("tpu.dynamic_rotate",), "0.0.44", (1, 4, 8, 16)),
    Widening("a narrow shift", ("arith.shli", "arith.shrsi", "arith.shrui"), "0.0.46"),
    Widening("a narrow reciprocal", ("tpu.reciprocal",), "0.0.46"),
)


def extend_to_32_bits(value: ir.Value, *, is_unsigned: bool = False) -> ir.Value:
    """Emit the exact extension of `value` to i32 or f32. A mask becomes 0 or 1."""
    if not get_element_type(value.type).startswith("i"):
        return emit_conversion("arith.extf", value, "f32")
    return emit_conversion(
        "arith.extui" if is_unsigned or get_bit_width(value.type) == 1 else "arith.extsi", value, "i32"
    )


def truncate_from_32_bits(value: ir.Value, result_type: ir.Type) -> ir.Value:
    """Emit the inverse of `extend_to_32_bits`."""
    element_type = get_element_type(result_type)
    if element_type == "i1":
        return _emit_comparison(_NOT_EQUAL, value, emit_constant(value.type, 0))
    return emit_conversion("arith.trunci" if element_type.startswith("i") else "arith.truncf", value, element_type)


def _emit_comparison(predicate: int, left: ir.Value, right: ir.Value) -> ir.Value:
    return emit_operation(
        "arith.cmpi", replace_element_type(left.type, "i1"), left, right, predicate=f"{predicate} : i64"
    )


def compute_in_32_bits(bit_widths: tuple[int, ...], operation: ir.Operation) -> RewriteResult:
    """Extend each operand that has one of `bit_widths`, emit the operation again, and truncate its result."""
    name = get_operation_name(operation)
    result_type = operation.result.type
    if not any(get_bit_width(value.type) in bit_widths for value in (*operation.operands, operation.result)):
        return None
    operands = [
        extend_to_32_bits(value, is_unsigned=name in _UNSIGNED_OPERATIONS)
        if get_bit_width(value.type) in bit_widths
        else value
        for value in operation.operands
    ]
    if get_bit_width(result_type) not in bit_widths:
        return [emit_operation(name, result_type, *operands, **get_attributes(operation))]
    wide_type = replace_element_type(result_type, "i32" if get_element_type(result_type).startswith("i") else "f32")
    return [truncate_from_32_bits(emit_operation(name, wide_type, *operands, **get_attributes(operation)), result_type)]


for _widening in _WIDENINGS:
    PATTERNS.register(
        f"{_widening.subject} is computed in 32 bits", *_widening.operations, supported_since=_widening.supported_since
    )(functools.partial(compute_in_32_bits, _widening.bit_widths))


@PATTERNS.register(
    "a selection of 8-bit or 4-bit values is computed in 32 bits", "arith.select", supported_since="0.0.30"
)
def _select_narrow_values(operation: ir.Operation) -> RewriteResult:
    """Compute an `arith.select` of 4-bit or 8-bit values in 32 bits.

    A 1-D vector is not rewritten, since an older libtpu cannot restore its layout inside a loop.
    """
    result_type = operation.result.type
    if isinstance(result_type, ir.MemRefType) or getattr(result_type, "rank", 0) == 1:
        return None
    return compute_in_32_bits((4, 8), operation)


@PATTERNS.register("a mask is transposed as i32", "tpu.transpose", "vector.transpose", supported_since="0.0.40")
def _transpose_mask(operation: ir.Operation) -> RewriteResult:
    return compute_in_32_bits((1,), operation)


@PATTERNS.register("a narrow gather along lanes is computed in 32 bits", "tpu.dynamic_gather", supported_since="0.0.46")
def _gather_lanes(operation: ir.Operation) -> RewriteResult:
    """Compute a `tpu.dynamic_gather` of narrow elements along lanes in 32 bits.

    A gather along sublanes is not rewritten: its source must fit in one register, and a 32-bit source would not.
    """
    if list(operation.attributes["dimensions"]) != [operation.result.type.rank - 1]:
        return None
    return compute_in_32_bits((1, 4, 8, 16), operation)


@PATTERNS.register("a bf16 argmax or argmin is computed in 32 bits", "tpu.reduce_index", supported_since="0.0.46")
def _reduce_narrow_to_index(operation: ir.Operation) -> RewriteResult:
    return compute_in_32_bits((16,), operation)


@PATTERNS.register("a narrow scalar is broadcast in 32 bits", "vector.broadcast", supported_since="0.0.23")
def _broadcast_narrow_scalar(operation: ir.Operation) -> RewriteResult:
    """Extend a narrow scalar to 32 bits before its broadcast, unless it is a constant, which Mosaic folds."""
    [scalar] = operation.operands
    result_type = operation.result.type
    if isinstance(scalar.type, ir.VectorType) or get_bit_width(scalar.type) in (1, 32):
        return None
    if truncation := get_defining_operation(scalar, "arith.truncf"):
        wide_scalar = truncation.operands[0]
    elif isinstance(scalar.type, ir.IntegerType) and not get_defining_operation(scalar, "arith.constant"):
        wide_scalar = extend_to_32_bits(scalar)
    else:
        return None
    wide_vector = emit_operation(
        "vector.broadcast", replace_element_type(result_type, str(wide_scalar.type)), wide_scalar
    )
    return [truncate_from_32_bits(wide_vector, result_type)]


@PATTERNS.register("a narrow float scalar is extended in a vector", "arith.extf", supported_since="0.0.24")
def _extend_float_scalar(operation: ir.Operation) -> RewriteResult:
    [scalar] = operation.operands
    result_type = operation.result.type
    if str(result_type) != "f32" or get_defining_operation(scalar, "arith.constant"):
        return None
    vector = emit_operation("vector.broadcast", ir.VectorType.get([1, 1], scalar.type), scalar)
    return [extract_scalar(extend_to_32_bits(vector))]


@PATTERNS.register("a mask becomes a narrow integer through an i32", "arith.trunci", supported_since="0.0.24")
def _truncate_extended_mask(operation: ir.Operation) -> RewriteResult:
    """Insert an `arith.andi` between the `arith.extui` of a mask and the `arith.trunci` of its result.

    MLIR's canonicalizer would otherwise merge the two casts into one that an older libtpu does not support.
    """
    [source] = operation.operands
    extension = get_defining_operation(source, "arith.extui")
    if extension is None or get_bit_width(extension.operands[0].type) != 1:
        return None
    return [emit_operation("arith.trunci", operation.result.type, emit_binary("arith.andi", source, 1))]


@PATTERNS.register(
    "an unsigned scalar extremum becomes a selection", "arith.maxui", "arith.minui", supported_since="0.0.24"
)
def _select_unsigned_extremum(operation: ir.Operation) -> RewriteResult:
    if isinstance(operation.result.type, ir.VectorType):
        return None
    predicate = _UNSIGNED_GREATER if get_operation_name(operation) == "arith.maxui" else _UNSIGNED_LESS
    condition = _emit_comparison(predicate, *operation.operands)
    return [emit_operation("arith.select", operation.result.type, condition, *operation.operands)]


@PATTERNS.register(
    "extended integers are tested for equality by their difference", "arith.cmpi", supported_since="0.0.44"
)
def _compare_extended_integers(operation: ir.Operation) -> RewriteResult:
    """Rewrite `a == b` or `a != b` on extended integers as a comparison of `a - b` with 0.

    MLIR's canonicalizer would otherwise remove the extensions, and an older libtpu cannot compare the narrow integers.
    """
    predicate = operation.attributes["predicate"].value
    extensions = [get_defining_operation(value, "arith.extsi", "arith.extui") for value in operation.operands]
    if predicate not in (_EQUAL, _NOT_EQUAL) or not all(extensions):
        return None
    difference = emit_binary("arith.subi", *operation.operands)
    return [_emit_comparison(predicate, difference, emit_constant(difference.type, 0))]
