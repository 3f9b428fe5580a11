"""Tests of the mutation test in scripts/mutations/."""

import json
import runpy
import sys

import pytest
from support import ROOT, run_command

MUTATIONS_DIRECTORY = ROOT / "scripts" / "mutations"
list_mutations = runpy.run_path(str(MUTATIONS_DIRECTORY / "mutators.py"))["list_mutations"]


@pytest.mark.parametrize(
    "source, kind, expected_sources",
    [
        ("copy.wait()", "dropped wait", ["pass"]),
        ("pl.ds(i, 8)", "index off by one", ["pl.ds((i + 1), 8)", "pl.ds((i - 1), 8)"]),
        ("x_ref[i, :]", "index off by one", ["x_ref[(i + 1), :]", "x_ref[(i - 1), :]"]),
        ("lambda i: (i, 0)", "index off by one", ["lambda i: ((i + 1), 0)", "lambda i: ((i - 1), 0)"]),
        ("pl.when(is_last)", "skipped block", ["pl.when(False)"]),
        ("for i in range(n): f(i)", "skipped block", ["for i in range((n - 1)): f(i)"]),
        ("call(grid=(n,))", "skipped block", ["call(grid=((n - 1),))"]),
        ("row < length", "wrong mask", ["(row <= length)"]),
        ("jnp.where(mask, x, 0)", "wrong mask", ["jnp.where(((mask) | True), x, 0)"]),
        ("f('µ', a - b * c)", "wrong sign", ["f('µ', (a + b * c))"]),
        ("total += x", "wrong sign", ["total -= x"]),
    ],
)
def test_list_mutations_traced_line_returns_faults_of_kind(source, kind, expected_sources):
    assert list_mutations(source, [1], [1]) == [(kind, 1, expected) for expected in expected_sources]


def test_list_mutations_untraced_wrapper_or_assertion_line_returns_no_fault():
    assert list_mutations("a + b\nc + d\nassert e < f", kernel_lines=[3], wrapper_lines=[2]) == []


KERNEL_SOURCE = """
import jax
from jax.experimental import pallas as pl

def add_offset(x):
    return x + 1

def f(x):
    def kernel(x_ref, out_ref):
        unused = x_ref[...] + 2
        if x.ndim == 3:
            unused = -unused
        out_ref[...] = add_offset(x_ref[...]) + 3
        unknown_after_mutation = {2: "text"}[1 + 1]
        out_ref[...] += 0.001
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

def reference(x):
    return add_offset(x) + 3.001
"""


@pytest.mark.slow
def test_mutations_small_kernel_reports_each_category_and_resumes(tmp_path):
    pytest.importorskip("torch_xla")
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    kernel = {"function": "kernel:f", "reference": "kernel:reference", "tolerance": 0.01}
    manifest = {"targets": "cpu", "kernels": {"f": kernel | {"signatures": [{"args": {"x": "f32[8, 128]"}}]}}}
    (tmp_path / "kernels.yaml").write_text(json.dumps(manifest))
    command = (
        sys.executable,
        MUTATIONS_DIRECTORY / "run.py",
        "kernels.yaml",
        "--directory=work",
        "--count=2",
        "--jobs=1",
    )

    report = run_command(*command, cwd=tmp_path, status=1).stdout

    # The line that the reference shares and the line that is not traced have no mutant.
    assert "| wrong sign | 1 | 1 | 1 | 1 |" in report
    assert "+        out_ref[...] -= 0.001" in report  # The kernel's tolerance hides this fault.
    assert "Found 1 of the 2 mutants that change a result (50.0%)." in report
    (command_log,) = tmp_path.glob("work/*/commands.log")
    logged_commands = command_log.read_text()
    assert run_command(*command, cwd=tmp_path, status=1).stdout == report
    assert command_log.read_text() == logged_commands
