"""The kinds of fault that the executor detects, and their recorder.

Without a log, the recorder only maintains the halt flag, which is true if a TPU would have halted. With a log, the
state also holds the first fault of each kind, and host callbacks append those faults and the printed lines to the log.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.executor.state import Index, Predicate, State, to_index_array
from pallas_aot.compiler.mosaic.executor.storage_types import Array
from pallas_aot.compiler.mosaic.ir.nodes import Operation


class FaultKind(enum.Enum):
    """A category of kernel error. The value is the phrase that reports use for it."""

    OUT_OF_BOUNDS = "an out-of-bounds access"
    DEADLOCK = "a deadlock in a semaphore wait"
    FAILED_CHECK = "a failed pl.debug_check"
    READ_BEFORE_DMA_WAIT = "a read of a buffer that a DMA is still writing"
    UNAWAITED_DMA = "a DMA that is never waited for"
    NONZERO_SEMAPHORE = "a nonzero semaphore at the end of its scope"
    UNWRITTEN_OUTPUT = "an unwritten output"

    @property
    def halts(self) -> bool:
        """Whether a TPU would halt or hang at this fault, which makes all later results meaningless."""
        return self in (FaultKind.OUT_OF_BOUNDS, FaultKind.DEADLOCK, FaultKind.FAILED_CHECK)


@dataclass(frozen=True)
class Fault:
    """An error that a kernel made at run time.

    Attributes:
        kind: The category of the error.
        kernel: The name of the kernel.
        operation: The name of the faulting operation, or the label of an operand such as "input 0".
        frames: The Python stack of the operation, innermost first. Empty if the payload has no locations.
        step: The grid indices, or None if the fault concerns the entire call.
        detail: A sentence with the values that caused the fault.
    """

    kind: FaultKind
    kernel: str
    operation: str
    frames: tuple[SourceLocation, ...]
    step: tuple[int, ...] | None
    detail: str


@dataclass(frozen=True)
class ExecutionLog:
    """The printed lines and the faults that host callbacks append while kernels run."""

    printed: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


_HALTED_KEY = "halted"
_TOKEN_KEY = "token"
_DETAIL_VALUE_COUNT = 3  # The maximum number of run-time values in the detail message of a fault.
_NO_SITE = -1  # In a fault record, the index of the faulting operation while no fault of that kind has occurred.
NO_STEP = -1  # The grid step of a fault that concerns the entire call.


@dataclass(frozen=True)
class _FaultSite:
    """An operation that can fault, and the formatter of its detail message."""

    operation: Operation
    # Formats `Fault.detail` from the run-time values that were recorded with the fault.
    format_detail: Callable[..., str]


@jax.jit
def _keep_first(record: Array, happened: Array, halted: Array, *fields: Array) -> Array:
    """Return `fields` as the new fault record if the fault happened, is the first of its kind and precedes any halt."""
    return jnp.where(happened & ~halted & (record[0] == _NO_SITE), jnp.stack(fields), record)


class FaultRecorder:
    """The emitter of the fault checks of one kernel call.

    For each kind of fault, the state holds an int32 record of the site index, the grid step and the detail values.
    """

    def __init__(self, state: State, kernel_name: str, log: ExecutionLog | None) -> None:
        self._state = state
        self._kernel_name = kernel_name
        self._log = log
        self._sites: list[_FaultSite] = []
        self.step: Index = 0  # The current grid point, as a row-major linear index.
        state[_HALTED_KEY] = np.False_
        if log:
            state[_TOKEN_KEY] = np.int32(0)
            state.update({kind.name: np.full(2 + _DETAIL_VALUE_COUNT, _NO_SITE, np.int32) for kind in FaultKind})

    @property
    def is_reporting(self) -> bool:
        """Whether faults and printed lines are logged, in addition to setting the halt flag."""
        return self._log is not None

    @property
    def halted(self) -> Array:
        """The halt flag: whether a TPU would have halted or hung by this point."""
        return self._state[_HALTED_KEY]

    def register_site(self, operation: Operation, format_detail: Callable[..., str]) -> int:
        """Register an operation that can fault, and return the index that identifies it at run time."""
        self._sites.append(_FaultSite(operation, format_detail))
        return len(self._sites) - 1

    def check(
        self,
        kind: FaultKind,
        has_occurred: Predicate,
        operation: Operation,
        format_detail: Callable[..., str],
        *detail_values: Index,
    ) -> None:
        """Record a fault of `operation` at the current grid step if `has_occurred` is true.

        `format_detail` formats the message on the host. It receives `detail_values`, padded with zeros to three values.
        """
        self.record_fault(kind, has_occurred, self.register_site(operation, format_detail), self.step, *detail_values)

    def record_fault(
        self, kind: FaultKind, has_occurred: Predicate, site: Index, step: Index, *detail_values: Index
    ) -> None:
        """Record a fault at the given site index and grid step if `has_occurred` is true, and update the halt flag."""
        if has_occurred is False:
            return
        if self.is_reporting:
            padding = [0] * (_DETAIL_VALUE_COUNT - len(detail_values))
            fields = map(to_index_array, (site, step, *detail_values, *padding))
            self._state[kind.name] = _keep_first(self._state[kind.name], has_occurred, self.halted, *fields)
        if kind.halts:
            self._state[_HALTED_KEY] = jnp.logical_or(self.halted, has_occurred)

    def print_line(self, format_line: Callable[..., str], *arrays: Array) -> None:
        """Emit a host callback that appends `format_line(*arrays)` to the log, unless the kernel has halted."""

        def append_to_log(log: ExecutionLog, halted: np.ndarray, *arrays: np.ndarray) -> None:
            if not halted:
                log.printed.append(format_line(*arrays))

        self._call_host(append_to_log, self.halted, *arrays)

    def report_faults(self, grid: Sequence[Index]) -> None:
        """Emit a host callback that appends the first fault of each kind to the log."""

        def append_to_log(log: ExecutionLog, *arrays: np.ndarray) -> None:
            sizes = [int(size) for size in arrays[len(FaultKind) :]]
            for kind, record in zip(FaultKind, arrays):
                site_index, step, *detail_values = record.tolist()
                if site_index != _NO_SITE:
                    site = self._sites[site_index]
                    operation = site.operation
                    detail = site.format_detail(*detail_values)
                    grid_indices = None if step == NO_STEP else _unravel_step(step, sizes)
                    log.faults.append(
                        Fault(kind, self._kernel_name, operation.name, operation.frames, grid_indices, detail)
                    )

        if self.is_reporting:
            self._call_host(append_to_log, *(self._state[kind.name] for kind in FaultKind), *map(to_index_array, grid))

    def _call_host(self, function: Callable[..., None], *arrays: Array) -> None:
        """Emit a host callback to `function(log, *arrays)`.

        A token that passes between callbacks keeps them in order.
        """

        def run_callback(_token: Array, *arrays: Array) -> np.int32:
            function(self._log, *map(np.asarray, arrays))
            return np.int32(0)

        if self.is_reporting:
            token = self._state[_TOKEN_KEY]
            self._state[_TOKEN_KEY] = io_callback(run_callback, jax.ShapeDtypeStruct((), np.int32), token, *arrays)


def _unravel_step(step: int, sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(step, sizes))) if sizes else ()
