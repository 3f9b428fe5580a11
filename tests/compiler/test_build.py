"""Tests of `pallas-aot build`: settings, reproducibility and `--locked`."""

import codecs
import shutil

import pytest
from support import HISTORY_TARGETS, V6E, Project, format_tpu_target, make_add_kernel_source, make_manifest

from pallas_aot.compiler.scheduling.pool import get_default_worker_count
from pallas_aot.registry.pointers import read_lockfile


def test_build_with_precision_setting_changes_payload(project):
    signature = '{args: {x: "f32[128, 128]", y: "f32[128, 128]"}}'
    project.use_fixture("conventions").write(
        "kernels.yaml", make_manifest("conventions:matmul", "precision: highest", format_tpu_target("v6e"), signature)
    )
    project.build()
    assert "contract_precision<fp32>" in project.run_cli("inspect", "k", "--mlir").stdout


@pytest.mark.slow
def test_build_is_reproducible(tmp_path):
    first = Project(tmp_path / "a")
    second = Project(tmp_path / "somewhere" / "else")
    first.use_fixture("training", "cpu", format_tpu_target("v5e", "v6e")).build()
    second.use_fixture("training", format_tpu_target("v6e"), "cpu", format_tpu_target("v5e"))
    for name in "training.py", "conventions.py":
        second.write(name, "# A comment moves every line.\n" + (second.path / name).read_text())
    second.write("kernels.yaml", (second.path / "kernels.yaml").read_text().replace("[8, 16, 32", "[32, 8, 16"))
    ambient_variables = {
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "JAX_ENABLE_X64": "1",
        "PYTHONHASHSEED": "7",
        "JAX_PLATFORMS": "tpu",
    }
    second.build("--jobs", "3", env=ambient_variables)
    assert first.read_files() == second.read_files()
    assert not any(str(tmp_path).encode() in data or b"site-packages" in data for data in first.read_files().values())


def test_build_exposes_only_manifest_env_to_kernel_code(project):
    def write_kernel(expected_variables):
        preamble = f"import os\nassert dict(os.environ) == {expected_variables!r}, os.environ"
        project.write("kernel.py", make_add_kernel_source(1, preamble))

    write_kernel({"A": "1.50", "B": "true"})
    project.write("kernels.yaml", "env: {A: 1.50, B: true}\n" + make_manifest()).build(env={"SECRET": "x"})
    write_kernel({"A": "inherited"})
    project.write("kernels.yaml", "env: [A, UNSET]\n" + make_manifest()).build(env={"A": "inherited", "SECRET": "x"})


def test_default_worker_count_ignores_unlimited_cpu_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000")
    assert get_default_worker_count(tmp_path) == get_default_worker_count(tmp_path / "none")


@pytest.mark.parametrize(
    ("file_name", "limit"), [("cpu.max", "50000 100000"), ("memory.max", str(2**30))], ids=["half a core", "1 GiB"]
)
def test_default_worker_count_respects_container_limit(tmp_path, file_name, limit):
    (tmp_path / file_name).write_text(limit)
    assert get_default_worker_count(tmp_path) == 1


class TestLocked:
    def test_locked_build_reports_changes_and_writes_nothing(self, two_revision_project):
        files_before = two_revision_project.read_files()
        two_revision_project.write_default_project(
            3, targets=HISTORY_TARGETS, signatures='{args: {x: "f32[8, 128]"}}, {args: {x: "f32[16, 128]"}}'
        )
        stderr = two_revision_project.build("--locked", status=1).stderr
        assert f"changed payload of k on {V6E}: x: f32[8, 128]" in stderr
        assert "added signature of k on cpu: x: f32[16, 128]" in stderr
        assert two_revision_project.read_files() == files_before

    def test_locked_build_reports_changed_jax_version(self, two_revision_project):
        lockfile = read_lockfile(two_revision_project.lock)
        two_revision_project.lock.write_bytes(
            lockfile._replace(body=lockfile.body.replace("jax=0.", "jax=9.")).to_bytes()
        )
        assert "changed k on cpu: JAX version 9." in two_revision_project.build("--locked", status=1).stderr

    def test_locked_build_fails_without_lockfile(self, project):
        assert "kernels.lock" in project.write_default_project().build("--locked", status=1).stderr
        assert not project.lock.exists()

    def test_locked_build_accepts_crlf_lockfile_and_rebuilds_deleted_registry(self, two_revision_project):
        shutil.rmtree(two_revision_project.registry)
        two_revision_project.build()
        shutil.rmtree(two_revision_project.registry)
        crlf_lockfile = codecs.BOM_UTF8 + two_revision_project.lock.read_bytes().replace(b"\n", b"\r\n")
        two_revision_project.lock.write_bytes(crlf_lockfile)
        assert "3 traced" in two_revision_project.build("--locked").stdout
        assert two_revision_project.lock.read_bytes() == crlf_lockfile
        assert len(two_revision_project.list_rows("--lock", "kernels.lock")) == 3


def test_build_finds_payload_in_backward_program_or_composite(project):
    source = (
        make_add_kernel_source(1)
        + """
only_backward = jax.custom_vjp(lambda x: x)
only_backward.defvjp(lambda x: (x, None), lambda _, cotangent: (f(cotangent),))
wrapped = jax.lax.composite(f, "my.kernel")
def plain(x): return x
"""
    )
    signature = '{args: {x: "f32[8, 128]"}}'
    keys_by_kernel = {"only_backward": "grad: x", "wrapped": "", "plain": ""}
    entries = "".join(
        f"  {name}: {{function: 'kernel:{name}', signatures: {signature}, {extra_keys}}}\n"
        for name, extra_keys in keys_by_kernel.items()
    )
    project.write("kernel.py", source).write(
        "kernels.yaml", f"targets: {format_tpu_target('v6e')}\nkernels:\n{entries}"
    )
    assert [line.split()[0] for line in project.build().stdout.splitlines() if "no Pallas call" in line] == ["plain"]
