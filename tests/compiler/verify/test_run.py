"""Tests of `pallas-aot verify --run`, which runs stored payloads on the CPU."""

import json
import re
import sys

import pytest
from support import (
    KERNELS_DIRECTORY,
    V6E,
    Project,
    format_tpu_target,
    make_add_kernel_source,
    make_manifest,
    requires_backend,
    requires_pinned_jax,
    run_command,
)

KERNEL_SOURCE_LINES = (KERNELS_DIRECTORY / "payloads.py").read_text().splitlines()
FAULT_PATTERNS = {
    "out_of_bounds": r"\(call\) has an out-of-bounds access, at grid step \(1\)",
    "never_waited": "a DMA that is never waited for",
    "never_started": "a deadlock in a semaphore wait",
    "read_early": "a read of a buffer that a DMA is still writing",
    "left_signalled": "a nonzero semaphore at the end of its scope",
    "unwritten": "an unwritten output",
    "failed_check": r"a failed pl.debug_check, at grid step \(2\)\. too many steps",
    "faulty_backward": r"\(backward\) has an out-of-bounds access",
}
# By kernel name: function, other manifest keys, expected status and a substring of the expected detail.
COMPARISON_CASES = {
    "in_numpy": ("repeated", "reference: payloads:repeated_in_numpy", "passed", "its reference, forward, error 0"),
    "branching": ("doubled", "reference: payloads:branching, grad: x", "passed", "forward and backward"),
    "another_kernel": ("doubled", "reference: payloads:doubled", "passed", "against its reference"),
    "alone": ("through_the_alias", "", "passed", "no reference"),
    "no_payload": ("twice", "reference: payloads:branching", "passed", "against its reference"),
    "tolerated": ("doubled", "reference: payloads:almost_twice, tolerance: 0.011", "passed", "error 9.9e-03"),
    "inexact": ("doubled", "reference: payloads:almost_twice", "failed", "tolerance 0.0001"),
    "wrong_slope": ("doubled", "reference: payloads:wrong_slope, grad: x", "failed", "the gradient of x is"),
    "numpy_gradient": ("doubled", "reference: payloads:twice_in_numpy, grad: x", "passed", "by finite differences"),
    "wrong_gradient": (
        "doubled_with_wrong_gradient",
        "reference: payloads:twice_in_numpy, grad: x",
        "failed",
        "the gradient of x disagrees with finite differences",
    ),
    "misspelt": ("doubled", "reference: payloads:misspelt", "failed", "`reference` failed.\nNameError"),
    "remote": ("remote", "", "not run", "another device"),
}


def format_manifest(entries, targets):
    lines = [
        f"  {name}: {{function: payloads:{function}, signatures: *one, {extra_keys}}}"
        for name, function, extra_keys in entries
    ]
    return "\n".join([f"targets: [{targets}]", 'x-one: &one {args: {x: "f32[16, 128]"}}', "kernels:", *lines])


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    entries = [(name, name, "grad: x" if "backward" in name else "") for name in FAULT_PATTERNS]
    entries += [(name, function, extra_keys) for name, (function, extra_keys, *_) in COMPARISON_CASES.items()]
    project = Project(tmp_path_factory.mktemp("run")).use_fixture("conventions")
    project.output = project.write("kernels.yaml", format_manifest(entries, format_tpu_target("v6e"))).build().stdout
    return project


@pytest.fixture(scope="module")
def run_checks(built_project):
    return {
        payload_report["kernel"]: payload_report["checks"]["run"]
        for payload_report in json.loads(built_project.run_cli("verify", "--run", "--json", status=1).stdout)
    }


def assert_location_is_marked_line(check, name):
    """Assert that the location of `check` is the line of payloads.py that has the comment `# name`."""
    file, _, line = check["location"].rpartition(":")
    assert file.endswith("payloads.py")
    assert f"  # {name}" in KERNEL_SOURCE_LINES[int(line) - 1]


@pytest.mark.parametrize("name", FAULT_PATTERNS)
def test_verify_run_reports_fault_with_source_line(run_checks, name):
    assert run_checks[name]["status"] == "failed"
    assert re.search(FAULT_PATTERNS[name], run_checks[name]["detail"])
    assert_location_is_marked_line(run_checks[name], name)


