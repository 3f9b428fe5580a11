"""The translation of a stored HLO module into a JAX function, in which each Mosaic call is replaced."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.extend.core
import jax.extend.mlir
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.errors import UnsupportedError
from pallas_aot.compiler.mosaic.executor.call_replacement import (
    CallReplacer,
    find_custom_calls,
    get_call_target,
    get_flag_type,
    get_result_types,
    replace_with_splat,
)
from pallas_aot.compiler.mosaic.executor.faults import ExecutionLog, Fault
from pallas_aot.compiler.mosaic.executor.kernel_translator import call_kernel
from pallas_aot.compiler.mosaic.executor.storage_types import Array
from pallas_aot.compiler.mosaic.ir.attribute_parser import OperandAlias
from pallas_aot.compiler.mosaic.ir.decoder import TPU_CUSTOM_CALL, decode_kernel
from pallas_aot.compiler.mosaic.ir.locations import parse_location_frames
from pallas_aot.compiler.mosaic.ir.mlir_utils import SHARDING_ANNOTATIONS, get_operand_aliases, run_passes
from pallas_aot.compiler.mosaic.ir.nodes import ELEMENT_TYPES
from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.payloads.targets import DEFAULT_GEOMETRY, DeviceGeometry

# The custom calls in a TPU lowering, other than Mosaic calls, that XLA's CPU backend implements.
_PORTABLE_CALLS = ("Eigh", "ProductOfElementaryHouseholderReflectors", "Qr", "TopK", "mhlo.topk", *SHARDING_ANNOTATIONS)
_EMPTY_ARRAY_CALL = "AllocateBuffer"  # The target of `lax.empty`, with which `scan` allocates its results.
# The executor's fault checks become hundreds of tiny XLA fusions, which the CPU backend's legacy emitters compile four
# times faster than its fusion emitters.
_HAS_LEGACY_EMITTERS = jax.version.__version_info__ < jax_changes.LEGACY_CPU_EMITTERS_REMOVED
_FAST_COMPILE_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if _HAS_LEGACY_EMITTERS else None


@dataclass(frozen=True)
class TranslatedModule:
    """A stored module as a JAX function.

    Attributes:
        function: Takes the inputs and returns a list of arrays. JAX can trace it, and lower it for a CPU.
        inputs: The shape and dtype of each input.
        outputs: The shape and dtype of each output.
    """

    function: Callable[..., list[Array]]
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]


@dataclass(frozen=True)
class ExecutionResult:
    """The result of one run of a module.

    Attributes:
        outputs: The output arrays, which are poisoned if a kernel halted.
        printed: The lines that the kernels printed, in order.
        faults: The first fault of each kind, for each kernel call that ran.
    """

    outputs: tuple[np.ndarray, ...]
    printed: tuple[str, ...]
    faults: tuple[Fault, ...]


def translate_module(hlo: bytes, *, geometry: DeviceGeometry = DEFAULT_GEOMETRY) -> TranslatedModule:
    """Translate a serialized HloModuleProto into operations that run on a CPU, without host callbacks.

    `geometry` describes the target chip. If a TPU would halt or hang in any kernel, every output of the module is
    poisoned.

    Raises:
        UnsupportedError: The module uses a feature that the executor does not implement.
    """
    return _translate_module(hlo, geometry, None)


class ModuleRunner:
    """A serialized HloModuleProto, translated with every fault check, that can run repeatedly.

    The constructor raises `UnsupportedError` if the module uses a feature that the executor does not implement.
    """

    def __init__(self, hlo: bytes, *, geometry: DeviceGeometry = DEFAULT_GEOMETRY) -> None:
        self._log = ExecutionLog()
        translation = _translate_module(hlo, geometry, self._log)
        self.inputs = translation.inputs
        self.outputs = translation.outputs
        self._function = jax.jit(translation.function, compiler_options=_FAST_COMPILE_OPTIONS)

    def run(self, inputs: Sequence[np.ndarray]) -> ExecutionResult:
        """Run the module on `inputs`. The first call compiles it. Calls must not be concurrent.

        Raises:
            ValueError: The shapes or dtypes of `inputs` differ from those of the module.
        """
        expected_types = _format_array_types(self.inputs)
        actual_types = _format_array_types(inputs)
        if expected_types != actual_types:
            raise ValueError(f"Invalid inputs for the module: got ({actual_types}), expected ({expected_types}).")
        self._log.printed.clear()
        self._log.faults.clear()
        outputs = tuple(map(np.asarray, jax.block_until_ready(self._function(*inputs))))
        return ExecutionResult(outputs, tuple(self._log.printed), tuple(self._log.faults))


def _format_array_types(arrays: Sequence[np.ndarray | jax.ShapeDtypeStruct]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)


def execute_module(
    hlo: bytes, inputs: Sequence[np.ndarray], *, geometry: DeviceGeometry = DEFAULT_GEOMETRY
) -> ExecutionResult:
    """Translate and compile a serialized HloModuleProto, and run it once with every fault check."""
    return ModuleRunner(hlo, geometry=geometry).run(inputs)


@dataclass(frozen=True)
class _CallSite:
    """The properties of a Mosaic call that determine its translation. Equal call sites share one translation."""

    config: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[OperandAlias, ...]

    @classmethod
    def from_call(cls, call: ir.Operation) -> "_CallSite":
        """Read the backend config, the types and the aliases of a Mosaic custom call."""
        return cls(
            call.attributes["backend_config"].value,
            _to_shape_structs([operand.type for operand in call.operands]),
            _to_shape_structs(get_result_types(call)),
            get_operand_aliases(call),
        )

    def trace_kernel(self, geometry: DeviceGeometry, log: ExecutionLog | None) -> Callable[..., list[Array]]:
        """Decode and trace the kernel, and return a jitted function that returns its outputs and the halt flag."""
        kernel = decode_kernel(self.config)
        operand_by_output = {alias.output_index: alias.operand_index for alias in self.aliases}

        @jax.jit
        def translated(*operands: Array) -> list[Array]:  # This function's name is part of the stored HLO.
            outputs, halted = call_kernel(kernel, operands, self.results, operand_by_output, geometry=geometry, log=log)
            return [*outputs, halted]

        # Trace the kernel here, so that an `UnsupportedError` is raised before lowering, which reuses the cached trace.
        translated.trace(*self.operands)
        return translated


@dataclass(frozen=True, eq=False)
class _StoredModule:
    """The parameter of the `stored_module` primitive: StableHLO bytecode, and the translation of each call site."""

    stablehlo: bytes
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    kernels: dict[_CallSite, Callable[..., list[Array]]]


def _translate_module(hlo: bytes, geometry: DeviceGeometry, log: ExecutionLog | None) -> TranslatedModule:
    with mlir.make_ir_context():
        parsed = ir.Module.parse(jax.extend.mlir.hlo_to_stablehlo(hlo))
        # The conversion from HLO leaves an unused copy of each loop body as a function.
        run_passes(parsed, "symbol-dce")
        for call in find_custom_calls(parsed.operation):
            if get_call_target(call) == _EMPTY_ARRAY_CALL:
                replace_with_splat(call, _get_poison_value(_to_shape_structs([call.result.type])[0].dtype))
        stablehlo = mlir.module_to_bytecode(parsed)
        signature = ir.SymbolTable(parsed.operation)["main"].type
        inputs = _to_shape_structs(signature.inputs)
        outputs = _to_shape_structs(signature.results)
        sites: dict[_CallSite, tuple[SourceLocation, ...]] = {}
        for call in find_custom_calls(parsed.operation):
            frames = parse_location_frames(str(call.location))
            if get_call_target(call) == TPU_CUSTOM_CALL:
                sites.setdefault(_CallSite.from_call(call), frames)
            elif get_call_target(call) not in _PORTABLE_CALLS:
                raise UnsupportedError(
                    get_call_target(call), "XLA's CPU backend does not implement this custom call", frames
                )
    module = _StoredModule(stablehlo, outputs, {})
    for site, frames in sites.items():
        try:
            module.kernels[site] = site.trace_kernel(geometry, log)
        # An error about an entire kernel has no frames of its own, so it gets the frames of the call.
        except UnsupportedError as error:
            raise UnsupportedError(error.operation, error.reason, error.frames or frames) from None

    def call_module(*arrays: Array) -> list[Array]:
        results = _module_p.bind(*arrays, module=module)
        if not module.kernels:
            return results
        *output_arrays, halted = results
        return [jnp.where(halted, _get_poison_value(array.dtype), array) for array in output_arrays]

    return TranslatedModule(call_module, inputs, outputs)


def _get_poison_value(dtype: np.dtype) -> np.ndarray:
    """Return the output value of a halted module: NaN, or the integer of `dtype` that is farthest from zero."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max, dtype)
    return np.array(np.nan).astype(dtype)


