"""The interpreter of one core, which dispatches each Mosaic operation to a handler that emits JAX operations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from pallas_aot.compiler.mosaic.executor.alias_analysis import AliasAnalysis
from pallas_aot.compiler.mosaic.executor.faults import FaultRecorder
from pallas_aot.compiler.mosaic.executor.memory import Memory
from pallas_aot.compiler.mosaic.executor.memref import View
from pallas_aot.compiler.mosaic.executor.semaphores import SemaphoreTable
from pallas_aot.compiler.mosaic.executor.state import Index, State
from pallas_aot.compiler.mosaic.executor.storage_types import Array
from pallas_aot.compiler.mosaic.executor.taint import TaintTracker
from pallas_aot.compiler.mosaic.ir.nodes import Block, Operation, Value

RuntimeValue: TypeAlias = Array | View
_HandlerFunction: TypeAlias = Callable[..., Sequence[RuntimeValue] | None]
_HandlerT = TypeVar("_HandlerT", bound=_HandlerFunction)
_PureHandlerT = TypeVar("_PureHandlerT", bound=Callable[..., RuntimeValue])


@dataclass(frozen=True)
class OpHandler:
    """The implementation of one Mosaic operation.

    Attributes:
        apply: Takes the interpreter, the operation and its operands, and returns the results, if any.
        attributes: The attributes that the handler implements, or that cannot affect a result. An operation with any
            other attribute is rejected.
        is_pure: Whether the operation has exactly one result and no side effect.
    """

    apply: _HandlerFunction
    attributes: frozenset[str]
    is_pure: bool


class OpRegistry(dict[str, OpHandler]):
    """A table of handlers by operation name, with decorators that fill it."""

    def register(self, *names: str, attributes: str = "", is_pure: bool = False) -> Callable[[_HandlerT], _HandlerT]:
        """Return a decorator that registers `function(interpreter, operation, *operands)` for the operations `names`.

        The function returns a sequence of results, or None. `attributes` lists the accepted attributes, separated by
        spaces.
        """

        def decorator(function: _HandlerT) -> _HandlerT:
            self.update(dict.fromkeys(names, OpHandler(function, frozenset(attributes.split()), is_pure)))
            return function

        return decorator

    def register_pure(self, *names: str, attributes: str = "") -> Callable[[_PureHandlerT], _PureHandlerT]:
        """Return a decorator that registers `function(operation, *operands)`, which returns a single result."""

        def decorator(function: _PureHandlerT) -> _PureHandlerT:
            register_handler = self.register(*names, attributes=attributes, is_pure=True)
            register_handler(lambda _interpreter, *arguments: [function(*arguments)])
            return function

        return decorator


@dataclass(frozen=True)
class Interpreter:
    """The execution context of one core: its SSA values, and the memory and semaphores that all cores share."""

    handlers: Mapping[str, OpHandler]
    alias_analysis: AliasAnalysis
    state: State
    fault_recorder: FaultRecorder
    semaphores: SemaphoreTable
    memory: Memory
    taint_tracker: TaintTracker
    grid: Sequence[Index]
    sublane_count: int  # The number of rows in a tile of 32-bit words.
    core: int = 0
    core_count: int = 1  # The number of cores that run concurrently.
    values: dict[Value, RuntimeValue] = field(default_factory=dict)

    def run_block(self, block: Block, arguments: Sequence[RuntimeValue] = ()) -> list[RuntimeValue]:
        """Bind `arguments` to the arguments of `block`, run its operations, and return the values that it yields."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        with self.taint_tracker.enter_region():
            self.run_operations(block.operations)
            self.taint_tracker.check_sinks(block.yielded)
        return self.get_values(block.yielded)

    def run_operations(self, operations: Iterable[Operation]) -> None:
        """Run `operations` in order, and bind their results. The operands of an impure operation are taint sinks."""
        for operation in operations:
            handler = self.handlers[operation.name]
            operands = self.get_values(operation.operands)
            if handler.is_pure:
                self.taint_tracker.propagate_taint(operation, operands)
            else:
                self.taint_tracker.check_sinks(operation.operands)
            results = handler.apply(self, operation, *operands)
            self.values.update(zip(operation.results, results or (), strict=True))

    def get_values(self, values: Iterable[Value]) -> list[RuntimeValue]:
        """Return the run-time value that is bound to each SSA value."""
        return [self.values[value] for value in values]
