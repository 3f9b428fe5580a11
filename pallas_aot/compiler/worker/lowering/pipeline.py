"""Lowers a JAX function with flat inputs and outputs to a canonical HLO module."""

import logging
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn
from jaxlib.mlir import ir

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.ir.decoder import TPU_CUSTOM_CALL
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    collect_operations,
    get_attributes,
    get_function_arguments,
    get_functions,
)
from pallas_aot.compiler.toolchain.defects import BuiltProgram, find_defects
from pallas_aot.compiler.worker.errors import LoweringError, make_multi_device_error
from pallas_aot.compiler.worker.jax_patches.internals import get_inner_jaxprs
from pallas_aot.compiler.worker.jax_patches.target import TargetContext
from pallas_aot.compiler.worker.lowering.call_metadata import describe_call
from pallas_aot.compiler.worker.lowering.ir_dump import NO_DUMP, DumpDirectory, IrDumper
from pallas_aot.compiler.worker.lowering.passes import PassContext, Platform, run_lowering_passes
from pallas_aot.compiler.worker.lowering.shard_side_effects import find_unsharded_side_effects
from pallas_aot.payloads.artifacts import MosaicCallList, Program
from pallas_aot.payloads.barriers import derive_collective_id
from pallas_aot.payloads.dtypes import DTYPES, parse_dtype
from pallas_aot.payloads.mosaic_calls import MosaicCall, extract_mosaic_bytecode
from pallas_aot.payloads.protobuf import remove_field
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import Store

_KERNEL_PRIMITIVES = {"pallas_call", "core_map", "mpmd_map"}
_CALLBACK_PRIMITIVES = {"pure_callback", "io_callback", "debug_callback", "debug_print", "buffer_callback"}
_MULTI_DEVICE_PRIMITIVES = {"xla_pmap", "custom_partitioning"}
# Each primitive maps to its parameter that holds a mesh or a sharding.
_MESH_PARAMETER_BY_PRIMITIVE = {"shard_map": "mesh", "sharding_constraint": "sharding", "reshard": "dst_sharding"}
# This is the field `id` of HloModuleProto, which counts the modules that the process has created before.
_MODULE_ID_FIELD = 5
MAX_INPUTS = 2000  # Above this count, JAX packs a TPU module's arguments into a tuple.
_logger = logging.getLogger(__name__)


def to_shape_dtype_struct(spec: TensorSpec) -> jax.ShapeDtypeStruct:
    """Return the abstract JAX value that has the shape and dtype of `spec`."""
    return jax.ShapeDtypeStruct(spec.shape, jnp.dtype(DTYPES[spec.dtype].library_name))


def to_tensor_spec(array: jax.Array, value_name: str) -> TensorSpec:
    """Return the shape and dtype of `array`. The error for an unsupported dtype starts with `value_name`."""
    try:
        return TensorSpec(parse_dtype(str(array.dtype)).name, tuple(array.shape))
    except ValueError:
        raise LoweringError(
            f"{value_name} has the unsupported dtype {array.dtype}. Convert the value to one of {', '.join(DTYPES)}."
        ) from None


class Lowerer:
    """The pipeline that lowers functions for one platform and writes their HLO modules to `store`."""

    def __init__(
        self,
        target_context: TargetContext,
        store: Store,
        platform: Platform = "tpu",
        dump_directory: DumpDirectory = NO_DUMP,
    ) -> None:
        self._target_context = target_context
        self._store = store
        self._platform = platform
        self._dump_directory = dump_directory

    def lower_function(
        self,
        function: Callable[..., list[jax.Array]],
        inputs: Sequence[jax.ShapeDtypeStruct],
        program_name: str = "call",
    ) -> Program:
        """Trace `function` on `inputs`, run the lowering passes, store the HLO module, and return its program.

        `program_name`, such as "backward", names the program in log messages and is the subdirectory of its IR dumps.
        """
        _logger.debug("Lowering the %s program for %s", program_name, self._platform)
        dumper = IrDumper(self._dump_directory.get_subdirectory(program_name))
        traced = _trace_function(function, inputs)
        dumper.begin_stage("trace")
        dumper.write_text(".jaxpr", lambda: str(traced.jaxpr))
        device_count = _get_device_count(traced.jaxpr.jaxpr)

        lowered = traced.lower(lowering_platforms=(self._platform,))
        module = lowered.compiler_ir("stablehlo")
        dumper.begin_stage("lower")
        dumper.write_module(module)
        dumper.write_payloads(module)
        _check_argument_count(module, max(len(inputs), 1))  # A function without inputs has one dummy input.

        target = self._target_context
        context = PassContext(self._platform, target.options, device_count, target.keep_locations, target.layouts)
        run_lowering_passes(module, context, dumper)

        # `lowered` holds `module`, which the passes have changed in place, so this HLO includes their changes.
        computation = lowered.compiler_ir("hlo")
        dumper.begin_stage("hlo")
        dumper.write_text(".txt", computation.as_hlo_text)
        hlo = remove_field(computation.as_serialized_hlo_module_proto(), _MODULE_ID_FIELD)
        return self._store_program(module, hlo, device_count)

    def _store_program(self, module: ir.Module, hlo: bytes, device_count: int) -> Program:
        """Store `hlo`, the serialized form of `module`, and return the program that describes it."""
        calls = tuple(self._describe_call(call, hlo) for call in _iter_mosaic_calls(module))
        # A kernel with remote communication on a one-device mesh always addresses device 0, so it cannot run elsewhere.
        is_device_independent = not device_count or (device_count == 1 and b'"has_communication"' not in hlo)
        program = Program(
            self._store.write_blob(hlo),
            MosaicCallList.from_calls(calls),
            devices=None if is_device_independent else device_count,
            has_side_effects=bool(find_unsharded_side_effects(module)),
            barriers=tuple(key for key in sorted(self._target_context.barrier_keys) if _uses_barrier(hlo, key)),
        )
        fixed_defects = find_defects(BuiltProgram(program, hlo, self._target_context.options))
        return program._replace(fixed_defects=tuple(defect.name for defect in fixed_defects))

    def _describe_call(self, call: ir.Operation, hlo: bytes) -> MosaicCall:
        bytecode = extract_mosaic_bytecode(call.attributes["backend_config"].value)
        return describe_call(call, self._target_context.layouts[bytecode], hlo)


