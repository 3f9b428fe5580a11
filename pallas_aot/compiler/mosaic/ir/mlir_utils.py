"""Utilities for jaxlib's MLIR bindings that work with every release, and emitters of GSPMD sharding annotations."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.ir.attribute_parser import OperandAlias, parse_enum_case, parse_operand_aliases
from pallas_aot.compiler.mosaic.ir.locations import parse_location_frames

STABLE_DIALECT_PREFIX = "stable_mosaic."


def make_mosaic_context() -> ir.Context:
    """Return an MLIR context that can parse both serialized and deserialized Mosaic modules."""
    from jax.interpreters import mlir  # The decoder uses the rest of this module where only jaxlib is installed.

    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True  # The operations of a serialized payload have no registered dialect.
    return context


def run_passes(root: ir.Module | ir.Operation, passes: str, *, verify: bool = True) -> None:
    """Run the comma-separated MLIR pass pipeline `passes` on `root`, which is modified in place."""
    with root.context:
        manager = PassManager.parse(f"{root.operation.name}({passes})")
        manager.enable_verifier(verify)
        manager.run(root.operation)


def strip_locations(module: ir.Module) -> None:
    """Remove source locations, whose paths and line numbers would make the bytes depend on a directory or a comment."""
    run_passes(module, "strip-debuginfo")


def collect_operations(root: ir.Module | ir.Operation, *names: str) -> list[ir.Operation]:
    """Return the operations in `root` that have one of `names`, in post-order. With no `names`, return all of them."""
    matches = []

    def visit_operation(operation: ir.Operation) -> ir.WalkResult:
        if not names or operation.name in names:
            matches.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit_operation)
    return matches


def get_attributes(owner: ir.Operation | ir.DictAttr) -> dict[str, ir.Attribute]:
    """Return the attributes of an operation, or the entries of a dictionary attribute, as a new dict."""
    attribute_map = owner if isinstance(owner, ir.DictAttr) else owner.attributes
    return {entry.name: entry.attr for entry in map(attribute_map.__getitem__, range(len(attribute_map)))}


def get_functions(module: ir.Module) -> dict[str, ir.Operation]:
    """Return the top-level `func.func` operations of `module`, by symbol name."""
    functions = [op for op in module.body.operations if op.operation.name == "func.func"]
    return {op.attributes["sym_name"].value: op for op in functions}


def get_function_arguments(function: ir.Operation) -> list[ir.BlockArgument]:
    """Return the arguments of the entry block of `function`."""
    return list(function.regions[0].blocks[0].arguments)


def get_operand_aliases(call: ir.Operation) -> tuple[OperandAlias, ...]:
    """Return the operands of the custom call `call` that share their memory with an output."""
    if "output_operand_aliases" not in call.attributes:
        return ()
    return parse_operand_aliases(call.attributes["output_operand_aliases"])


def is_sparsecore_function(function: ir.Operation) -> bool:
    """Return whether a function of a Mosaic module runs on a SparseCore."""
    core_type = get_attributes(function).get("tpu.core_type")
    return core_type is not None and parse_enum_case(core_type).startswith("sc_")


def replace_operation(operation: ir.Operation, results: Sequence[ir.Value]) -> None:
    """Redirect all uses of the results of `operation` to `results`, and erase `operation`."""
    for old_result, new_result in zip(operation.results, results, strict=True):
        old_result.replace_all_uses_with(new_result)
    operation.erase()


def get_source_frames(source: ir.Operation | ir.DiagnosticInfo) -> tuple[SourceLocation, ...]:
    """Return the Python stack in the location of an operation or a diagnostic, innermost first."""
    return parse_location_frames(str(source.location))


def emit_zeros(tensor_type: ir.RankedTensorType) -> ir.Value:
    """Emit a StableHLO tensor of zeros. It is converted from a boolean constant, so any element type works."""
    boolean_type = ir.RankedTensorType.get(tensor_type.shape, ir.IntegerType.get_signless(1))
    return stablehlo.convert(tensor_type, stablehlo.constant(ir.Attribute.parse(f"dense<false> : {boolean_type}")))


MANUAL_SHARDING = "{manual}"  # The sharding of a device-local value, which the SPMD partitioner does not split.
REPLICATED_SHARDING = "{replicated}"
SHARD_BODY = "on_each_shard"  # The name prefix of each function whose arguments are device-local shards.
SHARDING_ANNOTATIONS = "Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"


def emit_sharding_annotation(
    target: str, operand: ir.Value, sharding: str, result_type: ir.Type | None = None
) -> ir.Value:
    """Emit the GSPMD custom call `target` with `sharding`. The result type defaults to the operand's type."""
    attributes = {"call_target_name": ir.StringAttr.get(target), "mhlo.sharding": ir.StringAttr.get(sharding)}
    return ir.Operation.create("stablehlo.custom_call", [result_type or operand.type], [operand], attributes).result


def emit_full_to_shard(global_value: ir.Value, sharding: str, shard_type: ir.Type) -> ir.Value:
    """Emit the annotations that partition a global value by `sharding`, and return the device-local shard."""
    return emit_sharding_annotation(
        "SPMDFullToShardShape",
        emit_sharding_annotation("Sharding", global_value, sharding),
        MANUAL_SHARDING,
        shard_type,
    )


def emit_shard_to_full(shard: ir.Value, sharding: str, global_type: ir.Type) -> ir.Value:
    """Emit the annotations that turn the device-local `shard` into a global value that has `sharding`."""
    return emit_sharding_annotation(
        "SPMDShardToFullShape", emit_sharding_annotation("Sharding", shard, MANUAL_SHARDING), sharding, global_type
    )


def get_operation_name(operation: ir.Operation) -> str:
    """Return the name of `operation` without the prefix that serialization adds to it."""
    return operation.name.removeprefix(STABLE_DIALECT_PREFIX)
