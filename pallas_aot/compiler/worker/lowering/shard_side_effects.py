"""Makes a Mosaic call with side effects pass XLA's SPMD partitioner, which rejects one that is merely replicated."""

from collections.abc import Sequence

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.decoder import TPU_CUSTOM_CALL
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    MANUAL_SHARDING,
    REPLICATED_SHARDING,
    SHARD_BODY,
    collect_operations,
    emit_full_to_shard,
    emit_shard_to_full,
    get_attributes,
    get_functions,
    strip_locations,
)

_BODY_NAME = "on_each_device"
# The mesh has size 2 because Shardy drops an axis of size 1, and with it the manual sharding. No tensor is split, so
# any size above 1 gives the same HLO, whatever the real number of devices.
_MANUAL_MAIN_TEMPLATE = """
sdy.mesh @devices = <["device"=2]>
func.func private @{body}({input_types}) -> ({output_types})
func.func @main({parameters}) -> ({output_types}) {{
  {outputs_assignment} sdy.manual_computation({arguments}) in_shardings=[{input_shardings}]
      out_shardings=[{output_shardings}] manual_axes={{"device"}} ({shard_parameters}) {{
    {shard_outputs_assignment} func.call @{body}({shard_arguments}) : ({input_types}) -> ({output_types})
    sdy.return {shard_outputs}
  }} : ({input_types}) -> ({output_types})
  func.return {outputs}
}}
"""


def has_side_effect(custom_call: ir.Operation) -> bool:
    """Return whether `custom_call` is a Mosaic call that declares side effects."""
    attributes = get_attributes(custom_call)
    if attributes["call_target_name"].value != TPU_CUSTOM_CALL:
        return False
    return "has_side_effect" in attributes and attributes["has_side_effect"].value


def find_unsharded_side_effects(module: ir.Module) -> list[ir.Operation]:
    """Return the Mosaic calls that have side effects and no sharding, and are not inside a `shard_map`."""
    functions = get_functions(module)
    pending_names = ["main"]
    visited_names = set()
    calls = []
    while pending_names:
        name = pending_names.pop()
        if name in visited_names or name.startswith(SHARD_BODY):
            continue
        visited_names.add(name)
        for operation in collect_operations(functions[name], "func.call", "stablehlo.custom_call"):
            attributes = get_attributes(operation)
            if "callee" in attributes:
                pending_names.append(attributes["callee"].value)
            elif has_side_effect(operation) and "mhlo.sharding" not in attributes:
                calls.append(operation)
    return calls


def replicate_side_effects(module: ir.Module) -> None:
    """Put each unsharded call with side effects in a manually sharded region with replicated operands."""
    for call in find_unsharded_side_effects(module):
        with module.context, call.location, ir.InsertionPoint(call):
            operands = [emit_full_to_shard(operand, REPLICATED_SHARDING, operand.type) for operand in call.operands]
            attributes = get_attributes(call) | {"mhlo.sharding": ir.StringAttr.get(MANUAL_SHARDING)}
            manual_call = ir.Operation.create(call.name, list(call.results.types), operands, attributes)
            for result, shard in zip(call.results, manual_call.results):
                result.replace_all_uses_with(emit_shard_to_full(shard, REPLICATED_SHARDING, shard.type))
        call.erase()


def wrap_in_manual_computation(module: ir.Module) -> None:
    """Move all of `main` into an `sdy.manual_computation` with replicated inputs.

    This is the form for torch_tpu, whose Shardy pass aborts on the manual call that `replicate_side_effects` writes.
    """
    body = get_functions(module)["main"]
    inputs = body.type.inputs
    outputs = body.type.results

    def format_values(prefix: str, types: Sequence[ir.Type], template: str = "{name}") -> str:
        return ", ".join(template.format(name=f"%{prefix}{index}", type=item) for index, item in enumerate(types))

    def format_shardings(types: Sequence[ir.Type]) -> str:
        return ", ".join(f"<@devices, [{', '.join(['{}'] * item.rank)}]>" for item in types)

    output_types = format_values("", outputs, "{type}")
    results = format_values("result", outputs)
    shard_results = format_values("shard_result", outputs)
    text = _MANUAL_MAIN_TEMPLATE.format(
        body=_BODY_NAME,
        input_types=format_values("", inputs, "{type}"),
        output_types=output_types,
        input_shardings=format_shardings(inputs),
        output_shardings=format_shardings(outputs),
        parameters=format_values("input", inputs, "{name}: {type}"),
        arguments=format_values("input", inputs),
        shard_parameters=format_values("shard", inputs, "{name}: {type}"),
        shard_arguments=format_values("shard", inputs),
        outputs_assignment=f"{results} =" if outputs else "",
        shard_outputs_assignment=f"{shard_results} =" if outputs else "",
        outputs=f"{results} : {output_types}" if outputs else "",
        shard_outputs=f"{shard_results} : {output_types}" if outputs else "",
    )
    with module.context:
        wrapper = ir.Module.parse(text)
        strip_locations(wrapper)
        body.attributes["sym_name"] = ir.StringAttr.get(_BODY_NAME)
        body.attributes["sym_visibility"] = ir.StringAttr.get("private")
        mesh, _, main = wrapper.body.operations
        mesh.move_before(body)
        main.move_before(body)
