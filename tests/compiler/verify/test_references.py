"""Tests of argument binding for a kernel's `reference` and `sample`, and of matching the reference's outputs."""

import json

import pytest
from support import DEVICE, Project, format_targets_line, format_tpu_target, make_manifest, requires_backend

SOURCE = """
    import functools
    import jax, jax.numpy as jnp, numpy as np

    def subtract(x, y): return x - y
    def subtract_swapped(x, y): return y - x
    def subtract_varargs(x, *rest): return x - rest[0]
    def subtract_scaled(x, y, scale=3.0): return (x - y) * scale
    def sum_and_difference(x, y): return {"sum": x + y, "parts": [{"difference": x - y, "left": x}]}

    def reordered(y, x): return x - y
    def reordered_positional_only(y, x, /): return x - y
    def keyword_only(*, y, x): return x - y
    def renamed(a, b): return a - b
    def partly_renamed(right, x): return x - right
    def any_keyword(**arguments): return arguments["x"] - arguments["y"]
    def any_position(*arguments): return arguments[0] - arguments[1]
    def scale_first(scale, y, x): return (x - y) * scale
    reordered_jit = jax.jit(reordered)
    reordered_partial = functools.partial(scale_first, 1.0)
    def reordered_keys(x, y): return {"parts": [{"left": x, "difference": x - y}], "sum": x + y}
    def in_f32(x, y): return x.astype(jnp.float32) - y.astype(jnp.float32)
    def in_f32_wrong(x, y): return in_f32(y, x)
    def in_numpy_f64(x, y): return np.asarray(x, np.float64) - np.asarray(y, np.float64)

    def take(table, index): return table.at[index].get(mode="fill")
    def take_third(index, table): return jnp.broadcast_to(table[3], (*index.shape, 128))
    def sample_reordered(index, table): return {"index": np.full(index.shape, len(table) - 5)}
    def sample_keyword_only(*, index, table): return sample_reordered(index, table)
"""
F32_SIGNATURE = '{args: {x: "f32[8, 128]", y: "f32[8, 128]"}}'
BF16_SIGNATURE = F32_SIGNATURE.replace("f32", "bf16")
VARARGS_SIGNATURE = '{args: {x: "f32[8, 128]", rest: ["f32[8, 128]"]}}'
INDEXED_SIGNATURE = '{args: {table: "f32[8, 128]", index: "i32[4]"}}'
# By kernel name: function, reference, other manifest keys, signature and expected status.
CASES = {
    "reordered": ("subtract", "reordered", "grad: [x, y]", F32_SIGNATURE, "passed"),
    "wrong_kernel": ("subtract_swapped", "reordered", "", F32_SIGNATURE, "failed"),
    "positional_only": ("subtract", "reordered_positional_only", "", F32_SIGNATURE, "passed"),
    "keyword_only": ("subtract", "keyword_only", "", F32_SIGNATURE, "passed"),
    "renamed": ("subtract", "renamed", "", F32_SIGNATURE, "passed"),
    "partly_renamed": ("subtract", "partly_renamed", "", F32_SIGNATURE, "passed"),
    "any_keyword": ("subtract", "any_keyword", "", F32_SIGNATURE, "passed"),
    "any_position": ("subtract", "any_position", "", F32_SIGNATURE, "passed"),
    "kernel_varargs": ("subtract_varargs", "partly_renamed", "", VARARGS_SIGNATURE, "passed"),
    "kernel_default": ("subtract_scaled", "scale_first", "", F32_SIGNATURE, "passed"),
    "jit": ("subtract", "reordered_jit", "", F32_SIGNATURE, "passed"),
    "partial": ("subtract", "reordered_partial", "", F32_SIGNATURE, "passed"),
    "sample": ("take", "take_third", "sample: k:sample_reordered", INDEXED_SIGNATURE, "passed"),
    "sample_keyword_only": ("take", "take_third", "sample: k:sample_keyword_only", INDEXED_SIGNATURE, "passed"),
    "reordered_keys": ("sum_and_difference", "reordered_keys", "grad: x, cpu: reference", F32_SIGNATURE, "passed"),
    "wider_dtype": ("subtract", "in_f32", "grad: [x, y], cpu: reference", BF16_SIGNATURE, "passed"),
    "wider_dtype_wrong": ("subtract", "in_f32_wrong", "", BF16_SIGNATURE, "failed"),
    "wider_dtype_numpy": ("subtract", "in_numpy_f64", "", BF16_SIGNATURE, "passed"),
}


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    entries = [
        f"  {name}: {{function: k:{function}, reference: k:{reference}, signatures: {signature}, {keys}}}\n"
        for name, (function, reference, keys, signature, _) in CASES.items()
    ]
    project = Project(tmp_path_factory.mktemp("references")).write("k.py", SOURCE)
    project.write(
        "kernels.yaml", format_targets_line(f"cpu, {format_tpu_target('v6e')}") + "kernels:\n" + "".join(entries)
    ).build()
    return project


@pytest.fixture(scope="module")
def run_checks(built_project):
    reports = json.loads(built_project.run_cli("verify", "--run", "--json", "--jobs", "1", status=1).stdout)
    return {report["kernel"]: report["checks"]["run"] for report in reports}


@pytest.mark.parametrize("name", CASES)
def test_verify_run_matches_reference_arguments_and_outputs_to_kernel(run_checks, name):
    _, _, keys, _, expected_status = CASES[name]
    assert run_checks[name]["status"] == expected_status, run_checks[name]["detail"]
    assert "its reference" in run_checks[name]["detail"]
    assert ("forward and backward" in run_checks[name]["detail"]) == ("grad" in keys)


@requires_backend
def test_cpu_reference_build_returns_keys_and_dtypes_of_kernel(built_project):
    import torch

    import pallas_aot

    kernels = pallas_aot.load(built_project.registry)
    x = torch.full((8, 128), 5.0, device=DEVICE)
    y = torch.full((8, 128), 2.0, device=DEVICE)

    outputs = kernels["reordered_keys"](x, y)
    difference = kernels["wider_dtype"](x.bfloat16(), y.bfloat16())

    (parts,) = outputs["parts"]
    assert [tensor.cpu()[0, 0].item() for tensor in (outputs["sum"], parts["difference"], parts["left"])] == [7, 3, 5]
    assert difference.dtype == torch.bfloat16
    assert difference.cpu()[0, 0].item() == 3


def test_build_rejects_reference_with_less_precise_dtype(project):
    project.write("kernel.py", "f = lambda x: x\nreference = lambda x: x.astype('bfloat16')")
    project.write("kernels.yaml", make_manifest(extra="reference: kernel:reference"))
    assert "returns f32[8, 128], but its `reference` returns bf16[8, 128]" in project.build(status=1).stderr
