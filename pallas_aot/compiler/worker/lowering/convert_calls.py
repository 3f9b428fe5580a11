"""Converts the payloads and custom calls of a module for a libtpu other than the native libtpu of the running JAX."""

import functools

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from pallas_aot.compiler.mosaic.downgrade import RewrittenPayload, TooNewError, downgrade_payload
from pallas_aot.compiler.mosaic.ir.decoder import TPU_CUSTOM_CALL
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    collect_operations,
    emit_zeros,
    get_attributes,
    get_source_frames,
    replace_operation,
)
from pallas_aot.compiler.mosaic.upgrade import upgrade_payload
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS, LoweringOptions, parse_version
from pallas_aot.compiler.toolchain.xla_features import MIN_LIBTPU_BY_CALL_TARGET
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.lowering.call_metadata import KernelLayout, read_layout
from pallas_aot.compiler.worker.lowering.call_restrictions import check_call_restrictions
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode

_ALLOCATE_BUFFER_TARGET = "AllocateBuffer"


def downgrade_calls(module: ir.Module, options: LoweringOptions, *, keep_locations: bool) -> dict[bytes, KernelLayout]:
    """Rewrite each payload for an older libtpu, and return the layouts of the new payloads by their bytecode."""
    layouts = {}

    @functools.cache
    def downgrade_config(config: str, output_count: int) -> tuple[str, KernelLayout]:
        rewritten = downgrade_payload(
            config, output_count, options.libtpu, options.mosaic, keep_locations=keep_locations
        )
        layout = _read_rewritten_layout(rewritten, options)
        layouts[extract_mosaic_bytecode(rewritten.config)] = layout
        return rewritten.config, layout

    for call in collect_operations(module, "stablehlo.custom_call"):
        target = call.attributes["call_target_name"].value
        try:
            if target == TPU_CUSTOM_CALL:
                config, layout = downgrade_config(call.attributes["backend_config"].value, len(call.results))
                check_call_restrictions(call, config, layout, options.libtpu)
                _replace_payload(call, config, layout)
            else:
                _downgrade_other_call(call, target, options.libtpu)
        except TooNewError as error:
            raise LoweringError(
                _format_too_new_error(error, options), error.frames or get_source_frames(call)
            ) from None
    return layouts


def _downgrade_other_call(call: ir.Operation, target: str, libtpu: str) -> None:
    """Replace or reject a custom call other than a Mosaic call, unless `libtpu` supports its `target`."""
    supported_since = MIN_LIBTPU_BY_CALL_TARGET.get(target)
    if supported_since and parse_version(supported_since) <= parse_version(libtpu):
        return
    if target != _ALLOCATE_BUFFER_TARGET:
        raise TooNewError(f"the custom call {target}", supported_since)
    # Replace the buffer allocation call with zeros, which is valid because a new buffer's contents are undefined.
    with call.context, call.location, ir.InsertionPoint(call):
        replace_operation(call, [emit_zeros(call.result.type)])


def upgrade_calls(module: ir.Module, options: LoweringOptions, *, keep_locations: bool) -> dict[bytes, KernelLayout]:
    """Apply the enabled upgrades to each payload, and return the layouts of the changed payloads by their bytecode."""
    layouts = {}

    @functools.cache
    def upgrade_config(config: str) -> str:
        rewritten = upgrade_payload(config, options.upgrades, keep_locations=keep_locations)
        if rewritten is None:
            return config
        layouts[extract_mosaic_bytecode(rewritten.config)] = _read_rewritten_layout(rewritten, options)
        return rewritten.config

    for call in collect_operations(module, "stablehlo.custom_call"):
        if call.attributes["call_target_name"].value == TPU_CUSTOM_CALL:
            config = upgrade_config(call.attributes["backend_config"].value)
            call.attributes["backend_config"] = ir.StringAttr.get(config, module.context)
    return layouts


def _read_rewritten_layout(payload: RewrittenPayload, options: LoweringOptions) -> KernelLayout:
    layout = read_layout(payload.module, extract_mosaic_bytecode(payload.config), options.mosaic)
    return layout._replace(rules=payload.rules, hints=payload.hints)


def _format_too_new_error(error: TooNewError, options: LoweringOptions) -> str:
    if error.supported_since:
        version_hint = f"The oldest libtpu that supports this feature is {error.supported_since}."
    else:
        native_libtpu = next(toolchain.libtpu for toolchain in TOOLCHAINS if options.jax in toolchain.jax)
        version_hint = f"The oldest libtpu that is known to support this feature is {native_libtpu}."
    return (
        f"libtpu {options.libtpu} does not support {error.feature}, and no exact rewrite exists. {version_hint}\n"
        "Build the kernel for that libtpu or a later one, or remove the feature from the kernel."
    )


def _replace_payload(call: ir.Operation, config: str, layout: KernelLayout) -> None:
    """Recreate `call` with the payload `config`.

    Where a rewrite pattern has turned a scalar memref into one of length 1, its operand or result is reshaped too.
    """
    attributes = get_attributes(call)
    is_scalar = [not value.type.rank for value in (*call.operands, *call.results)]
    has_length_1 = [False] * layout.dynamic_size_count + [buffer.block.endswith("[1]") for buffer in layout.buffers]

    def get_new_type(index: int, value: ir.Value) -> ir.Type:
        is_widened = is_scalar[index] and has_length_1[index]
        return ir.RankedTensorType.get([1], value.type.element_type) if is_widened else value.type

    def reshape_if_needed(value: ir.Value, expected_type: ir.Type) -> ir.Value:
        return value if value.type == expected_type else stablehlo.reshape(expected_type, value)

    with call.context, call.location, ir.InsertionPoint(call):
        operands = [reshape_if_needed(value, get_new_type(index, value)) for index, value in enumerate(call.operands)]
        result_types = [get_new_type(index, value) for index, value in enumerate(call.results, len(operands))]
        attributes["backend_config"] = ir.StringAttr.get(config)
        for key, types in ("operand_layouts", [operand.type for operand in operands]), ("result_layouts", result_types):
            attributes[key] = ir.ArrayAttr.get(list(map(_adjust_layout_rank, attributes[key], types)))
        new_call = ir.Operation.create(call.name, result_types, operands, attributes)
        replace_operation(call, list(map(reshape_if_needed, new_call.results, call.results.types)))


def _adjust_layout_rank(old_layout: ir.DenseElementsAttr, tensor_type: ir.RankedTensorType) -> ir.Attribute:
    return old_layout if len(old_layout) == tensor_type.rank else ir.Attribute.parse("dense<0> : tensor<1xindex>")
