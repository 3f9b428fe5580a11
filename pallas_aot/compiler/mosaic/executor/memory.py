"""The memory model: the contents of allocations, and the checks on accesses to them.

When faults are reported, each allocation that DMAs write has a shadow array of the same shape. The shadow holds the tag
of the last DMA that wrote each element, which detects a read before the wait for that DMA.
"""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.executor.faults import FaultKind, FaultRecorder
from pallas_aot.compiler.mosaic.executor.memref import Allocation, Bound, View
from pallas_aot.compiler.mosaic.executor.semaphores import SemaphoreTable
from pallas_aot.compiler.mosaic.executor.state import Predicate, State, fold_and
from pallas_aot.compiler.mosaic.executor.storage_types import Array, make_uninitialized
from pallas_aot.compiler.mosaic.ir.nodes import ElementType, Operation


class Memory:
    """The allocations of one kernel call, whose contents are stored in `State`."""

    def __init__(self, state: State, fault_recorder: FaultRecorder, semaphores: SemaphoreTable) -> None:
        self._state = state
        self._fault_recorder = fault_recorder
        self._semaphores = semaphores

    def allocate(
        self,
        allocation: Allocation,
        contents: Array | None = None,
        *,
        receives_dmas: bool,
        layout: tuple[int, ...] | None = None,
    ) -> View:
        """Allocate `allocation` with `contents`, or uninitialized, and return a view of all of it.

        `receives_dmas` adds a shadow array if faults are reported. `layout` is the storage shape, if it differs from
        the shape of `allocation`.
        """
        shape = layout or allocation.shape
        self._state[allocation.key] = (
            make_uninitialized(allocation.element, shape) if contents is None else contents.reshape(shape)
        )
        if receives_dmas and self._fault_recorder.is_reporting:
            self._state[_get_shadow_key(allocation)] = jnp.zeros(shape, np.int32)
        return View.from_allocation(allocation)

    def free(self, allocation: Allocation) -> None:
        """Remove an allocation and its shadow array from the state."""
        del self._state[allocation.key]
        self._state.pop(_get_shadow_key(allocation), None)

    def load_unchecked(self, view: View) -> Array:
        """Read `view` without fault checks. An out-of-bounds offset is clamped."""
        if not view.fits:
            return make_uninitialized(view.element, view.shape)
        return view.read(self._state[view.allocation.key])

    def store_unchecked(self, view: View, contents: Array) -> None:
        """Write `contents` to `view` without fault checks. An out-of-bounds offset is clamped."""
        if view.fits:
            self._state[view.allocation.key] = view.write(self._state[view.allocation.key], contents)

    def check_bounds(self, operation: Operation, bounds: Iterable[Bound], is_accessed: Predicate = True) -> None:
        """Record an out-of-bounds fault for each of `bounds` that is exceeded, if `is_accessed` is true."""
        for bound in bounds:

            def format_detail(start: int, size: int, extent: int, axis: int = bound.axis) -> str:
                return f"The range [{start}:{start + size}] does not fit in dimension {axis}, whose size is {extent}."

            is_exceeded = fold_and(bound.is_exceeded, is_accessed)
            detail_values = bound.start, bound.size, bound.extent
            self._fault_recorder.check(FaultKind.OUT_OF_BOUNDS, is_exceeded, operation, format_detail, *detail_values)

    def check_no_pending_dma(self, operation: Operation, view: View, mask: Array | None = None) -> None:
        """Record a fault if `view` has elements, among those in `mask`, whose DMA has not been waited for."""
        if self._has_shadow(view):
            is_pending = self._semaphores.is_pending(
                view.read(self._state[_get_shadow_key(view.allocation)], _bitcast_tags)
            )
            count = jnp.sum(is_pending if mask is None else is_pending & mask, dtype=np.int32)

            def format_detail(count: int, *_: int) -> str:
                return f"The read includes {count:,} elements of a pending DMA. Wait for the DMA before reading."

            self._fault_recorder.check(FaultKind.READ_BEFORE_DMA_WAIT, count > 0, operation, format_detail, count)

    def mark_dma_pending(self, view: View, semaphore: View) -> None:
        """Tag the elements of `view` as the destination of a DMA that is in flight on `semaphore`."""
        if self._has_shadow(view):
            tags = lax.broadcast(self._semaphores.get_tag(semaphore), view.shape)
            self._state[_get_shadow_key(view.allocation)] = view.write(
                self._state[_get_shadow_key(view.allocation)], tags, _bitcast_tags
            )

    def mark_dma_complete(self, view: View, semaphore: View) -> None:
        """Clear the tags that DMAs on `semaphore` have set in `view`.

        A wait completes the DMA to the destination that it names, even if its semaphore still counts other DMAs.
        """
        if self._has_shadow(view):
            shadow = self._state[_get_shadow_key(view.allocation)]
            tags = view.read(shadow, _bitcast_tags)
            tags = jnp.where(tags == self._semaphores.get_tag(semaphore), 0, tags)
            self._state[_get_shadow_key(view.allocation)] = view.write(shadow, tags, _bitcast_tags)

    def track_writes(self, allocation: Allocation) -> None:
        """Start tracking whether any core writes to `allocation`."""
        self._state[_get_written_key(allocation)] = np.False_

    def mark_written(self, allocation: Allocation, written: Predicate = True) -> None:
        """Record a write to `allocation` if `written` is true. Does nothing unless `track_writes` was called."""
        if _get_written_key(allocation) in self._state:
            self._state[_get_written_key(allocation)] = jnp.logical_or(
                self._state[_get_written_key(allocation)], written
            )

    def is_written(self, allocation: Allocation) -> Array:
        """Return whether `allocation` has been written since the call of `track_writes`."""
        return self._state[_get_written_key(allocation)]

    def _has_shadow(self, view: View) -> bool:
        return _get_shadow_key(view.allocation) in self._state and view.fits


def _get_shadow_key(allocation: Allocation) -> str:
    return f"tags of {allocation.key}"


def _get_written_key(allocation: Allocation) -> str:
    return f"writes to {allocation.name}"


def _bitcast_tags(tags: Array, source_type: ElementType, target_type: ElementType) -> Array:
    """Convert DMA tags to the shape of a bitcast view. Rows that are packed into one word share one tag."""
    if source_type.bits == target_type.bits:
        return tags
    if source_type.bits > target_type.bits:
        return jnp.repeat(tags, source_type.bits // target_type.bits, axis=-2)
    return tags.reshape(*tags.shape[:-2], -1, target_type.bits // source_type.bits, tags.shape[-1]).max(-2)
