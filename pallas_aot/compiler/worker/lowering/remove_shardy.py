"""Converts a module's Shardy operations to the GSPMD annotations that torch_xla's partitioner reads.

The devices of a mesh are numbered in row-major order, as they are for JAX's collectives and for Mosaic.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from pallas_aot.compiler.mosaic.ir.attribute_parser import parse_manual_axes, parse_mesh_axes, parse_shardings
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    REPLICATED_SHARDING,
    SHARD_BODY,
    collect_operations,
    emit_full_to_shard,
    emit_shard_to_full,
    emit_sharding_annotation,
    emit_zeros,
    get_attributes,
    get_functions,
    get_source_frames,
    replace_operation,
)
from pallas_aot.compiler.worker.errors import LoweringError, make_multi_device_error

_GROUP_COLLECTIVES = "all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_broadcast"
_AxisSizes = Mapping[str, int]


class _Sharding(NamedTuple):
    """A tensor's sharding, with the sizes of its mesh's axes."""

    mesh: _AxisSizes
    dimensions: Sequence[Sequence[str]]  # Each tensor dimension has the names of the mesh axes that split it.

    def to_hlo_text(self) -> str:
        """Return the sharding in HLO syntax, such as `{devices=[2,1]0,1}`."""
        tile_shape = [math.prod(self.mesh[axis] for axis in axes) for axes in self.dimensions]
        if math.prod(tile_shape) == 1:
            return REPLICATED_SHARDING
        devices = np.arange(math.prod(self.mesh.values())).reshape(list(self.mesh.values()))
        used_axes = [axis for axes in self.dimensions for axis in axes]
        axis_order = [list(self.mesh).index(axis) for axis in dict.fromkeys([*used_axes, *self.mesh])]
        device_list = ",".join(map(str, devices.transpose(axis_order).flat))
        suffix = ""
        replica_count = devices.size // math.prod(tile_shape)
        if replica_count > 1:
            tile_shape.append(replica_count)
            suffix = " last_tile_dim_replicate"
        return f"{{devices=[{','.join(map(str, tile_shape))}]{device_list}{suffix}}}"


def remove_shardy(module: ir.Module, device_count: int) -> None:
    """Replace every Shardy operation and attribute of `module`, whose meshes all have `device_count` devices."""
    operations = collect_operations(module)
    meshes = {
        f"@{op.attributes['sym_name'].value}": str(op.attributes["mesh"]) for op in operations if op.name == "sdy.mesh"
    }
    symbols = ir.SymbolTable(module.operation)
    for operation in operations:
        if "sdy.sharding" in operation.attributes:  # The partitioner chooses the sharding of intermediate results.
            del operation.attributes["sdy.sharding"]
        if operation.name.startswith("sdy.") or device_count == 1:
            with module.context, operation.location:
                _rewrite_operation(operation, meshes, symbols)
    for mesh in collect_operations(module, "sdy.mesh"):
        mesh.erase()
    with module.context:
        for function in get_functions(module).values():
            _remove_signature_shardings(function)


def _remove_signature_shardings(function: ir.Operation) -> None:
    """Remove `sdy.sharding` from the attributes of each argument and result of `function`."""
    for key in {"arg_attrs", "res_attrs"} & get_attributes(function).keys():
        filtered_attributes = [
            {name: value for name, value in get_attributes(dictionary).items() if name != "sdy.sharding"}
            for dictionary in function.attributes[key]
        ]
        function.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, filtered_attributes)))


def _rewrite_operation(operation: ir.Operation, meshes: Mapping[str, str], symbols: ir.SymbolTable) -> None:
    name = operation.name.removeprefix("stablehlo.")
    if name == "sdy.manual_computation":
        _convert_manual_computation(operation, meshes, symbols)
    elif name in ("sdy.sharding_constraint", "sdy.reshard"):
        _convert_sharding_constraint(operation, meshes)
    # On a mesh of one device, a collective must not reach the other devices of the enclosing program.
    elif name in _GROUP_COLLECTIVES or (
        name == "collective_permute" and len(operation.attributes["source_target_pairs"])
    ):
        replace_operation(operation, list(operation.operands))
    elif name in ("partition_id", "collective_permute"):
        with ir.InsertionPoint(operation):
            replace_operation(operation, [emit_zeros(operation.result.type)])
    elif name.startswith("sdy.") and name not in ("sdy.mesh", "sdy.return"):
        raise make_multi_device_error(name, get_source_frames(operation))


def _read_shardings(operation: ir.Operation, key: str, meshes: Mapping[str, str]) -> list[_Sharding]:
    shardings = []
    for sharding in parse_shardings(operation.attributes[key]):
        if sharding.is_unreduced:
            raise LoweringError(
                "Unsupported sharding: torch_xla has no `unreduced` axes. Reduce the value with `jax.lax.psum`.",
                get_source_frames(operation),
            )
        axis_sizes = parse_mesh_axes(meshes.get(sharding.mesh, sharding.mesh))
        shardings.append(_Sharding(axis_sizes, sharding.dimension_axes))
    return shardings


def _convert_sharding_constraint(operation: ir.Operation, meshes: Mapping[str, str]) -> None:
    """Replace a constraint with a GSPMD annotation.

    A constraint that splits no dimension is removed: it changes no value, and it may be inside a `shard_map` body.
    """
    [sharding] = _read_shardings(operation, "sharding", meshes)
    [value] = operation.operands
    hlo_sharding = sharding.to_hlo_text()
    if hlo_sharding != REPLICATED_SHARDING:
        with ir.InsertionPoint(operation):
            value = emit_sharding_annotation("Sharding", value, hlo_sharding)
    replace_operation(operation, [value])


def _convert_manual_computation(operation: ir.Operation, meshes: Mapping[str, str], symbols: ir.SymbolTable) -> None:
    """Replace `sdy.manual_computation` with a function call between full-to-shard and shard-to-full conversions."""
    input_shardings = _read_shardings(operation, "in_shardings", meshes)
    output_shardings = _read_shardings(operation, "out_shardings", meshes)
    manual_axes = parse_manual_axes(operation.attributes["manual_axes"])
    if any(
        size > 1 and axis not in manual_axes
        for operand_sharding in input_shardings + output_shardings
        for axis, size in operand_sharding.mesh.items()
    ):
        raise make_multi_device_error("A `shard_map` over a part of its mesh", get_source_frames(operation))
    [body] = operation.regions[0].blocks
    terminator = body.operations[len(body.operations) - 1].operation
    shard_types = [argument.type for argument in body.arguments]
    function_type = shard_types, [result.type for result in terminator.operands]
    function = func.FuncOp(SHARD_BODY, function_type, visibility="private", ip=ir.InsertionPoint(symbols["main"]))
    symbols.insert(function)
    with ir.InsertionPoint(terminator):
        func.ReturnOp(list(terminator.operands))
    terminator.erase()
    body.append_to(function.body)
    with ir.InsertionPoint(operation):
        shards = [
            emit_full_to_shard(global_value, sharding.to_hlo_text(), shard_type)
            for global_value, sharding, shard_type in zip(operation.operands, input_shardings, shard_types, strict=True)
        ]
        output_shards = func.CallOp(function, shards).results
        results = [
            emit_shard_to_full(shard, sharding.to_hlo_text(), result.type)
            for shard, sharding, result in zip(output_shards, output_shardings, operation.results, strict=True)
        ]
        replace_operation(operation, results)
