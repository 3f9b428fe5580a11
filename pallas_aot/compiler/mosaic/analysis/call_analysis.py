"""The entry point of the analysis, which combines a call's index maps, block copies and body."""

import numpy as np

from pallas_aot.compiler.inspect.messages import AnalysisFailure, AnalysisRequest, CallAnalysis, CallWork, DynamicLoop
from pallas_aot.compiler.mosaic.analysis.block_counter import BlockCounter
from pallas_aot.compiler.mosaic.analysis.body_counter import BodyCounter
from pallas_aot.compiler.mosaic.analysis.budget import BudgetExceededError
from pallas_aot.compiler.mosaic.analysis.context import CallContext
from pallas_aot.compiler.mosaic.analysis.index_maps import format_index_map
from pallas_aot.compiler.mosaic.analysis.work import (
    ANY_COUNT,
    add_all_work,
    add_work,
    multiply_work,
    sum_over_grid,
    to_counts,
)
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel
from pallas_aot.payloads.formatting import join_with_and

_TOO_LARGE_REASON = "its branches, loops or index maps vary over too many combinations of indices to enumerate"


def analyze_call(kernel: MosaicKernel, request: AnalysisRequest) -> CallAnalysis:
    """Return the index maps and the counted work of `kernel`, which is the decoded payload of `request`."""
    context = CallContext(kernel, request)
    # Integers wrap around as on a TPU, and the arbitrary value of an unknown scalar may be a divisor.
    with np.errstate(all="ignore"):
        index_maps = {
            context.labels[argument]: format_index_map(context, argument)
            for argument in kernel.windows
            if argument.type.memory_space in ("vmem", "smem")
        }
        try:
            return CallAnalysis(index_maps, _count_work(context))
        except BudgetExceededError:
            return CallAnalysis(index_maps, AnalysisFailure(_TOO_LARGE_REASON))


def _count_work(context: CallContext) -> CallWork:
    grid = context.kernel.grid
    budget = context.budget
    if 0 in grid:
        return CallWork(to_counts({}), (), ())
    dynamic_axes = [str(axis) for axis, size in enumerate(grid) if size is None]
    if dynamic_axes:
        context.add_dependency("grid size", (f"operand {index}" for index in range(len(dynamic_axes))))
    block_counters = [
        BlockCounter(context, argument)
        for argument, buffer in context.buffers.items()
        if buffer.role != "scratch" and buffer.space in ("vmem", "smem") and argument not in context.pinned_arguments
    ]
    ranges = [None if size is None else range(size) for size in grid]
    body_counter = BodyCounter(context)
    grid_terms = [counter.count_copies(ranges) for counter in block_counters if not counter.is_stationary]
    grid_work = add_all_work(budget, [*grid_terms, sum_over_grid(budget, ranges, body_counter.count_steps)])
    dynamic_loops = [
        DynamicLoop(f"loop {ordinal}", to_counts(work))
        for ordinal, work in enumerate(body_counter.list_dynamic_loops(), 1)
    ]
    if dynamic_axes:
        name = f"grid {'axis' if len(dynamic_axes) == 1 else 'axes'} {join_with_and(dynamic_axes)}"
        dynamic_loops.insert(0, DynamicLoop(name, to_counts(grid_work)))
        grid_work = multiply_work(budget, grid_work, ANY_COUNT)
    stationary_terms = (counter.count_copies(()) for counter in block_counters if counter.is_stationary)
    total_work = add_work(budget, grid_work, add_all_work(budget, stationary_terms))
    return CallWork(to_counts(total_work), context.list_dependencies(), tuple(dynamic_loops))
