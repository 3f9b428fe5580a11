"""The semaphore model. Each semaphore is one cell of a table that all cores share.

A DMA copies its data when it starts, and adds its size in bytes to its semaphore. A wait subtracts that amount.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.executor.faults import FaultKind, FaultRecorder
from pallas_aot.compiler.mosaic.executor.memref import Allocation, View
from pallas_aot.compiler.mosaic.executor.state import Index, State, fold_add, to_index_array
from pallas_aot.compiler.mosaic.executor.storage_types import Array
from pallas_aot.compiler.mosaic.ir.nodes import Operation

_COUNTS_KEY = "semaphore counts"
# The `State` keys of three arrays that exist only when faults are reported. For each semaphore, they hold the operation
# index and the grid step of its last signal, and the tag (an id) of the DMAs that it has counted since it was last 0.
_SITES_KEY = "semaphore sites"
_STEPS_KEY = "semaphore steps"
_TAGS_KEY = "semaphore tags"


class SemaphoreTable:
    """The counts of all semaphores of one kernel call, flattened into one array in `State`."""

    def __init__(self, state: State, fault_recorder: FaultRecorder, allocations: Sequence[Allocation]) -> None:
        self._state = state
        self._fault_recorder = fault_recorder
        self._offsets: dict[str, int] = {}
        self._cell_count = 0
        for allocation in allocations:
            self._offsets[allocation.key] = self._cell_count
            self._cell_count += math.prod(allocation.shape)
        if allocations:
            state[_COUNTS_KEY] = np.zeros(self._cell_count, np.int32)
        if allocations and fault_recorder.is_reporting:
            state[_SITES_KEY] = state[_STEPS_KEY] = state[_COUNTS_KEY]
            state[_TAGS_KEY] = np.arange(self._cell_count, 2 * self._cell_count, dtype=np.int32)

    def get_count(self, semaphore: View) -> Array:
        """Return the current count of one semaphore."""
        return self._read_cell(_COUNTS_KEY, self._get_cell_index(semaphore))

    def signal(self, operation: Operation, semaphore: View, amount: Index) -> None:
        """Add `amount` to `semaphore`. If faults are reported, record `operation` as its last signal."""
        cell = self._get_cell_index(semaphore)
        self._write_cell(_COUNTS_KEY, cell, self._read_cell(_COUNTS_KEY, cell) + amount)
        if self._fault_recorder.is_reporting:
            unit = " bytes" if semaphore.element.kind == "dma_semaphore" else ""
            site = self._fault_recorder.register_site(
                operation, lambda final_count, *_: f"The final semaphore count is {final_count:,}{unit}. Expected 0."
            )
            self._write_cell(_SITES_KEY, cell, site)
            self._write_cell(_STEPS_KEY, cell, self._fault_recorder.step)

    def wait(self, operation: Operation, semaphore: View, amount: Index) -> None:
        """Subtract `amount` from `semaphore`, and record a deadlock if its count is less than `amount`."""
        cell = self._get_cell_index(semaphore)
        count = self._read_cell(_COUNTS_KEY, cell)
        unit = " bytes" if semaphore.element.kind == "dma_semaphore" else ""

        def format_detail(amount: int, count: int, _: int) -> str:
            return f"The wait requires {amount:,}{unit}, but the semaphore count is {count:,} and no signal follows."

        self._fault_recorder.check(FaultKind.DEADLOCK, count < amount, operation, format_detail, amount, count)
        self._write_cell(_COUNTS_KEY, cell, count - amount)
        if self._fault_recorder.is_reporting:
            self._write_cell(
                _TAGS_KEY, cell, self._read_cell(_TAGS_KEY, cell) + jnp.where(count == amount, self._cell_count, 0)
            )

    def get_tag(self, semaphore: View) -> Array:
        """Return the tag for a DMA on `semaphore`.

        The tag is a positive number that is pending until a wait brings the count to 0.
        """
        return self._read_cell(_TAGS_KEY, self._get_cell_index(semaphore))

    def is_pending(self, tags: Array) -> Array:
        """Return whether each of the DMA ids `tags` is in flight: no wait has brought its semaphore to 0 yet."""
        return (tags[..., None] == self._state[_TAGS_KEY]).any(-1)

    def check_zero(self, allocation: Allocation) -> None:
        """Record a fault if a semaphore in `allocation` is nonzero. The fault is located at its last signal."""
        if self._fault_recorder.is_reporting and 0 not in allocation.shape:
            cell = self._offsets[allocation.key] + jnp.argmax(self.get_counts(allocation).ravel() != 0).astype(np.int32)
            kind = (
                FaultKind.UNAWAITED_DMA if allocation.element.kind == "dma_semaphore" else FaultKind.NONZERO_SEMAPHORE
            )
            count, site, step = (
                self._read_cell(table_key, cell) for table_key in (_COUNTS_KEY, _SITES_KEY, _STEPS_KEY)
            )
            self._fault_recorder.record_fault(kind, count != 0, site, step, count)

    def get_counts(self, allocation: Allocation) -> Array:
        """Return the counts of the semaphores in `allocation`, in its shape."""
        offset = self._offsets[allocation.key]
        return self._state[_COUNTS_KEY][offset : offset + math.prod(allocation.shape)].reshape(allocation.shape)

    def set_counts(self, allocation: Allocation, counts: Array) -> None:
        """Overwrite the counts of the semaphores in `allocation`."""
        offset = np.int32(self._offsets[allocation.key])
        self._state[_COUNTS_KEY] = lax.dynamic_update_slice(self._state[_COUNTS_KEY], counts.ravel(), [offset])

    def _get_cell_index(self, semaphore: View) -> Index:
        [view_slice] = semaphore.slices
        offset: Index = 0
        for start, size in zip(view_slice.starts, view_slice.base_shape):
            offset = fold_add(offset * size, start)
        return fold_add(self._offsets[semaphore.allocation.key], offset)

    def _read_cell(self, table_key: str, cell: Index) -> Array:
        cells = lax.dynamic_slice(self._state[table_key], [to_index_array(cell)], [1], allow_negative_indices=False)
        return cells.reshape(())

    def _write_cell(self, table_key: str, cell: Index, value: Index) -> None:
        self._state[table_key] = lax.dynamic_update_slice(
            self._state[table_key],
            lax.reshape(to_index_array(value), [1]),
            [to_index_array(cell)],
            allow_negative_indices=False,
        )
