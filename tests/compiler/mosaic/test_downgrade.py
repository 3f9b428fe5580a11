"""Tests of each downgrade pattern. The payload runs before and after the rewrite, and an old jaxlib compiles it."""

import functools
import json
import os
import re
import subprocess
import textwrap
from typing import NamedTuple

import downgrade_cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir import ir
from lowering import (
    DMA,
    IN_HBM,
    IN_SMEM,
    IS_NEWEST_JAX,
    TILE,
    Case,
    extract_backend_configs,
    make_mlir_context,
    make_mosaic_text_case,
    make_random_floats,
    make_random_integers,
    make_value_case,
    serialize_mosaic,
    to_shape_struct,
)
from memory_cases import make_cross_core_dma_case, make_revisited_output_case

from pallas_aot.compiler.mosaic import executor
from pallas_aot.compiler.mosaic.downgrade import PATTERNS, TooNewError, downgrade_payload
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS, LoweringOptions
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.lowering.convert_calls import downgrade_calls
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode
from pallas_aot.payloads.targets import DeviceGeometry

pytestmark = pytest.mark.skipif(
    not IS_NEWEST_JAX, reason="only the newest JAX emits every form that the patterns rewrite"
)
BF16, F32, I32, U32 = jnp.bfloat16, np.float32, np.int32, np.uint32
FLOAT_LOG_OPERATION = '"tpu.log"(%t) {tag = "$f0", formatted = true} : (f32) -> ()'
OLD_LIBTPU_OPTIONS = LoweringOptions(jax.__version__, "0.0.21", 7, (2025, 8, 13), as_exported=True, downgrades=True)


def make_dma_wait_case():
    x = make_random_floats(2, *TILE)

    def kernel(x, out, semaphores):
        first_copy = pltpu.make_async_copy(x.at[1], out.at[0], semaphores.at[0])
        first_copy.start()
        pltpu.async_copy(x.at[:1], out.at[1:], semaphores.at[1]).wait()
        first_copy.wait()

    call = pl.pallas_call(kernel, to_shape_struct(x), in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=[DMA((2,))])
    return Case(call, [x], {"out": x[::-1]})


def make_scalar_reference_case():
    x = make_random_floats(16, 128)
    n = np.array(3, I32)

    def kernel(n, x, out, twice):
        out[...], twice[...] = x[...] * n[...].astype(F32), n[...] * 2

    block = pl.BlockSpec(TILE, lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        [to_shape_struct(x), to_shape_struct(n)],
        grid=(2,),
        in_specs=[IN_SMEM, block],
        out_specs=[block, IN_SMEM],
    )
    return Case(call, [n, x], {"out": x * 3, "twice": np.array(6, I32)})


def make_fixed_block_case():
    """Return a `pl.kernel` case, whose windows have affine maps instead of index map functions."""
    x = make_random_floats()
    factors = np.array([2, 3], F32)

    def function(factors, x):
        def kernel(factors, x, out, buffer):
            pltpu.sync_copy(x, buffer)
            buffer[...] *= factors[1]
            pltpu.sync_copy(buffer, out)

        mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=1)
        call = pl.kernel(kernel, to_shape_struct(x), mesh=mesh, scratch_types=[pltpu.VMEM(TILE, F32)])
        return call(pltpu.with_memory_space_constraint(factors, pltpu.SMEM), x)

    return Case(function, [factors, x], {"out": x * 3})


def make_debug_print_case():
    def kernel(n, out):
        pl.debug_print("{} and {}", n[0], n[1])
        out[0] = n[0]

    n = np.array([-1, 2], I32)
    call = pl.pallas_call(kernel, to_shape_struct(n[:1]), in_specs=[IN_SMEM], out_specs=IN_SMEM)
    return Case(call, [n], {"out": n[:1]}, printed=("-1 and 2",))


def make_compiler_hint_case():
    x = make_random_floats()
    rows = {
        """%t1 = "tpu.annotate"(%x_ref) {no_store = true} : (!x_ref) -> !x_ref
           %t2 = arith.constant 1 : i32
           "tpu.trace_value"(%t2) {label = "a"} : (i32) -> ()
           "tpu.request_p_state"() {p_state = 1 : i32} : () -> ()
           vector.load %t1[%c0, %c0] : !x_ref, !x""": x,
        '"tpu.reshape"(%x) : (!x) -> !out': x.reshape(1, *TILE),
    }
    return make_mosaic_text_case({"x": x}, rows)


