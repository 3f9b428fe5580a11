"""The evaluation of the scalars that decide a kernel's control flow and block indices, for many steps at once."""

import copy
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_aot.compiler.mosaic.analysis.budget import Budget
from pallas_aot.compiler.mosaic.analysis.dataflow import DataflowGraph
from pallas_aot.compiler.mosaic.analysis.scalars import UNKNOWN, Scalar, evaluate_operation, select_scalar
from pallas_aot.compiler.mosaic.ir.nodes import Block, Operation, Value

BRANCH_OPS = ("scf.if", "scf.index_switch")
LOOP_OPS = ("scf.for", "scf.while")


class LoopTrace(NamedTuple):
    """The iterations of a loop whose trip count does not depend on data.

    Attributes:
        trip_counts: The number of iterations at each step.
        states: The carried values at the start of each iteration, followed by their final values. It is empty if no
            carried value is needed.
    """

    trip_counts: np.ndarray
    states: list[list[Scalar]]


class Evaluator:
    """An evaluator of the values in `needed`. Every other value is unknown.

    Attributes:
        rank: The number of array axes in use. The grid's are last, and each enclosing loop adds one in front.
    """

    def __init__(
        self, graph: DataflowGraph, needed: Collection[Value], grid: Sequence[int | None], budget: Budget
    ) -> None:
        self._graph = graph
        self._needed = needed
        self._grid = grid
        self._budget = budget
        self._scalars: dict[Value, Scalar] = {}
        self._needed_operations = functools.cache(self._list_needed_operations)
        self.rank = len(grid)

    def get_scalar(self, value: Value) -> Scalar:
        """Return the scalar that is bound to `value`, if that value is needed."""
        return self._scalars.get(value, UNKNOWN) if value in self._needed else UNKNOWN

    def bind_values(self, values: Iterable[Value], scalars: Iterable[Scalar]) -> None:
        """Bind each of `values` to its scalar."""
        self._scalars.update(zip(values, scalars))

    def evaluate_block(self, block: Block, arguments: Iterable[Scalar] = ()) -> list[Scalar]:
        """Evaluate the needed operations of `block`, and return the scalars that it yields."""
        self.bind_values(block.arguments, arguments)
        for operation in self._needed_operations(block):
            self.bind_values(operation.results, self._compute_results(operation))
        return list(map(self.get_scalar, block.yielded))

    def evaluate_if_needed(self, operation: Operation) -> None:
        """Bind the results of `operation`, if any of them is needed."""
        if self._is_any_needed(operation.results):
            self.bind_values(operation.results, self._compute_results(operation))

    def list_branches(self, operation: Operation) -> tuple[Block, list[tuple[Scalar, Block]]]:
        """Return the default region of a branch, and each other region with the condition under which it runs."""
        selector = self.get_scalar(operation.operands[0])
        if operation.name == "scf.if":
            return operation.regions[1], [(selector, operation.regions[0])]
        conditions = [selector._replace(values=selector.values == case) for case in operation.get_integers("cases")]
        return operation.regions[0], list(zip(conditions, operation.regions[1:]))

    def trace_loop(self, loop: Operation) -> LoopTrace | None:
        """Return the iterations of `loop`, or None if its trip count depends on data."""
        if loop.name == "scf.while":
            return self._trace_while_loop(loop)
        lower, upper, step, *state = map(self.get_scalar, loop.operands)
        if not all(bound.is_known.all() for bound in (lower, upper, step)):
            return None
        self._budget.charge_arrays(lower.values, upper.values, step.values)
        trip_counts = np.maximum(-((lower.values.astype(np.int64) - upper.values) // step.values), 0)
        [body] = loop.regions
        if not self._is_any_needed(body.arguments[1:]):
            return LoopTrace(trip_counts, [])
        recurrence = self._restrict_to(argument for argument in body.arguments if argument in self._needed)
        states = [state]
        max_trip_count = int(trip_counts.max())
        initial_cost = self._budget.remaining_cost
        for iteration in map(np.int32, range(max_trip_count)):
            next_state = recurrence.evaluate_block(body, [Scalar(lower.values + iteration * step.values), *states[-1]])
            states.append(self._select_scalars(Scalar(iteration < trip_counts), next_state, states[-1]))
            if iteration == 0:
                self._budget.check_repetitions(initial_cost, max_trip_count)
        return LoopTrace(trip_counts, states)

    def bind_iterations(self, loop: Operation, trace: LoopTrace) -> None:
        """Bind the arguments of the first region of `loop` for all iterations at once, along a new leading axis."""
        arguments = loop.regions[0].arguments
        iteration_count = int(trace.trip_counts.max()) + (loop.name == "scf.while")  # Its condition runs once more.
        if loop.name == "scf.for":
            index, arguments = arguments[0], arguments[1:]
            if index in self._needed:
                lower, _, step = (self.get_scalar(bound).values for bound in loop.operands[:3])
                iterations = self.make_iteration_axis(iteration_count)
                self._budget.charge_arrays(iterations, lower, step)
                self._scalars[index] = Scalar(lower + iterations * step)
        for argument, scalars in zip(arguments, zip(*trace.states[:iteration_count])):
            if argument in self._needed:
                self._scalars[argument] = Scalar(*map(self._stack_arrays, zip(*scalars)))

    def make_iteration_axis(self, iteration_count: int) -> np.ndarray:
        """Return the iteration numbers of a loop, along the axis in front of those in use."""
        shape = (iteration_count, *[1] * self.rank)
        self._budget.charge_shapes(shape)
        return np.arange(iteration_count, dtype=np.int32).reshape(shape)

    def _stack_arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        shape = np.broadcast_shapes((1,) * self.rank, *{array.shape for array in arrays})
        self._budget.charge_shapes((len(arrays), *shape))
        stacked = np.empty((len(arrays), *shape), arrays[0].dtype)
        for index, array in enumerate(arrays):
            stacked[index] = array
        return stacked

    def _trace_while_loop(self, loop: Operation) -> LoopTrace | None:
        before, after = loop.regions
        needed_arguments = [argument for argument in (*before.arguments, *after.arguments) if argument in self._needed]
        recurrence = self._restrict_to([before.yielded[0], *needed_arguments])
        states = [list(map(self.get_scalar, loop.operands))]
        trip_counts = np.int64(0)
        while True:
            condition, *forwarded = recurrence.evaluate_block(before, states[-1])
            if not condition.is_known.all():
                return None
            if not condition.values.any():
                return LoopTrace(trip_counts, states)
            # A step whose loop has ended keeps its state, so its condition stays false.
            trip_counts = trip_counts + condition.values
            states.append(self._select_scalars(condition, recurrence.evaluate_block(after, forwarded), states[-1]))

    def _restrict_to(self, roots: Iterable[Value]) -> "Evaluator":
        """Return an evaluator with the same bindings, which computes only what `roots` need."""
        restricted = copy.copy(self)
        restricted._needed = self._graph.compute_slice(roots)
        restricted._needed_operations = functools.cache(restricted._list_needed_operations)
        return restricted

    def _is_any_needed(self, values: Iterable[Value]) -> bool:
        return any(value in self._needed for value in values)

    def _list_needed_operations(self, block: Block) -> list[Operation]:
        return [operation for operation in block.operations if self._is_any_needed(operation.results)]

    def _compute_results(self, operation: Operation) -> Sequence[Scalar]:
        if operation.name in BRANCH_OPS:
            default_region, branches = self.list_branches(operation)
            results = self.evaluate_block(default_region)
            for condition, region in branches:
                results = self._select_scalars(condition, self.evaluate_block(region), results)
            return results
        if operation.name in LOOP_OPS:
            return self._compute_loop_results(operation)
        if operation.regions:
            return self.evaluate_block(operation.regions[0])
        if operation.name == "tpu.iteration_bound":
            size = self._grid[operation.get_attribute("dim", int)]
            return [UNKNOWN if size is None else Scalar.from_integer(size)]
        operands = list(map(self.get_scalar, operation.operands))
        self._budget.charge_arrays(*itertools.chain(*operands))
        return [evaluate_operation(operation, operands)]

    def _compute_loop_results(self, loop: Operation) -> Sequence[Scalar]:
        trace = self.trace_loop(loop)
        if trace is None:
            return [UNKNOWN] * len(loop.results)
        if loop.name == "scf.while":
            return self.evaluate_block(loop.regions[0], trace.states[-1])[1:]
        return trace.states[-1]

    def _select_scalars(self, condition: Scalar, if_true: list[Scalar], if_false: list[Scalar]) -> list[Scalar]:
        results = []
        for pair in zip(if_true, if_false):
            self._budget.charge_arrays(*itertools.chain(condition, *pair))
            results.append(select_scalar(condition, *pair))
        return results
