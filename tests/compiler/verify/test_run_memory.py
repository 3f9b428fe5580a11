"""Tests of the memory estimate of `verify --run`, and of the refusals and the concurrency that follow from it."""

import json
import re

import pytest
from support import Project, format_tpu_target, make_add_kernel_source, make_manifest

from pallas_aot.compiler.verify.run_memory import estimate_run_memory
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import DirectoryStore
from pallas_aot.registry.traversal import iter_signature_rows

REFERENCE_SOURCE = """
    import os, pathlib
    import jax.numpy as jnp

    def quadratic(x):
        scores = jnp.exp(x @ x.T)  # Two arrays of [rows, rows] are live at once.
        return x + 1 + 0 * scores[:, :1]

    def record_worker(x):
        pathlib.Path(f"worker-{os.getpgid(0)}").touch()  # Each worker leads a process group.
        return x + 1
"""


def build_project(project, reference, row_counts):
    signatures = ", ".join(f'{{args: {{x: "f32[{rows}, 128]"}}}}' for rows in row_counts)
    manifest = make_manifest(
        extra=f"reference: 'refs:{reference}'", targets=format_tpu_target("v6e"), signatures=signatures
    )
    project.write("kernel.py", make_add_kernel_source(1)).write("refs.py", REFERENCE_SOURCE)
    project.write("kernels.yaml", manifest).build()
    return project


def list_estimates(project):
    store = DirectoryStore(project.registry)
    return sorted(estimate_run_memory(store, row.key, row.entry) for row in iter_signature_rows(open_revision(store)))


@pytest.fixture(scope="module")
def quadratic_project(tmp_path_factory):
    return build_project(Project(tmp_path_factory.mktemp("quadratic")), "quadratic", [8, 2**14])


def test_estimate_includes_live_intermediates_of_reference(quadratic_project):
    assert list_estimates(quadratic_project)[1].reference_bytes == pytest.approx(2 * 2**28 * 4, rel=0.01)


def test_verify_run_refuses_only_signature_that_exceeds_memory(quadratic_project):
    process = quadratic_project.run_cli("verify", "--run", "--json", env={"PALLAS_AOT_MEMORY_GIB": "1.5"}, status=1)
    runs = {report["signature"]: report["checks"]["run"] for report in json.loads(process.stdout)}
    assert runs["x: f32[8, 128]"]["status"] == "passed"
    assert runs["x: f32[16384, 128]"]["status"] == "not run"
    pattern = (
        r"needs about 2\.\d+ GiB of memory, but 1\.50 GiB is available.*smaller signature.*PALLAS_AOT_MEMORY_GIB=3"
    )
    assert re.search(pattern, runs["x: f32[16384, 128]"]["detail"], re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(("memory_factor", "expected_worker_count"), [(1.5, 1), (2.5, 2)])
def test_verify_run_uses_only_workers_whose_runs_fit_together(project, memory_factor, expected_worker_count):
    build_project(project, "record_worker", [8, 16, 24, 32])
    for path in project.path.glob("worker-*"):
        path.unlink()
    gibibytes = memory_factor * list_estimates(project)[-1].total_bytes / 2**30
    project.run_cli("verify", "--run", "--jobs", "2", env={"PALLAS_AOT_MEMORY_GIB": str(gibibytes)})
    assert len(list(project.path.glob("worker-*"))) == expected_worker_count
