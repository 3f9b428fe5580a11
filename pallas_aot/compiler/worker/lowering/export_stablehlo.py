"""Exports a program's final HLO as StableHLO of a fixed version, for torch_tpu.

The input is the stored HLO, not the module that JAX lowered, so both modules have the same operations and payloads.
"""

import re

import jax.extend.mlir
from jax.interpreters import mlir
from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.attribute_parser import parse_ragged_dot_dimensions
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    SHARDING_ANNOTATIONS,
    collect_operations,
    get_attributes,
    get_functions,
    replace_operation,
    run_passes,
)
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.lowering.ir_dump import NO_DUMP, DumpDirectory, IrDumper
from pallas_aot.compiler.worker.lowering.shard_side_effects import has_side_effect, wrap_in_manual_computation
from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.dtypes import parse_dtype
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import Store

_MAX_ERROR_LENGTH = 500
_DTYPE_BY_MLIR_TYPE = {"i1": "bool", "complex<f32>": "c64"}


def export_stablehlo(program: Program, store: Store, version: str, dump_directory: DumpDirectory = NO_DUMP) -> Program:
    """Convert the HLO of `program` to StableHLO, store it, and return the program with a reference to it."""
    dumper = IrDumper(dump_directory)
    with mlir.make_ir_context():
        module = ir.Module.parse(jax.extend.mlir.hlo_to_stablehlo(store.read_blob(program.hlo)))
        dumper.begin_stage("import-hlo")
        dumper.write_module(module)
        # `hlo_to_stablehlo` leaves an unused function with a copy of each loop's body, so remove those.
        run_passes(module, "symbol-dce")
        for call in collect_operations(module, "stablehlo.custom_call"):
            _drop_empty_tilings(call)
        for ragged_dot in collect_operations(module, "mhlo.ragged_dot"):
            _convert_ragged_dot_to_chlo(ragged_dot)
        is_for_one_device = program.devices in (None, 1)  # torch_tpu loads only single-device programs.
        custom_calls = collect_operations(module, "stablehlo.custom_call")
        has_shardy_operations = is_for_one_device and any(map(has_side_effect, custom_calls))
        # torch_tpu runs the SPMD partitioner even on one device, and it rejects side effects without manual sharding.
        if has_shardy_operations:
            _remove_sharding_annotations(module)
            wrap_in_manual_computation(module)
        dumper.begin_stage("export-stablehlo")
        dumper.write_module(module)
        main_type = get_functions(module)["main"].type
        inputs = tuple(map(_to_tensor_spec, main_type.inputs))
        outputs = tuple(map(_to_tensor_spec, main_type.results))
        bytecode = mlir.module_to_bytecode(module)
    try:
        portable_artifact = jax.extend.mlir.serialize_portable_artifact(bytecode, version, has_shardy_operations)
    except jax.errors.JaxRuntimeError as error:
        # The JaxRuntimeError's text contains the entire module, so report only the operation or a prefix of the text.
        match = re.search(r"legalize operation '([\w.]+)'", str(error))
        cause = match[1] if match else str(error)[:_MAX_ERROR_LENGTH]
        raise LoweringError(
            f"Cannot export the function for torch_tpu: StableHLO {version} does not support {cause}. "
            "Write that part of the function with other operations."
        ) from None
    return program._replace(stablehlo=store.write_blob(portable_artifact), inputs=inputs, outputs=outputs)


def _remove_sharding_annotations(module: ir.Module) -> None:
    """Remove the GSPMD annotations of a single-device program, in which they have no effect."""
    for operation in collect_operations(module):
        if "mhlo.sharding" not in operation.attributes:
            continue
        if getattr(get_attributes(operation).get("call_target_name"), "value", None) in SHARDING_ANNOTATIONS:
            replace_operation(operation, list(operation.operands))
        else:
            del operation.attributes["mhlo.sharding"]


def _to_tensor_spec(tensor_type: ir.Type) -> TensorSpec:
    tensor = ir.RankedTensorType(tensor_type)
    element = str(tensor.element_type)
    dtype = parse_dtype(_DTYPE_BY_MLIR_TYPE.get(element, element.replace("ui", "u")))
    return TensorSpec(dtype.name, tuple(tensor.shape))


def _drop_empty_tilings(call: ir.Operation) -> None:
    """Remove the empty `result_tilings` that a new jaxlib adds, since an old StableHLO rejects the attribute."""
    if "result_tilings" in call.attributes and not any(map(len, call.attributes["result_tilings"])):
        del call.attributes["result_tilings"]


def _convert_ragged_dot_to_chlo(ragged_dot: ir.Operation) -> None:
    """Replace `mhlo.ragged_dot` with the CHLO operation, which JAX emits and the serializer supports.

    StableHLO has no ragged dot of its own.
    """
    attribute_texts = {name: str(value) for name, value in get_attributes(ragged_dot).items()}
    dimensions = ", ".join(parse_ragged_dot_dimensions(attribute_texts["ragged_dot_dimension_numbers"]))
    new_texts = {"ragged_dot_dimension_numbers": f"#chlo.ragged_dot<{dimensions}>"}
    if "precision_config" in attribute_texts:
        new_texts["precision_config"] = attribute_texts["precision_config"].replace("#mhlo", "#chlo")
    with ragged_dot.location, ir.InsertionPoint(ragged_dot):
        attributes = {name: ir.Attribute.parse(text) for name, text in new_texts.items()}
        replacement = ir.Operation.create(
            "chlo.ragged_dot", [ragged_dot.result.type], list(ragged_dot.operands), attributes
        )
    replace_operation(ragged_dot, replacement.results)
