"""Handlers for DMAs and semaphores.

A DMA copies its data when it starts, and its destination counts as in flight until the wait.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.alias_analysis import DMA_WAIT_OPS
from pallas_aot.compiler.mosaic.executor.faults import FaultKind
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry, RuntimeValue
from pallas_aot.compiler.mosaic.executor.memref import Bound, View
from pallas_aot.compiler.mosaic.executor.state import Index, Predicate, fold_or, to_index
from pallas_aot.compiler.mosaic.executor.storage_types import Array, make_uninitialized
from pallas_aot.compiler.mosaic.ir.nodes import Operation

HANDLERS = OpRegistry()
_LANE_COUNT = 128  # The number of columns in a tile.


def _run_on_core(
    interpreter: Interpreter, operation: Operation, core_operand: Sequence[Array], action: Callable[[int], None]
) -> None:
    """Call `action` for the core that the optional `core_operand` selects, or else for the current core."""
    if not core_operand:
        action(interpreter.core)
        return
    target_core = to_index(core_operand[0])
    core_count = interpreter.core_count

    def format_detail(core: int, *_: int) -> str:
        return f"The operation addresses core {core}. Expected a core index from 0 to {core_count - 1}."

    interpreter.fault_recorder.check(
        FaultKind.OUT_OF_BOUNDS,
        fold_or(target_core < 0, target_core >= core_count),
        operation,
        format_detail,
        target_core,
    )
    for core in range(core_count):
        interpreter.state.run_if(target_core == core, functools.partial(action, core))


@HANDLERS.register("tpu.sem_signal", attributes="operandSegmentSizes")
def _signal_semaphore(interpreter: Interpreter, operation: Operation, *operands: Array) -> None:
    [semaphore], [amount], _device, core, *_ = operation.split_operands(operands)
    interpreter.memory.check_bounds(operation, semaphore.iter_bounds())
    _run_on_core(
        interpreter,
        operation,
        core,
        lambda core: interpreter.semaphores.signal(operation, semaphore.to_core(core), amount),
    )


@HANDLERS.register("tpu.sem_wait")
def _wait_for_semaphore(interpreter: Interpreter, operation: Operation, semaphore: View, amount: Array) -> None:
    interpreter.memory.check_bounds(operation, semaphore.iter_bounds())
    interpreter.semaphores.wait(operation, semaphore, amount)


@HANDLERS.register("tpu.sem_read")
def _read_semaphore(interpreter: Interpreter, operation: Operation, semaphore: View) -> list[Array]:
    interpreter.memory.check_bounds(operation, semaphore.iter_bounds())
    return [interpreter.semaphores.get_count(semaphore)]


def compute_byte_size(view: View) -> Index:
    """Return the size of `view` in bytes, which is dynamic if its shape is."""
    bits = view.element.bits * math.prod(size for size in view.shape if isinstance(size, int))
    return math.prod((size for size in view.shape if not isinstance(size, int)), start=-(-bits // 8))


def _get_signal_amount(semaphore: View, view: View) -> Index:
    """Return the amount that a DMA of `view` adds to `semaphore`: bytes for a DMA semaphore, and otherwise 1."""
    return compute_byte_size(view) if semaphore.element.kind == "dma_semaphore" else 1


def _iter_padded_bounds(view: View, sublane_count: int) -> Iterator[Bound]:
    """Yield the bounds of a DMA operand, allowing a slice of dynamic size to reach into the padding of the last tile.

    An array is stored in complete tiles, and `emit_pipeline` rounds the size of a ragged last block up to the tile
    size.
    """
    *outer_slices, last_slice = view.slices
    for view_slice in outer_slices:
        yield from view_slice.bounds
    rank = len(last_slice.base_shape)
    rows_per_tile = sublane_count * max(32 // view.element.bits, 1)
    tile_sizes = {rank - 1: _LANE_COUNT, rank - 2: rows_per_tile} if rank > 1 else {0: rows_per_tile * _LANE_COUNT}
    for bound in last_slice.bounds:
        reaches_edge = isinstance(bound.extent, int) and not isinstance(bound.size, int)
        if reaches_edge and bound.axis in tile_sizes and bound.extent == last_slice.base_shape[bound.axis]:
            yield dataclasses.replace(bound, padding=-bound.extent % tile_sizes[bound.axis])
        else:
            yield bound


def _get_unpadded_shape(view: View) -> list[Index]:
    """Return the shape of `view`, with each dynamic size clipped to the end of its array."""
    shape = []
    for axis, size in enumerate(view.shape):
        if not isinstance(size, int):
            for bound in view.get_dimension_bounds(axis):
                size = jnp.minimum(size, bound.extent - bound.start)
        shape.append(size)
    return shape


def _apply_in_chunks(
    interpreter: Interpreter, views: Sequence[View], shape: Sequence[Index], action: Callable[..., None]
) -> None:
    """Split the leading `shape` elements of `views` into chunks of static size, and call `action` on each chunk."""
    dynamic_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if not dynamic_axes:
        action(*(view.slice([0] * len(shape), shape) for view in views))
        return
    axis = dynamic_axes[0]

    def apply_to_chunk(chunk_size: int, offset: Index, chunk_index: Index) -> None:
        chunks = [view.slice_dimension(axis, offset + chunk_index * chunk_size, chunk_size) for view in views]
        _apply_in_chunks(interpreter, chunks, [*shape[:axis], chunk_size, *shape[axis + 1 :]], action)

    # A loop over single rows is fast enough, but a loop over single columns is not, so the last axis is first covered
    # in chunks of `_LANE_COUNT` columns.
    covered_size: Index = 0
    if axis == len(shape) - 1:
        interpreter.state.fori_loop(shape[axis] // _LANE_COUNT, functools.partial(apply_to_chunk, _LANE_COUNT, 0))
        covered_size = shape[axis] // _LANE_COUNT * _LANE_COUNT
    interpreter.state.fori_loop(shape[axis] - covered_size, functools.partial(apply_to_chunk, 1, covered_size))


def _clear_sizes_if_halted(interpreter: Interpreter, shape: Sequence[Index]) -> list[Index]:
    """Replace the dynamic sizes with 0 after a halt, because an out-of-bounds size could cause a very long loop."""
    return [size if isinstance(size, int) else jnp.where(interpreter.fault_recorder.halted, 0, size) for size in shape]


def _copy_data(interpreter: Interpreter, operation: Operation, source: View, target: View, semaphore: View) -> None:
    """Copy `source` to `target`, and signal `semaphore`. Elements that come from tile padding are uninitialized."""
    memory = interpreter.memory

    def fill_uninitialized(target: View) -> None:
        memory.store_unchecked(target, make_uninitialized(target.element, target.shape))

    def copy_chunk(source: View, target: View) -> None:
        memory.check_no_pending_dma(operation, source)
        memory.store_unchecked(target, memory.load_unchecked(source))
        memory.mark_dma_pending(target, semaphore)
        memory.mark_written(target.allocation)

    source_shape, target_shape = (
        _clear_sizes_if_halted(interpreter, _get_unpadded_shape(view)) for view in (source, target)
    )
    if any(bound.padding for bound in _iter_padded_bounds(source, interpreter.sublane_count)):
        _apply_in_chunks(interpreter, [target], target_shape, fill_uninitialized)
    shape = [
        min(sizes) if all(isinstance(size, int) for size in sizes) else jnp.minimum(*sizes)
        for sizes in zip(source_shape, target_shape)
    ]
    _apply_in_chunks(interpreter, [source, target], shape, copy_chunk)
    interpreter.semaphores.signal(operation, semaphore, _get_signal_amount(semaphore, target))


@HANDLERS.register("tpu.enqueue_dma", attributes="operandSegmentSizes priority strict_ordering")
def _start_dma(interpreter: Interpreter, operation: Operation, *operands: Array) -> None:
    [source], send_semaphores, [target], receive_semaphores, _device, core, *_ = operation.split_operands(operands)
    if not receive_semaphores:
        raise make_unsupported_error(operation, "the executor does not support a DMA without a semaphore")
    if source.element != target.element or len(source.shape) != len(target.shape):
        raise make_unsupported_error(
            operation,
            f"the source is {source.element.name} of rank {len(source.shape)} "
            f"and the destination is {target.element.name} of rank {len(target.shape)}, "
            "but the executor requires equal element types and ranks",
        )
    is_empty: Predicate = functools.reduce(fold_or, (size == 0 for size in target.shape), False)
    is_accessed = not is_empty if isinstance(is_empty, bool) else ~is_empty
    for view in source, target:
        interpreter.memory.check_bounds(operation, _iter_padded_bounds(view, interpreter.sublane_count), is_accessed)
    for semaphore in *send_semaphores, *receive_semaphores:
        interpreter.memory.check_bounds(operation, semaphore.iter_bounds())
    _run_on_core(
        interpreter,
        operation,
        core,
        lambda core: _copy_data(
            interpreter, operation, source, target.to_core(core), receive_semaphores[0].to_core(core)
        ),
    )
    for semaphore in send_semaphores:
        interpreter.semaphores.signal(operation, semaphore, _get_signal_amount(semaphore, source))


def get_dma_wait_operands(operation: Operation, operands: Sequence[RuntimeValue]) -> tuple[View, View]:
    """Return the semaphore of a DMA wait, and the view whose size the wait subtracts from it."""
    if operation.name == "tpu.wait_dma2":
        return operands[0], operands[2]
    source, send_semaphores, target, receive_semaphores, *_ = operation.split_operands(operands)
    if operation.attributes["wait_target"]:
        semaphores = receive_semaphores
        [view] = target
    else:
        semaphores = send_semaphores
        [view] = source
    if not semaphores:
        raise make_unsupported_error(operation, "the executor does not support a DMA wait without a semaphore")
    return semaphores[0], view


@HANDLERS.register(*DMA_WAIT_OPS, attributes="operandSegmentSizes priority strict_ordering wait_target")
def _wait_for_dma(interpreter: Interpreter, operation: Operation, *operands: RuntimeValue) -> None:
    """Wait for the byte size of the destination view.

    Only the size matters to a TPU, so the view may be out of bounds, or one that no DMA wrote.
    """
    semaphore, target = get_dma_wait_operands(operation, operands)
    interpreter.memory.check_bounds(operation, semaphore.iter_bounds())
    if interpreter.fault_recorder.is_reporting:
        shape = _get_unpadded_shape(target)
        _apply_in_chunks(
            interpreter, [target], shape, lambda chunk: interpreter.memory.mark_dma_complete(chunk, semaphore)
        )
    interpreter.semaphores.wait(operation, semaphore, compute_byte_size(target))
