"""Tests of `pallas-aot doctor`: host compatibility, blob integrity and numeric checks."""

import re
import textwrap
from typing import NamedTuple

import pytest
from support import (
    DEVICE,
    V6E,
    Project,
    format_targets_line,
    format_tpu_target,
    requires_backend,
    requires_pinned_jax,
    requires_torch_xla,
)


@pytest.fixture(scope="module")
def conventions_project(build_fixture):
    return build_fixture("conventions", "cpu", format_tpu_target("v6e"))


@requires_backend
class TestDoctor:
    def test_doctor_fails_unless_target_matches_host(self, project):
        project.write_default_project(targets=format_tpu_target("v6e")).build()
        stdout = project.run_cli("doctor", status=1).stdout
        assert "is intact" in stdout
        assert re.search(rf"torch_{DEVICE} \d\.\d+.*device CPU.*\n  {V6E}  needs a TPU", stdout)
        assert stdout.count("needs a TPU") == 1
        assert "Add `- " in stdout

    @pytest.mark.parametrize(
        ("device", "options", "status"), [(None, ["--run"], 1), ("CPU", [], 0), (None, ["--target", "cpu"], 0)]
    )
    @requires_torch_xla
    def test_doctor_fails_on_unused_tpu_unless_cpu_is_requested(
        self, conventions_project, project, monkeypatch, device, options, status
    ):
        project.write("pci/0/vendor", "0x1ae0\n").write("pci/0/device", "0x006f\n")
        monkeypatch.delenv("PJRT_DEVICE")
        code = f"""
            import pathlib, runpy, sys
            from pallas_aot.runtime import host
            host.PCI_DEVICES = pathlib.Path("pci")
            sys.argv[1:] = ["doctor", "{conventions_project.registry}", *{options}]
            runpy.run_module("pallas_aot", run_name="__main__")
        """
        stdout = project.run_python(code, status=status, env=device and {"PJRT_DEVICE": device}).stdout
        assert "has a TPU v6e, which torch_xla is not using" in stdout
        assert ("fell back to the CPU" in stdout) == bool(status)

    def test_doctor_reports_corrupt_blob(self, project):
        project.write_default_project().build()
        assert re.search("cpu +fits", project.run_cli("doctor").stdout)
        blob = max((project.registry / "blobs").iterdir(), key=lambda path: path.stat().st_size)
        blob.write_bytes(b"")
        assert blob.name in project.run_cli("doctor", status=1).stdout

    @requires_pinned_jax
    @pytest.mark.slow
    def test_doctor_run_and_verify_pass_stock_kernels(self, build_fixture):
        project = build_fixture("stock", "cpu", format_tpu_target("v6e"))
        stdout = project.run_cli("doctor", "--run").stdout
        assert stdout.endswith("On cpu: 11 passed, 0 failed, 0 not checked.\n")
        assert stdout.count("forward and backward") == 5
        stdout = project.run_cli("verify", "--run").stdout
        assert stdout.endswith("11 signatures: 11 passed.\n")


FAULTY_KERNELS_SOURCE = """
    import jax, jax.numpy as jnp, numpy as np
    from jax.experimental import pallas as pl

    def take(x, start, offset=0):
        def kernel(x_ref, start_ref, out_ref):
            out_ref[...] = x_ref[pl.ds(start_ref[0] + offset, 8), :]
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), x.dtype))(x, start)

    def reference(x, start, offset=0):
        return jnp.where(start[0] == 5, jax.lax.dynamic_slice_in_dim(x, start[0], 8), jnp.nan)

    def sample(x, start, offset=0):
        return {"start": np.array([5])}

    def nan(x): return jnp.sqrt(-abs(x))
    twice = jax.custom_vjp(lambda x: 2 * x)
    twice.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))
    def double(x): return 2 * x

    def huge(x): return jnp.sort(jnp.outer(x, x))[0]  # The outer product needs terabytes.
    huge_backward = jax.custom_vjp(double)
    huge_backward.defvjp(lambda x: (2 * x, None), lambda _, g: (huge(g),))
"""
FAULTY_KERNELS_MANIFEST = """
    x-one: &one {args: {x: "f32[8]"}}
    x-long: &long {args: {x: "f32[1000000]"}}
    kernels:
      a_take:
        function: k:take
        reference: k:reference
        sample: k:sample
        signatures:
          - {matrix: {offset: [1, 0]}, args: {x: "bf16[16, 128]", start: "i32[1]"}, static: {offset: $offset}}
      b_nan: {function: k:nan, reference: k:nan, signatures: *one}
      c_gradient: {function: k:twice, reference: k:double, grad: x, signatures: *one}
      d_alone: {function: k:double, signatures: *one}
      e_huge: {function: k:huge, signatures: *long}
      f_huge_backward: {function: k:huge_backward, grad: x, signatures: *long}
      g_huge_reference: {function: k:double, reference: k:huge, signatures: *long}
      h_after_them: {function: k:double, reference: k:double, signatures: *one}
"""


class DoctorResult(NamedTuple):
    status: str
    kernel: str
    signature: str
    detail: str


@pytest.fixture(scope="module")
def doctor_results(tmp_path_factory):
    """The results of `doctor --run` for the faulty kernels, in the order in which they are printed."""
    project = Project(tmp_path_factory.mktemp("doctor")).write("k.py", FAULTY_KERNELS_SOURCE)
    project.write("kernels.yaml", format_targets_line() + textwrap.dedent(FAULTY_KERNELS_MANIFEST)).build()
    stdout = project.run_cli("doctor", "--run", status=1).stdout
    matches = re.findall(r"^(passed|failed|not checked): (\w+) (.*)\n  (.*)", stdout, re.MULTILINE)
    return [DoctorResult(*match) for match in matches]


@requires_backend
def test_doctor_run_reports_status_of_each_signature(doctor_results):
    assert [(result.status, result.kernel, "offset" in result.signature) for result in doctor_results] == [
        ("failed", "a_take", True),
        ("passed", "a_take", False),
        ("failed", "b_nan", False),
        ("failed", "c_gradient", False),
        ("not checked", "d_alone", False),
        ("failed", "e_huge", False),
        ("failed", "f_huge_backward", False),
        ("not checked", "g_huge_reference", False),
        ("passed", "h_after_them", False),
    ]


@requires_backend
@pytest.mark.parametrize(
    ("kernel", "expected_pattern"),
    [
        ("b_nan", "has NaN"),
        ("c_gradient", "^the gradient of x is"),
        ("d_alone", "^the kernel ran forward, but no reference was built for it$"),
        ("e_huge", "Out of memory"),
        ("f_huge_backward", "Out of memory"),
        ("g_huge_reference", "^the kernel ran forward, but its reference did not.*Out of memory"),
    ],
)
def test_doctor_run_reports_cause_of_each_fault(doctor_results, kernel, expected_pattern):
    (detail,) = [result.detail for result in doctor_results if result.kernel == kernel]
    assert re.search(expected_pattern, detail)
