"""Restricts the operations around the payloads to those that the frameworks' XLA supports, for any JAX release."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    collect_operations,
    get_source_frames,
    replace_operation,
    run_passes,
)
from pallas_aot.compiler.toolchain.xla_features import TORCH_XLA_CHLO_OPS, TORCH_XLA_STABLEHLO_VERSION
from pallas_aot.compiler.worker.errors import LoweringError

stablehlo.register_stablehlo_passes()


def legalize_stablehlo(module: ir.Module) -> None:
    """Decompose unsupported CHLO operations, and raise `LoweringError` if an operation is still too new."""
    current_version = stablehlo.get_current_version()
    if stablehlo.get_smaller_version(current_version, TORCH_XLA_STABLEHLO_VERSION) == current_version:
        return
    symbols = ir.SymbolTable(module.operation)
    for operation in collect_operations(module):
        if operation.name.startswith("chlo.") and operation.name not in TORCH_XLA_CHLO_OPS:
            with module.context, operation.location:
                _decompose_chlo_op(operation, symbols)
    version_pass = f"vhlo-to-version{{target={TORCH_XLA_STABLEHLO_VERSION}}}"
    try:
        run_passes(
            module.operation.clone(ip=False), f"stablehlo-legalize-to-vhlo{{allow-other-dialects}},{version_pass}"
        )
    except ir.MLIRError as error:
        diagnostic = error.error_diagnostics[0]
        raise LoweringError(
            f"The function uses an operation that torch_xla's StableHLO {TORCH_XLA_STABLEHLO_VERSION} does not support "
            f"({diagnostic.message[:200]}). Write that part of the function with other operations.",
            get_source_frames(diagnostic),
        ) from None


def _decompose_chlo_op(operation: ir.Operation, symbols: ir.SymbolTable) -> None:
    """Replace `operation` with a call of a new function that holds its StableHLO decomposition.

    The pass runs on that function alone, since on the module it would decompose `TORCH_XLA_CHLO_OPS` too.
    """
    function_type = [operand.type for operand in operation.operands], list(operation.results.types)
    name = operation.name.removeprefix("chlo.")
    function = func.FuncOp(name, function_type, visibility="private", ip=ir.InsertionPoint(symbols["main"]))
    symbols.insert(function)
    with ir.InsertionPoint(function.add_entry_block()):
        copy = operation.clone()
        for index, argument in enumerate(function.arguments):
            copy.operands[index] = argument
        func.ReturnOp(list(copy.results))
    run_passes(function, "chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo,canonicalize")
    with ir.InsertionPoint(operation):
        replace_operation(operation, func.CallOp(function, list(operation.operands)).results)