@pytest.mark.parametrize("name", COMPARISON_CASES)
def test_verify_run_compares_outputs_with_reference(run_checks, name):
    *_, status, detail = COMPARISON_CASES[name]
    assert run_checks[name]["status"] == status
    assert detail in run_checks[name]["detail"]
    if name in ("misspelt", "remote"):
        assert_location_is_marked_line(run_checks[name], name)


def test_build_with_untraceable_reference_succeeds_with_note(built_project):
    assert set(re.findall(r"Only `verify --run` can compare (\w+)", built_project.output)) == {
        "in_numpy",
        "branching",
        "no_payload",
        "misspelt",
        "numpy_gradient",
        "wrong_gradient",
    }


@pytest.fixture(scope="module")
def repeated_run(built_project, run_checks):
    """The process of a second `verify --run`, with text output, for three of the kernels."""
    return built_project.run_cli("verify", "--run", "--only", "in_numpy", "--only", "alone", "--only", "remote")


def test_verify_run_repeated_uses_cache(repeated_run):
    assert "[1/" not in repeated_run.stderr


def test_verify_run_shows_debug_print_output(repeated_run):
    assert (
        f"in_numpy on {V6E}: pl.debug_print\n  x: f32[16, 128]\n  rows 0 of 2\n  rows 1 of 2\n" in repeated_run.stdout
    )


def test_verify_run_lists_unsupported_kernel_as_not_run(repeated_run):
    assert f"remote on {V6E}: not run\n" in repeated_run.stdout


def test_verify_run_summary_counts_signatures_without_reference(repeated_run):
    summary = repeated_run.stdout.splitlines()[-1]
    assert re.fullmatch(r"3 signatures: .*not fully checked\. 1 had no reference to compare with\.", summary)


def test_verify_with_unknown_kernel_suggests_name(built_project):
    assert "Did you mean alone?" in built_project.run_cli("verify", "--only", "alon", status=2).stderr


def test_verify_run_compares_stored_payload_with_current_reference(project):
    project.write_default_project(1, targets=format_tpu_target("v5e", "v6e"), extra="reference: plain:f").write(
        "plain.py", "f = lambda x: x + 1"
    ).build()
    assert re.findall(r"1 passed$", project.run_cli("verify", "--run").stdout, re.MULTILINE) == ["1 passed"] * 2
    project.write_default_project(2, targets=format_tpu_target("v5e", "v6e"), extra="reference: plain:f").write(
        "plain.py", "f = lambda x: x + 2"
    )
    assert project.run_cli("verify", "--run", status=1).stdout.endswith("2 signatures: 2 failed.\n")


@requires_backend
def test_doctor_run_uses_same_inputs_and_tolerance_as_verify(project, run_checks):
    entries = [
        (name, function, extra_keys)
        for name, (function, extra_keys, *_) in COMPARISON_CASES.items()
        if name in ("inexact", "tolerated")
    ]
    project.use_fixture("conventions").write("kernels.yaml", format_manifest(entries, "cpu")).build()
    details = re.findall(r"(?:passed|failed): .*\n  (.*)", project.run_cli("doctor", "--run", status=1).stdout)
    assert details == [run_checks[name]["detail"].splitlines()[0] for name in ("inexact", "tolerated")]


def get_run_checks(project, *options, status):
    reports = json.loads(project.run_cli("verify", "--run", "--json", "--jobs", "1", *options, status=status).stdout)
    return {report["kernel"]: report["checks"]["run"] for report in reports}


def test_verify_run_checks_payloads_when_cpu_is_the_only_target(project):
    entries = [
        ("correct", "repeated", "reference: payloads:repeated_in_numpy"),
        ("incorrect", "through_the_alias", "reference: payloads:twice"),
        # `verify --run` must detect this kernel's fault, although its cpu build returns correct values.
        ("read_early", "read_early", ""),
        ("substituted", "through_the_alias", "reference: payloads:twice, cpu: reference"),
        ("unsupported", "remote", "reference: payloads:twice, cpu: reference"),
    ]
    project.use_fixture("conventions").write("kernels.yaml", format_manifest(entries, "cpu")).build()

    checks = get_run_checks(project, status=1)

    assert {name: check["status"] for name, check in checks.items()} == {
        "correct": "passed",
        "incorrect": "failed",
        "read_early": "failed",
        "substituted": "failed",
        "unsupported": "not run",
    }
    assert checks["correct"]["printed"] == ["rows 0 of 2", "rows 1 of 2"]
    assert_location_is_marked_line(checks["read_early"], "read_early")
    assert list(get_run_checks(project, "--only", "correct", status=0)) == ["correct"]
    assert "`--run` executes" in project.run_cli("verify").stdout


