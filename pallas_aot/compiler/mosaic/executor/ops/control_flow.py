"""Handlers for structured control flow: branches, loops and the grid size."""

import functools

import jax.numpy as jnp
import numpy as np

from pallas_aot.compiler.mosaic.executor.alias_analysis import WRITE_OPS
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry
from pallas_aot.compiler.mosaic.executor.state import to_index_array
from pallas_aot.compiler.mosaic.executor.storage_types import Array, get_storage_dtype
from pallas_aot.compiler.mosaic.ir.nodes import Operation

HANDLERS = OpRegistry()


def select_region(operation: Operation, selector: Array) -> Array:
    """Return the index of the region that an `scf.if` or `scf.index_switch` runs. A switch's default is region 0."""
    if operation.name == "scf.if":
        return jnp.logical_not(selector)
    cases = enumerate(operation.get_integers("cases"), 1)
    return sum((jnp.where(selector == case, np.int32(region_index), 0) for region_index, case in cases), np.int32(0))


@HANDLERS.register("scf.if", "scf.index_switch", attributes="cases")
def _run_branch(interpreter: Interpreter, operation: Operation, selector: Array) -> list[Array]:
    """Run the selected region. Regions that write memory use `run_if`, so that XLA updates buffers in place."""
    selected_index = select_region(operation, selector)
    branches = [functools.partial(interpreter.run_block, region) for region in operation.regions]
    if not any(nested_operation.name in WRITE_OPS for nested_operation in operation.walk()):
        return interpreter.state.switch(selected_index, branches)
    results = [
        jnp.zeros(result.type.static_shape, get_storage_dtype(result.type.element)) for result in operation.results
    ]
    for region_index, (region, branch) in enumerate(zip(operation.regions, branches)):
        if region.operations or results:
            results = interpreter.state.run_if(selected_index == region_index, branch, results)
    return results


@HANDLERS.register("scf.for", attributes="tpu.late_unroll")
def _run_for_loop(
    interpreter: Interpreter, operation: Operation, lower: Array, upper: Array, step: Array, *values: Array
) -> list[Array]:
    def should_continue(index: Array, *_: Array) -> Array:
        # After a fault that would halt a TPU, a dynamic loop bound may be invalid, so the loop exits. A loop with
        # constant bounds does not test the halt flag, so that XLA can determine its trip count.
        is_constant = isinstance(lower, np.generic) and isinstance(upper, np.generic)
        return index < upper if is_constant else (index < upper) & ~interpreter.fault_recorder.halted

    def run_iteration(index: Array, *values: Array) -> list[Array]:
        return [index + step, *interpreter.run_block(operation.regions[0], [index, *values])]

    return interpreter.state.while_loop(should_continue, run_iteration, [lower, *values])[1:]


@HANDLERS.register("scf.while")
def _run_while_loop(interpreter: Interpreter, operation: Operation, *values: Array) -> list[Array]:
    """Run an `scf.while`.

    The first region yields the loop condition and the arguments of the second region. It may have side effects, so it
    runs in the body of the JAX loop, not in its condition.
    """
    before, after = operation.regions
    return interpreter.state.while_loop(
        lambda should_continue, *_: should_continue & ~interpreter.fault_recorder.halted,
        lambda _, *values: interpreter.run_block(before, interpreter.run_block(after, values)),
        interpreter.run_block(before, values),
    )[1:]


@HANDLERS.register("tpu.iteration_bound", attributes="dim")
def _get_grid_size(interpreter: Interpreter, operation: Operation) -> list[Array]:
    return [to_index_array(interpreter.grid[operation.get_attribute("dim", int)])]
