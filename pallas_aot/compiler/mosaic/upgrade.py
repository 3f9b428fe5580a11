"""Rewrites of an older JAX's payload for a newer libtpu, where Mosaic's own version upgrade is not sufficient."""

import base64
import json

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade import RewrittenPayload
from pallas_aot.compiler.mosaic.downgrade.config_patterns import NO_COLOR
from pallas_aot.compiler.mosaic.downgrade.memref_patterns import TENSOR_CORE
from pallas_aot.compiler.mosaic.downgrade.pipeline import write_and_read_back
from pallas_aot.compiler.mosaic.downgrade.rewriter import RewritePattern, RewriteResult, apply_patterns, emit_operation
from pallas_aot.compiler.mosaic.ir.mlir_utils import collect_operations, get_attributes, make_mosaic_context
from pallas_aot.compiler.toolchain.backend_config import CUSTOM_CALL_CONFIG_KEY
from pallas_aot.compiler.toolchain.releases import Upgrade
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode


def upgrade_payload(
    config: str, upgrades: tuple[Upgrade, ...], *, keep_locations: bool = False
) -> RewrittenPayload | None:
    """Apply `upgrades` to the `backend_config` string `config`. Return None if none of them changes the payload."""
    parsed_config = json.loads(config)
    with make_mosaic_context(), ir.Location.unknown():
        module = ir.Module.parse(extract_mosaic_bytecode(config))
        upgrade_functions = {
            "strided layouts are removed": lambda: _remove_strided_layouts(module),
            "vector.transpose becomes tpu.transpose": lambda: bool(apply_patterns(module, [_TRANSPOSE_PATTERN])),
            "output_memory_colors becomes output_memory_space_colors": lambda: _convert_output_colors(
                parsed_config[CUSTOM_CALL_CONFIG_KEY]
            ),
            "the entry function gets tpu.core_type": lambda: _add_core_type(module),
        }
        applied_upgrades = tuple(name for name in upgrades if upgrade_functions[name]())
        if not applied_upgrades:
            return None
        bytecode, module = write_and_read_back(module, keep_locations=keep_locations)
    parsed_config[CUSTOM_CALL_CONFIG_KEY]["body"] = base64.b64encode(bytecode).decode()
    return RewrittenPayload(json.dumps(parsed_config), module, applied_upgrades, ())


def _remove_strided_layouts(module: ir.Module) -> bool:
    """Replace each strided memref layout with the identity layout, from which Mosaic infers a tiled layout.

    Return whether the module changed.
    """
    values: list[ir.Value] = []
    for operation in collect_operations(module):
        values += operation.results
        values += (argument for region in operation.regions for block in region.blocks for argument in block.arguments)
    memrefs = [value for value in values if isinstance(value.type, ir.MemRefType)]
    strided_memrefs = [memref for memref in memrefs if str(memref.type.layout).startswith("strided")]
    for memref in strided_memrefs:
        old_type = memref.type
        memref.set_type(ir.MemRefType.get(old_type.shape, old_type.element_type, memory_space=old_type.memory_space))
    return bool(strided_memrefs)


def _replace_transpose(operation: ir.Operation) -> RewriteResult:
    return [emit_operation("tpu.transpose", operation.result.type, *operation.operands, **get_attributes(operation))]


_TRANSPOSE_PATTERN = RewritePattern("vector.transpose", ("vector.transpose",), _replace_transpose)


def _convert_output_colors(options: dict[str, object]) -> bool:
    """Replace the dense list `output_memory_colors` with the sparse list `output_memory_space_colors`."""
    colors = options.pop("output_memory_colors", None)
    if not isinstance(colors, list):
        return False
    is_tuple = len(colors) > 1
    entries = [
        {"color": color, "shape_index": [index]} if is_tuple else {"color": color}
        for index, color in enumerate(colors)
        if color != NO_COLOR
    ]
    if entries:
        options["output_memory_space_colors"] = entries
    return True


def _add_core_type(module: ir.Module) -> bool:
    """Mark the entry function with `tpu.core_type`, because XLA plans to stop finding it by the name `main`.

    Return whether the module changed.
    """
    entry_function = module.body.operations[0].operation
    if "tpu.core_type" in entry_function.attributes:
        return False
    entry_function.attributes["tpu.core_type"] = ir.Attribute.parse(TENSOR_CORE)
    return True