def _to_shape_structs(types: Sequence[ir.Type]) -> tuple[jax.ShapeDtypeStruct, ...]:
    def to_shape_struct(tensor: ir.RankedTensorType) -> jax.ShapeDtypeStruct:
        name = str(tensor.element_type)
        if name == "complex<f32>":
            return jax.ShapeDtypeStruct(tensor.shape, np.complex64)
        if name.removeprefix("u") not in ELEMENT_TYPES:
            raise UnsupportedError(str(tensor), "the executor does not support this type")
        dtype = ELEMENT_TYPES[name.removeprefix("u")].dtype
        return jax.ShapeDtypeStruct(tensor.shape, f"u{dtype}" if name.startswith("u") else dtype)

    return tuple(to_shape_struct(ir.RankedTensorType(tensor_type)) for tensor_type in types)


def _to_avals(structs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(struct.shape, struct.dtype) for struct in structs]


def _lower_stored_module(
    context: mlir.LoweringRuleContext, *operands: ir.Value, module: _StoredModule
) -> Sequence[ir.Value]:
    """Merge the stored module into the module that JAX is lowering, and replace its Mosaic calls."""
    module_context = context.module_context
    main = mlir.merge_mlir_modules(
        module_context.module, "stored", ir.Module.parse(module.stablehlo), module_context.symbol_table
    )
    replacer = CallReplacer(module_context.module, functools.partial(_emit_kernel_function, context, module))
    replacer.rewrite_function(main)
    return func.CallOp(module_context.symbol_table[main], list(operands)).results


