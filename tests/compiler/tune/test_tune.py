"""Tests of the manifest's `tune` key, the tuned file and `pallas-aot tune`."""

import contextlib
import inspect
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DEVICE,
    V5E,
    V6E,
    Project,
    format_targets_line,
    format_tpu_target,
    make_manifest,
    skip_without_backend,
)

skip_without_backend()

import torch

import pallas_aot
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.tuned_file import SelectedConfig, format_tuned_file, read_tuned_file
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, SchedulerOptions
from pallas_aot.compiler.tune.driver import tune_manifest
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU, Target

# The kernel writes `block` to row 0 and `unroll` to the other rows, so a call shows which config was built.
TUNABLE_KERNEL_SOURCE = """
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl

    def f(x, block, y, unroll=1):
        def body(x_ref, y_ref, out_ref):
            row_index = jax.lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
            out_ref[...] = x_ref[...] + y_ref[...] + jnp.where(row_index == 0, float(block), float(unroll))
        return pl.pallas_call(body, out_shape=x)(x, y)
"""
TENSOR_ARGS = 'args: {x: "f32[8, 128]", y: "f32[8, 128]"}'
# The tuned parameter `behavior` selects how a candidate fails. "quick" and "slow" are correct.
BENCHMARK_KERNEL_SOURCE = """
    import os
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def f(x, *, behavior):
        if behavior == "aborts":
            os.abort()
        assert behavior != "raises", "injected trace error"

        def body(x_ref, out_ref, *scratch):
            x = x_ref[...]
            if behavior == "slow":  # The loop adds run time but does not change the result.
                x += 0 * jax.lax.fori_loop(0, 3000, lambda _, y: jnp.tanh(y) + 1, x)
            if behavior == "hangs":
                x = jax.lax.while_loop(lambda y: y.sum() != 0.5, lambda y: y * 0, x)
            if behavior == "nan":
                x *= jnp.nan
            out_ref[...] = x if behavior == "wrong" else x * 2

        scratch = [pltpu.VMEM((2**13, 2**13), jnp.float32)] if behavior == "large" else []
        return pl.pallas_call(body, out_shape=x, scratch_shapes=scratch)(x)

    def reference(x):
        return x * 2

    def in_numpy(x):
        import numpy
        return numpy.asarray(x) * 2
"""


def format_tuned_entry(target, choice):
    return f"{target}:\n  k:\n    - signature: {{{TENSOR_ARGS}}}\n      choice: {choice}\n"


def write_tunable_project(project, targets="cpu", blocks="[128, 256]"):
    signatures = (
        f"{{{TENSOR_ARGS}}}, {{{TENSOR_ARGS}, static: {{block: 64}}}}, {{{TENSOR_ARGS}, static: {{unroll: 1}}}}"
    )
    manifest = make_manifest(extra=f"tune: {{block: {blocks}, unroll: [2, 1]}}", targets=targets, signatures=signatures)
    return project.write("kernel.py", TUNABLE_KERNEL_SOURCE).write("kernels.yaml", manifest)


def get_built_config(kernels, **static):
    """Call the tunable kernel, and return the values that its tuned parameters were built with."""
    x = torch.zeros(8, 128, device=DEVICE)
    output = kernels["k"](x, x, **static).cpu()
    return {"block": output[0, 0].item(), "unroll": output[1, 0].item()}


def test_config_precedence_is_caller_then_tuned_file_then_first_candidate(project):
    def assert_configs(kernels, default_config):
        assert get_built_config(kernels) == default_config
        assert get_built_config(kernels, block=64) == {"block": 64, "unroll": 2}
        assert get_built_config(kernels, unroll=1) == {"block": 128, "unroll": 1}

    write_tunable_project(project).build()
    untuned_kernels = pallas_aot.load(project.registry)
    assert list(inspect.signature(untuned_kernels["k"]).parameters) == ["x", "y", "unroll", "block"]
    assert_configs(untuned_kernels, {"block": 128, "unroll": 2})

    project.write("kernels.tuned.yaml", format_tuned_entry("cpu", "{unroll: 1, block: 256}"))
    assert "out of date" in project.build("--locked", status=1).stderr
    project.build()
    assert_configs(pallas_aot.load(project.registry), {"block": 256, "unroll": 1})
    on_miss_kernels = pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")
    assert_configs(on_miss_kernels, {"block": 256, "unroll": 1})

    # The tuned file is outdated once its choice is removed from the candidates.
    stderr = write_tunable_project(project, blocks="[128, 512]").build(status=2).stderr
    assert re.match(r"kernels.tuned.yaml:4:15: {unroll: 1, block: 256} is no longer .* `pallas-aot tune` again", stderr)


