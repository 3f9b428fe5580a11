"""Tests of the cpu target, which runs the payloads of a TPU target."""

import pytest
from support import (
    KERNELS_DIRECTORY,
    Project,
    format_tpu_target,
    make_add_kernel_source,
    make_manifest,
    skip_without_backend,
)

skip_without_backend()

import torch
from support.references import assert_close, randn, to_device

import pallas_aot

KERNEL_SOURCE_LINES = (KERNELS_DIRECTORY / "payloads.py").read_text().splitlines()
MANIFEST = """
x-one: &one {args: {x: "f32[16, 128]"}}
kernels:
  through_the_alias: {function: payloads:through_the_alias, signatures: *one}
  on_each_core: {function: payloads:on_each_core, signatures: *one}
  repeated: {function: payloads:repeated, reference: payloads:repeated_in_numpy, signatures: *one}
  out_of_bounds: {function: payloads:out_of_bounds, signatures: *one}
  never_started: {function: payloads:never_started, signatures: *one}
  replaced: {function: payloads:remote, reference: payloads:twice, cpu: reference, signatures: *one}
  skipped: {function: payloads:remote, cpu: Skip, signatures: *one}
"""
X = randn(16, 128)


@pytest.fixture(scope="module")
def two_core_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("payloads")).use_fixture("conventions")
    project.output = (
        project.write("kernels.yaml", f"targets: [cpu, {format_tpu_target('v5p', 'v5e')}]{MANIFEST}").build().stdout
    )
    return project


@pytest.fixture(scope="module")
def kernels(two_core_project):
    return pallas_aot.load(two_core_project.registry)


def test_cpu_target_applies_write_through_aliased_input(kernels):
    assert_close(kernels["through_the_alias"](*to_device(X)), torch.cat([X[:8], torch.full((8, 128), 7.0)]))


def test_cpu_target_runs_kernel_with_debug_print_and_tpu_repeat(kernels):
    assert_close(kernels["repeated"](*to_device(X)), X.repeat(1, 2))


def test_cpu_target_uses_core_count_of_first_tpu_target_or_v6e(kernels, project):
    assert_close(kernels["on_each_core"](*to_device(X)), X)
    project.use_fixture("conventions")
    for targets, written_row_count in (f"cpu, {format_tpu_target('v5p')}", 16), ("cpu", 8):
        project.write("kernels.yaml", f"targets: [{targets}]{MANIFEST}").build("--only", "on_each_core")
        assert_close(
            pallas_aot.load(project.registry)["on_each_core"](*to_device(X)),
            X * (torch.arange(16) < written_row_count)[:, None],
        )


@pytest.mark.parametrize("name", ["out_of_bounds", "never_started"])
def test_cpu_target_returns_nan_for_faulting_kernel(kernels, name):
    assert kernels[name](*to_device(X)).cpu().isnan().all()


def test_cpu_target_substitutes_reference_only_if_manifest_requests_it(kernels, two_core_project):
    assert_close(kernels["replaced"](*to_device(X)), 2 * X)
    notes = [line for line in two_core_project.output.splitlines() if "built from its reference" in line]
    assert [line.partition(" (")[0] for line in notes] == ["replaced on cpu"]


def test_cpu_skip_builds_kernel_only_for_tpu(kernels, two_core_project):
    registry = two_core_project.registry
    manifest = two_core_project.path / "kernels.yaml"
    assert "skipped" in pallas_aot.load(registry, target="v5e")
    assert "skipped" not in kernels
    kernels_with_build_on_miss = pallas_aot.load(registry, on_miss="build", manifest=manifest)
    assert list(kernels_with_build_on_miss) == list(kernels)
    with pytest.raises(pallas_aot.UnknownKernelError, match="cpu: skip"):
        kernels_with_build_on_miss["skipped"]


def test_cpu_target_build_reports_cause_of_each_failure(project):
    entries = {
        "unsupported": "function: payloads:remote, reference: payloads:twice",
        "no_reference": "function: payloads:remote, cpu: reference",
        "untraceable": "function: payloads:remote, reference: payloads:branching, cpu: reference",
        "invalid_on_tpu": "function: kernel:f, reference: payloads:twice, cpu: reference",
    }
    lines = [f'  {name}: {{{entry}, signatures: {{args: {{x: "f32[16, 128]"}}}}}}' for name, entry in entries.items()]
    project.use_fixture("conventions").write("kernel.py", make_add_kernel_source("jax.numpy.sort(x_ref[...])"))
    project.write("kernels.yaml", "\n".join(["targets: cpu", "kernels:", *lines]))
    stderr = project.build(status=1).stderr
    reports = {name: stderr.partition(f"{name} failed for cpu\n")[2].partition("\n\n")[0] for name in entries}
    marked_line_number = next(
        line_number for line_number, text in enumerate(KERNEL_SOURCE_LINES, 1) if text.endswith("# remote")
    )
    for fragment in (
        f"at payloads.py:{marked_line_number}\n",
        "tpu.enqueue_dma cannot run on a CPU",
        "`cpu: reference`",
        "`cpu: skip`",
    ):
        assert fragment in reports["unsupported"]
    assert "needs a `reference`:" in reports["no_reference"]
    assert "that JAX can trace" in reports["untraceable"]
    assert "sort" in reports["invalid_on_tpu"]


def test_cpu_target_added_later_reuses_tpu_trace(project):
    source = make_add_kernel_source(1).replace("def f(x):", "def f(x):\n    print('tracing')")
    project.write("kernel.py", source).write("kernels.yaml", make_manifest(targets=format_tpu_target("v6e")))
    assert "tracing" in project.build().stderr
    process = project.write("kernels.yaml", make_manifest(targets=f"cpu, {format_tpu_target('v6e')}")).build()
    assert "1 traced, 1 unchanged" in process.stdout
    assert "tracing" not in process.stderr
