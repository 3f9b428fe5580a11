"""The mutable state of a kernel, as named arrays that are threaded through JAX's loops and branches."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.executor.storage_types import Array

Index: TypeAlias = int | Array  # An int is static, which means that it is known at translation time.
Predicate: TypeAlias = bool | Array
_Carry: TypeAlias = tuple[dict[str, Array], list[Array]]


class State(dict[str, Array]):
    """A dictionary of arrays, with control flow primitives whose bodies can update it.

    Every array is passed to every body. JAX detects the arrays that a body returns unchanged, and omits them from the
    carry.
    """

    def switch(self, index: Array, branches: Sequence[Callable[[], Sequence[Array]]]) -> list[Array]:
        """Run `branches[index]`, and return its results. A boolean `index` selects branch 0 if it is false."""
        functions = [self._make_pure_function(branch) for branch in branches]
        if index.dtype == bool:
            return self._apply_carry(lax.cond(index, functions[1], functions[0], (dict(self), [])))
        return self._apply_carry(lax.switch(index, functions, (dict(self), [])))

    def run_if(
        self, condition: Predicate, body: Callable[[], Sequence[Array] | None], otherwise: Sequence[Array] = ()
    ) -> list[Array]:
        """Return the results of `body` if `condition` is true, and `otherwise` if it is false.

        The conditional is emitted as a loop of at most one iteration, because XLA updates an array in place in a loop,
        but copies the entire array in a branch.
        """
        if isinstance(condition, bool):
            return list(body() or ()) if condition else list(otherwise)
        return self.while_loop(
            lambda should_run, *_: should_run, lambda *_: [np.False_, *(body() or ())], [condition, *otherwise]
        )[1:]

    def while_loop(
        self, condition: Callable[..., Array], body: Callable[..., Sequence[Array]], values: Sequence[Array]
    ) -> list[Array]:
        """Replace `values` with `body(*values)` while `condition(*values)` is true, and return the final values.

        `condition` may read the state, but must not modify it.
        """
        pure_condition = self._make_pure_function(lambda *values: [condition(*values)])
        carry = dict(self), list(values)
        return self._apply_carry(
            lax.while_loop(lambda carry: pure_condition(carry)[1][0], self._make_pure_function(body), carry)
        )

    def fori_loop(self, iteration_count: Index, body: Callable[[Index], object]) -> None:
        """Call `body` with each index in `range(iteration_count)`. A static count of 0 or 1 emits no loop."""

        def run_iteration(index: Array) -> list[Array]:
            body(index)
            return [index + 1]

        if not isinstance(iteration_count, int) or iteration_count > 1:
            self.while_loop(lambda index: index < iteration_count, run_iteration, [np.int32(0)])
        elif iteration_count == 1:
            body(0)

    def _make_pure_function(self, body: Callable[..., Sequence[Array]]) -> Callable[[_Carry], _Carry]:
        """Wrap `body` as a pure function of the state and its arguments. Arrays that `body` adds are discarded."""

        def run_pure(carry: _Carry) -> _Carry:
            outer_state = dict(self)
            self.update(carry[0])
            results = list(body(*carry[1]))
            updated_state = {name: self[name] for name in outer_state}
            self.clear()
            self.update(outer_state)
            return updated_state, results

        return run_pure

    def _apply_carry(self, carry: _Carry) -> list[Array]:
        """Update the state from the final carry of a loop or branch, and return the body's results."""
        self.update(carry[0])
        return carry[1]


def to_index(scalar: Array) -> Index:
    """Convert a constant scalar to an int, so that arithmetic and checks on it cost nothing at run time."""
    return int(scalar) if isinstance(scalar, np.generic) else scalar


def to_index_array(index: Index) -> Array:
    """Convert a static index to an int32 scalar. A dynamic index is returned unchanged."""
    return np.int32(index) if isinstance(index, int) else index


def fold_add(left: Index, right: Index) -> Index:
    """Return `left + right`, without emitting an operation if either operand is a static 0."""
    if isinstance(left, int) and left == 0:
        return right
    return left if isinstance(right, int) and right == 0 else left + right


def fold_or(left: Predicate, right: Predicate) -> Predicate:
    """Return the logical OR of two predicates, without emitting an operation if either is static."""
    if isinstance(left, bool):
        return left or right
    return (right or left) if isinstance(right, bool) else left | right


def fold_and(left: Predicate, right: Predicate) -> Predicate:
    """Return the logical AND of two predicates, without emitting an operation if either is static."""
    if isinstance(left, bool):
        return left and right
    return (right and left) if isinstance(right, bool) else left & right
