"""Tests of every operation handler of the executor against NumPy."""

import functools

import jax
import memory_cases
import pytest
import value_cases
from lowering import IS_OLD_JAX, extract_backend_configs, is_known_to_jaxlib

from pallas_aot.compiler.mosaic import executor
from pallas_aot.compiler.mosaic.executor.ops import HANDLERS
from pallas_aot.payloads.targets import DeviceGeometry

CASES = {make_case.__name__: functools.cache(make_case) for make_case in (*value_cases.CASES, *memory_cases.CASES)}


@pytest.mark.parametrize("name", CASES)
def test_correct_kernel_matches_numpy_and_has_no_fault(name):
    case = CASES[name]()
    result = executor.execute_module(case.hlo, case.inputs, geometry=DeviceGeometry(case.cores))
    assert result.faults == ()
    assert result.printed == case.printed
    case.check_outputs(result.outputs)


@pytest.mark.parametrize(
    "name",
    [
        "make_control_flow_case",
        "make_dma_case",
        "make_alternating_cores_case",
        "make_random_bits_case",
        "make_special_float_case",
    ],
)
def test_translation_has_no_custom_call_and_matches_numpy(name):
    case = CASES[name]()
    translation = executor.translate_module(case.hlo, geometry=DeviceGeometry(case.cores))
    lowered = jax.jit(translation.function).trace(*translation.inputs).lower(lowering_platforms=("cpu",))
    assert "custom_call" not in lowered.as_text()
    torch_xla_options = {"xla_cpu_enable_fast_min_max": True}
    case.check_outputs(lowered.compile(torch_xla_options)(*case.inputs))


def test_every_operation_handler_is_used_by_some_test_kernel():
    kernels = [
        executor.decode_kernel(config)
        for make_case in CASES.values()
        for config in extract_backend_configs(make_case().hlo)
    ]
    tested_operations = {operation.name for kernel in kernels for operation in kernel.body.walk()}
    # This test runs with an old and a new JAX. With each, the test kernels must use every handled operation that its
    # jaxlib registers, except those that the kernels emit only with the other JAX.
    newer_operations = {"tpu.wait_dma", "math.log2", "arith.mulsi_extended", "arith.mului_extended"}
    tested_by_other_jax = newer_operations if IS_OLD_JAX else {"tpu.wait_dma2"}
    assert [
        name for name in HANDLERS if name not in tested_operations | tested_by_other_jax and is_known_to_jaxlib(name)
    ] == []