def make_packing_case():
    x = make_random_floats()
    y = make_random_floats(seed=1)
    x[0, :3] = np.inf, -0.0, 1 + 2**-8
    low, high = (array.astype(BF16).view(np.uint16).astype(U32) for array in (x, y))
    unpack = '"tpu.unpack_elementwise"(%p) {{source_type = bf16, index = {} : i32}} : (!p) -> !out'
    rows = {
        '"tpu.pack_elementwise"(%x, %y) {target_type = bf16} : (!x, !x) -> !out': low | high << 16,
        unpack.format(0): (low << 16).view(F32),
        unpack.format(1): (high << 16).view(F32),
    }
    return make_mosaic_text_case({"x": x, "y": y, "p": low | high << 16}, rows)


def make_conversion_case():
    words = make_random_integers(dtype=U32)
    halves = make_random_integers(32, 128, dtype=np.int16)
    x = make_random_floats(32, 128) * 2**31
    # Converted to f32, the first value rounds up, the second is a tie that rounds to even, and the third rounds up.
    words[0, :3] = 2**32 - 1, 2**31 + 2**7, 2**31 + 2**7 + 1
    x[0, :8] = np.nan, np.inf, -np.inf, 2**31, 2**32, 0.9, 254.5, 256

    def saturate_to(dtype):
        return np.clip(np.nan_to_num(x.astype(np.float64)), 0, np.iinfo(dtype).max).astype(dtype)

    def to_uint8(h):
        return h.astype(np.uint8)

    rows = {
        "u32 to f32": (lambda w, h, x: w.astype(F32), words.astype(F32)),
        "u16 to bf16": (lambda w, h, x: h.astype(np.uint16).astype(BF16), halves.view(np.uint16).astype(BF16)),
        "to u32": (lambda w, h, x: x.astype(U32), saturate_to(U32)),
        "to u8": (lambda w, h, x: x.astype(np.uint8), saturate_to(np.uint8)),
        "u8 to i16": (lambda w, h, x: to_uint8(h).astype(np.int16), halves & 255),
        "i8 to i16": (lambda w, h, x: h.astype(np.int8).astype(np.int16), halves << 8 >> 8),
        "signed": (lambda w, h, x: h < 5, halves < 5),
        "unsigned": (lambda w, h, x: h.astype(np.uint16) < 5000, halves.view(np.uint16) < 5000),
        "scalar bits": (
            lambda w, h, x: jnp.full(TILE, jax.lax.bitcast_convert_type(x[1, 2], I32)),
            np.full(TILE, x[1, 2].view(I32)),
        ),
    }
    return make_value_case([words, halves, x], rows)


def make_reduction_case():
    x = make_random_floats(16, 128).round()  # Whole numbers repeat, so argmax and argmin must break many ties.
    x[1, [5, 9]] = np.nan
    x[2] = -np.inf
    rows = {
        "argmax": (lambda x: jnp.argmax(x, 1, keepdims=True), x.argmax(1, keepdims=True).astype(I32)),
        "argmin": (lambda x: jnp.argmin(x, 0, keepdims=True), x.argmin(0, keepdims=True).astype(I32)),
        "max": (lambda x: x.max(1, keepdims=True), x.max(1, keepdims=True)),
        "reciprocal": (lambda x: pl.reciprocal(x[8:] * 0 + 4), np.full(TILE, 0.25, F32)),
    }
    return make_value_case([x], rows)


def make_shape_case():
    x = make_random_floats(4, 16, 128)
    row = make_random_integers(4)
    rows = {
        "f32": (lambda x, row: x.swapaxes(0, 1), x.swapaxes(0, 1)),
        "bf16": (lambda x, row: x.astype(BF16).swapaxes(0, 1), x.astype(BF16).swapaxes(0, 1)),
        "row": (lambda x, row: jnp.broadcast_to(row.reshape(4, 1, 1), x.shape), np.tile(row[:, None, None], (16, 128))),
        "slice": (lambda x, row: jnp.broadcast_to(x[0, :, :1], (16, 256))[8:, 128:], np.tile(x[0, 8:, :1], 128)),
    }
    return make_value_case([x, row], rows)