def test_tuned_config_applies_to_its_target_and_cpu_inherits_from_first_tpu_target(project):
    def build_with_entries(choices_by_target):
        text = "".join(format_tuned_entry(target, choice) for target, choice in choices_by_target.items())
        return project.write("kernels.tuned.yaml", text).build().stdout

    def get_changed_targets():
        return {row["target"] for row in project.list_rows() if row["digest"] not in untuned_digests}

    write_tunable_project(project, f"{format_tpu_target('v6e', 'v5e')}, cpu").build()
    untuned_digests = {row["digest"] for row in project.list_rows()}
    choice = "{block: 256, unroll: 2}"

    stdout = build_with_entries({V5E: choice, "v6e/libtpu-0.0.17": "{block: 1}"})
    assert get_changed_targets() == {V5E}
    assert "tuned on cpu" not in stdout
    assert "k on v6e/libtpu-0.0.17 are unused" in stdout

    stdout = build_with_entries({"cpu": choice})
    assert get_changed_targets() == {"cpu"}
    assert "tuned on cpu" in stdout

    stdout = build_with_entries({V6E: choice, "cpu": "{block: 128, unroll: 1}"})
    assert get_changed_targets() == {V6E, "cpu"}
    assert "tuned on cpu" not in stdout
    assert get_built_config(pallas_aot.load(project.registry)) == {"block": 256, "unroll": 2}


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ("{blok: [1]}", r"The function has no parameter blok\. Did you mean block\?"),
        ("{block: [1], x: [1]}", "x is under `args`, and only static values can be tuned"),
    ],
)
def test_build_rejects_untunable_parameter(project, tune, message):
    project.write("kernel.py", TUNABLE_KERNEL_SOURCE).write(
        "kernels.yaml", make_manifest(extra=f"tune: {tune}", signatures=f"{{{TENSOR_ARGS}}}")
    )
    assert re.search(message, project.build(status=2).stderr)


@pytest.mark.parametrize(
    ("tune", "tuned", "message"),
    [
        ("{a: []}", "", "This list is empty"),
        ("[128]", "", "Invalid value for tune: a list. Expected a mapping"),
        ("{a: {from: 1, to: 9999999999, step: 1}}", "", "the limit of 4,096 candidates"),
        ("{a: 1}", "v6e: {}", "tuned.yaml:1:1: Invalid target v6e"),
        ("{a: 1}", "[cpu]", "Expected a mapping of targets"),
        ("{a: 1}", "cpu: {k: [{signature: {}}]}", "The required key choice is missing"),
        (
            "{a: 1}",
            "cpu: {k: {choice: {}, signature: {matrix: {n: [1, 2]}, static: {n: $n}}}}",
            "must have exactly one signature",
        ),
    ],
)
def test_read_manifest_rejects_invalid_candidates_and_tuned_entries(project, tune, tuned, message):
    project.write_default_project(extra=f"tune: {tune}").write("kernels.tuned.yaml", tuned)
    with pytest.raises(pallas_aot.ManifestError, match=message):
        read_manifest(project.path / "kernels.yaml").raise_diagnostics()


NAMES = st.text(st.characters(codec="utf-8"), min_size=1, max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | NAMES | st.just({"dtype": "bf16"})
CHOICES = st.dictionaries(NAMES, SCALARS | st.lists(SCALARS, max_size=2), max_size=2)
TARGET_KERNEL_PAIRS = st.tuples(st.sampled_from([CPU, Target("v6e", "0.0.21")]), NAMES)
SIGNATURES = st.builds(Signature, st.sampled_from([{}, {"tensor": "f32[8]"}, {"tensor": ["i8[]", None]}]), CHOICES)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        TARGET_KERNEL_PAIRS, st.tuples(st.builds(SelectedConfig, SIGNATURES, CHOICES, st.none())), max_size=3
    )
)
def test_tuned_file_round_trips(tmp_path_factory, tuned):
    path = tmp_path_factory.getbasetemp() / "read-back.yaml"
    path.write_text(format_tuned_file(tuned), encoding="utf-8")
    diagnostics = []

    parsed = read_tuned_file(path, diagnostics)

    assert not diagnostics
    assert parsed.keys() == tuned.keys()
    for target_kernel, (expected,) in tuned.items():
        (actual,) = parsed[target_kernel]
        # Unlike ==, repr matches NaN with NaN, and distinguishes 1 from 1.0 and True.
        assert repr(actual.signature) == repr(expected.signature)
        assert repr(actual.choice) == repr(expected.choice)


