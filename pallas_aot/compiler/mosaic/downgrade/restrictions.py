"""The forms of allowed operations that an older libtpu rejects, and that no pattern rewrites.

The allowlist checks only names. A restriction checks the element types, ranks and operands of an operation. JAX's tests
skip each of these forms for a libtpu built before some date. Each `supported_since` is the first libtpu that may have
been built after that date, so a form is rejected only if it is certain to be unsupported.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade.allowlist import TooNewError
from pallas_aot.compiler.mosaic.downgrade.rewriter import find_operations, get_bit_width, parse_dot_dimensions
from pallas_aot.compiler.mosaic.ir.attribute_parser import parse_integer_lists
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes, get_source_frames
from pallas_aot.compiler.toolchain.releases import parse_version

_Predicate = Callable[[ir.Operation], bool]


class Restriction(NamedTuple):
    """A use of a Mosaic operation with particular types, ranks or operands, and the oldest libtpu that compiles it."""

    description: str  # The phrase for the unsupported use in the message of `TooNewError`.
    operation: str
    supported_since: str
    matches: _Predicate


RESTRICTIONS: list[Restriction] = []


def check_restrictions(module: ir.Module, libtpu: str) -> None:
    """Raise `TooNewError` if an operation of `module` has types, ranks or operands that `libtpu` does not support."""
    restrictions = [item for item in RESTRICTIONS if parse_version(libtpu) < parse_version(item.supported_since)]
    for name, operation in find_operations(module, {item.operation for item in restrictions}):
        if operation.results and not any(list(result.uses) for result in operation.results):
            # An unused operation, such as the load that JAX emits before each store, is exempt: Mosaic removes it.
            continue
        for restriction in restrictions:
            if restriction.operation == name and restriction.matches(operation):
                raise TooNewError(restriction.description, restriction.supported_since, get_source_frames(operation))


def _register_restriction(description: str, operation: str, supported_since: str) -> Callable[[_Predicate], _Predicate]:
    def register(matches: _Predicate) -> _Predicate:
        RESTRICTIONS.append(Restriction(description, operation, supported_since, matches))
        return matches

    return register


@_register_restriction("a transposition that moves a leading dimension into the last two", "tpu.transpose", "0.0.23")
@_register_restriction("a transposition that moves a leading dimension into the last two", "vector.transpose", "0.0.23")
def _is_general_transposition(operation: ir.Operation) -> bool:
    permutation = list(operation.attributes["permutation"])
    rank = len(permutation)
    return sorted(permutation[-2:]) != [rank - 2, rank - 1] and permutation != [1, 0, 2]


@_register_restriction("a debug print in an index map", "tpu.log", "0.0.23")
def _is_in_index_map(operation: ir.Operation) -> bool:
    while not operation.name.endswith("func.func"):
        operation = operation.parent
    return "scalar_prefetch" not in operation.attributes and operation.attributes["sym_name"].value != "main"


@_register_restriction("a scalar load of a float that is narrower than 32 bits", "memref.load", "0.0.23")
def _is_narrow_float_load(operation: ir.Operation) -> bool:
    return isinstance(operation.result.type, ir.FloatType) and get_bit_width(operation.result.type) < 32


@_register_restriction("a matrix product whose free dimensions are not adjacent", "tpu.matmul", "0.0.24")
def _has_separated_free_dimensions(operation: ir.Operation) -> bool:
    dimensions = parse_dot_dimensions(operation)
    return any(axes and axes[-1] - axes[0] >= len(axes) for axes in (dimensions.lhs_free, dimensions.rhs_free))


@_register_restriction("a matrix product whose batch dimension is not the first", "tpu.matmul", "0.0.32")
def _has_inner_batch_dimension(operation: ir.Operation) -> bool:
    dimensions = parse_dot_dimensions(operation)
    return any(axes != list(range(len(axes))) for axes in (dimensions.lhs_batch, dimensions.rhs_batch))


@_register_restriction("a matrix product with several batch or contracted dimensions", "tpu.matmul", "0.0.46")
def _has_several_batch_or_contracted_dimensions(operation: ir.Operation) -> bool:
    dimensions = parse_dot_dimensions(operation)
    return len(dimensions.lhs_batch) > 1 or len(dimensions.lhs_contracting) > 1


@_register_restriction("a load with stride 0", "tpu.strided_load", "0.0.32")
def _has_zero_stride(operation: ir.Operation) -> bool:
    return 0 in list(operation.attributes["strides"])


@_register_restriction("a strided load of a type that is narrower than 32 bits", "tpu.strided_load", "0.0.48")
@_register_restriction(
    "elementwise unpacking to a type that is narrower than 32 bits", "tpu.unpack_elementwise", "0.0.42"
)
def _has_narrow_result(operation: ir.Operation) -> bool:
    return get_bit_width(operation.result.type) < 32


@_register_restriction("elementwise packing of a type that is narrower than 32 bits", "tpu.pack_elementwise", "0.0.34")
def _has_narrow_operand(operation: ir.Operation) -> bool:
    return get_bit_width(operation.operands[0].type) < 32


@_register_restriction("elementwise packing into a 2-bit type", "tpu.pack_elementwise", "0.0.35")
def _has_two_bit_target_type(operation: ir.Operation) -> bool:
    return get_bit_width(operation.attributes["target_type"].value) == 2


@_register_restriction("stochastic rounding to a 4-bit type", "tpu.stochastic_convert", "0.0.46")
def _has_four_bit_result(operation: ir.Operation) -> bool:
    return get_bit_width(operation.result.type) == 4


@_register_restriction("a DMA that signals a regular semaphore", "tpu.enqueue_dma", "0.0.35")
def _has_regular_semaphore(operation: ir.Operation) -> bool:
    return any("!tpu.semaphore" in str(value.type) for value in operation.operands)


@_register_restriction(
    "a gather of rank 3 or more, or with indices of another shape than its source", "tpu.dynamic_gather", "0.0.40"
)
def _is_general_gather(operation: ir.Operation) -> bool:
    source, indices = operation.operands
    return source.type.rank > 2 or source.type.shape != indices.type.shape


@_register_restriction("a pl.Element block with padding before its second last dimension", "func.func", "0.0.41")
def _has_low_padding(function: ir.Operation) -> bool:
    for window in map(get_attributes, get_attributes(function).get("window_params", ())):
        if "window_kind" in window:
            low_padding, _ = parse_integer_lists(window["window_kind"])
            if any(low_padding[-2:-1]):
                return True
    return False
