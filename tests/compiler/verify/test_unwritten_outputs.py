"""Tests that `verify --run` finds outputs that derive from unwritten memory, and of the key `partial_outputs`."""

import json

import pytest
from support import Project, format_tpu_target, make_slow_case

KERNEL_SOURCE = """
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def call_kernel(kernel, x, dtype=None):
        out_shape = jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)
        return pl.pallas_call(kernel, out_shape, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])(x)

    def copy_first_rows(x):
        def kernel(x_ref, out_ref, scratch_ref):
            out_ref[:8] = x_ref[:8]
        return call_kernel(kernel, x)

    def compare_with_scratch(x):
        def kernel(x_ref, out_ref, scratch_ref):
            scratch_ref[:8] = x_ref[:8]
            out_ref[...] = (scratch_ref[...] > 0).astype(jnp.int32)
        return call_kernel(kernel, x, dtype=jnp.int32)

    def accumulate_into_scratch(x):
        def kernel(x_ref, out_ref, scratch_ref):
            out_ref[...] = scratch_ref[...] + x_ref[...]
        return call_kernel(kernel, x)

    def compute_log(x):
        def kernel(x_ref, out_ref, scratch_ref):
            out_ref[...] = jnp.log(x_ref[...])
        return call_kernel(kernel, x)

    def identity(x):
        return x

    def negate(x):
        return -x
"""
# By kernel name: the function, its dtype, other manifest keys, the expected status and a substring of the detail.
CASES = {
    "unwritten_rows": ("copy_first_rows", "f32", "", "failed", "within [8:16, :] of shape [16, 128]"),
    "derived_without_nan": ("compare_with_scratch", "f32", "", "failed", "within [8:16, :] of shape [16, 128]"),
    "arithmetic_nan": ("compute_log", "f32", "", "passed", "no reference"),
    "random_integers": ("copy_first_rows", "i32", "", "undecided", "give it a `sample`"),
    "allowed": ("copy_first_rows", "bf16", "partial_outputs: true, reference: 'k:identity'", "passed", "error 0"),
    "allowed_but_wrong": (
        "copy_first_rows",
        "f32",
        "partial_outputs: true, reference: 'k:negate'",
        "failed",
        "[0:8, :]",
    ),
    "nothing_defined": ("accumulate_into_scratch", "f32", "partial_outputs: true", "undecided", "Every element"),
}


@pytest.fixture(scope="module", params=[format_tpu_target("v6e"), make_slow_case("cpu")], ids=["v6e", "cpu"])
def run_checks(tmp_path_factory, request):
    lines = [f"targets: [{request.param}]", "kernels:"]
    for name, (function, dtype, extra_keys, _, _) in CASES.items():
        signature = f"{{args: {{x: '{dtype}[16, 128]'}}}}"
        lines.append(f"  {name}: {{function: 'k:{function}', signatures: {signature}, {extra_keys}}}")
    project = Project(tmp_path_factory.mktemp("unwritten")).write("k.py", KERNEL_SOURCE)
    project.write("kernels.yaml", "\n".join(lines)).build()
    reports = json.loads(project.run_cli("verify", "--run", "--json", "--jobs", "1", status=1).stdout)
    return {report["kernel"]: report["checks"]["run"] for report in reports}


@pytest.mark.parametrize("name", CASES)
def test_verify_run_judges_elements_that_derive_from_unwritten_memory(run_checks, name):
    *_, expected_status, expected_detail = CASES[name]

    assert run_checks[name]["status"] == expected_status
    assert expected_detail in run_checks[name]["detail"]
