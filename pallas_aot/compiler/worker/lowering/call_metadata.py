"""Extracts the calling convention of a Mosaic call from MLIR, so that `inspect` and `verify` need no JAX for it."""

import collections
import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.attribute_parser import parse_affine_map_results, parse_bit_width, parse_enum_case
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    collect_operations,
    get_attributes,
    get_function_arguments,
    get_functions,
    get_operand_aliases,
    is_sparsecore_function,
    replace_operation,
)
from pallas_aot.payloads.mosaic_calls import BufferInfo, BufferRole, MosaicCall


class KernelLayout(NamedTuple):
    """The metadata that a Mosaic module contains. The enclosing custom call has the rest of a `MosaicCall`.

    Attributes:
        version: The Mosaic serialization version.
        grid: The size of each grid dimension, or None for a dynamic size.
        semantics: The semantics of each grid dimension, such as "parallel".
        prefetch_count: The number of scalar-prefetch buffers, which come first in `buffers`.
        scratch_count: The number of scratch buffers, which come last in `buffers`.
        buffers: The kernel's memref arguments. `describe_call` fills in the role and the array of each.
        scoped_vmem: The size in bytes of the largest `run_scoped` allocation in VMEM.
        sparsecore: Whether the kernel runs on a SparseCore.
        rules: The names of the rewrites that were applied to the payload.
        hints: The names of the compiler hints that the downgrade dropped.
    """

    version: int
    grid: tuple[int | None, ...]
    semantics: tuple[str, ...]
    prefetch_count: int
    scratch_count: int
    buffers: tuple[BufferInfo, ...]
    scoped_vmem: int
    sparsecore: bool
    rules: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()

    @property
    def dynamic_size_count(self) -> int:
        """The number of dynamic grid sizes. They are the first operands of the call, and have no buffer."""
        return self.grid.count(None)


def set_call_names(module: ir.Module) -> None:
    """Give each Mosaic call its kernel's name as its location, which XLA turns into the name that profiles show."""
    for call in collect_operations(module, "stablehlo.custom_call"):
        attributes = get_attributes(call)
        if "kernel_name" in attributes:
            # jaxlib 0.7 cannot change an operation's location, so the call is recreated.
            with module.context, ir.Location.name(attributes["kernel_name"].value), ir.InsertionPoint(call):
                named_call = ir.Operation.create(
                    call.name, [result.type for result in call.results], list(call.operands), attributes
                )
            replace_operation(call, named_call.results)


def read_layout(module: ir.Module, bytecode: bytes, version: int) -> KernelLayout:
    """Return the grid, buffers and VMEM use of the Mosaic `module`, whose serialized form is `bytecode`."""
    functions = get_functions(module)
    main = next(iter(functions.values()))
    attributes = get_attributes(main)
    grid = tuple(None if size < 0 else size for size in attributes.get("iteration_bounds", []))
    buffers = [
        _parse_buffer(value.type) for value in get_function_arguments(main) if str(value.type).startswith("memref")
    ]
    prefetch_count = attributes["scalar_prefetch"].value if "scalar_prefetch" in attributes else 0
    has_several_steps = any(size != 1 for size in grid)
    for index, window in enumerate(attributes.get("window_params", []), prefetch_count):
        # A block is double-buffered only if it is pipelined and its index changes between grid steps.
        if has_several_steps and "synchronous" not in str(window) and _depends_on_grid(window, functions, len(grid)):
            buffers[index] = buffers[index]._replace(copies=2)
    return KernelLayout(
        version=version,
        grid=grid,
        semantics=tuple(map(parse_enum_case, attributes.get("dimension_semantics", []))),
        prefetch_count=prefetch_count,
        scratch_count=attributes["scratch_operands"].value if "scratch_operands" in attributes else 0,
        buffers=tuple(buffers),
        # Walk the IR for allocations only if the bytecode contains "alloca", which is faster to check.
        scoped_vmem=_compute_scoped_vmem_bytes(main) if b"alloca" in bytecode else 0,
        sparsecore=any(map(is_sparsecore_function, functions.values())),
    )