def _emit_kernel_function(context: mlir.LoweringRuleContext, module: _StoredModule, call: ir.Operation) -> func.FuncOp:
    """Emit a private function that contains the translation of `call`.

    JAX's lowering appends to the end of a block regardless of the insertion point, so it cannot be emitted inline.
    """
    site = _CallSite.from_call(call)
    module_context = context.module_context
    signature = [operand.type for operand in call.operands], [*get_result_types(call), get_flag_type()]
    function = func.FuncOp("kernel", signature, visibility="private", ip=module_context.ip)
    module_context.symbol_table.insert(function)
    kernel_context = context.replace(
        avals_in=_to_avals(site.operands), avals_out=_to_avals([*site.results, _HALT_FLAG_STRUCT])
    )
    with ir.InsertionPoint(function.add_entry_block()):
        func.ReturnOp(mlir.lower_fun(module.kernels[site], multiple_results=True)(kernel_context, *function.arguments))
    return function


def _compute_result_avals(*_: jax.core.ShapedArray, module: _StoredModule) -> list[jax.core.ShapedArray]:
    """Return the types of the module's outputs, followed by that of the halt flag if the module calls a kernel."""
    return _to_avals([*module.outputs, _HALT_FLAG_STRUCT] if module.kernels else module.outputs)


_HALT_FLAG_STRUCT = jax.ShapeDtypeStruct((), bool)
_module_p = jax.extend.core.Primitive("stored_module")
_module_p.multiple_results = True
_module_p.def_abstract_eval(_compute_result_avals)
mlir.register_lowering(_module_p, _lower_stored_module)
