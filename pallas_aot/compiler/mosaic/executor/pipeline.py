"""The Pallas pipeline of one core: its local memory, and the block copies around each grid step.

As on a TPU, an input block is fetched only when its index changes, and an output block starts uninitialized.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.executor.faults import FaultKind
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter
from pallas_aot.compiler.mosaic.executor.memref import Allocation, View
from pallas_aot.compiler.mosaic.executor.operands import AccessMode, Operand
from pallas_aot.compiler.mosaic.executor.ops.prng import reset_generator
from pallas_aot.compiler.mosaic.executor.state import Index, fold_add, fold_or, to_index, to_index_array
from pallas_aot.compiler.mosaic.executor.storage_types import Array, make_uninitialized
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel, Operation, Value

_NO_BLOCK = -(2**31)  # The recorded position of a buffer that holds no block yet.


class Pipeline:
    """The block buffers and the scratch memory of one core."""

    def __init__(self, interpreter: Interpreter, kernel: MosaicKernel, operands: Sequence[Operand]) -> None:
        """Allocate the core's local memory, and bind the kernel's memref arguments in the interpreter."""
        self._interpreter = interpreter
        self._kernel = kernel
        self._windowed_operands = [
            operand for operand in operands if operand.access in (AccessMode.SLIDING, AccessMode.BUFFERED)
        ]
        self._write_backs: list[tuple[View, View]] = []
        reset_generator(interpreter)
        for operand in operands:
            base = operand.base
            if base.type.element.is_semaphore:
                self._allocate(base)
                if operand.initial_contents is not None:
                    interpreter.semaphores.set_counts(self._get_allocation(base), operand.initial_contents)
            elif operand.access is AccessMode.DIRECT:
                interpreter.values[base] = operand.array
            elif operand.access is AccessMode.COPY:
                self._allocate(base, operand.initial_contents)
            elif operand.access is AccessMode.BUFFERED:
                self._allocate(base)
                interpreter.state[self._get_position_key(operand)] = np.full(len(base.type.shape), _NO_BLOCK, np.int32)
        for base in kernel.memref_arguments[len(operands) :]:
            self._allocate(base)

    def begin_step(self, grid_indices: Sequence[Index]) -> None:
        """Bind the grid indices, and refill the buffer of each operand whose block index has changed."""
        interpreter = self._interpreter
        indices = list(map(to_index_array, grid_indices))
        interpreter.values.update(zip(self._kernel.body.arguments, indices))
        self._write_backs = []
        for operand in self._windowed_operands:
            block = self._locate_block(operand, indices)
            if operand.access is AccessMode.SLIDING:
                interpreter.values[operand.base] = block
                continue
            local_buffer = interpreter.values[operand.base]
            key = self._get_position_key(operand)
            position = jnp.array(block.offsets, np.int32)
            has_moved = (position != interpreter.state[key]).any()
            interpreter.state[key] = position
            if not operand.is_output or operand.window.reloads_output:
                new_contents = interpreter.memory.load_unchecked(block)
            else:
                new_contents = make_uninitialized(local_buffer.element, local_buffer.shape)
            interpreter.memory.store_unchecked(
                local_buffer, lax.select(has_moved, new_contents, interpreter.memory.load_unchecked(local_buffer))
            )
            if operand.is_output:
                self._write_backs.append((local_buffer, block))

    def end_step(self) -> None:
        """Write the output blocks back to their arrays.

        Doing so at every step gives the same array as doing so at a block's last step.
        """
        for local_buffer, block in self._write_backs:
            self._interpreter.memory.store_unchecked(block, self._interpreter.memory.load_unchecked(local_buffer))

    def _locate_block(self, operand: Operand, indices: Sequence[Array]) -> View:
        """Evaluate the index map of `operand`, check the result's bounds, and return a view of the selected block."""
        interpreter = self._interpreter
        window = operand.window
        sizes = operand.base.type.static_shape
        block_indices: list[Index] = [0] * len(sizes)
        if window.index_map:
            prefetched_refs = interpreter.get_values(self._kernel.memref_arguments[: self._kernel.prefetch_count])
            block_indices = list(map(to_index, interpreter.run_block(window.index_map, [*indices, *prefetched_refs])))
        faulting_op = make_operand_placeholder(self._kernel, operand)
        starts = []
        for axis, (index, size, extent) in enumerate(zip(block_indices, sizes, operand.array.shape, strict=True)):
            if window.padding:
                low, high = window.padding[axis]
                limit = low + extent + high
                start = fold_add(index, -low)
            else:
                limit = -(-extent // size)
                start = index * size

            def format_detail(index: int, limit: int, _: int, axis: int = axis) -> str:
                return (
                    f"The index map of {operand.label} returns {index} for dimension {axis}. "
                    f"Expected an index from 0 to {limit - 1}."
                )

            is_out_of_bounds = fold_or(index < 0, index >= limit)
            interpreter.fault_recorder.check(
                FaultKind.OUT_OF_BOUNDS, is_out_of_bounds, faulting_op, format_detail, index, limit
            )
            starts.append(start)
        return operand.array.slice(starts, sizes).drop_bounds()

    def _allocate(self, base: Value, contents: Array | None = None) -> None:
        interpreter = self._interpreter
        allocation = self._get_allocation(base)
        if not allocation.element.is_semaphore:
            interpreter.memory.allocate(
                allocation, contents, receives_dmas=base in interpreter.alias_analysis.dma_targets
            )
        interpreter.values[base] = View.from_allocation(allocation)

    def _get_allocation(self, base: Value) -> Allocation:
        return self._interpreter.alias_analysis.get_allocation(base, self._interpreter.core)

    def _get_position_key(self, operand: Operand) -> str:
        return f"position of {self._get_allocation(operand.base).key}"


def make_operand_placeholder(kernel: MosaicKernel, operand: Operand) -> Operation:
    """Return a placeholder operation that represents `operand` in a fault report.

    A payload has no source location for an operand, so the placeholder has the location of the operand's first use.
    """
    located_operations = [operation for operation in kernel.body.walk() if operation.frames]
    uses = [operation for operation in located_operations if operand.base in operation.operands] or located_operations
    return Operation(operand.label, (), (), {}, (), uses[0].frames if uses else ())
