"""Integer scalars at many grid steps at once, as NumPy arrays, and the `arith` operations on them.

An array has one axis for each grid axis and each enclosing loop, with size 1 where the scalar does not vary. So the
cost of an operation depends on the axes that its operands use, and not on the size of the grid.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_aot.compiler.mosaic.ir.nodes import Operation, Value

_BinaryFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Scalar(NamedTuple):
    """An int32 or boolean scalar. `values` is arbitrary where `is_known` is false, because it depends on data."""

    values: np.ndarray
    is_known: np.ndarray = np.True_

    @classmethod
    def from_integer(cls, value: int) -> "Scalar":
        """Return the scalar that equals `value` at every step."""
        return cls(np.int32(value))


UNKNOWN = Scalar(np.int32(0), np.False_)


def _make_unsigned(function: _BinaryFunction) -> _BinaryFunction:
    return lambda left, right: function(left.astype(np.uint32), right.astype(np.uint32))


_SIGNED_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
# The predicates of `arith.cmpi`, in the order of their enum values.
_COMPARISONS = (operator.eq, operator.ne, *_SIGNED_ORDERINGS, *map(_make_unsigned, _SIGNED_ORDERINGS))
_BINARY_FUNCTIONS: dict[str, _BinaryFunction] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": lambda left, right: (left - np.fmod(left, right)) // right,  # This rounds toward zero.
    "arith.remsi": np.fmod,
    "arith.divui": _make_unsigned(operator.floordiv),
    "arith.remui": _make_unsigned(operator.mod),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _make_unsigned(np.maximum),
    "arith.minui": _make_unsigned(np.minimum),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.shrui": _make_unsigned(operator.rshift),
}
# The operations that return their operand's value. A boolean is stored as 0 or 1.
IDENTITY_OPS = ("arith.index_cast", "arith.index_castui", "arith.extui", "tpu.assume_multiple")


def is_tracked(value: Value) -> bool:
    """Return whether `value` has a type that `Scalar` represents."""
    value_type = value.type
    return not value_type.shape and not value_type.memory_space and value_type.element.name in ("i1", "i32", "index")


def evaluate_operation(operation: Operation, operands: Sequence[Scalar]) -> Scalar:
    """Return the first result of an operation that has no regions. It is unknown unless this module implements it."""
    name = operation.name
    if not is_tracked(operation.results[0]):
        return UNKNOWN
    if name == "arith.constant":
        return Scalar.from_integer(operation.get_attribute("value", int))
    if name in IDENTITY_OPS:
        return operands[0]
    if name == "arith.select":
        return select_scalar(*operands)
    if name == "arith.cmpi":
        return _apply_binary(operation, _COMPARISONS[operation.get_attribute("predicate", int)], *operands)
    if name in _BINARY_FUNCTIONS:
        return _apply_binary(operation, _BINARY_FUNCTIONS[name], *operands)
    return UNKNOWN


def _apply_binary(operation: Operation, function: _BinaryFunction, left: Scalar, right: Scalar) -> Scalar:
    values = function(left.values, right.values).astype(np.int32, copy=False)
    is_known = left.is_known & right.is_known
    # One known operand decides `false and x` and `true or x`.
    if operation.name in ("arith.andi", "arith.ori") and operation.type.element.kind == "bool" and not is_known.all():
        absorbing_value = operation.name == "arith.ori"
        is_absorbing = (side.is_known & (side.values == absorbing_value) for side in (left, right))
        is_known = functools.reduce(operator.or_, is_absorbing, is_known)
    return Scalar(values, is_known)


def select_scalar(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """Return `if_true` where `condition` is nonzero, and `if_false` elsewhere."""
    if condition.values.ndim == 0 and condition.is_known.all():
        return if_true if condition.values else if_false
    values = np.where(condition.values, if_true.values, if_false.values)
    if if_true.is_known.all() and if_false.is_known.all():
        return Scalar(values, condition.is_known)
    return Scalar(values, condition.is_known & np.where(condition.values, if_true.is_known, if_false.is_known))
