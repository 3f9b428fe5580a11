"""Guards, which recognize a repeated call faster than its call cache key can be computed.

Reading each tensor's shape and dtype from Python costs more than the framework's whole call. So a launcher that is
reused gets a guard, which checks all tensors at once with torch's C++ `TensorGuards` and compares the other values. A
guard is one generated expression. Its source has only indices and generated names, never a caller's value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, TypeAlias

import torch

from pallas_aot.runtime.torch_ops.internals import UNTRACED_CONDITION, UNTRACED_CONDITION_GLOBALS, create_tensor_guard

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Backend
    from pallas_aot.runtime.dispatch.binding import Argument
    from pallas_aot.runtime.dispatch.call_cache import Launcher

# A guard returns a call's tensors, in the order of `call_cache.extend_cache_key`. It returns False if the call differs
# or is being traced.
Guard: TypeAlias = "Callable[[Sequence[Argument], Mapping[str, Argument]], list[torch.Tensor]]"
GuardedLauncher: TypeAlias = "tuple[Guard, Launcher]"
# The number of guards that a call tries before it computes its cache key. Each guard that fails adds latency, and a
# layer seldom calls one kernel in more than three ways.
_MAX_RECENT_GUARDS = 3
# Without a limit on guards per launcher, a caller that creates a mesh for each call would add a guard each time.
_MAX_GUARDS_PER_LAUNCHER = 8


class GuardCache:
    """The guards of one kernel's launchers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # A guard checks state that a cache key omits, such as autocast, so one launcher may need several guards.
        self._guards_by_launcher: dict[Launcher, list[GuardedLauncher]] = {}
        # These launchers have no guard, so each call finds them by computing its cache key.
        self._unguarded_launchers: set[Launcher] = set()

    def promote_launcher(
        self,
        recent_guards: tuple[GuardedLauncher, ...],
        launcher: Launcher,
        args: Sequence[Argument],
        kwargs: Mapping[str, Argument],
    ) -> tuple[GuardedLauncher, ...]:
        """Return the guards to try first on later calls, after none in `recent_guards` has matched this call.

        The guard for this call comes first, unless it cannot be created.
        """
        if launcher in self._unguarded_launchers:
            return recent_guards
        guarded_launchers = self._guards_by_launcher.setdefault(launcher, [])
        guarded_launcher = _find_matching_guard(guarded_launchers, args, kwargs)
        if guarded_launcher is None:
            if len(guarded_launchers) == _MAX_GUARDS_PER_LAUNCHER:
                return recent_guards
            guard = self._create_guard(args, kwargs)
            if guard is None:
                self._unguarded_launchers.add(launcher)
                return recent_guards
            guarded_launcher = guard, launcher
            guarded_launchers.append(guarded_launcher)
        return guarded_launcher, *recent_guards[: _MAX_RECENT_GUARDS - 1]

    def _create_guard(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Guard | None:
        """Return a function that matches this call, or None if `TensorGuards` is unusable in this torch version."""
        try:
            guard = _GuardBuilder(self._backend).build_guard(args, kwargs)
            return guard if guard and guard(args, kwargs) else None
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return None


def _find_matching_guard(
    guarded_launchers: Sequence[GuardedLauncher], args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> GuardedLauncher | None:
    for guard, launcher in guarded_launchers:
        if guard(args, kwargs):
            return guard, launcher
    return None


class _GuardBuilder:
    """A generator of the Python expression that guards one call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._globals: dict[str, object] = dict(UNTRACED_CONDITION_GLOBALS)
        self._conditions: list[str] = []
        # The call's tensors, keyed by the source expression that accesses each.
        self._tensors: dict[str, torch.Tensor] = {}

    def build_guard(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Guard | None:
        """Compile the guard for a call that has a cached launcher. Return None if the call has no tensors."""
        self._add_items("args", args)
        self._add_items("kwargs", kwargs)
        tensors = list(self._tensors.values())
        if not tensors:
            return None
        if any(tensor.requires_grad for tensor in tensors):
            self._conditions.append(f"{self._add_global(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
        self._conditions.append(UNTRACED_CONDITION)
        are_all_args_tensors = list(self._tensors) == [f"args[{index}]" for index in range(len(args))]
        tensors_expression = "args" if are_all_args_tensors else f"({', '.join(self._tensors)},)"
        if len(set(map(id, tensors))) == len(tensors):
            self._conditions.append(
                f"{self._add_global(create_tensor_guard(tensors))}(*(tensors := {tensors_expression}))"
            )
        else:  # `TensorGuards` rejects a tensor that is passed twice, so each tensor gets a separate check.
            self._conditions.append(f"(tensors := {tensors_expression})")
            self._conditions += [
                f"{self._add_global(create_tensor_guard([input_tensor]))}(tensors[{index}])"
                for index, input_tensor in enumerate(tensors)
            ]
        if self._backend.HAS_PHYSICAL_DTYPES:
            get_physical_dtype = self._backend.get_physical_dtype
            getter_name = self._add_global(get_physical_dtype)
            self._conditions += [
                f"{getter_name}({expression}) == {self._add_global(get_physical_dtype(input_tensor))}"
                for expression, input_tensor in self._tensors.items()
            ]
        source = f"lambda args, kwargs: {' and '.join(self._conditions)} and tensors"
        return eval(_compile_expression(source), self._globals)

    def _add_value(self, expression: str, value: Argument) -> None:
        if isinstance(value, torch.Tensor):
            self._tensors[expression] = value
        elif value is None or isinstance(value, bool | torch.dtype):
            self._conditions.append(f"{expression} is {self._add_global(value)}")
        else:
            self._conditions.append(f"type({expression}) is {self._add_global(type(value))}")
            if isinstance(value, tuple | list | dict):
                self._add_items(expression, value)
            elif value == 0 and isinstance(value, float):  # `==` does not distinguish 0.0 from -0.0.
                self._conditions.append(f"repr({expression}) == {self._add_global(repr(value))}")
            else:
                self._conditions.append(f"{expression} == {self._add_global(value)}")

    def _add_items(self, expression: str, items: Sequence[Argument] | Mapping[str, Argument]) -> None:
        self._conditions.append(f"len({expression}) == {len(items)}")
        if isinstance(items, Mapping):
            # The guard accepts the keys in any order, because it looks up each value by its key.
            for key, item in items.items():
                key_name = self._add_global(key)
                self._conditions.append(f"{key_name} in {expression}")
                self._add_value(f"{expression}[{key_name}]", item)
        else:
            for index, item in enumerate(items):
                self._add_value(f"{expression}[{index}]", item)

    def _add_global(self, value: object) -> str:
        """Add `value` to the guard's globals, and return its generated name."""
        name = f"value{len(self._globals)}"
        self._globals[name] = value
        return name


@functools.cache
def _compile_expression(source: str) -> CodeType:
    return compile(source, "<pallas_aot guard>", "eval")
