"""The driver of the rewrite patterns, and the functions with which patterns inspect and emit operations.

Patterns run on the serialized form of a module, whose operation names have the prefix `stable_mosaic.`. That form does
not depend on the jaxlib that wrote it. The functions here take operation names without the prefix.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.attribute_parser import parse_bit_width, parse_integer_lists
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    STABLE_DIALECT_PREFIX,
    collect_operations,
    get_operation_name,
    replace_operation,
)
from pallas_aot.compiler.toolchain.mosaic_features import get_supported_features
from pallas_aot.compiler.toolchain.releases import parse_version

# The return value of a rewrite pattern: the values that replace the operation's results, True if the operation was
# changed in place, or None if the pattern did not match.
RewriteResult: TypeAlias = Sequence[ir.Value] | Literal[True] | None
_RewriteFunction: TypeAlias = Callable[[ir.Operation], RewriteResult]


@dataclass(frozen=True)
class RewritePattern:
    """A rewrite that preserves every result exactly.

    A pattern must not match an operation that it cannot rewrite exactly. The allowlist then rejects that operation.

    Attributes:
        name: The name that registries store and `inspect` shows.
        operations: The names of the operations on which the driver tries the pattern.
        apply: The function that rewrites one operation.
        feature: The pattern is skipped for a libtpu whose allowlist has this feature. With None, the pattern runs in
            every downgrade: the proxy jaxlibs reject the matched form, and the first libtpu with the fix is unknown.
        is_hint: Whether the pattern drops something that only guides the compiler.
        supported_since: The oldest libtpu that compiles the matched form. If this is set, `feature` is ignored.
    """

    name: str
    operations: tuple[str, ...]
    apply: _RewriteFunction
    feature: str | None = None
    is_hint: bool = False
    supported_since: str | None = None

    def is_needed(self, libtpu: str) -> bool:
        """Return whether a downgrade for the version `libtpu` must apply this pattern."""
        if self.supported_since is not None:
            return parse_version(libtpu) < parse_version(self.supported_since)
        return self.feature not in get_supported_features(libtpu)


class DotDimensions(NamedTuple):
    """The fields of `#tpu.dot_dimension_numbers`, in order."""

    lhs_contracting: list[int]
    rhs_contracting: list[int]
    lhs_free: list[int]
    rhs_free: list[int]
    output_order: list[int]
    lhs_batch: list[int]
    rhs_batch: list[int]


class PatternSet(list[RewritePattern]):
    """A list of patterns, in the order in which the driver tries them."""

    def register(
        self,
        name: str,
        *operations: str,
        feature: str | None = None,
        is_hint: bool = False,
        supported_since: str | None = None,
    ) -> Callable[[_RewriteFunction], _RewriteFunction]:
        """Return a decorator that appends its function as a `RewritePattern` with these fields."""

        def append_pattern(apply: _RewriteFunction) -> _RewriteFunction:
            self.append(RewritePattern(name, operations, apply, feature, is_hint, supported_since))
            return apply

        return append_pattern


def apply_patterns(module: ir.Module, patterns: Iterable[RewritePattern]) -> set[RewritePattern]:
    """Apply the patterns to `module`, and return those that matched.

    The driver repeats until no operation is replaced, since one pattern may emit an operation that another matches.
    """
    patterns_by_operation: dict[str, list[RewritePattern]] = {}
    for pattern in patterns:
        for name in pattern.operations:
            patterns_by_operation.setdefault(name, []).append(pattern)
    applied_patterns: set[RewritePattern] = set()
    has_replaced = True
    while has_replaced:
        has_replaced = False
        for name, operation in find_operations(module, patterns_by_operation):
            for pattern in patterns_by_operation[name]:
                with ir.InsertionPoint(operation), operation.location:
                    result = pattern.apply(operation)
                if result is None:
                    continue
                applied_patterns.add(pattern)
                if result is not True:
                    replace_operation(operation, result)
                    has_replaced = True
                    break
    return applied_patterns


def find_operations(module: ir.Module, names: Collection[str]) -> list[tuple[str, ir.Operation]]:
    """Return each operation of the serialized `module` that has one of `names`, with that name."""
    matches = collect_operations(module, *(STABLE_DIALECT_PREFIX + name for name in names)) if names else []
    return [(get_operation_name(operation), operation) for operation in matches]


def parse_dot_dimensions(matmul: ir.Operation) -> DotDimensions:
    """Return the dimension numbers of a `tpu.matmul`. They default to those of `[m, k] @ [k, n]`."""
    if "dimension_numbers" not in matmul.attributes:
        return DotDimensions([1], [0], [0], [1], [0, 0, 1, 1], [], [])
    return DotDimensions(*parse_integer_lists(matmul.attributes["dimension_numbers"]))


def get_defining_operation(value: ir.Value, *names: str) -> ir.Operation | None:
    """Return the operation that defines `value` if it has one of `names`, and otherwise None."""
    if isinstance(value.owner, ir.Block) or get_operation_name(value.owner.operation) not in names:
        return None
    return value.owner.operation


def extract_scalar(vector: ir.Value) -> ir.Value:
    """Emit the extraction of the first element of `vector`, which Mosaic supports only for 32-bit types."""
    position = ir.DenseI64ArrayAttr.get([0] * vector.type.rank)
    return emit_operation("vector.extract", vector.type.element_type, vector, static_position=position)


def create_operation(
    name: str, results: Sequence[ir.Type], *operands: ir.Value, **attributes: str | ir.Attribute
) -> ir.Operation:
    """Create a serialized operation at the insertion point. An attribute that is a `str` is parsed as MLIR text."""
    parsed = {key: ir.Attribute.parse(value) if isinstance(value, str) else value for key, value in attributes.items()}
    return ir.Operation.create(
        STABLE_DIALECT_PREFIX + name, list(results), list(operands), parsed, regions=int(name == "func.func")
    )


def emit_operation(name: str, result: ir.Type, *operands: ir.Value, **attributes: str | ir.Attribute) -> ir.Value:
    """Emit an operation that has one result, and return that result."""
    return create_operation(name, [result], *operands, **attributes).result


def get_element_type(value_type: ir.Type) -> str:
    """Return the MLIR name of a scalar type, or of the element type of a vector type."""
    return str(value_type.element_type if isinstance(value_type, ir.VectorType) else value_type)


def replace_element_type(value_type: ir.Type, element: str) -> ir.Type:
    """Return the scalar or vector type that has the same shape and the element type `element`."""
    scalar_type = ir.Type.parse(element)
    return ir.VectorType.get(value_type.shape, scalar_type) if isinstance(value_type, ir.VectorType) else scalar_type


def emit_conversion(name: str, source: ir.Value, element: str) -> ir.Value:
    """Emit the cast operation `name` from `source` to the element type `element`, unless `source` has that type."""
    if get_element_type(source.type) == element:
        return source
    return emit_operation(name, replace_element_type(source.type, element), source)


def emit_constant(value_type: ir.Type, value: float) -> ir.Value:
    """Emit a scalar constant, or a vector constant in which every element is `value`."""
    literal = f"dense<{value}>" if isinstance(value_type, ir.VectorType) else str(value)
    return emit_operation("arith.constant", value_type, value=f"{literal} : {value_type}")


def emit_binary(name: str, left: ir.Value, right: ir.Value | float) -> ir.Value:
    """Emit the elementwise operation `name`. A Python number in `right` becomes a constant with the type of `left`."""
    if isinstance(right, int | float):
        right = emit_constant(left.type, right)
    return emit_operation(name, left.type, left, right)


def emit_slice(source: ir.Value, offsets: Sequence[int], sizes: Sequence[int]) -> ir.Value:
    """Emit a static slice of the vector `source`, with unit strides."""
    attributes = {"offsets": offsets, "sizes": sizes, "strides": [1] * len(sizes)}
    result_type = ir.VectorType.get(list(sizes), source.type.element_type)
    return emit_operation(
        "vector.extract_strided_slice",
        result_type,
        source,
        **{key: str(list(value)) for key, value in attributes.items()},
    )


def emit_reshape(source: ir.Value, shape: Sequence[int], name: str = "vector.shape_cast") -> ir.Value:
    """Emit the operation `name`, a shape cast or a broadcast, that gives the vector `source` the new `shape`."""
    return emit_operation(name, ir.VectorType.get(list(shape), source.type.element_type), source)


def emit_concatenation(vectors: Sequence[ir.Value], axis: int) -> ir.Value:
    """Emit the concatenation of the vectors along `axis`. A single vector is returned unchanged."""
    if len(vectors) == 1:
        return vectors[0]
    shape = list(vectors[0].type.shape)
    shape[axis] = sum(vector.type.shape[axis] for vector in vectors)
    result_type = ir.VectorType.get(shape, vectors[0].type.element_type)
    return emit_operation("tpu.concatenate", result_type, *vectors, dimension=f"{axis} : i32")


def get_bit_width(value_type: ir.Type) -> int:
    """Return the number of bits in an element of a scalar or vector type. Mosaic's `index` type has 32."""
    element_type = get_element_type(value_type)
    return 32 if element_type == "index" else parse_bit_width(element_type)


def get_operand_groups(operation: ir.Operation) -> list[list[ir.Value]]:
    """Return one list of values for each optional or variadic operand, by `operandSegmentSizes`."""
    remaining = iter(operation.operands)
    return [[next(remaining) for _ in range(size)] for size in operation.attributes["operandSegmentSizes"]]
