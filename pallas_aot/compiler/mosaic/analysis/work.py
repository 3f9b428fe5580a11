"""The bounds on FLOPs and bytes at many steps at once, their arithmetic, and their sum over a grid."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pallas_aot.compiler.inspect.messages import CountRange, Counts
from pallas_aot.compiler.mosaic.analysis.budget import ArrayTooLargeError, Budget, BudgetExceededError
from pallas_aot.compiler.mosaic.analysis.scalars import UNKNOWN, Scalar


class Quantity(NamedTuple):
    """A counted quantity. `dtype` is the operand type of "flops", and is empty for bytes."""

    kind: Literal["flops", "read", "written", "remote"]
    dtype: str = ""


READ = Quantity("read")
WRITTEN = Quantity("written")
REMOTE = Quantity("remote")


class Interval(NamedTuple):
    """The bounds of a count at each step, as float64 arrays. An unbounded `high` is infinite."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_count(cls, count: float | np.ndarray) -> "Interval":
        """Return the interval that contains only `count`."""
        array = np.asarray(count, np.float64)
        return cls(array, array)

    def multiply(self, factor: "Interval") -> "Interval":
        """Return the product with `factor`. Zero times an unbounded count is zero."""
        return Interval(self.low * factor.low, np.fmax(self.high * factor.high, 0))  # `fmax` replaces NaN.

    def to_range(self) -> CountRange:
        """Return the bounds over all steps."""
        maximum = self.high.max()
        return CountRange(int(self.low.min()), int(maximum) if np.isfinite(maximum) else None)


ZERO = Interval.from_count(0)
ANY_COUNT = Interval(np.float64(0), np.float64(np.inf))
Work: TypeAlias = Mapping[Quantity, Interval]  # A missing quantity is zero.
# The indices to enumerate on each grid axis. None is a single index that depends on data.
GridRanges: TypeAlias = Sequence[range | None]


def _iter_pairs(budget: Budget, first: Work, second: Work) -> Iterator[tuple[Quantity, Interval, Interval]]:
    for quantity in {**first, **second}:
        left, right = first.get(quantity, ZERO), second.get(quantity, ZERO)
        budget.charge_arrays(*left, *right)
        yield quantity, left, right


def add_work(budget: Budget, first: Work, second: Work) -> Work:
    """Return the work of doing both `first` and `second`."""
    total = {**first, **second}
    for quantity in first.keys() & second.keys():
        left, right = first[quantity], second[quantity]
        budget.charge_arrays(*left, *right)
        total[quantity] = Interval(left.low + right.low, left.high + right.high)
    return total


def join_work(budget: Budget, first: Work, second: Work) -> Work:
    """Return the bounds of doing either `first` or `second`."""
    return {
        quantity: Interval(np.minimum(left.low, right.low), np.maximum(left.high, right.high))
        for quantity, left, right in _iter_pairs(budget, first, second)
    }


def select_work(budget: Budget, condition: Scalar, if_true: Work, if_false: Work) -> Work:
    """Return `if_true` where `condition` is nonzero, `if_false` where it is zero, and their join where unknown."""
    selected = {}
    for quantity, left, right in _iter_pairs(budget, if_true, if_false):
        budget.charge_arrays(*condition, *left, *right)
        selected[quantity] = Interval(*(np.where(condition.values, *pair) for pair in zip(left, right)))
    if condition.is_known.all():
        return selected
    return select_work(budget, Scalar(condition.is_known), selected, join_work(budget, if_true, if_false))


def multiply_work(budget: Budget, work: Work, factor: Interval) -> Work:
    """Return the work of repeating `work` `factor` times."""
    for interval in work.values():
        budget.charge_arrays(*interval, *factor)
    return {quantity: interval.multiply(factor) for quantity, interval in work.items()}


def reduce_to_extremes(work: Work) -> Work:
    """Return the bounds of `work` over all steps."""
    return {quantity: Interval(low.min(), high.max()) for quantity, (low, high) in work.items()}


def sum_over_steps(work: Work, step_count: int) -> Work:
    """Return the total of `work` over `step_count` steps. Each element of an array stands for equally many."""
    return {
        quantity: Interval(*(array.sum() * (step_count // array.size) for array in interval))
        for quantity, interval in work.items()
    }


def sum_over_grid(budget: Budget, ranges: GridRanges, count_steps: Callable[[GridRanges, int], Work]) -> Work:
    """Return the sum of `count_steps(part, step_count)` over parts of `ranges` that are small enough to evaluate."""
    step_count = math.prod(len(indices) for indices in ranges if indices is not None)
    if step_count == 0:
        return {}
    try:
        return count_steps(ranges, step_count)
    except ArrayTooLargeError as error:
        sizes = ((1,) * len(ranges) + error.shape)[len(error.shape) :]  # The sizes of the grid's axes.
        part_count = error.part_count
    if max(sizes, default=1) == 1:  # The loops of a single step are too large.
        raise BudgetExceededError
    axis = sizes.index(max(sizes))
    indices = ranges[axis]
    assert indices is not None
    part_starts = range(0, len(indices), max(len(indices) // part_count, 1))
    total: Work = {}
    initial_cost = budget.remaining_cost
    for start in part_starts:
        part = [*ranges[:axis], indices[start : start + part_starts.step], *ranges[axis + 1 :]]
        total = add_work(budget, total, sum_over_grid(budget, part, count_steps))
        if start == 0:
            budget.check_repetitions(initial_cost, len(part_starts) - 1)
    return total


def make_grid_indices(budget: Budget, ranges: GridRanges) -> list[Scalar]:
    """Return the index of each grid axis over `ranges`."""
    grid_indices = []
    for axis, indices in enumerate(ranges):
        if indices is None:
            grid_indices.append(UNKNOWN)
            continue
        shape = (len(indices), *[1] * (len(ranges) - axis - 1))
        budget.charge_shapes(shape)
        grid_indices.append(Scalar(np.arange(indices.start, indices.stop, dtype=np.int32).reshape(shape)))
    return grid_indices


def add_all_work(budget: Budget, terms: Iterable[Work]) -> Work:
    """Return the sum of `terms`."""
    total: Work = {}
    for term in terms:
        total = add_work(budget, total, term)
    return total


def to_counts(work: Work) -> Counts:
    """Return the bounds of `work` as the record that `inspect` reports."""
    matrix_flops = {quantity.dtype: work[quantity].to_range() for quantity in sorted(work) if quantity.kind == "flops"}
    return Counts(matrix_flops, *(work.get(quantity, ZERO).to_range() for quantity in (READ, WRITTEN, REMOTE)))
