"""The translation of one Mosaic kernel call into JAX operations."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.alias_analysis import analyze_aliases
from pallas_aot.compiler.mosaic.executor.faults import NO_STEP, ExecutionLog, FaultKind, FaultRecorder
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter
from pallas_aot.compiler.mosaic.executor.memory import Memory
from pallas_aot.compiler.mosaic.executor.memref import Allocation
from pallas_aot.compiler.mosaic.executor.multicore import run_cores_concurrently
from pallas_aot.compiler.mosaic.executor.operands import AccessMode, Operand, allocate_operands
from pallas_aot.compiler.mosaic.executor.ops import HANDLERS, check_supported
from pallas_aot.compiler.mosaic.executor.pipeline import Pipeline, make_operand_placeholder
from pallas_aot.compiler.mosaic.executor.semaphores import SemaphoreTable
from pallas_aot.compiler.mosaic.executor.state import Index, State, fold_add, to_index_array
from pallas_aot.compiler.mosaic.executor.storage_types import Array, to_array
from pallas_aot.compiler.mosaic.executor.taint import TaintTracker
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel, Operation
from pallas_aot.payloads.targets import DeviceGeometry


def call_kernel(
    kernel: MosaicKernel,
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
    *,
    geometry: DeviceGeometry,
    log: ExecutionLog | None = None,
) -> tuple[list[Array], Array]:
    """Emit the JAX operations of one kernel call, and return its outputs and the halt flag.

    If the halt flag is true, a TPU would have halted or hung, and the outputs are meaningless.

    Args:
        kernel: The decoded payload.
        operands: The dynamic grid sizes, followed by the inputs.
        results: The shape and dtype of each output.
        aliases: The index of the aliased operand, by output index.
        geometry: The core count and the sublane count of the target chip.
        log: If given, the translation includes host callbacks that append faults and printed lines to it.
    """
    check_supported(kernel)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _KernelCall(kernel, operands, results, aliases, geometry, log).run()


class _KernelCall:
    """The state of the translation of one kernel call."""

    def __init__(
        self,
        kernel: MosaicKernel,
        operands: Sequence[Array],
        results: Sequence[jax.ShapeDtypeStruct],
        aliases: Mapping[int, int],
        geometry: DeviceGeometry,
        log: ExecutionLog | None,
    ) -> None:
        self._kernel = kernel
        self._results = results
        self._alias_analysis = analyze_aliases(kernel)
        remaining_operands = iter(operands)
        self._grid = [
            jnp.maximum(next(remaining_operands).reshape(()), 0) if size is None else size for size in kernel.grid
        ]
        cross_core_op = self._alias_analysis.cross_core_op
        if cross_core_op:
            self._split_dimension, self._core_count = _split_grid_for_concurrent_cores(kernel, cross_core_op)
        else:
            self._split_dimension, self._core_count = _split_grid(kernel, geometry.core_count)
        self._sublane_count = geometry.sublane_count
        self._concurrent_core_count = self._core_count if cross_core_op else 1
        self._state = State()
        self._fault_recorder = FaultRecorder(self._state, kernel.name, log)
        bases = [base for base in self._alias_analysis.names if base.type.element.is_semaphore]
        allocations = (
            self._alias_analysis.get_allocation(base, core)
            for core in range(self._concurrent_core_count)
            for base in bases
        )
        self._semaphore_allocations = list(dict.fromkeys(allocations))
        self._semaphores = SemaphoreTable(self._state, self._fault_recorder, self._semaphore_allocations)
        self._memory = Memory(self._state, self._fault_recorder, self._semaphores)
        aliases = {output: operand - kernel.grid.count(None) for output, operand in aliases.items()}
        self._operands = allocate_operands(
            kernel, self._alias_analysis, self._memory, list(remaining_operands), results, aliases
        )

    def run(self) -> tuple[list[Array], Array]:
        """Run every grid step on every core, and return the outputs and the halt flag."""
        outputs = [operand for operand in self._operands if operand.is_output]
        tracked_allocations = {
            output: allocation for output in outputs if (allocation := self._get_allocation_to_track(output))
        }
        for allocation in tracked_allocations.values():
            self._memory.track_writes(allocation)
        if self._alias_analysis.cross_core_op:
            self._run_concurrent_cores()
        else:
            self._state.fori_loop(self._core_count, self._run_core)
        for output, allocation in tracked_allocations.items():
            self._check_output_written(output, allocation)
        self._fault_recorder.report_faults(self._grid)
        return list(map(self._read_result, outputs, self._results)), self._fault_recorder.halted

    def _create_interpreter(self, core: int) -> Interpreter:
        return Interpreter(
            handlers=HANDLERS,
            alias_analysis=self._alias_analysis,
            state=self._state,
            fault_recorder=self._fault_recorder,
            semaphores=self._semaphores,
            memory=self._memory,
            taint_tracker=TaintTracker(self._memory),
            grid=self._grid,
            sublane_count=self._sublane_count,
            core=core,
            core_count=self._concurrent_core_count,
        )

    def _run_core(self, core: Index) -> None:
        """Run one core's share of the split grid dimension, with fresh local memory.

        Cores that do not communicate run sequentially.
        """
        interpreter = self._create_interpreter(0)
        sizes = list(self._grid)
        offsets: list[Index] = [0] * len(sizes)
        if self._split_dimension is not None:
            steps_per_core = (sizes[self._split_dimension] + self._core_count - 1) // self._core_count
            offsets[self._split_dimension] = core * steps_per_core
            sizes[self._split_dimension] = jnp.clip(
                sizes[self._split_dimension] - core * steps_per_core, 0, steps_per_core
            )
        pipeline = Pipeline(interpreter, self._kernel, self._operands)

        def run_step(linear_index: Index) -> None:
            grid_indices = list(map(fold_add, offsets, _unravel_index(linear_index, sizes)))
            self._fault_recorder.step = (
                linear_index if self._split_dimension is None else _ravel_index(grid_indices, self._grid)
            )
            pipeline.begin_step(grid_indices)
            interpreter.run_operations(self._kernel.body.operations)
            pipeline.end_step()

        self._state.fori_loop(math.prod(sizes), run_step)
        self._check_semaphores_are_zero()

    def _run_concurrent_cores(self) -> None:
        """Run cores that communicate with each other. Each core executes exactly one grid step."""
        interpreters = [self._create_interpreter(core) for core in range(self._core_count)]
        pipelines = [Pipeline(interpreter, self._kernel, self._operands) for interpreter in interpreters]
        for core, pipeline in enumerate(pipelines):
            self._fault_recorder.step = core
            pipeline.begin_step(_unravel_index(core, self._grid))
        run_cores_concurrently(interpreters, self._kernel.body)
        for pipeline in pipelines:
            pipeline.end_step()
        self._check_semaphores_are_zero()

    def _check_semaphores_are_zero(self) -> None:
        """Check that the semaphores end at 0, except for operands, which pass their counts to another kernel."""
        operand_names = {self._alias_analysis.names[operand.base] for operand in self._operands}
        for allocation in self._semaphore_allocations:
            if allocation.name not in operand_names:
                self._semaphores.check_zero(allocation)

    def _get_allocation_to_track(self, output: Operand) -> Allocation | None:
        """Return the allocation that the kernel must write for `output`, or None if the check does not apply.

        An unbuffered output that aliases an input is exempt, because it starts with the contents of that input.
        """
        if not self._fault_recorder.is_reporting or output.base.type.element.is_semaphore or 0 in output.array.shape:
            return None
        if not self._kernel.body.operations and all(operand.is_output for operand in self._operands):
            return None  # This kernel is `pl.empty`, which returns an uninitialized array on purpose.
        if output.access is AccessMode.BUFFERED:
            return self._alias_analysis.get_allocation(output.base, 0)
        return output.array.allocation if output.initial_contents is None else None

    def _check_output_written(self, output: Operand, allocation: Allocation) -> None:
        """Record a fault if no element of `output` was written.

        An empty dynamic grid means no work, so it is exempt.
        """
        faulting_op = make_operand_placeholder(self._kernel, output)
        site = self._fault_recorder.register_site(
            faulting_op, lambda *_: f"The kernel writes no element of {output.label}."
        )
        is_unwritten = jnp.logical_not(self._memory.is_written(allocation)) & (math.prod(self._grid) > 0)
        self._fault_recorder.record_fault(FaultKind.UNWRITTEN_OUTPUT, is_unwritten, site, NO_STEP)

    def _read_result(self, output: Operand, result: jax.ShapeDtypeStruct) -> Array:
        element = output.base.type.element
        if element.is_semaphore:
            return self._semaphores.get_counts(self._alias_analysis.get_allocation(output.base, 0)).astype(result.dtype)
        return to_array(self._memory.load_unchecked(output.array), element, result.dtype).reshape(result.shape)


def _split_grid(kernel: MosaicKernel, core_count: int) -> tuple[int | None, int]:
    """Return the grid dimension that is split between cores, or None, and the number of cores that share it."""
    for dimension, (size, semantics) in enumerate(zip(kernel.grid, kernel.dimension_semantics)):
        if size != 1 and semantics == "core_parallel":
            return dimension, size or core_count
        if size != 1 and semantics == "parallel" and core_count > 1:
            return dimension, core_count
    return None, 1


def _split_grid_for_concurrent_cores(kernel: MosaicKernel, cross_core_op: Operation) -> tuple[int | None, int]:
    """Return the split dimension and the core count of a kernel that addresses other cores.

    The grid of such a kernel must have one step for each core, so it determines the core count.
    """
    dimension, core_count = _split_grid(kernel, 2)
    if [size for size in kernel.grid if size != 1] != ([] if dimension is None else [core_count]):
        raise make_unsupported_error(
            cross_core_op,
            f"addressing a core requires a grid with one step for each core, and the grid is {kernel.grid}",
        )
    return dimension, core_count


def _unravel_index(linear_index: Index, sizes: Sequence[Index]) -> list[Index]:
    """Convert a row-major linear index to grid indices."""
    grid_indices: list[Index] = []
    for size in reversed(sizes):
        if isinstance(size, int) and size == 1:
            index = 0
        elif isinstance(size, int) and isinstance(linear_index, int):
            linear_index, index = divmod(linear_index, size)
        else:
            quotient = lax.div(linear_index, to_index_array(size))
            index = lax.rem(linear_index, to_index_array(size))
            linear_index = quotient
        grid_indices.insert(0, index)
    return grid_indices


def _ravel_index(grid_indices: Sequence[Index], sizes: Sequence[Index]) -> Index:
    """Convert grid indices to a row-major linear index."""
    linear_index: Index = 0
    for index, size in zip(grid_indices, sizes):
        linear_index = linear_index * size + index
    return linear_index
