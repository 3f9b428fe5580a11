"""Tests for the selection of a toolchain, and for which JAX releases can build for which libtpu."""

import json
import sys

import pytest
from support import (
    NEWEST_JAX,
    get_builder_python,
    make_slow_case,
)

from pallas_aot.compiler.toolchain.selection import get_toolchain, make_target


@pytest.mark.parametrize(
    ("libtpu", "expected_libtpu"),
    [
        ("0.0.17", "0.0.17"),
        ("0.0.21.dev20250813+nightly", "0.0.17"),
        ("0.0.21.1", "0.0.21"),
        ("0.0.43", "0.0.42"),
        ("0.1.3", "0.0.55"),
    ],
)
def test_get_toolchain_selects_nearest_older_release(libtpu, expected_libtpu):
    assert get_toolchain(make_target("v6e", libtpu)).libtpu == expected_libtpu


def test_make_target_rejects_legacy_nightly_version():
    with pytest.raises(ValueError, match="older"):
        make_target("v6e", "0.1.dev20241010+nightly")


@pytest.mark.parametrize(
    ("jax", "target_entry", "chips", "mosaic_version"),
    [
        make_slow_case("0.7.1", "torch_xla: 2.8", "v4, v5e, v5p, v6e", 4),
        ("0.7.1", "torch_xla: 2.9", "v4, v5e, v5p, v6e", 7),
        make_slow_case(NEWEST_JAX, "libtpu: 0.0.55", "v4, v5e, v5p, v6e, v7x", 22),
    ],
)
def test_toolchain_writes_expected_mosaic_version_for_each_chip(project, jax, target_entry, chips, mosaic_version):
    project.use_fixture("conventions", f"{{{target_entry}, tpu: [{chips}]}}")
    kernel_names = ["pipelined", "update", "interpreted"]
    project.build("--python", get_builder_python(jax), *(f"--only={name}" for name in kernel_names))
    assert len(project.list_rows()) == len(kernel_names) * len(chips.split())
    assert f"jax={jax} mosaic={mosaic_version}" in project.lock.read_text()
    # The proxy jaxlib of that libtpu is an independent check: it rejects any newer Mosaic version.
    reports = json.loads(project.run_cli("verify", "--json", "--python", get_builder_python(jax)).stdout)
    assert [report["checks"]["read"]["status"] for report in reports] == ["passed"] * len(project.list_rows())


def test_build_rejects_libtpu_too_old_for_downgrade(project):
    stderr = (
        project.write_default_project(targets="{torch_xla: 2.8, tpu: v6e}")
        .build("--python", get_builder_python(NEWEST_JAX), status=1)
        .stderr
    )
    assert f"jax {NEWEST_JAX} cannot build for v6e/libtpu-0.0.17" in stderr
    assert "builder: [jax==0.7.1]" in stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("jax.__version__ = '0.13.0'", f"newer than the supported releases, 0.7.1 to {NEWEST_JAX}"),
        ("jax.__version__ = '0.13.0'; del jax._src.xla_bridge.backends", f"builder: [jax=={NEWEST_JAX}]"),
        make_slow_case(
            "import jax._src.tpu_custom_call as module; module.get_ir_version = lambda context: None",
            "jax._src.tpu_custom_call is expected to use is_forward_compat",
        ),
        ("del jax._src.source_info_util.has_user_context", "has no attribute 'has_user_context'"),
    ],
)
def test_build_rejects_unknown_or_modified_jax(project, change, cause):
    project.write_default_project().write(
        "changed/sitecustomize.py", f"import sys\nif 'serve' in str(sys.orig_argv): import jax; {change}"
    )
    assert cause in project.build(env={"PYTHONPATH": str(project.path / "changed")}, status=1).stderr


def test_build_fails_if_requested_interpreter_has_no_jax(project):
    assert "cannot import JAX" in project.write_default_project().build("--python", sys.executable, status=1).stderr
