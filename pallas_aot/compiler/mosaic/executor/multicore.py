"""Cooperative scheduling of cores that signal each other.

The kernel body is split into basic blocks at its waits, and the cores run one block each in round-robin order. A branch
or loop that contains a wait or an allocation is lowered to jumps between blocks. Other control flow stays structured.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from pallas_aot.compiler.mosaic.executor.alias_analysis import ALLOCATION_OPS, DMA_WAIT_OPS, VIEW_OPS
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter
from pallas_aot.compiler.mosaic.executor.ops.control_flow import select_region
from pallas_aot.compiler.mosaic.executor.ops.dma import compute_byte_size, get_dma_wait_operands
from pallas_aot.compiler.mosaic.executor.storage_types import Array, get_storage_dtype
from pallas_aot.compiler.mosaic.ir.nodes import ELEMENT_TYPES, Block, Operation, Type, Value

_WAIT_OPS = ("tpu.sem_wait", *DMA_WAIT_OPS)
_SIGNED_LESS_THAN = 2  # The `slt` predicate of `arith.cmpi`.


@dataclass(eq=False)
class BasicBlock:
    """A sequence of operations that a core runs without yielding to another core.

    Attributes:
        operations: The operations, in order.
        moves: The assignments that follow the operations, as the source value by destination value.
        branch: The operation whose selector picks the successor, as it would pick a region. None for an unconditional
            jump.
        successors: The blocks that can run next.
    """

    operations: list[Operation] = field(default_factory=list)
    moves: dict[Value, Value] = field(default_factory=dict)
    branch: Operation | None = None
    successors: list["BasicBlock"] = field(default_factory=list)

    def get_live_in_values(self) -> list[Value]:
        """Return the values that the block uses and that its top-level operations do not define."""
        used_values = [value for operation in self.operations for value in _iter_used_values(operation)]
        used_values += [*self.moves.values(), *(self.branch.operands if self.branch else ())]
        defined_values = {result for operation in self.operations for result in operation.results}
        return [value for value in used_values if value not in defined_values]


class ControlFlowGraph:
    """The basic blocks of a kernel body.

    The first block is the entry, and the last block is the exit, which is empty. A wait is always the last operation of
    its block.
    """

    def __init__(self, body: Block) -> None:
        self.blocks = [BasicBlock()]
        # Allocations are hoisted to the start, because another core may access them at any time.
        self.allocations: list[Operation] = []
        self._rematerializable_ops: dict[Value, Operation] = {}
        self._add_operations(body.operations)
        self._jump_to(BasicBlock())
        definitions = {value for block in self.blocks for value in block.moves}
        definitions.update(
            value for block in self.blocks for operation in block.operations for value in operation.results
        )
        # Registers are the values that one basic block defines and another uses.
        self.registers = list(
            dict.fromkeys(
                live_value
                for block in self.blocks
                for live_value in block.get_live_in_values()
                if live_value in definitions
            )
        )

    def _add_operations(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            if operation.name in ALLOCATION_OPS:
                self.allocations.append(operation)
            elif operation.name in (*VIEW_OPS, "arith.constant"):
                self._rematerializable_ops[operation.results[0]] = operation
            elif operation.name in _WAIT_OPS:
                self._jump_to(BasicBlock())
                self._append_operation(operation)
                self._jump_to(BasicBlock())
            elif not any(inner.name in (*_WAIT_OPS, *ALLOCATION_OPS) for inner in operation.walk()):
                self._append_operation(operation)
            elif operation.name == "scf.for":
                self._add_for(operation)
            elif operation.name == "scf.while":
                self._add_while(operation)
            elif operation.name == "tpu.region":
                self._add_operations(operation.regions[0].operations)
                self._jump_to(BasicBlock(), zip(operation.results, operation.regions[0].yielded))
            else:
                self._add_branch(operation)

    def _add_branch(self, operation: Operation) -> None:
        arms = [BasicBlock() for _ in operation.regions]
        exit_block = BasicBlock()
        self._terminate_block(arms, branch=operation)
        for arm, region in zip(arms, operation.regions):
            self.blocks.append(arm)
            self._add_operations(region.operations)
            self._terminate_block([exit_block], zip(operation.results, region.yielded))
        self.blocks.append(exit_block)

    def _add_for(self, operation: Operation) -> None:
        lower, upper, step, *initial_values = operation.operands
        [body] = operation.regions
        index, *loop_values = body.arguments
        should_continue = Value(Type(ELEMENT_TYPES["i1"]))
        next_index = Value(index.type)
        header_block = BasicBlock()
        self._jump_to(header_block, zip(body.arguments, [lower, *initial_values]))
        self._append_operation(
            Operation("arith.cmpi", (index, upper), (should_continue,), {"predicate": _SIGNED_LESS_THAN}, (), ())
        )
        exit_block = self._enter_loop_body(should_continue, zip(operation.results, loop_values))
        self._add_operations([*body.operations, Operation("arith.addi", (index, step), (next_index,), {}, (), ())])
        self._terminate_block([header_block], zip(body.arguments, [next_index, *body.yielded]))
        self.blocks.append(exit_block)

    def _add_while(self, operation: Operation) -> None:
        before, after = operation.regions
        header_block = BasicBlock()
        should_continue, *forwarded_values = before.yielded
        self._jump_to(header_block, zip(before.arguments, operation.operands))
        self._add_operations(before.operations)
        exit_block = self._enter_loop_body(
            should_continue, [*zip(after.arguments, forwarded_values), *zip(operation.results, forwarded_values)]
        )
        self._add_operations(after.operations)
        self._terminate_block([header_block], zip(before.arguments, after.yielded))
        self.blocks.append(exit_block)

    def _enter_loop_body(self, condition: Value, moves: Iterable[tuple[Value, Value]]) -> BasicBlock:
        """Start a loop body that runs if `condition` is true, and return the block that follows the loop."""
        body_block = BasicBlock()
        exit_block = BasicBlock()
        self._terminate_block([body_block, exit_block], moves, Operation("scf.if", (condition,), (), {}, (), ()))
        self.blocks.append(body_block)
        return exit_block

    def _jump_to(self, block: BasicBlock, moves: Iterable[tuple[Value, Value]] = ()) -> None:
        """End the current block with an unconditional jump to `block`, which becomes the current block."""
        self._terminate_block([block], moves)
        self.blocks.append(block)

    def _terminate_block(
        self, successors: list[BasicBlock], moves: Iterable[tuple[Value, Value]] = (), branch: Operation | None = None
    ) -> None:
        """Set the successors, the moves and the branch of the current block."""
        current_block = self.blocks[-1]
        current_block.successors = successors
        current_block.moves = dict(moves)
        current_block.branch = branch
        self._rematerialize([*current_block.moves.values(), *(branch.operands if branch else ())])

    def _append_operation(self, operation: Operation) -> None:
        self._rematerialize(_iter_used_values(operation))
        self.blocks[-1].operations.append(operation)

    def _rematerialize(self, values: Iterable[Value]) -> None:
        """Recompute the memref views and constants among `values`, which are not passed between basic blocks."""
        for value in values:
            if (
                value in self._rematerializable_ops
                and self._rematerializable_ops[value] not in self.blocks[-1].operations
            ):
                self._append_operation(self._rematerializable_ops[value])


def _iter_used_values(outer: Operation) -> Iterator[Value]:
    for operation in outer.walk():
        yield from operation.operands
        for region in operation.regions:
            yield from region.yielded


def run_cores_concurrently(interpreters: Sequence[Interpreter], body: Block) -> None:
    """Run `body` on every core in round-robin order, until all cores have finished or one has halted.

    The arguments of `body` must already be bound in each interpreter.
    """
    graph = ControlFlowGraph(body)
    state = interpreters[0].state
    fault_recorder = interpreters[0].fault_recorder
    exit_index = len(graph.blocks) - 1
    for interpreter in interpreters:
        interpreter.run_operations(graph.allocations)
        for value, key in _get_register_keys(interpreter, graph).items():
            state[key] = jnp.zeros(value.type.static_shape, get_storage_dtype(value.type.element))

    def is_running(_is_deadlocked: Array, *program_counters: Array) -> Array:
        return (jnp.stack(program_counters) != exit_index).any() & ~fault_recorder.halted

    def run_round(is_deadlocked: Array, *program_counters: Array) -> list[Array]:
        """Run one basic block on each core.

        After a round in which no core advanced, the waits run even if they are unsatisfied, which records the deadlock.
        """
        next_counters = []
        for interpreter, program_counter in zip(interpreters, program_counters):
            fault_recorder.step = interpreter.core
            branches = [
                functools.partial(_run_basic_block, interpreter, graph, block, is_deadlocked) for block in graph.blocks
            ]
            next_counters += state.switch(program_counter, branches)
        return [(jnp.stack(next_counters) == jnp.stack(program_counters)).all(), *next_counters]

    state.while_loop(is_running, run_round, [np.False_, *[np.int32(0)] * len(interpreters)])


def _get_register_keys(interpreter: Interpreter, graph: ControlFlowGraph) -> dict[Value, str]:
    """Return the key in `State` of each value that is live across basic blocks, for one core."""
    return {value: f"register {index} of core {interpreter.core}" for index, value in enumerate(graph.registers)}


def _run_basic_block(
    interpreter: Interpreter, graph: ControlFlowGraph, block: BasicBlock, is_deadlocked: Array
) -> list[Array]:
    """Run `block` unless it is blocked on a wait, and return the core's next program counter."""
    with interpreter.taint_tracker.enter_region():
        return [_advance_core(interpreter, graph, block, is_deadlocked)]