def make_batched_product_case():
    a, b, c = (make_random_floats(2, 128, 128, seed=seed).round().astype(BF16) for seed in range(3))
    int8_values = make_random_integers(2, 32, 128, dtype=np.int8)

    def make_product_row(formula, first, second, dtype=F32):
        arrays = a, b, c, int8_values
        expected = np.einsum(formula, arrays[first].astype(dtype), arrays[second].astype(dtype))
        return lambda *x: jnp.einsum(formula, x[first], x[second], preferred_element_type=dtype), expected

    rows = {
        formula: make_product_row(formula, 0, 1)
        for formula in ("bmk,bkn->bmn", "bmk,bnk->bmn", "bkm,bkn->bmn", "bkm,bnk->bmn")
    }
    return make_value_case([a, b, c, int8_values], rows | {"int8": make_product_row("bmk,bnk->bmn", 3, 3, I32)})


def make_narrow_slice_case():
    x = make_random_floats(2, 16, 128).astype(BF16)
    n = make_random_integers(2, 32, 128, dtype=np.int8)
    return make_value_case([x, n], {"bf16": (lambda x, n: x[1], x[1]), "i8": (lambda x, n: n[1], n[1])})


CASES = [
    make_dma_wait_case,
    make_cross_core_dma_case,
    make_scalar_reference_case,
    make_fixed_block_case,
    make_compiler_hint_case,
    make_packing_case,
    make_conversion_case,
    make_reduction_case,
    make_shape_case,
    make_batched_product_case,
    make_narrow_slice_case,
    make_debug_print_case,
    *downgrade_cases.CASES,
]


def downgrade_case(case, options=OLD_LIBTPU_OPTIONS):
    """Return the downgraded HLO module of `case`, and the names of the patterns that were applied."""
    lowered = jax.jit(case.function).trace(*case.inputs).lower(lowering_platforms=("tpu",))
    layouts = downgrade_calls(lowered.compiler_ir("stablehlo"), options, keep_locations=False)
    pattern_names = {name for layout in layouts.values() for name in layout.rules + layout.hints}
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(), pattern_names


class DowngradedCase(NamedTuple):
    case: Case
    hlo: bytes
    pattern_names: set[str]


@functools.cache
def get_downgraded_case(make_case):
    case = make_case()
    return DowngradedCase(case, *downgrade_case(case))


@pytest.mark.parametrize("make_case", CASES)
def test_downgrade_preserves_outputs(make_case):
    case, downgraded_hlo, pattern_names = get_downgraded_case(make_case)
    assert pattern_names
    for hlo in case.hlo, downgraded_hlo:
        run = executor.execute_module(hlo, case.inputs, geometry=DeviceGeometry(case.cores))
        assert (run.faults, run.printed) == ((), case.printed)
        case.check_outputs(run.outputs)


def test_patterns_all_have_test_case():
    assert {pattern.name for pattern in PATTERNS} == {
        name for make_case in CASES for name in get_downgraded_case(make_case).pattern_names
    }


def test_downgraded_payloads_compile_with_old_jaxlib(tmp_path):
    program = """
        import sys
        from pallas_aot.compiler.protocol import *
        from pallas_aot.compiler.worker.jaxlib_session import JaxlibSession
        for path in sys.argv[1:]:
            request = ReadRequest("compile", path, (0, 2**30), 6)
            print(path, JaxlibSession().handle_request(RequestEnvelope(request, 60)))
    """
    for make_case in CASES:
        (tmp_path / make_case.__name__).write_text(*extract_backend_configs(get_downgraded_case(make_case).hlo))
    command = [
        os.environ["PALLAS_AOT_TEST_PROXY_PYTHON"],
        "-c",
        textwrap.dedent(program),
        *(make_case.__name__ for make_case in CASES),
    ]
    stdout = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert stdout.splitlines() == [f"{make_case.__name__} ReadSuccess(text='')" for make_case in CASES]


