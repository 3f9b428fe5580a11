"""A StableHLO pass that replaces each Mosaic custom call with a call of its translation.

A translation also returns a halt flag, which is true if the kernel halted. The pass threads the flag through every
enclosing loop, branch and function, because the operations after a kernel could turn its poisoned outputs back into
plausible values.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from pallas_aot.compiler.mosaic.errors import UnsupportedError
from pallas_aot.compiler.mosaic.ir.decoder import TPU_CUSTOM_CALL
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    REPLICATED_SHARDING,
    SHARD_BODY,
    collect_operations,
    emit_shard_to_full,
    get_attributes,
    replace_operation,
)


def find_custom_calls(root: ir.Operation) -> list[ir.Operation]:
    """Return every `stablehlo.custom_call` nested in `root`."""
    return collect_operations(root, "stablehlo.custom_call")


def get_call_target(call: ir.Operation) -> str:
    """Return the `call_target_name` of a custom call."""
    return call.attributes["call_target_name"].value


def get_result_types(call: ir.Operation) -> list[ir.Type]:
    """Return the result types of a custom call, with a tuple unpacked.

    HLO represents zero or several results as one result of tuple type.
    """
    if _has_tuple_result(call):
        tuple_type = ir.TupleType(call.result.type)
        return [tuple_type.get_type(index) for index in range(tuple_type.num_types)]
    return list(call.results.types)


def _has_tuple_result(call: ir.Operation) -> bool:
    return len(call.results) == 1 and isinstance(call.result.type, ir.TupleType)


def get_flag_type() -> ir.Type:
    """Return the type of the halt flag, `tensor<i1>`."""
    return ir.RankedTensorType.get((), ir.IntegerType.get_signless(1))


def replace_with_splat(operation: ir.Operation, scalar: np.ndarray) -> None:
    """Replace `operation` with a tensor of its result type that is filled with `scalar`."""
    with ir.InsertionPoint(operation), operation.location:
        splat = stablehlo.broadcast_in_dim(operation.result.type, mlir.ir_constant(scalar), mlir.dense_int_array([]))
    replace_operation(operation, [splat])


class CallReplacer:
    """A rewriter of the Mosaic calls in one module.

    `emit_replacement` takes a Mosaic call, and emits a function that returns the call's results and the halt flag.
    """

    def __init__(self, module: ir.Module, emit_replacement: Callable[[ir.Operation], func.FuncOp]) -> None:
        self._symbols = ir.SymbolTable(module.operation)
        self._emit_replacement = emit_replacement
        self._returns_flag: dict[str, bool] = {}

    def rewrite_function(self, name: str) -> bool:
        """Rewrite the function `name` and its callees, and return whether it can reach a kernel.

        A function that can reach a kernel gets the halt flag as its last result.
        """
        if name not in self._returns_flag:
            function = self._symbols[name]
            [body] = function.regions[0].blocks
            flags = self._rewrite_block(body)
            if flags:
                _yield_combined_flag(body, flags)
                signature = ir.FunctionType.get(function.type.inputs, [*function.type.results, get_flag_type()])
                function.attributes["function_type"] = ir.TypeAttr.get(signature)
                if "res_attrs" in function.attributes:
                    del function.attributes["res_attrs"]
            self._returns_flag[name] = bool(flags)
        return self._returns_flag[name]

    def _rewrite_block(self, block: ir.Block) -> list[ir.Value]:
        """Rewrite the operations of `block`, and return the halt flags that they produce."""
        flags = []
        for operation in [operation.operation for operation in block.operations]:
            is_sharded = operation.name == "func.call" and operation.attributes["callee"].value.startswith(SHARD_BODY)
            flag = self._rewrite_operation(operation)
            if flag is not None:
                with ir.InsertionPoint.at_block_terminator(block):
                    flags.append(_reduce_across_devices(flag) if is_sharded else flag)
        return flags

    def _rewrite_operation(self, operation: ir.Operation) -> ir.Value | None:
        """Rewrite `operation`, and return its halt flag, or None if it cannot reach a kernel."""
        if operation.name == "stablehlo.custom_call" and get_call_target(operation) == TPU_CUSTOM_CALL:
            function = self._emit_replacement(operation)
            with ir.InsertionPoint(operation):
                *results, flag = func.CallOp(function, list(operation.operands)).results
                replace_operation(operation, [stablehlo.tuple(results)] if _has_tuple_result(operation) else results)
            return flag
        if operation.name == "func.call":
            return _add_flag_result(operation) if self.rewrite_function(operation.attributes["callee"].value) else None
        blocks = [block for region in operation.regions for block in region.blocks]
        flags = [self._rewrite_block(block) for block in blocks]
        if not any(flags):
            return None
        if operation.name in ("stablehlo.case", "stablehlo.if"):
            for block, block_flags in zip(blocks, flags):
                _yield_combined_flag(block, block_flags)
            return _add_flag_result(operation)
        if operation.name != "stablehlo.while" or flags[0]:  # The first region of a loop is its condition.
            raise UnsupportedError(TPU_CUSTOM_CALL, f"the call is in a reducer or loop condition of {operation.name}")
        _, loop_flag = (block.add_argument(get_flag_type(), operation.location) for block in blocks)
        _yield_combined_flag(blocks[1], [loop_flag, *flags[1]])
        with ir.InsertionPoint(operation):
            return _add_flag_result(operation, _emit_false())


def _reduce_across_devices(flag: ir.Value) -> ir.Value:
    """Emit the logical OR of the halt flags of all devices, because one device that halts stops all of them."""
    attributes = {
        # The all-reduce has one group: replica 0, the only replica, with all of its SPMD partitions.
        "replica_groups": ir.Attribute.parse("dense<0> : tensor<1x1xi64>"),
        "channel_handle": ir.Attribute.parse("#stablehlo.channel_handle<handle = 1, type = 1>"),
    }
    reduction = ir.Operation.create("stablehlo.all_reduce", [flag.type], [flag], attributes, regions=1)
    body = reduction.regions[0].blocks.append(flag.type, flag.type)
    with ir.InsertionPoint(body):
        stablehlo.return_([stablehlo.or_(*body.arguments)])
    return emit_shard_to_full(reduction.result, REPLICATED_SHARDING, flag.type)


def _emit_false() -> ir.Value:
    return stablehlo.constant(ir.DenseElementsAttr.get_splat(get_flag_type(), ir.BoolAttr.get(False)))


def _yield_combined_flag(block: ir.Block, flags: Sequence[ir.Value]) -> None:
    """Append the logical OR of `flags` to the operands of the terminator of `block`."""
    terminator = block.operations[len(block.operations) - 1].operation
    with ir.InsertionPoint(terminator):
        combined = _emit_false()
        for flag in flags:
            combined = stablehlo.or_(combined, flag)
        ir.Operation.create(terminator.name, operands=[*terminator.operands, combined])
    terminator.erase()


def _add_flag_result(operation: ir.Operation, *operands: ir.Value) -> ir.Value:
    """Recreate `operation` with the additional `operands` and a halt flag result, and return that result."""
    new_operation = ir.Operation.create(
        operation.name,
        results=[*operation.results.types, get_flag_type()],
        operands=[*operation.operands, *operands],
        attributes=get_attributes(operation),
        regions=len(operation.regions),
        ip=ir.InsertionPoint(operation),
    )
    for old_region, new_region in zip(operation.regions, new_operation.regions):
        old_region.blocks[0].append_to(new_region)
    *results, flag = new_operation.results
    replace_operation(operation, results)
    return flag
