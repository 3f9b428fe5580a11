"""Tests of entire modules: calls inside control flow, poisoned outputs, Mosaic versions and unsupported features."""

import base64
import json
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from lowering import (
    DMA,
    IN_HBM,
    IN_SMEM,
    IS_OLD_JAX,
    TILE,
    extract_backend_configs,
    lower_to_hlo,
    make_custom_call,
    make_int32_array,
    make_mosaic_text_case,
    make_random_floats,
    serialize_mosaic,
    to_shape_struct,
)

from pallas_aot.compiler.mosaic import executor

X = make_random_floats()


def add_row(row, x):
    def kernel(row, x, out):
        out[...] = x[...] + x[pl.ds(row[0], 1)]

    return pl.pallas_call(kernel, to_shape_struct(X), in_specs=[IN_SMEM, pl.BlockSpec()])(row.reshape(1), x)


def call_in_control_flow(rows, x):
    """Call a kernel inside a loop, a branch and a function, followed by operations that would hide a NaN."""

    def step(index, x):
        return lax.cond(index != 1, lambda: jax.jit(add_row)(rows[index], x), lambda: x * 2)

    x = jnp.nan_to_num(add_row(rows[3], lax.fori_loop(0, 3, step, x)))
    return x, x.argmax(1), x.argmin(1).astype(np.uint8)


@pytest.fixture(scope="module")
def hlo():
    return lower_to_hlo(call_in_control_flow, make_int32_array(0, 0, 0, 0), X)


@pytest.fixture(scope="module")
def translated_function(hlo):
    return jax.jit(executor.translate_module(hlo).function)


def test_translation_runs_calls_in_loops_branches_and_functions(translated_function):
    expected = (X + X[4]) * 2
    expected = expected + expected[5]
    expected = expected + expected[6]
    out, largest, _ = translated_function(make_int32_array(4, 99, 5, 6), X)
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(largest, expected.argmax(1))


@pytest.mark.parametrize("rows", [(8, 0, 0, 0), (0, 0, 0, -1)])
def test_fatal_fault_in_any_kernel_call_sets_all_outputs_to_nan_or_extreme_integer(translated_function, rows):
    out, signed, unsigned = translated_function(make_int32_array(*rows), X)
    assert np.isnan(out).all()
    assert (signed == np.iinfo(np.int32).min).all()
    assert (unsigned == np.iinfo(np.uint8).max).all()


def test_execution_reports_one_fault_per_call(hlo):
    run = executor.execute_module(hlo, [make_int32_array(8, 0, 9, 0), X])
    assert [fault.detail[:18] for fault in run.faults] == ["The range [8:9] do", "The range [9:10] d"]


def test_translation_is_deterministic(hlo):
    def lower_to_text():
        translation = executor.translate_module(hlo)
        return jax.jit(translation.function).trace(*translation.inputs).lower(lowering_platforms=("cpu",)).as_text()

    assert lower_to_text() == lower_to_text()


def test_module_without_kernel_runs():
    """From JAX 0.10, the TPU lowering of `scan` starts with a custom call that allocates an empty array."""
    [out] = executor.execute_module(lower_to_hlo(lambda x: lax.map(jnp.negative, x), X), [X]).outputs
    np.testing.assert_array_equal(out, -X)


def test_runner_rejects_inputs_of_wrong_shape(hlo):
    with pytest.raises(ValueError, match=r"got \(int32\[1\], .*expected \(int32\[4\], float32\[8, 128\]\)"):
        executor.execute_module(hlo, [make_int32_array(0), X])


def reserialize_config(config, **options):
    """Return `config` serialized again with `options`, without its source locations."""
    body = base64.b64decode(json.loads(config)["custom_call_config"]["body"])
    return serialize_mosaic(body, passes="mosaic-serde{serialize=false},strip-debuginfo,", **options)


@pytest.mark.parametrize("version", [4, 7, *([] if IS_OLD_JAX else [11])])
def test_executor_runs_older_mosaic_versions(version):
    """The forms of iotas, gathers and DMA waits differ between these Mosaic versions."""

    def kernel(x, out):
        pltpu.sync_copy(x, out)
        out[...] = jnp.take_along_axis(out[...], 127 - lax.broadcasted_iota(np.int32, TILE, 1), 1)

    [config] = extract_backend_configs(lower_to_hlo(pl.pallas_call(kernel, to_shape_struct(X)), X))
    run = executor.execute_module(
        lower_to_hlo(make_custom_call(reserialize_config(config, version=version), to_shape_struct(X)), X), [X]
    )
    np.testing.assert_array_equal(run.outputs[0], X[:, ::-1])
    assert run.faults == ()