def write_benchmark_project(project, behaviors, extra="reference: 'kernel:reference'", **options):
    manifest = make_manifest(extra=f"tune: {{behavior: [{behaviors}]}}, {extra}", **options)
    return project.write("kernel.py", BENCHMARK_KERNEL_SOURCE).write("kernels.yaml", manifest)


def run_tune(project, *args, **options):
    """Run `pallas-aot tune`, and return the time and the note in its table for each behavior and the reference."""
    stdout = project.run_cli("tune", "--jobs", "1", *args, **options).stdout
    row_pattern = r'^ +(?:\d+ +)?(-|[\d.,]+ ms(?: +chosen)?) +(?:{behavior: "|the )(\w+)(?:"})?(.*)'
    return {behavior: time + note for time, behavior, note in re.findall(row_pattern, stdout, re.MULTILINE)}


@pytest.fixture(scope="module")
def tuned_project(tmp_path_factory):
    """A project on which `tune` has run. It has one correct candidate, so the result does not depend on timing."""
    project = write_benchmark_project(Project(tmp_path_factory.mktemp("tuned")), "wrong, aborts, raises, quick")
    project.rows = run_tune(project)
    return project


@pytest.mark.parametrize(
    ("behavior", "expected_pattern"),
    [
        ("quick", r"^[\d.,]*[1-9][\d.,]* ms +chosen$"),
        ("reference", r"^[\d.,]+ ms$"),
        ("wrong", r"wrong: output 0 is .* where its reference has"),
        ("aborts", "The worker crashed"),
        ("raises", "injected trace error"),
    ],
)
def test_tune_reports_time_or_rejection_of_each_candidate(tuned_project, behavior, expected_pattern):
    assert re.search(expected_pattern, tuned_project.rows[behavior])


def test_tune_writes_selected_config(tuned_project):
    assert 'choice: {behavior: "quick"}' in (tuned_project.path / "kernels.tuned.yaml").read_text()


def test_build_after_tune_reuses_trace_of_selected_candidate(tuned_project):
    assert "0 traced" in tuned_project.build().stdout
    assert pallas_aot.load(tuned_project.registry)["k"](torch.ones(8, 128, device=DEVICE))[0, 0].item() == 2


@pytest.mark.slow
def test_tune_rejects_tpu_target_on_cpu_host(project):
    write_benchmark_project(project, "slow, quick", targets=format_tpu_target("v6e"))
    assert "needs a TPU" in project.run_cli("tune", status=1).stderr
    assert f"{V6E} cannot be tuned on" in project.run_cli("tune", "--target", "v6e", status=1).stderr


@pytest.mark.slow
def test_tune_without_reference_rejects_failing_candidates_and_restarts_server(project):
    behaviors = "hangs, nan, quick, large, slow"
    rows = run_tune(
        write_benchmark_project(project, behaviors, extra="", targets=f"cpu, {format_tpu_target('v6e')}"),
        "--timeout",
        "12",
    )
    assert "took longer than the limit of 12 s" in rows["hangs"]
    assert "fails verify" in rows["large"]
    assert "has NaN" in rows["nan"]
    assert rows["quick"].endswith("chosen")
    assert "stopped early" in rows["slow"]


# A `sitecustomize` module that crashes the benchmark server once, when the server unpickles its first candidate.
CRASH_INJECTION_SOURCE = """
    import os, signal, sys

    def crash_once(event, args):
        if event == "pickle.find_class" and "BenchmarkRequest" in args and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os.kill(os.getpid(), signal.SIGSEGV)

    sys.addaudithook(crash_once)
"""


@pytest.mark.slow
def test_tune_rejects_candidate_that_crashes_device(project):
    write_benchmark_project(project, "slow, quick").write("injection/sitecustomize.py", CRASH_INJECTION_SOURCE)

    rows = run_tune(project, env={"PYTHONPATH": str(project.path / "injection")})

    assert "crashed the process: Segmentation fault" in rows["slow"]
    assert rows["quick"].endswith("chosen")


@pytest.mark.slow
def test_tune_uses_numpy_reference_and_writes_nothing_if_all_candidates_fail(project):
    rows = run_tune(
        write_benchmark_project(project, "wrong, raises, hangs", extra="reference: 'kernel:in_numpy'"),
        "--timeout",
        "8",
        status=1,
    )
    assert "could not be compared with the reference" in rows["hangs"]
    assert "fails verify" in rows["wrong"]
    assert "cannot be built" in rows["reference"]
    assert not (project.path / "kernels.tuned.yaml").exists()