def _depends_on_grid(window: ir.DictAttr, functions: Mapping[str, ir.Operation], grid_rank: int) -> bool:
    """Return whether a block's index depends on the grid. Its index map is a function's name or an affine map."""
    index_map = get_attributes(window).get("transform_indices")
    if isinstance(index_map, ir.FlatSymbolRefAttr):
        return any(list(index.uses) for index in get_function_arguments(functions[index_map.value])[:grid_rank])
    return index_map is not None and any("d" in result for result in parse_affine_map_results(index_map))


def describe_call(call: ir.Operation, layout: KernelLayout, hlo: bytes) -> MosaicCall:
    """Return the stored record for `call`, a `tpu_custom_call` of the module that was serialized as `hlo`."""
    attributes = get_attributes(call)
    config = attributes["backend_config"].value.encode()
    options = json.loads(config)
    operands = [_format_shape(ir.ShapedType(operand.type)) for operand in call.operands]
    results = [_format_shape(ir.ShapedType(result.type)) for result in call.results]
    input_count = len(operands) - layout.dynamic_size_count - layout.prefetch_count
    count_by_role: dict[BufferRole, int] = {
        "prefetch": layout.prefetch_count,
        "input": input_count,
        "output": len(results),
        "scratch": layout.scratch_count,
    }
    roles = [role for role, count in count_by_role.items() for _ in range(count)]
    arrays = [*operands[layout.dynamic_size_count :], *results, *[None] * layout.scratch_count]
    vmem_limits = [scoped["size"] for scoped in options.get("scoped_memory_configs", [])]
    config_start = hlo.index(config)
    return MosaicCall(
        name=attributes["kernel_name"].value if "kernel_name" in attributes else "",
        start=config_start,
        end=config_start + len(config),
        version=layout.version,
        sparsecore=layout.sparsecore,
        grid=layout.grid,
        semantics=layout.semantics,
        buffers=tuple(
            buffer._replace(role=role, array=array, copies=1 if array == buffer.block else buffer.copies)
            for buffer, role, array in zip(layout.buffers, roles, arrays)
        ),
        aliases=tuple((alias.operand_index, alias.output_index) for alias in get_operand_aliases(call)),
        cost=options["custom_call_config"].get("cost_estimate"),
        vmem_limit=vmem_limits[0] if vmem_limits else None,
        scoped_vmem=layout.scoped_vmem,
        rules=layout.rules,
        hints=layout.hints,
    )


def _parse_buffer(buffer_type: ir.Type) -> BufferInfo:
    memref = ir.MemRefType(buffer_type)
    memory_space = "any" if memref.memory_space is None else parse_enum_case(memref.memory_space)
    element_type = str(memref.element_type)
    if element_type == "index" or element_type.startswith("!"):  # A dialect type, such as a semaphore, has no width.
        byte_count = 0
    else:
        byte_count = math.prod(max(size, 0) for size in memref.shape) * parse_bit_width(element_type) // 8
    return BufferInfo("scratch", None, _format_shape(memref), memory_space, byte_count, copies=1)


def _compute_scoped_vmem_bytes(function: ir.Operation) -> int:
    """Return the largest VMEM allocation of one `run_scoped`. Scopes may share memory, so they are not summed."""
    scopes: collections.Counter[ir.Operation] = collections.Counter()
    for operation in collect_operations(function, "memref.alloca"):
        buffer = _parse_buffer(operation.results[0].type)
        if buffer.space == "vmem" and operation.parent.name == "tpu.region":
            scopes[operation.parent] += buffer.bytes
    return max(scopes.values(), default=0)


def _format_shape(shaped: ir.ShapedType) -> str:
    element = str(shaped.element_type).removeprefix("!tpu.").lower().replace("ui", "u")
    return f"{element}[{', '.join(map(str, shaped.shape))}]"