def test_decoded_operations_have_stack_frames_only_if_payload_has_locations(hlo):
    config = extract_backend_configs(hlo)[0]
    [store] = (
        operation for operation in executor.decode_kernel(config).body.walk() if operation.name == "tpu.vector_store"
    )
    assert store.frames[0] == (__file__, add_row.__code__.co_firstlineno + 2)
    assert not any(operation.frames for operation in executor.decode_kernel(reserialize_config(config)).body.walk())


def test_decoder_unescapes_location_path():
    source = r'func.func @main() { "tpu.trace_stop"() : () -> () loc("k\C3\A9 \22a\22\\.py":7:1) return }'
    [operation] = executor.decode_kernel(serialize_mosaic(source.replace("return", "\nreturn"))).body.operations
    assert operation.frames == (('ké "a"\\.py', 7),)


def get_unsupported_error(hlo):
    """Return the `UnsupportedError` that translating `hlo` raises, after a round trip through pickle."""
    with pytest.raises(executor.UnsupportedError) as exc_info:
        executor.translate_module(hlo)
    return pickle.loads(pickle.dumps(exc_info.value))


@pytest.mark.parametrize(
    ("line", "operation", "reason"),
    [
        ("math.sinh %x : !x", "math.sinh", "does not implement this operation"),
        ("arith.negf %x {saturate} : !x", "arith.negf", "attribute `saturate`"),
        (
            "%t = arith.fptosi %x : !x to vector<8x128xi3>\narith.sitofp %t : vector<8x128xi3> to !x",
            "arith.fptosi",
            "i3",
        ),
    ],
)
def test_unsupported_error_names_operation_and_reason(line, operation, reason):
    error = get_unsupported_error(make_mosaic_text_case({"x": X}, {line: X}).hlo)
    assert error.operation == operation
    assert reason in str(error)
    assert error.frames


def test_remote_dma_error_has_reason_and_source_line():
    def kernel(x, out, send_semaphore, receive_semaphore):
        pltpu.make_async_remote_copy(x, out, send_semaphore, receive_semaphore, 1, pl.DeviceIdType.LOGICAL).start()

    error = get_unsupported_error(
        lower_to_hlo(pl.pallas_call(kernel, to_shape_struct(X), scratch_shapes=[DMA, DMA]), X)
    )
    assert error.operation == "tpu.enqueue_dma"
    assert "another device" in error.reason
    assert (__file__, kernel.__code__.co_firstlineno + 1) in error.frames


@pytest.mark.parametrize(
    ("attributes", "options", "reason"),
    [
        ("tpu.core_type = #tpu.core_type<sc_scalar_subcore>", {}, "SparseCore"),
        ("reversed_grid", {}, "attribute `reversed_grid`"),
        ("", {"flush_to_zero": True}, "attribute `flush_to_zero`"),
        ("", {"body": "AAAA"}, "cannot parse the payload"),
    ],
)
def test_decoder_rejects_unsupported_call(attributes, options, reason):
    with pytest.raises(executor.UnsupportedError, match=reason):
        executor.decode_kernel(
            serialize_mosaic(f"func.func @main() attributes {{{attributes}}} {{ return }}", **options)
        )


def test_translation_rejects_tpu_only_custom_call():
    error = get_unsupported_error(lower_to_hlo(lambda x: lax.approx_max_k(x, 2), make_random_floats(8, 4096)))
    assert "Reduce" in error.operation
    assert error.frames[0][0] == __file__


def test_rejected_kernel_error_has_source_line_of_call():
    config = serialize_mosaic("func.func @main() { return }", flush_to_zero=True)
    assert (
        get_unsupported_error(lower_to_hlo(lambda x: make_custom_call(config, to_shape_struct(X))(x), X)).frames[0][0]
        == __file__
    )


def test_translation_updates_aliased_array_in_place():
    """Copying the entire aliased array at each grid step would make the run time quadratic in its size."""

    def kernel(row, _cache, out):
        step = pl.program_id(0)
        pl.when(step != 1)(lambda: pltpu.sync_copy(row, out.reshape(40, 128).at[pl.ds(step * 8, 8)]))

    cache = make_random_floats(5, *TILE, seed=1)
    specs = {"in_specs": [pl.BlockSpec(), IN_HBM], "out_specs": IN_HBM}
    call = pl.pallas_call(kernel, to_shape_struct(cache), grid=(3,), input_output_aliases={1: 0}, **specs)
    compiled = jax.jit(executor.translate_module(lower_to_hlo(call, X, cache)).function).lower(X, cache).compile()
    inside_loops = compiled.as_text().partition("ENTRY")[0]
    assert not re.search(r"\[(5,8|40),128\]\S* copy\(", inside_loops)
    np.testing.assert_array_equal(compiled(X, cache)[0], [X, cache[1], X, *cache[3:]])
