"""Taint tracking for out-of-bounds scalar loads, which are faults only if the loaded value affects the result.

Pallas's `&` and `where` evaluate both operands, so correct kernels contain `(i < n) & (lengths[i] == 0)`, and a TPU
harmlessly reads past the end of `lengths`. The executor therefore taints the loaded value, and propagates the taint
through pure operations. The taint is cleared where another operand determines the result. It becomes a fault when the
value reaches a sink: a side effect, a branch condition or the results of a region.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from pallas_aot.compiler.mosaic.executor.memory import Memory
from pallas_aot.compiler.mosaic.executor.memref import Bound
from pallas_aot.compiler.mosaic.executor.state import Predicate, fold_and, fold_or
from pallas_aot.compiler.mosaic.executor.storage_types import Array
from pallas_aot.compiler.mosaic.ir.nodes import ELEMENT_TYPES, Operation, Type, Value

_SCALAR_BOOL_TYPE = Type(ELEMENT_TYPES["i1"])


@dataclass(frozen=True, eq=False)
class _Taint:
    """A deferred bounds check of a scalar load."""

    load: Operation
    bound: Bound


class TaintTracker:
    """The deferred bounds checks that each SSA value of one core depends on."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # For each SSA value, the deferred bounds checks of the scalar loads that it derives from, each with a run-time
        # predicate that is true if the load affects the value.
        self._taints: dict[Value, dict[_Taint, Predicate]] = {}
        self._checked_taints: set[_Taint] = set()

    @contextlib.contextmanager
    def enter_region(self) -> Iterator[None]:
        """Save the taint state, and restore it when the branch or loop body ends.

        The body may not run, so the bounds checks that it emits do not cover the code after it.
        """
        saved_state = dict(self._taints), set(self._checked_taints)
        yield
        self._taints, self._checked_taints = saved_state

    def record_load(self, load: Operation, bounds: Iterable[Bound]) -> None:
        """Taint the result of a scalar load with each of `bounds` that is not statically satisfied."""
        [result] = load.results
        taints = (_Taint(load, bound) for bound in bounds if not bound.is_statically_in_bounds)
        self._taints[result] = self._get_unchecked_taints(result) | dict.fromkeys(taints, True)

    def propagate_taint(self, operation: Operation, operands: Sequence[Array]) -> None:
        """Propagate the taints of a pure operation's operands to its result."""
        merged: dict[_Taint, Predicate] = {}
        for operand_index, value in enumerate(operation.operands):
            taints = self._get_unchecked_taints(value)
            if taints:
                is_needed = self._is_operand_needed(operation, operands, operand_index)
                for taint, is_dependent in taints.items():
                    if merged.get(taint) is not True and merged.get(taint) is not is_dependent:
                        merged[taint] = fold_or(merged.get(taint, False), fold_and(is_dependent, is_needed))
        if merged:
            self._taints[operation.results[0]] = merged

    def check_sinks(self, values: Iterable[Value]) -> None:
        """Emit the deferred bounds check of each scalar load that taints `values`.

        Call this where the values reach a sink: a side effect, a branch condition or the results of a region.
        """
        for value in values:
            for taint, is_dependent in self._get_unchecked_taints(value).items():
                self._memory.check_bounds(taint.load, [taint.bound], is_dependent)
                if is_dependent is True:
                    self._checked_taints.add(taint)
            self._taints.pop(value, None)

    def _get_unchecked_taints(self, value: Value) -> dict[_Taint, Predicate]:
        return {
            taint: is_dependent
            for taint, is_dependent in self._taints.get(value, {}).items()
            if taint not in self._checked_taints
        }

    def _is_operand_needed(self, operation: Operation, operands: Sequence[Array], operand_index: int) -> Predicate:
        """Return whether the operand at `operand_index` affects the result.

        The unselected operand of a select does not. An operand of a boolean AND or OR does not if the other operand
        determines the result and does not itself come from an out-of-bounds load.
        """
        if operation.name == "arith.select" and operand_index:
            return jnp.any(operands[0]) if operand_index == 1 else ~jnp.all(operands[0])
        if operation.name in ("arith.andi", "arith.ori") and operation.type == _SCALAR_BOOL_TYPE:
            other = operands[1 - operand_index]
            taints = self._get_unchecked_taints(operation.operands[1 - operand_index]).items()
            is_other_invalid = (fold_and(taint.bound.is_exceeded, is_dependent) for taint, is_dependent in taints)
            return functools.reduce(fold_or, is_other_invalid, other if operation.name == "arith.andi" else ~other)
        return True