def _trace_function(
    function: Callable[..., list[jax.Array]], inputs: Sequence[jax.ShapeDtypeStruct]
) -> jax.stages.Traced:
    if len(inputs) > MAX_INPUTS:
        raise LoweringError(
            f"The function takes {len(inputs):,} tensors, over the limit of {MAX_INPUTS:,}. "
            "Stack tensors of the same shape into one."
        )

    # Renaming `kernel` would change the stored HLO, which contains the function's name.
    def kernel(*arrays: jax.Array) -> list[jax.Array]:
        return function(*arrays[: len(inputs)])

    # torch_xla takes a computation's device from its first operand, so a program needs at least one.
    dummy_inputs = [] if inputs else [jax.ShapeDtypeStruct((), jnp.int32)]
    return jax.jit(kernel, keep_unused=True).trace(*inputs, *dummy_inputs)


def _check_argument_count(module: ir.Module, expected_count: int) -> None:
    """Reject a module to which JAX has added arguments, as it does for effect tokens and captured references."""
    if len(get_function_arguments(get_functions(module)["main"])) != expected_count:
        raise LoweringError(
            "The function has effects or captures mutable state. "
            "Pass the state as an argument, and return its new value."
        )


def _get_device_count(jaxpr: Jaxpr) -> int:
    """Return the size that all meshes in `jaxpr` must share, or 0 if it has no mesh."""
    sizes = sorted(_collect_mesh_sizes(jaxpr))
    if len(sizes) > 1:
        raise LoweringError(
            f"The function has meshes of {sizes[0]} and {sizes[1]} devices. Give every mesh the same number of devices."
        )
    return sizes[0] if sizes else 0


def _collect_mesh_sizes(jaxpr: Jaxpr) -> set[int]:
    """Return the device counts of all meshes in `jaxpr`. Reject host callbacks and multi-device primitives."""
    sizes = set()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _MULTI_DEVICE_PRIMITIVES:
            raise make_multi_device_error(name, _get_equation_frames(equation))
        if name in _CALLBACK_PRIMITIVES:
            raise LoweringError(
                f"{name} is a host callback, which needs JAX at run time. Remove the callback.",
                _get_equation_frames(equation),
            )
        if name in _MESH_PARAMETER_BY_PRIMITIVE:
            mesh_or_sharding = equation.params[_MESH_PARAMETER_BY_PRIMITIVE[name]]
            sizes.add(mesh_or_sharding.size if name == "shard_map" else mesh_or_sharding.num_devices)
        if name not in _KERNEL_PRIMITIVES:  # Inside a kernel, `debug_print` is not a host callback.
            sizes.update(*map(_collect_mesh_sizes, get_inner_jaxprs(equation)))
    return sizes - {0}  # The empty mesh has size 0.


def _get_equation_frames(equation: JaxprEqn) -> list[SourceLocation]:
    stack = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in stack.frames] if stack else []


def _uses_barrier(hlo: bytes, barrier_key: str) -> bool:
    """Return whether `hlo` has the `collective_id` of `barrier_key`. A program may use only some traced barriers."""
    return f'"collective_id": {derive_collective_id(barrier_key)}'.encode() in hlo


def _iter_mosaic_calls(module: ir.Module) -> Iterator[ir.Operation]:
    """Yield the `tpu_custom_call` operations in program order, following the calls of inner functions."""
    calls_by_function: dict[str, list[ir.Operation]] = {}
    for name, function in get_functions(module).items():
        calls_by_function[name] = collect_operations(
            function, "func.call", "stablehlo.composite", "stablehlo.custom_call"
        )

    def visit_function(name: str) -> Iterator[ir.Operation]:
        for operation in calls_by_function[name]:
            attributes = get_attributes(operation)
            callees = [attributes[key] for key in ("callee", "decomposition") if key in attributes]
            for callee in *callees, *attributes.get("called_computations", ()):
                yield from visit_function(callee.value)
            target = attributes["call_target_name"].value if "call_target_name" in attributes else ""
            if target == TPU_CUSTOM_CALL:
                yield operation
            elif "callback" in target:
                raise LoweringError(
                    f"{target} is a host callback, which needs JAX at run time. "
                    "Remove the callback, which may be a debug print outside a kernel."
                )

    return visit_function("main")
