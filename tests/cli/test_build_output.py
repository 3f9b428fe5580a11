"""Tests of the files that `pallas-aot init` writes, and of the terminal output of `pallas-aot build`."""

import os
import pty
import subprocess
import sys

import pytest
from support import JAX_VERSION, LIBTPU, format_tpu_target, get_builder_python, make_manifest

CLEAR_SCREEN = "\x1b[2J"
GREEN_TEXT = "\x1b[32m"


def test_init_creates_buildable_project_and_never_overwrites(project):
    project.run_cli("init")
    result = project.build() if JAX_VERSION == "0.7.1" else project.build("--python", get_builder_python("0.7.1"))
    assert "12 traced" in result.stdout
    assert "libtpu has not compiled these payloads" in result.stdout
    assert "verify" in result.stdout
    assert "[12/12] add for " in result.stderr
    row = project.list_rows()[0]
    assert row["kernel"] == "add"
    assert row["target"] == "cpu"
    assert row["signature"] == "x: bf16[256, 128], y: bf16[256, 128]"
    assert row["digest"][:12] in project.run_cli("list").stdout
    project.write("my_kernels.py", "user content")
    assert "my_kernels.py" in project.run_cli("init", status=2).stderr
    assert (project.path / "my_kernels.py").read_text() == "user content"


def test_init_does_not_write_through_dangling_symlink(project):
    (project.path / "kernels.yaml").symlink_to("elsewhere.yaml")
    assert "would overwrite kernels.yaml" in project.run_cli("init", status=2).stderr
    assert os.listdir(project.path) == ["kernels.yaml"]


@pytest.mark.parametrize("has_color", [True, False])
def test_build_shows_progress_bar_on_tty(project, has_color):
    project.write_default_project().write("kernels.yaml", make_manifest().replace("  k:", '  "[red]k\\e[2J":'))
    controller_fd, terminal_fd = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm-256color"}
    if not has_color:
        env["NO_COLOR"] = "1"
    subprocess.run(
        [sys.executable, "-m", "pallas_aot", "build"], cwd=project.path, stderr=terminal_fd, env=env, check=True
    )
    terminal_output = os.read(controller_fd, 2**16).decode()
    assert "━" in terminal_output
    assert "[red]k" in terminal_output
    assert CLEAR_SCREEN not in terminal_output
    assert (GREEN_TEXT in terminal_output) == has_color


def test_build_forwards_prints_and_warnings_of_kernel_code(project):
    source = (
        "import warnings\ndef f(x):\n    print('at', x.shape)\n    warnings.warn(f'careful {x.shape}')\n    return x"
    )
    project.write_default_project(signatures='{matrix: {n: [1, 2]}, args: {x: "f32[n]"}}').write("kernel.py", source)
    lines = [line for line in project.build().stderr.splitlines() if not line.startswith(("[", "  "))]
    warning = f"{project.path / 'kernel.py'}:4: UserWarning: careful"
    assert lines == ["at (1,)", f"{warning} (1,)", "at (2,)", f"{warning} (2,)"]


def test_verbose_build_prints_reason_for_each_trace(project):
    assert "Cache miss" not in project.write_default_project(1).build().stderr

    stderr = project.write_default_project(2).build("--verbose").stderr

    assert "Cache miss for k on cpu (x: f32[8, 128]): kernel.py changed." in stderr.splitlines()
    assert "Cache miss" not in project.build("--verbose").stderr


def test_dump_ir_writes_ir_of_cached_kernels_and_leaves_lockfile_unchanged(project):
    project.write_default_project(targets=f"cpu, {format_tpu_target('v5e', 'v6e')}").build()
    lockfile_text = project.lock.read_text()

    project.build("--dump-ir", "dumps")

    hlo_paths = sorted(project.path.glob("dumps/k/*/x_f32_8_128-*/call/*-hlo.txt"))
    assert [path.parts[-4] for path in hlo_paths] == ["cpu", f"v5e-libtpu-{LIBTPU}", f"v6e-libtpu-{LIBTPU}"]
    assert ["tpu_custom_call" in path.read_text() for path in hlo_paths] == [False, True, True]
    assert "arith.addf" in hlo_paths[-1].with_name("01-lower.payload-0.mlir").read_text()
    assert project.lock.read_text() == lockfile_text
