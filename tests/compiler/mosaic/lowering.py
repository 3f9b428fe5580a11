"""Helpers that create serialized HLO modules, through Pallas's TPU lowering or from Mosaic source text."""

import base64
import dataclasses
import functools
import json
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from pallas_aot.compiler.toolchain.releases import JAX_RELEASES

IS_OLD_JAX = jax.__version__ == "0.7.1"
IS_NEWEST_JAX = jax.__version__ == JAX_RELEASES[-1]
TILE = (8, 128)
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
DMA = pltpu.SemaphoreType.DMA
REGULAR = pltpu.SemaphoreType.REGULAR
_MLIR_NAMES = {"float32": "f32", "bfloat16": "bf16", "float8_e4m3fn": "f8E4M3FN", "float4_e2m1fn": "f4E2M1FN"}


def run_on_two_cores(body):
    """Run the kernel `body`, which takes no arguments, on each of two TensorCores."""
    if not hasattr(pltpu, "TensorCoreMesh"):
        return pl.core_map(pltpu.create_tensorcore_mesh("core", num_cores=2))(body)
    return pl.kernel(body, mesh=pltpu.TensorCoreMesh(axis_name="core", num_cores=2))()


def make_random_floats(*shape, dtype=np.float32, seed=0):
    """Return normally distributed values. The default shape is one tile."""
    return np.random.default_rng(seed).normal(size=shape or TILE).astype(dtype)


def make_random_integers(*shape, dtype=np.int32, seed=0):
    """Return integers that are uniform over the range of `dtype`. The default shape is one tile."""
    limits = jnp.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape or TILE).astype(dtype)


def make_int32_array(*values):
    return np.array(values, np.int32)


def to_shape_struct(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def lower_to_hlo(function, *inputs):
    """Lower `function` for a TPU, and return the serialized HloModuleProto, with source locations."""
    lowered = jax.jit(function, keep_unused=True).trace(*inputs).lower(lowering_platforms=("tpu",))
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


def extract_backend_configs(hlo):
    """Return the `backend_config` of each Mosaic call in a serialized HloModuleProto."""
    starts = (match.start() for match in re.finditer(rb'\{"custom_call_config"', hlo))
    return [json.dumps(json.JSONDecoder().raw_decode(hlo[start:].decode("latin-1"))[0]) for start in starts]


def make_mlir_context():
    """Return an MLIR context that has the TPU dialect and allows unregistered dialects."""
    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True
    return context


def is_known_to_jaxlib(operation):
    """Return whether the installed jaxlib registers an operation of this name."""
    return make_mlir_context().is_registered_operation(operation)


def serialize_mosaic(source, version=None, passes="", **options):
    """Run `passes` on a Mosaic module, serialize it at `version`, and return its `backend_config`."""
    with make_mlir_context():
        module = ir.Module.parse(source)
        target = f" target-version={version}" if version else ""
        PassManager.parse(f"builtin.module({passes}mosaic-serde{{serialize=true{target}}})").run(module.operation)
        body = base64.b64encode(mlir.module_to_bytecode(module)).decode()
    return json.dumps({"custom_call_config": {"body": body, **options}})


def make_custom_call(config, outputs):
    """Return a JAX function that emits a `tpu_custom_call` with the `backend_config` `config`."""
    return jax.ffi.ffi_call("tpu_custom_call", outputs, custom_call_api_version=2, legacy_backend_config=config)


@dataclasses.dataclass(eq=False)
class Case:
    """A function, its inputs, and its expected outputs by name, each an array or a function that checks the output."""

    function: Callable
    inputs: list
    expected: dict
    tolerance: float = 0
    cores: int = 1
    printed: tuple = ()

    @functools.cached_property
    def hlo(self):
        with pl.enable_debug_checks(True):
            return lower_to_hlo(self.function, *self.inputs)

    def check_outputs(self, outputs):
        """Assert that `outputs` match the expected values within the tolerance."""
        for (name, expected), output in zip(self.expected.items(), outputs, strict=True):
            if callable(expected):
                expected(np.asarray(output))
                continue
            assert (output.dtype, output.shape) == (expected.dtype, expected.shape), name
            compared_arrays = (np.asarray(array).astype(np.float64) for array in (output, expected))
            np.testing.assert_allclose(*compared_arrays, rtol=self.tolerance, atol=self.tolerance, err_msg=name)


def make_value_case(inputs, checks, tolerance=0):
    """Return a case with one kernel that applies several functions to the same inputs.

    `checks` maps a name to a function of the loaded inputs and the expected result of that function.
    """
    expected = {
        name: np.asarray(value, np.int32 if value.dtype == bool else value.dtype) for name, (_, value) in checks.items()
    }

    def kernel(*refs):
        values = [ref[...] for ref in refs[: len(inputs)]]
        for (function, _), ref in zip(checks.values(), refs[len(inputs) :]):
            result = function(*values)
            ref[...] = result.astype(np.int32) if result.dtype == bool else result

    return Case(pl.pallas_call(kernel, list(map(to_shape_struct, expected.values()))), inputs, expected, tolerance)


def _format_shape_and_type(array):
    name = _MLIR_NAMES.get(array.dtype.name) or array.dtype.name.removeprefix("u").replace("int", "i")
    return "x".join([*map(str, array.shape), name])


def make_mosaic_text_case(inputs, checks, tolerance=0):
    """Return a case with one kernel that is assembled from snippets of Mosaic text.

    `checks` maps each snippet to its expected value. An input `x` is available as the vector `%x` of type `!x`, and as
    the memref `%x_ref` of type `!x_ref`. The result of a snippet's last line is `%out`, of type `!out`. Names that
    start with `%t` are local to the snippet.
    """
    arrays = inputs | {f"out{index}": np.asarray(value) for index, value in enumerate(checks.values())}
    types = []
    lines = ["%c0 = arith.constant 0 : index"]
    for name, array in arrays.items():
        types += [f"!{name} = vector<{_format_shape_and_type(array)}>"]
        types += [f"!{name}_ref = memref<{_format_shape_and_type(array)}, #tpu.memory_space<vmem>>"]
    full_accesses = {
        name: f"%{name}_ref[{', '.join(['%c0'] * array.ndim)}] : !{name}_ref, !{name}" for name, array in arrays.items()
    }
    lines += [f"%{name} = vector.load {full_accesses[name]}" for name in inputs]
    for index, text in enumerate(checks):
        *leading_lines, last_line = text.strip().splitlines()
        lines += [re.sub(r"([%!]out|%t)", rf"\g<1>{index}", line) for line in (*leading_lines, f"%out = {last_line}")]
        lines += [f"vector.store %out{index}, {full_accesses[f'out{index}']}"]
    arguments = ", ".join(f"%{name}_ref: !{name}_ref" for name in arrays)
    source = "\n".join([*types, f"func.func @main({arguments}) {{", *lines, "return }"])
    return Case(
        make_custom_call(serialize_mosaic(source), list(map(to_shape_struct, checks.values()))),
        list(inputs.values()),
        checks,
        tolerance,
    )
