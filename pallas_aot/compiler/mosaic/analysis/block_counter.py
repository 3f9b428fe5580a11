"""The count of the bytes that the Pallas pipeline copies between HBM and the blocks of a kernel.

An input block is fetched, and an output block is written back, once for each run of grid steps with the same block
index. Between two consecutive steps, one grid axis increments and every later axis wraps around. So each axis has a
term, which compares the index map's results before and after that axis increments.
"""

import functools
import operator
import re

import numpy as np

from pallas_aot.compiler.mosaic.analysis.context import CallContext
from pallas_aot.compiler.mosaic.analysis.evaluator import Evaluator
from pallas_aot.compiler.mosaic.analysis.scalars import Scalar
from pallas_aot.compiler.mosaic.analysis.work import (
    READ,
    WRITTEN,
    GridRanges,
    Interval,
    Work,
    add_all_work,
    make_grid_indices,
    multiply_work,
    sum_over_grid,
    sum_over_steps,
)
from pallas_aot.compiler.mosaic.ir.nodes import Block, Operation, Value, Window

_AT_MOST_ONCE = Interval(np.float64(0), np.float64(1))
_ORIGIN_MAP = Block(arguments=(), operations=(), yielded=())


class BlockCounter:
    """The counter for one operand or output that the pipeline copies to or from VMEM or SMEM."""

    def __init__(self, context: CallContext, argument: Value) -> None:
        self._context = context
        self._budget = context.budget
        self._argument = argument
        self._window = context.kernel.windows.get(argument, Window(None, None, reloads_output=False))
        self._index_map = self._window.index_map or _ORIGIN_MAP
        self._used_values = {*self._index_map.yielded}.union(*map(_find_used_values, self._index_map.operations))
        self._block_shape = argument.type.static_shape
        buffer = context.buffers[argument]
        self._quantity = WRITTEN if buffer.role == "output" else READ
        array_shape = tuple(map(int, re.findall(r"\d+", (buffer.array or "").partition("[")[2])))
        # A scalar operand has a block of rank 1.
        self._array_shape = array_shape if len(array_shape) == len(self._block_shape) else self._block_shape

    @property
    def is_stationary(self) -> bool:
        """Whether the index map uses no grid index, so that the block is copied once."""
        grid_indices = self._index_map.arguments[: len(self._context.kernel.grid)]
        return self._used_values.isdisjoint(grid_indices)

    def count_copies(self, ranges: GridRanges) -> Work:
        """Return the bytes that are copied over the grid `ranges`, in which a dynamic axis has one index."""
        # The step before a new index of a dynamic axis is unknown, so the block may or may not change there.
        outer_rank = max((axis + 1 for axis, indices in enumerate(ranges) if indices is None), default=0)
        first_indices = [range(1)] * len(ranges)
        first_ranges = [*ranges[:outer_rank], *first_indices[outer_rank:]]
        first_work = sum_over_grid(self._budget, first_ranges, self._count_first_steps)
        terms = [multiply_work(self._budget, first_work, _AT_MOST_ONCE) if outer_rank else first_work]
        for axis, indices in list(enumerate(ranges))[outer_rank:]:
            assert indices is not None
            step_ranges = [*ranges[:axis], indices[1:], *first_indices[axis + 1 :]]
            terms.append(sum_over_grid(self._budget, step_ranges, functools.partial(self._count_increments, axis)))
        work = add_all_work(self._budget, terms)
        if self._window.reloads_output and WRITTEN in work:
            self._context.add_dependency("revisited output", [self._context.labels[self._argument]])
            return {**work, READ: work[WRITTEN].multiply(_AT_MOST_ONCE)}
        return work

    def _count_first_steps(self, ranges: GridRanges, step_count: int) -> Work:
        evaluator = self._evaluate_index_map(make_grid_indices(self._budget, ranges))
        return sum_over_steps({self._quantity: self._measure_block(evaluator)}, step_count)

    def _count_increments(self, axis: int, ranges: GridRanges, step_count: int) -> Work:
        """Return the bytes that are copied at the steps in `ranges`, at each of which `axis` has just incremented."""
        grid_indices = make_grid_indices(self._budget, ranges)
        last_indices = [Scalar.from_integer(size - 1) for size in self._context.kernel.grid[axis + 1 :] if size]
        previous = self._evaluate_index_map(
            [*grid_indices[:axis], Scalar(grid_indices[axis].values - 1), *last_indices]
        )
        current = self._evaluate_index_map(grid_indices)
        is_unchanged = self._find_unchanged_values(previous, current, axis)
        must_change = may_change = np.False_
        for result in self._index_map.yielded:
            is_known = previous.get_scalar(result).is_known & current.get_scalar(result).is_known
            self._budget.charge_arrays(must_change, may_change, is_known, is_unchanged[result])
            must_change = _compact_mask(must_change | (is_known & ~is_unchanged[result]))
            may_change = _compact_mask(may_change | ~is_unchanged[result])
        if (must_change != may_change).any():
            self._add_dependency()
        work = {self._quantity: self._measure_block(current)}
        return sum_over_steps(multiply_work(self._budget, work, Interval(must_change, may_change)), step_count)

    def _evaluate_index_map(self, grid_indices: list[Scalar]) -> Evaluator:
        evaluator = Evaluator(self._context.graph, self._used_values, self._context.kernel.grid, self._budget)
        evaluator.evaluate_block(self._index_map, grid_indices)
        return evaluator

    def _find_unchanged_values(self, previous: Evaluator, current: Evaluator, axis: int) -> dict[Value, np.ndarray]:
        """Return where each value of the index map is certain to be equal before and after `axis` increments.

        An index map only reads memory, so an unknown value is unchanged if its operands are.
        """
        arguments = self._index_map.arguments
        is_unchanged = dict.fromkeys(arguments, np.True_)

        def compare_value(value: Value, has_equal_operands: np.ndarray) -> np.ndarray:
            before, after = previous.get_scalar(value), current.get_scalar(value)
            self._budget.charge_arrays(*before, *after, has_equal_operands)
            is_known = before.is_known & after.is_known
            return _compact_mask(np.where(is_known, before.values == after.values, has_equal_operands))

        for argument in arguments[axis : len(self._context.kernel.grid)]:
            is_unchanged[argument] = compare_value(argument, np.False_)
        for operation in self._index_map.operations:
            masks = [is_unchanged[value] for value in _find_used_values(operation) if value in is_unchanged]
            self._budget.charge_arrays(*masks)
            for result in operation.results:
                is_unchanged[result] = compare_value(result, functools.reduce(operator.and_, masks, np.True_))
        return is_unchanged

    def _measure_block(self, evaluator: Evaluator) -> Interval:
        """Return the size in bytes of the part of the selected block that is inside the array."""
        origin = [Scalar.from_integer(0)] * len(self._block_shape)
        indices = list(map(evaluator.get_scalar, self._index_map.yielded)) or origin
        byte_count = Interval.from_count(self._argument.type.element.bits / 8)
        for dimension, index in enumerate(indices):
            size = self._measure_dimension(dimension, index)
            self._budget.charge_arrays(*byte_count, *size)
            byte_count = byte_count.multiply(size)
        if (byte_count.low != byte_count.high).any():
            self._add_dependency()
        return byte_count

    def _measure_dimension(self, dimension: int, index: Scalar) -> Interval:
        block_size, extent = self._block_shape[dimension], self._array_shape[dimension]
        if self._window.padding:  # The index is an element offset into the padded array.
            start = index.values.astype(np.int64) - self._window.padding[dimension][0]
            smallest_size = 0
        elif block_size == 0 or extent % block_size == 0:
            return Interval.from_count(block_size)
        else:
            start = index.values.astype(np.int64) * block_size
            smallest_size = extent % block_size
        size = np.clip(start + block_size, 0, extent) - np.clip(start, 0, extent)
        largest_size = min(block_size, extent)
        return Interval(np.where(index.is_known, size, smallest_size), np.where(index.is_known, size, largest_size))

    def _add_dependency(self) -> None:
        self._context.add_dependency("index map", self._context.graph.find_sources(self._index_map.yielded))


def _find_used_values(operation: Operation) -> set[Value]:
    """Return the values that `operation` and the operations in its regions use or yield."""
    used_values: set[Value] = set()
    for nested in operation.walk():
        used_values.update(nested.operands, *(region.yielded for region in nested.regions))
    return used_values


def _compact_mask(mask: np.ndarray) -> np.ndarray:
    """Return `mask`, or a scalar if all of its elements are equal. A scalar does not enlarge later results."""
    return mask if mask.any() and not mask.all() else mask.all()