@pytest.mark.slow
def test_tune_resumes_after_interruption_and_retunes_outdated_entry(project):
    signatures = '{matrix: {rows: [8, 16, 24, 32]}, args: {x: "f32[rows, 128]"}}'
    path = write_benchmark_project(project, "wrong, quick", signatures=signatures).path / "kernels.tuned.yaml"
    path.write_text(format_tuned_entry(V6E, "{block: 1}"))
    results = tune_manifest(project.path / "kernels.yaml", SchedulerOptions(jobs=1), ProgressListener())
    with contextlib.closing(results):
        next(results)
        # The first signature's config is in the tuned file before the other signatures are tuned.
        assert path.read_text().count("quick") == 1

    path.write_text(path.read_text() + "\n# edited\n")
    assert "3 signatures to tune for cpu, and 1 tuned before" in project.run_cli("tune").stderr
    assert path.read_text().count("quick") == 4
    assert "choice: {block: 1}" in path.read_text()  # The entry of another target is preserved.

    path.write_text(path.read_text().replace("quick", "removed", 1))
    assert "1 signature to tune for cpu, and 3 tuned before" in project.run_cli("tune").stderr
    project.build()


@pytest.mark.slow
def test_stock_kernel_uses_defaults_until_tuned(project):
    args = 'args: {lhs: "f32[256, 256]", rhs: "f32[256, 128]", group_sizes: "i32[2]"}'
    signatures = f"[{{{args}}}, {{{args}, static: {{tiling: [512, 512, 512]}}}}]"
    manifest = (
        f"{format_targets_line()}kernels:\n  k: {{function: 'pallas_aot.stock:tgmm', signatures: {signatures}}}\n"
    )
    project.write("kernels.yaml", manifest).build()
    (untuned_digest,) = {row["digest"] for row in project.list_rows() if row["target"] == "cpu"}
    output = project.run_cli("tune").stdout
    assert output.count("k on cpu") == 1
    assert "the defaults" in output
    assert "the same program as candidate 1" in output
    path = project.path / "kernels.tuned.yaml"
    path.write_text(re.sub("choice: .*", "choice: {tiling: [128, 512, 512]}", path.read_text()))
    project.build()
    digests = [row["digest"] for row in project.list_rows() if row["target"] == "cpu"]
    # Tuning changes one of the two entries. The signature that passes explicit block sizes keeps its digest.
    assert len(digests) == 2
    assert digests.count(untuned_digest) == 1


def write_block_sum_project(project, expression):
    signature = '{args: {x: "f32[4096, 128]"}}'
    project.write("kernels.yaml", make_manifest(extra="tune: {block: [384, 8, 512]}", signatures=signature))
    return project.write("kernel.py", f"def f(x, block): return {expression}")


def test_tune_without_reference_writes_no_choice_if_candidates_disagree(project):
    write_block_sum_project(project, "x[: len(x) // block * block].sum(0)")

    result = project.run_cli("tune", "--jobs", "1", status=1)

    assert not (project.path / "kernels.tuned.yaml").exists()
    assert "chosen" not in result.stdout
    assert "wrong" not in result.stdout
    assert "disagrees: output 0 is" in result.stdout
    assert "candidates disagree for 1 signature" in result.stderr
    assert "`reference`" in result.stderr


@pytest.mark.slow
def test_retuning_removes_saved_config_if_candidate_output_shapes_differ(project):
    write_block_sum_project(project, "x[: len(x) // block * block]")
    project.write("kernels.tuned.yaml", 'cpu: {k: {signature: {args: {x: "f32[4096, 128]"}}, choice: {block: 384}}}')

    assert "disagrees: the output types are" in project.run_cli("tune", "--again", status=1).stdout
    assert "384" not in (project.path / "kernels.tuned.yaml").read_text()


@pytest.mark.parametrize(
    ("correct", "misspelt", "expected_message"),
    [
        ("  k:", "  kk:", r"kernels\.tuned\.yaml:2:3: The manifest has no kernel kk\. Did you mean k\?"),
        ("y: ", "yy: ", r"kernels\.tuned\.yaml:3:\d+: The function has no parameter yy\. Did you mean y\?"),
    ],
    ids=["kernel", "parameter"],
)
def test_build_rejects_misspelt_name_in_tuned_file(project, correct, misspelt, expected_message):
    write_tunable_project(project).write(
        "kernels.tuned.yaml", format_tuned_entry("cpu", "{unroll: 1, block: 256}").replace(correct, misspelt)
    )
    assert re.search(expected_message, project.build(status=2).stderr)
