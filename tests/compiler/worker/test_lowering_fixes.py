"""Kernels that an older JAX lowers to a wrong or invalid payload."""

import json
import re

import pytest
from support import (
    NEWEST_JAX,
    OLDEST_JAX,
    TESTED_JAX_RELEASES,
    Project,
    format_tpu_target,
    get_builder_python,
    make_manifest,
    make_slow_case,
)

SOURCE = """
    import jax, jax.numpy as jnp
    from jax import lax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def call_on_values(function, *arrays):
        def body(*references):
            references[-1][...] = function(*(reference[...] for reference in references[:-1]))
        return pl.pallas_call(body, jax.eval_shape(function, *arrays))(*arrays)

    def multiply_reference(x, y):
        return jnp.dot(x, y, preferred_element_type=jnp.int32 if x.dtype == jnp.uint8 else jnp.float32)

    def multiply(x, y):
        return call_on_values(multiply_reference, x, y)

    def power(x, y):
        return call_on_values(lax.pow, x, y)

    def list_final_counters(bounds):
        def step(carry, _):
            return (carry[0] + 1, carry[1] + carry[0]), None
        start, stop = bounds[0] + 5, bounds[1]
        static_start = lax.scan(step, (jnp.int32(5), jnp.int32(0)), None, length=4)[0]
        dynamic_start = lax.scan(step, (start, jnp.int32(0)), None, length=4)[0]
        never_entered = lax.while_loop(lambda s: s[0] < s[1], lambda s: (s[0] + 1, s[1], s[2] + 1), (start, stop, 0))
        return [static_start[0], dynamic_start[0], never_entered[0]]

    def count_reference(bounds):
        return jnp.stack(list_final_counters(bounds))

    def count(bounds):
        def body(bounds, output):
            for index, counter in enumerate(list_final_counters(bounds)):
                output[index] = counter
        in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
        output = jax.ShapeDtypeStruct((3,), jnp.int32)
        return pl.pallas_call(body, output, in_specs=[in_smem], out_specs=in_smem)(bounds)
"""
MANIFEST = """
    targets: [{target}]
    kernels:
      multiply:
        function: k:multiply
        reference: k:multiply_reference
        precision: highest
        signatures: {{matrix: {{dtype: [bf16, f32]}}, args: {{x: "dtype[128, 128]", y: "bf16[128, 128]"}}}}
      count:
        function: k:count
        reference: k:count_reference
        signatures: {{args: {{bounds: "i32[2]"}}}}
"""
JAX_CASES = [OLDEST_JAX, *(make_slow_case(jax) for jax in TESTED_JAX_RELEASES if jax != OLDEST_JAX)]


@pytest.fixture(scope="module", params=JAX_CASES)
def built_project(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("lowering_fixes"))
    project.python_option = "--python", get_builder_python(request.param)
    project.write("k.py", SOURCE).write("kernels.yaml", MANIFEST.format(target=format_tpu_target("v6e")))
    project.build(*project.python_option)
    return project


def test_highest_precision_is_kept_only_with_f32_operands(built_project):
    text = built_project.run_cli("inspect", "multiply", "--mlir", "--signature", "1").stdout
    text += built_project.run_cli("inspect", "multiply", "--mlir", "--signature", "2").stdout

    products = re.findall(r"tpu.matmul.*", text)

    operand_dtypes = [re.findall(r"vector<128x128x(\w+)>", product)[:2] for product in products]
    assert operand_dtypes == [["bf16", "bf16"], ["f32", "f32"]]
    assert ["contract_precision<fp32>" in product for product in products] == [False, True]


def test_verify_passes_for_final_loop_counters_and_matrix_products(built_project):
    reports = json.loads(built_project.run_cli("verify", "--run", "--json", *built_project.python_option).stdout)
    assert [report["checks"]["run"]["status"] for report in reports] == ["passed"] * 3


@pytest.mark.parametrize(
    ("function", "arguments", "message", "jax"),
    [
        (
            "multiply",
            'x: "u8[128, 128]", y: "u8[128, 128]"',
            "operand of dtype uint8, which a TPU would read",
            OLDEST_JAX,
        ),
        make_slow_case("multiply", 'x: "u8[128, 128]", y: "u8[128, 128]"', "Unsigned integer dtype uint8", NEWEST_JAX),
        ("power", 'x: "f32[8, 128]", y: "u8[8, 128]"', "exponent of dtype uint8", OLDEST_JAX),
    ],
)
def test_build_rejects_unsigned_operand_that_would_be_read_as_signed(project, function, arguments, message, jax):
    project.write("k.py", SOURCE).write(
        "kernels.yaml", make_manifest(f"k:{function}", signatures=f"{{args: {{{arguments}}}}}")
    )

    stderr = project.build("--python", get_builder_python(jax), status=1).stderr

    assert message in stderr
    assert re.search(r"at k\.py:\d+", stderr)