def format_downgraded_payload(case, libtpu="0.0.21"):
    """Return the text of the case's payload after a downgrade for `libtpu`."""
    [row] = [row for row in TOOLCHAINS if row.libtpu == libtpu]
    hlo, _ = downgrade_case(case, OLD_LIBTPU_OPTIONS._replace(libtpu=libtpu, mosaic=row.mosaic))
    [config] = extract_backend_configs(hlo)
    with make_mlir_context():
        return str(ir.Module.parse(extract_mosaic_bytecode(config))).replace("stable_mosaic.", "")


@pytest.mark.parametrize("libtpu", ["0.0.21", "0.0.37"])
def test_downgrade_renames_entry_function_to_main(libtpu):
    text = format_downgraded_payload(make_dma_wait_case(), libtpu)
    assert text.startswith("module @kernel ")
    assert re.findall(r'sym_name = "(\w+)"', text) == ["main"]
    assert "core_type" not in text


def test_downgrade_keeps_core_type_for_libtpu_that_reads_it():
    assert 'sym_name = "kernel", tpu.core_type = #tpu.core_type<tc>' in format_downgraded_payload(
        make_dma_wait_case(), "0.0.40"
    )


@pytest.mark.parametrize(("libtpu", "has_scalar_result"), [("0.0.21", False), ("0.0.50", False), ("0.0.53", True)])
def test_downgrade_rewrites_reduction_to_scalar(libtpu, has_scalar_result):
    text = format_downgraded_payload(downgrade_cases.make_scalar_reductions(), libtpu)
    result_types = re.findall(r"vector.multi_reduction.* -> (\w+)", text)
    assert len(result_types) == 4
    assert (set(result_types) != {"vector"}) == has_scalar_result


@pytest.mark.parametrize(
    ("operation", "last_libtpu_without", "first_libtpu_with"),
    [
        ("arith.negf", "0.0.34", "0.0.35"),
        ("math.sin", "0.0.35", "0.0.37"),
        ("arith.cmpf", "0.0.37", "0.0.40"),
        ("math.rsqrt", "0.0.40", "0.0.41"),
        ("math.log1p", "0.0.41", "0.0.42"),
        ("tpu.reciprocal", "0.0.44", "0.0.46"),
    ],
)
def test_downgrade_computes_bf16_operation_in_f32(operation, last_libtpu_without, first_libtpu_with):
    def find_element_types(libtpu):
        cases = downgrade_cases.make_narrow_float_functions(), downgrade_cases.make_narrow_negation()
        text = "\n".join(format_downgraded_payload(case, libtpu) for case in cases)
        return set(re.findall(rf'"{operation}".* : \(vector<16x128x(\w+)>', text))

    assert find_element_types("0.0.21") == {"f32"}
    assert find_element_types(last_libtpu_without) == {"f32"}
    assert find_element_types(first_libtpu_with) == {"bf16"}


def test_downgrade_keeps_wait_dma_for_libtpu_that_supports_it():
    newer_options = OLD_LIBTPU_OPTIONS._replace(libtpu="0.0.50", mosaic=18)
    _, pattern_names = downgrade_case(make_dma_wait_case(), newer_options)
    assert not any("wait_dma" in name for name in pattern_names)


def make_snippet_factory(text, result=None):
    return lambda: make_mosaic_text_case(
        {"x": make_random_floats(), "w": make_random_integers()},
        {text: make_random_floats() if result is None else result},
    )