@pytest.mark.slow
def test_verify_run_checks_stored_cpu_build_and_not_edited_source(project):
    project.write("kernels.yaml", format_manifest([("k", "f", "reference: payloads:reference")], "cpu"))
    project.write("payloads.py", make_add_kernel_source(1, "reference = lambda x: x + 2")).build()
    project.write("payloads.py", make_add_kernel_source(2, "reference = lambda x: x + 2"))
    assert get_run_checks(project, status=1)["k"]["status"] == "failed"


@pytest.mark.slow
def test_verify_run_checks_cpu_target_separately_if_its_tuned_config_differs(project):
    extra = "reference: kernel:reference, tune: {amount: [1, 2]}"
    project.write("kernels.yaml", make_manifest(extra=extra, targets=f"cpu, {format_tpu_target('v6e')}"))
    project.write(
        "kernel.py", make_add_kernel_source("amount", "reference = lambda x: x + 1").replace("f(x)", "f(x, amount)")
    )
    project.write(
        "kernels.tuned.yaml", 'cpu: {k: {signature: {args: {x: "f32[8, 128]"}}, choice: {amount: 2}}}'
    ).build()

    reports = json.loads(project.run_cli("verify", "--run", "--json", status=1).stdout)

    assert {report["target"]: report["checks"]["run"]["status"] for report in reports} == {
        V6E: "passed",
        "cpu": "failed",
    }


@pytest.mark.slow
def test_verify_run_uses_current_tolerance_sample_and_pallas_reference(project):
    def write_project(tolerance, sample_value, reference_amount):
        source = f"""
            import jax.numpy as jnp
            sample = lambda x: {{"x": jnp.full(x.shape, {sample_value})}}
            absolute = lambda x: 2 * abs(x)
        """
        entries = [
            ("tolerance", "doubled", f"reference: payloads:almost_twice, tolerance: {tolerance}"),
            ("sample", "doubled", "reference: settings:absolute, sample: settings:sample"),
            ("pallas_reference", "doubled", "reference: kernel:f"),
        ]
        project.write("settings.py", source).write("kernel.py", make_add_kernel_source(reference_amount))
        return project.write("kernels.yaml", format_manifest(entries, format_tpu_target("v6e")))

    project.use_fixture("conventions")
    write_project(tolerance=0.011, sample_value=1, reference_amount="x_ref[...]").build()
    write_project(tolerance=0.001, sample_value=-1, reference_amount="-x_ref[...]")

    checks = get_run_checks(project, status=1)

    assert {check["status"] for check in checks.values()} == {"failed"}
    assert "tolerance 0.001" in checks["tolerance"]["detail"]
    assert "is -2 at [0, 0], where its reference has 2 " in checks["sample"]["detail"]
    assert "where its reference has 0 " in checks["pallas_reference"]["detail"]


def test_verify_run_prints_one_summary_that_includes_every_check(built_project, run_checks):
    options = "--only", "inexact", "--only", "wrong_slope", "--only", "no_payload"
    failed_run = built_project.run_cli("verify", "--run", *options, status=1).stdout
    failed_memory_check = built_project.run_cli(
        "verify", "--run", "--only", "tolerated", "--scoped-vmem-kib", "1", status=1
    ).stdout

    assert re.findall(r"^\d+ \w+: .*", failed_run, re.MULTILINE) == ["3 signatures: 1 passed and 2 failed."]
    assert re.findall(r"^\d+ \w+: .*", failed_memory_check, re.MULTILINE) == ["1 signature: 1 failed."]


OUT_OF_MEMORY_SOURCE = """
    import jax, jax.numpy as jnp, numpy as np

    def in_jax(x): return 2 * jnp.broadcast_to(x, (2**20, 2**20, *x.shape))[0, 0]  # Exceeds the address space.
    def in_numpy(x): return 2 * np.asarray(x) + np.ones(2**50)[0]

    @jax.custom_vjp
    def in_gradient(x): return 2 * x
    in_gradient.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (jax.block_until_ready(in_jax(cotangent)),))

    def unrelated_error(x): raise KeyError("MemoryError: Out of memory" + "." * 500 + "the cause")
"""


