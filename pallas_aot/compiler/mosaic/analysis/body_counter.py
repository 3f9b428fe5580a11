"""The count of the matrix products and DMAs that a kernel's body executes."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from pallas_aot.compiler.mosaic.analysis.context import CallContext
from pallas_aot.compiler.mosaic.analysis.evaluator import BRANCH_OPS, LOOP_OPS, Evaluator, LoopTrace
from pallas_aot.compiler.mosaic.analysis.matrix_flops import MATRIX_OPS, count_matrix_flops
from pallas_aot.compiler.mosaic.analysis.scalars import UNKNOWN, Scalar
from pallas_aot.compiler.mosaic.analysis.work import (
    ANY_COUNT,
    READ,
    REMOTE,
    WRITTEN,
    GridRanges,
    Interval,
    Work,
    add_all_work,
    add_work,
    join_work,
    make_grid_indices,
    multiply_work,
    reduce_to_extremes,
    select_work,
    sum_over_steps,
)
from pallas_aot.compiler.mosaic.ir.nodes import Block, Operation, Value

_DMA_OP = "tpu.enqueue_dma"


class BodyCounter:
    """A counter that follows the body's branches and loops for many grid steps at once."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._budget = context.budget
        # The operations that do counted work or contain such an operation, in program order.
        self._counted_operations = dict.fromkeys(
            operation for operation in context.kernel.body.walk() if any(map(self._does_work, operation.walk()))
        )
        control_values = itertools.chain(*map(self._iter_control_values, self._counted_operations))
        needed = context.graph.compute_slice(control_values)
        self._evaluator = Evaluator(context.graph, needed, context.kernel.grid, self._budget)
        self._iteration_work: dict[Operation, Work] = {}

    def count_steps(self, ranges: GridRanges, step_count: int) -> Work:
        """Return the total work of the `step_count` grid steps in `ranges`."""
        body = self._context.kernel.body
        self._evaluator.rank = len(ranges)
        self._evaluator.bind_values(body.arguments, make_grid_indices(self._budget, ranges))
        # Summing each term separately avoids broadcasting terms that vary along different axes.
        return add_all_work(self._budget, (sum_over_steps(term, step_count) for term in self._iter_terms(body)))

    def list_dynamic_loops(self) -> list[Work]:
        """Return the work of one iteration of each loop whose trip count depends on data, in program order."""
        return [self._iteration_work[loop] for loop in self._counted_operations if loop in self._iteration_work]

    def _does_work(self, operation: Operation) -> bool:
        if operation.name != _DMA_OP:
            return operation.name in MATRIX_OPS
        [source], _, [target], _, device, *_ = operation.split_operands(operation.operands)
        return bool(device) or self._context.is_in_hbm(source) or self._context.is_in_hbm(target)

    def _iter_control_values(self, operation: Operation) -> Iterator[Value]:
        """Yield the scalars that decide how much work `operation` does."""
        if operation.name in BRANCH_OPS or operation.name == "scf.for":
            yield from operation.operands[:3]
        elif operation.name == "scf.while":
            yield operation.regions[0].yielded[0]
        elif operation.name == _DMA_OP:
            for view in operation.operands:
                if dynamic_slice := self._find_dynamic_slice(view):
                    yield from _get_dynamic_sizes(dynamic_slice)

    def _find_sources(self, operation: Operation) -> set[str]:
        return self._context.graph.find_sources(self._iter_control_values(operation))

    def _iter_terms(self, block: Block) -> Iterator[Work]:
        """Yield the work of each counted operation of `block`, whose arguments must be bound."""
        for operation in block.operations:
            if operation in self._counted_operations:
                yield self._count_operation(operation)
            self._evaluator.evaluate_if_needed(operation)

    def _count_block(self, block: Block) -> Work:
        return add_all_work(self._budget, self._iter_terms(block))

    def _count_operation(self, operation: Operation) -> Work:
        if operation.name in MATRIX_OPS:
            return count_matrix_flops(operation)
        if operation.name == _DMA_OP:
            return self._count_dma(operation)
        if operation.name in BRANCH_OPS:
            return self._count_branch(operation)
        if operation.name not in LOOP_OPS:
            return self._count_block(operation.regions[0])
        trace = self._evaluator.trace_loop(operation)
        return self._count_dynamic_loop(operation) if trace is None else self._count_static_loop(operation, trace)

    def _count_branch(self, branch: Operation) -> Work:
        default_region, branches = self._evaluator.list_branches(branch)
        work = self._count_block(default_region)
        for condition, region in branches:
            if not condition.is_known.all():
                self._context.add_dependency("branch", self._find_sources(branch))
            elif not condition.values.any():
                continue
            work = select_work(self._budget, condition, self._count_block(region), work)
        return work

    def _count_dynamic_loop(self, loop: Operation) -> Work:
        """Record the work of one iteration of a loop whose trip count depends on data, and return its bounds."""
        self._context.add_dependency("loop", self._find_sources(loop))
        for region in loop.regions:
            self._evaluator.bind_values(region.arguments, itertools.repeat(UNKNOWN))
        work = add_all_work(self._budget, map(self._count_block, loop.regions))
        extremes = reduce_to_extremes(work)
        self._iteration_work[loop] = join_work(self._budget, self._iteration_work.get(loop, extremes), extremes)
        return multiply_work(self._budget, work, ANY_COUNT)

    def _count_static_loop(self, loop: Operation, trace: LoopTrace) -> Work:
        evaluator = self._evaluator
        if loop.name == "scf.for":
            if not trace.trip_counts.any():
                return {}
            evaluator.bind_iterations(loop, trace)
            return self._count_iterations(loop.regions[0], trace.trip_counts)
        before, after = loop.regions
        evaluator.bind_iterations(loop, trace)
        condition_work = self._count_iterations(before, trace.trip_counts + 1)
        evaluator.bind_values(after.arguments, map(evaluator.get_scalar, before.yielded[1:]))
        return add_work(self._budget, condition_work, self._count_iterations(after, trace.trip_counts))

    def _count_iterations(self, region: Block, trip_counts: np.ndarray) -> Work:
        """Return the work of the first `trip_counts` iterations of `region`, whose arguments have a loop axis."""
        self._evaluator.rank += 1
        terms = list(self._iter_terms(region))
        self._evaluator.rank -= 1
        return add_all_work(self._budget, (self._sum_iterations(term, trip_counts) for term in terms))

    def _sum_iterations(self, work: Work, trip_counts: np.ndarray) -> Work:
        rank = self._evaluator.rank
        arrays = list(itertools.chain(*work.values()))
        iteration_count = max((len(array) for array in arrays if array.ndim > rank), default=1)
        if iteration_count == 1:  # Every iteration does the same work.
            iteration_work = {
                quantity: Interval(*(array[0] if array.ndim > rank else array for array in interval))
                for quantity, interval in work.items()
            }
            return multiply_work(self._budget, iteration_work, Interval.from_count(trip_counts))
        iterations = self._evaluator.make_iteration_axis(iteration_count)
        self._budget.charge_arrays(iterations, trip_counts)
        executed_work = select_work(self._budget, Scalar(iterations < trip_counts), work, {})
        return {quantity: Interval(low.sum(0), high.sum(0)) for quantity, (low, high) in executed_work.items()}

    def _count_dma(self, dma: Operation) -> Work:
        [source], _, [target], _, device, *_ = dma.split_operands(dma.operands)
        source_size, target_size = self._measure_view(source), self._measure_view(target)
        self._budget.charge_arrays(*source_size, *target_size)
        size = Interval(np.maximum(source_size.low, target_size.low), np.minimum(source_size.high, target_size.high))
        if (size.low != size.high).any():
            self._context.add_dependency("DMA size", self._find_sources(dma))
        is_counted = {
            READ: self._context.is_in_hbm(source),
            WRITTEN: not device and self._context.is_in_hbm(target),
            REMOTE: bool(device),
        }
        return {quantity: size for quantity in is_counted if is_counted[quantity]}

    def _find_dynamic_slice(self, view: Value) -> Operation | None:
        """Return the slice that gives `view` its dynamic size, or None if the size is static."""
        if None not in view.type.shape:
            return None
        operation = self._context.graph.definitions[view]
        return operation if operation.name == "tpu.memref_slice" else self._find_dynamic_slice(operation.operands[0])

    def _measure_view(self, view: Value) -> Interval:
        """Return the size of `view` in bytes. A size that depends on data is at most that of the sliced memref."""
        dynamic_slice = self._find_dynamic_slice(view)
        if dynamic_slice is None:
            return Interval.from_count(math.prod(view.type.static_shape) * view.type.element.bits / 8)
        dynamic_sizes = map(self._evaluator.get_scalar, _get_dynamic_sizes(dynamic_slice))
        byte_count = Interval.from_count(dynamic_slice.type.element.bits / 8)
        for static_size, limit in zip(dynamic_slice.type.shape, dynamic_slice.operands[0].type.shape):
            size, is_known = next(dynamic_sizes) if static_size is None else Scalar.from_integer(static_size)
            self._budget.charge_arrays(*byte_count, size, is_known)
            factor = Interval(np.where(is_known, size, 0), np.where(is_known, size, limit or np.inf))
            byte_count = byte_count.multiply(factor)
        return byte_count


def _get_dynamic_sizes(memref_slice: Operation) -> tuple[Value, ...]:
    """Return the operands of a `tpu.memref_slice` that follow the memref and its offsets."""
    return memref_slice.operands[1 + len(memref_slice.type.shape) :]
