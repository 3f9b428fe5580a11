"""Rewrite patterns for memrefs, DMAs, and the arguments and attributes of a kernel's entry function."""

from collections.abc import Callable

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade.allowlist import is_scalar_memref
from pallas_aot.compiler.mosaic.downgrade.rewriter import (
    PatternSet,
    RewriteResult,
    create_operation,
    emit_constant,
    get_operand_groups,
)
from pallas_aot.compiler.mosaic.ir.attribute_parser import is_map_to_zeros
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    get_attributes,
    get_function_arguments,
    get_operation_name,
    replace_operation,
)
from pallas_aot.compiler.toolchain.mosaic_features import SCALAR_ARGUMENT

PATTERNS = PatternSet()
TENSOR_CORE = "#tpu.core_type<tc>"


@PATTERNS.register("tpu.annotate", "tpu.annotate", feature="tpu.annotate", is_hint=True)
def _drop_assumptions(operation: ir.Operation) -> RewriteResult:
    """Remove `tpu.annotate`, a hint that memory accesses do not conflict. Mosaic then checks for conflicts itself."""
    return list(operation.operands)


@PATTERNS.register("tpu.wait_dma becomes tpu.wait_dma2", "tpu.wait_dma", feature="tpu.wait_dma")
def _replace_wait_dma(operation: ir.Operation) -> RewriteResult:
    """Replace `tpu.wait_dma` with `tpu.wait_dma2`.

    `tpu.wait_dma2` waits for its last memref operand, so a wait for the DMA's source swaps the source and the target.
    """
    source, source_semaphore, target, target_semaphore, device, core, *subcore = get_operand_groups(operation)
    attributes = {key: str(value) for key, value in get_attributes(operation).items()}
    if attributes["wait_target"] == "true":
        groups = [target_semaphore, source, target]
    else:
        groups = [source_semaphore, target, source]
    if not all(groups) or any(subcore) or attributes.get("strict_ordering") == "true":
        return None
    groups += [device, core]
    segment_sizes = ir.DenseI32ArrayAttr.get(list(map(len, groups)))
    create_operation(
        "tpu.wait_dma2", [], *(value for group in groups for value in group), operandSegmentSizes=segment_sizes
    )
    return []


@PATTERNS.register("the entry function is renamed to main", "func.func", feature="func.func:tpu.core_type")
def _rename_entry_function(function: ir.Operation) -> RewriteResult:
    """Replace `tpu.core_type` with the name `main`, by which an older Mosaic finds the entry function."""
    if str(get_attributes(function).get("tpu.core_type")) != TENSOR_CORE:
        return None
    module = function.parent
    if "sym_name" not in module.attributes:  # An older JAX keeps the kernel's name on the module.
        module.attributes["sym_name"] = function.attributes["sym_name"]
    function.attributes["sym_name"] = ir.StringAttr.get("main")
    del function.attributes["tpu.core_type"]
    return True


@PATTERNS.register("a scalar reference becomes one of length 1", "func.func", feature=SCALAR_ARGUMENT)
def _widen_scalars(function: ir.Operation) -> RewriteResult:
    """Give each memref argument of rank 0 the shape [1].

    The caller of the downgrade must reshape the operands and results of the custom call to match the new arguments.
    """
    memrefs = [argument for argument in get_function_arguments(function) if is_scalar_memref(argument.type)]
    uses = {memref: [use.owner.operation for use in memref.uses] for memref in memrefs}
    if not memrefs or any(
        get_operation_name(use) not in ("memref.load", "memref.store") for users in uses.values() for use in users
    ):
        return None
    for memref in memrefs:
        memref.set_type(ir.MemRefType.get([1], memref.type.element_type, memory_space=memref.type.memory_space))
        for use in uses[memref]:
            with ir.InsertionPoint(use), use.location:
                zero_index = emit_constant(ir.IndexType.get(), 0)
                indexed_use = create_operation(get_operation_name(use), use.results.types, *use.operands, zero_index)
                replace_operation(use, indexed_use.results)
    result_types = function.attributes["function_type"].value.results
    function_type = ir.FunctionType.get([argument.type for argument in get_function_arguments(function)], result_types)
    function.attributes["function_type"] = ir.TypeAttr.get(function_type)
    _set_zero_index_maps(function, lambda argument, index_map: argument in memrefs)
    return True


@PATTERNS.register("a block that never moves gets an index function", "func.func", feature="affine_map")
def _replace_affine_maps(function: ir.Operation) -> RewriteResult:
    return _set_zero_index_maps(function, lambda _, index_map: is_map_to_zeros(index_map)) or None


def _set_zero_index_maps(kernel: ir.Operation, is_selected: Callable[[ir.Value, str], bool]) -> bool:
    """Make each selected window cover its entire array, with an index map function that returns zeros.

    `is_selected` takes the argument of a window and the text of its index map. Return whether any window changed.
    """
    attributes = get_attributes(kernel)
    windows = list(map(get_attributes, attributes.get("window_params", ())))
    # An index map takes the grid indices and the prefetched scalars, which are the first arguments of the kernel.
    input_count = len(attributes.get("iteration_bounds", ())) + getattr(attributes.get("scalar_prefetch"), "value", 0)
    arguments = get_function_arguments(kernel)
    indices = arguments[:input_count]
    memrefs = arguments[input_count:]
    is_changed = False
    for window_index, (window, memref) in enumerate(zip(windows, memrefs)):
        if "transform_indices" in window and is_selected(memref, str(window["transform_indices"])):
            name = f"zeros_{window_index}"
            shape = memref.type.shape
            is_changed = True
            _define_zero_index_map(kernel.parent, name, [index.type for index in indices], len(shape))
            window["transform_indices"] = ir.FlatSymbolRefAttr.get(name)
            window["window_bounds"] = ir.DenseI64ArrayAttr.get(shape)
    if is_changed:
        kernel.attributes["window_params"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, windows)))
    return is_changed


def _define_zero_index_map(module: ir.Operation, name: str, input_types: list[ir.Type], rank: int) -> None:
    function_type = ir.FunctionType.get(input_types, [ir.IntegerType.get_signless(32)] * rank)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        function = create_operation(
            "func.func", [], sym_name=ir.StringAttr.get(name), function_type=ir.TypeAttr.get(function_type)
        )
    with ir.InsertionPoint(function.regions[0].blocks.append(*input_types)):
        create_operation("func.return", [], *(emit_constant(result_type, 0) for result_type in function_type.results))