@pytest.mark.slow
def test_verify_run_with_out_of_memory_reference_is_undecided_and_not_cached(project):
    names = ["in_jax", "in_numpy", "in_gradient", "unrelated_error"]
    entries = [(name, "doubled", f"reference: memory:{name}") for name in names if name != "in_gradient"]
    entries.append(("in_gradient", "doubled", "reference: memory:in_gradient, grad: x"))
    project.use_fixture("conventions").write("memory.py", OUT_OF_MEMORY_SOURCE)
    project.write("kernels.yaml", format_manifest(entries, format_tpu_target("v6e"))).build()

    checks = get_run_checks(project, status=1)
    repeated = project.run_cli("verify", "--run", "--only", "in_jax")

    assert [checks[name]["status"] for name in names] == ["undecided", "undecided", "undecided", "failed"]
    assert "ran out of memory" in checks["in_jax"]["detail"]
    assert "bytes" in checks["in_jax"]["detail"]
    assert checks["unrelated_error"]["detail"].endswith("the cause'")
    assert "[1/1] in_jax" in repeated.stderr


@pytest.mark.slow
def test_build_fails_if_tracing_reference_runs_out_of_memory(project):
    """A build that omitted the reference instead would make the lockfile depend on the machine's memory."""
    project.write_default_project(extra="reference: memory:f").write(
        "memory.py", "import numpy\nf = lambda x: numpy.ones(2**50)"
    )
    assert "MemoryError" in project.build(status=1).stderr


@pytest.mark.slow
@requires_pinned_jax
def test_verify_run_is_undecided_if_attention_reference_exceeds_memory_ulimit(project):
    tensors = ", ".join(f'{name}: "bf16[1, 8, 8192, 128]"' for name in "qkv")
    signature = f'{{args: {{{tensors}, spans: "i32[1, 3, 8192]", key_segments: "i32[1, 8192]"}}}}'
    project.write(
        "kernels.yaml",
        make_manifest("pallas_aot.stock:masked_attention", "grad: []", format_tpu_target("v6e"), signature),
    )
    project.build()
    # Run `verify` once first, so that it installs the jaxlib for its checks without the `ulimit -d` below.
    project.run_cli("verify")

    command = 'ulimit -d 2800000 && exec "$0" -m pallas_aot verify --run --json'
    reports = json.loads(run_command("sh", "-c", command, sys.executable, cwd=project.path).stdout)

    assert {report["checks"]["run"]["status"] for report in reports} == {"undecided"}


def test_verify_run_mismatch_reports_where_elements_differ(run_checks):
    assert "of 2,048 elements differ, within [:, :] of shape [16, 128]." in run_checks["inexact"]["detail"]


def test_verify_signature_without_match_is_usage_error(built_project):
    stderr = built_project.run_cli("verify", "--only", "alone", "--signature", "bf16", status=2).stderr

    assert "No signature matches bf16:\n  1  x: f32[16, 128]" in stderr


@pytest.mark.parametrize(("name", "expected_status"), [("in_numpy", 0), ("remote", 1)])
def test_verify_strict_fails_only_if_kernel_was_not_run(built_project, run_checks, name, expected_status):
    stderr = built_project.run_cli("verify", "--run", "--strict", "--only", name, status=expected_status).stderr

    assert ("--strict requires" in stderr) == bool(expected_status)


def test_verify_save_failures_writes_arrays_of_cached_failure_only(built_project, run_checks, tmp_path):
    np = pytest.importorskip("numpy")
    arguments = "--only", "wrong_slope", "--only", "in_numpy", "--save-failures", tmp_path

    stdout = built_project.run_cli("verify", "--run", *arguments, status=1).stdout

    (path,) = tmp_path.rglob("*.npz")
    assert f"The arrays are saved in {path}." in stdout
    with np.load(path) as arrays:
        np.testing.assert_array_equal(arrays["actual/output 0"], 2 * arrays["input/x"])
        np.testing.assert_array_equal(arrays["actual/the gradient of x"], 2 * arrays["cotangent/output 0"])
        np.testing.assert_array_equal(arrays["expected/the gradient of x"], arrays["cotangent/output 0"])


def test_verify_save_failures_without_run_is_usage_error(built_project):
    assert "requires --run" in built_project.run_cli("verify", "--save-failures", "failures", status=2).stderr
