"""Tests of the numeric checks of `doctor --run`."""

import pytest
from support import V6E, Project, format_tpu_target, skip_without_backend

skip_without_backend()


from pallas_aot.payloads.targets import Target
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import open_store
from pallas_aot.runtime.device.numeric_checks import run_numeric_checks


def test_numeric_check_of_tpu_target_compares_with_cpu_build(project):
    """The kernels make no Pallas call, so their TPU builds can run on the CPU device."""
    source = "import jax\ndef f(x): return x + 1\ndef g(x): return x + ('v6' in jax.devices()[0].device_kind)"
    project.write_default_project(targets=f"cpu, {format_tpu_target('v5e', 'v6e')}", extra="grad: x").write(
        "kernel.py", source
    )
    manifest = (project.path / "kernels.yaml").read_text()
    project.write(
        "kernels.yaml", manifest + manifest.splitlines()[-1].replace(" k:", " wrong:").replace(":f", ":g")
    ).build()
    results = list(run_numeric_checks(open_revision(open_store(project.registry)), Target.parse(V6E)))
    assert [(result.row.kernel, result.status) for result in results] == [
        ("k", "passed"),
        ("wrong", "failed"),
    ]
    assert "against its cpu build, forward and backward" in results[0].detail


# By kernel name: the input dtype, the kernel's result (the reference returns `x`), and the expected status on the `cpu`
# target and on a TPU target.
TOLERANCE_CASES = {
    "f32_within": ("f32", "x * (1 + 7e-5)", "passed", "passed"),
    "f32_past": ("f32", "x * (1 + 1.4e-4)", "failed", "passed"),
    "f32_within_bf16s": ("f32", "x * 1.014", "failed", "passed"),
    "f32_past_bf16s": ("f32", "x * 1.028", "failed", "failed"),
    "f32_one_element": ("f32", "x.at[3, 5].add(0.05 * abs(x).max())", "failed", "failed"),
    "bf16_within": ("bf16", "x * (1 + 1 / 128)", "passed", "passed"),
    "bf16_past": ("bf16", "x * (1 + 4 / 128)", "failed", "failed"),
    "i8_off_by_one": ("i8", "x.at[3, 5].set(x[3, 5] ^ 1)", "failed", "failed"),
}


@pytest.fixture(scope="module")
def results_by_target(tmp_path_factory):
    """The result of each of TOLERANCE_CASES, by target name and kernel name."""
    project = Project(tmp_path_factory.mktemp("tolerance"))
    source = "def same(x): return x\n"
    manifest = f"targets: [cpu, {format_tpu_target('v6e')}]\nkernels:\n"
    for name, (dtype, result, *_) in TOLERANCE_CASES.items():
        source += f"def {name}(x): return {result}\n"
        signature = f'{{args: {{x: "{dtype}[8, 128]"}}}}'
        manifest += f"  {name}: {{function: k:{name}, reference: k:same, signatures: {signature}}}\n"
    project.write("k.py", source).write("kernels.yaml", manifest).build()
    revision = open_revision(open_store(project.registry))
    return {
        target: {result.row.kernel: result for result in run_numeric_checks(revision, Target.parse(target))}
        for target in ("cpu", V6E)
    }


@pytest.mark.parametrize("name", TOLERANCE_CASES)
def test_numeric_check_fails_just_above_tolerance_and_passes_just_below(results_by_target, name):
    _, _, expected_cpu_status, expected_tpu_status = TOLERANCE_CASES[name]
    assert results_by_target["cpu"][name].status == expected_cpu_status
    assert results_by_target[V6E][name].status == expected_tpu_status


def test_numeric_check_mismatch_reports_index_error_and_tolerance(results_by_target):
    detail = results_by_target["cpu"]["f32_one_element"].detail
    assert " at [3, 5], where its reference has " in detail
    assert detail.endswith("(error 5.0e-02, tolerance 0.0001).")
