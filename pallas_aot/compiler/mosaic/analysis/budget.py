"""The limits on the memory and the time of one analysis."""

import math

import numpy as np

_MAX_ARRAY_SIZE = 2**20
_MAX_TOTAL_COST = 2**32  # In array elements. This is several seconds.
_COST_PER_OPERATION = 2**12  # The overhead of evaluating one operation, in array elements.


class ArrayTooLargeError(Exception):
    """An array of `shape` would exceed the size limit. The caller can retry with a part of the grid."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.shape = shape
        self.part_count = math.ceil(math.prod(shape) / _MAX_ARRAY_SIZE)


class BudgetExceededError(Exception):
    """The analysis would take too long."""


class Budget:
    """The remaining cost that an analysis may spend. It counts elements, so results do not depend on the machine."""

    def __init__(self) -> None:
        self._remaining_cost = _MAX_TOTAL_COST

    def charge_arrays(self, *arrays: np.ndarray) -> None:
        """Charge for one operation that broadcasts `arrays` against each other."""
        self.charge_shapes(*(array.shape for array in arrays))

    def charge_shapes(self, *shapes: tuple[int, ...]) -> None:
        """Charge for one operation on arrays of `shapes`. Raise `ArrayTooLargeError` or `BudgetExceededError`."""
        shape = np.broadcast_shapes(*shapes) if any(shapes) else ()
        size = math.prod(shape)
        if size > _MAX_ARRAY_SIZE:
            raise ArrayTooLargeError(shape)
        self._remaining_cost -= size + _COST_PER_OPERATION
        if self._remaining_cost < 0:
            raise BudgetExceededError

    def check_repetitions(self, previous_cost: int, repetition_count: int) -> None:
        """Raise `BudgetExceededError` now if the work since `previous_cost` cannot repeat `repetition_count` times."""
        if (previous_cost - self._remaining_cost) * repetition_count > self._remaining_cost:
            raise BudgetExceededError

    @property
    def remaining_cost(self) -> int:
        """The cost that may still be spent, in array elements."""
        return self._remaining_cost