@pytest.mark.parametrize(
    ("make_case", "feature", "supported_since"),
    [
        (make_snippet_factory("math.erf %x : !x"), "math.erf", "0.0.35"),
        (make_snippet_factory("math.sinh %x : !x"), "math.sinh", "0.0.55"),
        (make_snippet_factory("math.exp %x fastmath<fast> : !x"), "math.exp with #arith.fastmath<fast>", "0.0.55"),
        (make_snippet_factory('"math.exp"(%x) {unheard.of} : (!x) -> !x'), "math.exp:unheard.of=unit", "0.0.55"),
        (
            make_snippet_factory("arith.uitofp %w : !w to !out", make_random_floats(dtype=BF16)),
            "arith.uitofp",
            "0.0.37",
        ),
        (
            make_snippet_factory("%t = arith.cmpf une, %x, %x : !x\narith.negf %x : !x"),
            "arith.cmpf:predicate=13",
            "0.0.53",
        ),
        (
            make_snippet_factory("arith.truncf %x : !x to !out", make_random_floats(dtype=jnp.float4_e2m1fn)),
            "arith.truncf with f4E2M1FN",
            "0.0.24",
        ),
        (
            make_snippet_factory("arith.constant dense<[[1, 2]]> : !out", make_random_integers(1, 2)),
            "arith.constant with a constant whose",
            "0.0.55",
        ),
        (
            make_snippet_factory(f"%t = arith.constant 1.0 : f32\n{FLOAT_LOG_OPERATION}\narith.negf %x : !x"),
            "tpu.log with a placeholder",
            "0.0.44",
        ),
        (make_revisited_output_case, "func.func with #tpu.revisit_mode<any>", "0.0.37"),
    ],
)
def test_downgrade_error_names_unsupported_feature(make_case, feature, supported_since):
    with pytest.raises(LoweringError, match=f"libtpu 0.0.21 does not support {feature}.* {supported_since}\\."):
        downgrade_case(make_case())


def test_downgrade_error_names_required_mosaic_version():
    product = '"tpu.matmul"(%x, %x, %x) {transpose_lhs_hint = true} : (!x, !x, !x) -> !x'
    with pytest.raises(LoweringError, match=r"Mosaic version 13 \(.*transpose_lhs_hint.* is 0\.0\.44"):
        downgrade_case(make_mosaic_text_case({"x": make_random_floats(8, 8)}, {product: make_random_floats(8, 8)}))


class TestBackendConfig:
    def downgrade_config(self, libtpu="0.0.21", top_level_keys=None, **options):
        config = json.loads(serialize_mosaic("func.func @main() { return }", **options)) | (top_level_keys or {})
        payload = downgrade_payload(json.dumps(config), 3, libtpu, 7)
        assert extract_mosaic_bytecode(payload.config) != extract_mosaic_bytecode(json.dumps(config))
        keys = json.loads(payload.config)
        del keys["custom_call_config"]["body"]
        return keys, payload.rules + payload.hints

    def test_downgrade_drops_and_reports_unsupported_compiler_hints(self):
        flags = {"flag_configs": [{"flag_type": "XLA_TPU_FORCE_LP_LLO_SCHEDULER", "value": {"boolean_value": True}}]}
        cost = {"flops": 1, "remote_bytes_transferred": 0}
        keys, pattern_names = self.downgrade_config(
            top_level_keys=flags, disable_semaphore_checks=True, cost_estimate=cost
        )
        assert keys == {"custom_call_config": {"cost_estimate": {"flops": 1}}}
        assert pattern_names == ("disable_semaphore_checks", "the flag XLA_TPU_FORCE_LP_LLO_SCHEDULER")

    def test_downgrade_keeps_hint_that_libtpu_supports(self):
        _, pattern_names = self.downgrade_config("0.0.35", disable_semaphore_checks=True)
        assert pattern_names == ()

    def test_downgrade_converts_output_memory_colors(self):
        keys, pattern_names = self.downgrade_config(output_memory_space_colors=[{"color": 2, "shape_index": [1]}])
        assert (keys, len(pattern_names)) == ({"custom_call_config": {"output_memory_colors": [-1, 2, -1]}}, 1)

    @pytest.mark.parametrize(
        ("top_level_keys", "feature", "supported_since"),
        [
            ({"sparse_core_config": {"tiling": "x"}}, "the key sparse_core_config", "0.0.32"),
            ({"flag_configs": [{"flag_type": "XLA_TPU_FAST_MATH"}]}, "the flag XLA_TPU_FAST_MATH", None),
        ],
    )
    def test_downgrade_rejects_unsupported_key_or_flag(self, top_level_keys, feature, supported_since):
        with pytest.raises(TooNewError) as exception_info:
            self.downgrade_config(top_level_keys=top_level_keys)
        assert (exception_info.value.feature, exception_info.value.supported_since) == (feature, supported_since)