def _advance_core(interpreter: Interpreter, graph: ControlFlowGraph, block: BasicBlock, is_deadlocked: Array) -> Array:
    """Run `block`, store the registers that it defines, and return the index of the next block.

    If the block ends in an unsatisfied wait and `is_deadlocked` is false, return the index of the same block.
    """
    state = interpreter.state
    registers = _get_register_keys(interpreter, graph)
    current_index = np.int32(graph.blocks.index(block))
    successors = np.array(
        [graph.blocks.index(successor) for successor in block.successors] or [current_index], np.int32
    )
    interpreter.values.update(
        {value: state[registers[value]] for value in block.get_live_in_values() if value in registers}
    )
    if block.operations and block.operations[-1].name in _WAIT_OPS:
        *setup_operations, wait = block.operations
        interpreter.run_operations(setup_operations)
        operands = interpreter.get_values(wait.operands)
        if wait.name == "tpu.sem_wait":
            semaphore, amount = operands
        else:
            semaphore, view = get_dma_wait_operands(wait, operands)
            amount = compute_byte_size(view)
        is_ready = is_deadlocked | (interpreter.semaphores.get_count(semaphore) >= amount)
        state.run_if(is_ready, lambda: interpreter.run_operations([wait]))
        return jnp.where(is_ready, successors[0], current_index)
    interpreter.run_operations(block.operations)
    definitions = {result: result for operation in block.operations for result in operation.results} | block.moves
    sources = {registers[value]: source for value, source in definitions.items() if value in registers}
    interpreter.taint_tracker.check_sinks(sources.values())
    state.update(zip(sources, interpreter.get_values(sources.values())))
    if block.branch is None:
        return successors[0]
    interpreter.taint_tracker.check_sinks(block.branch.operands)
    successor_index = select_region(block.branch, *interpreter.get_values(block.branch.operands))
    return jnp.asarray(successors)[successor_index.astype(np.int32)]
