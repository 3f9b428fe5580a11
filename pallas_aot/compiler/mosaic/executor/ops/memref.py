"""Handlers that allocate buffers and create views of them."""

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry, RuntimeValue
from pallas_aot.compiler.mosaic.executor.memref import View
from pallas_aot.compiler.mosaic.executor.state import to_index
from pallas_aot.compiler.mosaic.executor.storage_types import Array
from pallas_aot.compiler.mosaic.ir.nodes import Operation

HANDLERS = OpRegistry()


@HANDLERS.register("memref.alloca", attributes="operandSegmentSizes alignment")
def _allocate_buffer(interpreter: Interpreter, operation: Operation, *dynamic_sizes: Array) -> list[View]:
    if dynamic_sizes:
        raise make_unsupported_error(operation, "the executor does not support an allocation of dynamic size")
    [base] = operation.results
    allocation = interpreter.alias_analysis.get_allocation(base, interpreter.core)
    return [interpreter.memory.allocate(allocation, receives_dmas=base in interpreter.alias_analysis.dma_targets)]


@HANDLERS.register("tpu.sem_alloc", "tpu.sem_barrier")
def _allocate_semaphore(interpreter: Interpreter, operation: Operation) -> list[View]:
    return [View.from_allocation(interpreter.alias_analysis.get_allocation(operation.results[0], interpreter.core))]


@HANDLERS.register("tpu.region")
def _run_scope(interpreter: Interpreter, operation: Operation) -> list[RuntimeValue]:
    """Run the body of a `pl.run_scoped`, then check that its semaphores are zero and free its buffers."""
    [body] = operation.regions
    results = interpreter.run_block(body)
    for nested_operation in body.operations:
        if nested_operation.name == "tpu.sem_alloc":
            interpreter.semaphores.check_zero(
                interpreter.alias_analysis.get_allocation(nested_operation.results[0], interpreter.core)
            )
        elif nested_operation.name == "memref.alloca":
            interpreter.memory.free(
                interpreter.alias_analysis.get_allocation(nested_operation.results[0], interpreter.core)
            )
    return results


@HANDLERS.register_pure("tpu.memref_slice", attributes="operandSegmentSizes")
def _slice_view(operation: Operation, view: View, *indices: Array) -> View:
    rank = len(view.shape)
    starts = map(to_index, indices[:rank])
    dynamic_sizes = map(to_index, indices[rank:])
    return view.slice(list(starts), [next(dynamic_sizes) if size is None else size for size in operation.type.shape])


@HANDLERS.register_pure("tpu.annotate", attributes="no_bank_conflict no_hazard no_hazard_no_deps no_store")
def _ignore_annotation(_: Operation, view: View) -> View:
    """Return `view` unchanged, without verifying hints such as the `no_hazard` of `tpu.annotate`."""
    return view


@HANDLERS.register_pure("tpu.memref_squeeze")
def _squeeze_view(operation: Operation, view: View) -> View:
    source_dimensions = iter(enumerate(operation.operands[0].type.shape))
    return view.keep_dimensions(
        [next(axis for axis, size in source_dimensions if size == kept_size) for kept_size in operation.type.shape]
    )


@HANDLERS.register_pure("tpu.memref_reshape", "tpu.memref_bitcast")
def _reinterpret_view(operation: Operation, view: View) -> View:
    if not view.is_static or None in operation.type.shape or view.element.is_semaphore:
        raise make_unsupported_error(
            operation, "the executor cannot reshape or bitcast a semaphore or a slice of dynamic size"
        )
    return view.reinterpret_cast(operation.type.element, operation.type.static_shape)
