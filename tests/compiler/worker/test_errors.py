"""Tests of the build report for kernels that cannot be built."""

import pytest
from support import V6E, Project, format_tpu_target, make_manifest

FAULTY_KERNELS_SOURCE = """\
import ctypes, os, time
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import pallas as pl
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from conventions import copy, get_shape_struct

def raises(x):
    raise ValueError("injected error")  # raises
def segfaults(x):
    ctypes.string_at(0)  # segfaults
def exits(x):  # exits
    os._exit(3)
def hangs(x):
    time.sleep(600)  # hangs
def unsupported(x):
    def body(x_ref, out_ref):
        out_ref[...] = jnp.sort(x_ref[...])  # unsupported
    return pl.pallas_call(body, get_shape_struct(x))(x)
def callback(x):
    return jax.pure_callback(np.sin, get_shape_struct(x), x)  # callback
def prints(x):
    jax.debug.print("{}", x)  # prints
    return x
def sharded(x):
    spec, mesh = PartitionSpec("d"), AbstractMesh((2, 2), ("d", "e"), axis_types=(AxisType.Auto,) * 2)
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"d"})(x)  # sharded
def collective(x):
    return jax.lax.psum(x, "d")  # collective
def widens(x):
    return x.astype(jnp.int64)  # widens
def nothing(x):  # nothing
    return None
def no_vjp(x):
    return copy(x)
def no_vjp_in_the_rule(x):
    outer = jax.custom_jvp(copy)
    outer.defjvp(lambda primals, tangents: (copy(*primals), copy(*tangents)))
    return outer(x)
def wrong_vjp(x):
    outer = jax.custom_vjp(copy)
    outer.defvjp(lambda x: (copy(x), None), lambda _, cotangent: (cotangent * two,))  # wrong_vjp
    return outer(x)
"""
EXPECTED_CAUSES = {
    "raises": "ValueError: injected error",
    "segfaults": "The worker crashed: Segmentation fault",
    "exits": "exit status 3",
    "hangs": "longer than the limit of 5 s",
    "unsupported": "sort",
    "callback": "pure_callback is a host callback",
    "prints": "is a host callback",
    "sharded": "over a part of its mesh makes this a multi-device function",
    "collective": "multi-device function",
    "widens": "64-bit type",
    "nothing": "returns no tensor",
    "no_vjp": "give the function a `jax.custom_vjp`",
    "no_vjp_in_the_rule": "give the function a `jax.custom_vjp`",
    "wrong_vjp": "The backward pass cannot be built.\n  NameError: name 'two' is not defined",
}


@pytest.fixture(scope="module")
def failed_project(tmp_path_factory):
    """A project with one successful build, followed by a build of all the faulty kernels."""
    project = Project(tmp_path_factory.mktemp("faulty"))
    project.use_fixture("conventions").write_default_project().build()
    project.files_before = project.read_files()
    entries = [
        f'  {name}: {{function: faulty:{name}, grad: x, signatures: {{args: {{x: "f32[8, 128]"}}}}}}\n'
        for name in EXPECTED_CAUSES
    ]
    project.write("faulty.py", FAULTY_KERNELS_SOURCE).write(
        "kernels.yaml", make_manifest(targets=format_tpu_target("v6e")) + "".join(entries)
    )
    project.stderr = project.build("--timeout", "5", status=1).stderr
    return project


@pytest.mark.parametrize("name", EXPECTED_CAUSES)
def test_build_failure_reports_cause_and_source_line(failed_project, name):
    _, _, remaining_reports = failed_project.stderr.partition(f"{name} failed for {V6E}\n  x: f32[8, 128]\n")
    report, _, _ = remaining_reports.partition("\n\n")

    assert EXPECTED_CAUSES[name] in report
    for line_number, line in enumerate(FAULTY_KERNELS_SOURCE.splitlines(), 1):
        if line.endswith(f"# {name}"):
            assert f"at faulty.py:{line_number}\n" in report


def test_build_failure_counts_failed_builds(failed_project):
    assert f"{len(EXPECTED_CAUSES)} builds failed" in failed_project.stderr


def test_build_failure_changes_no_file(failed_project):
    assert failed_project.read_files() == failed_project.files_before


def test_build_reports_source_line_of_import_error(project):
    project.write_default_project().write("kernel.py", "\nimport not_installed\n")
    assert "at kernel.py:2" in project.build(status=1).stderr


def test_build_rejects_reference_with_different_outputs(project):
    project.write_default_project(extra="reference: other:g").write("other.py", "def g(x): return x[0]")
    assert "returns f32[8, 128], but its `reference` returns f32[128]" in project.build(status=1).stderr
