"""Tests that `verify` and `doctor` report each defective build of 0.2.0. tests/defects-0.2.0 is frozen."""

import json
import re
import shutil

import pytest
from support import NEWEST_JAX, OLDEST_JAX, ROOT, Project, get_builder_python, requires_backend

FROZEN_DIRECTORY = ROOT / "tests" / "defects-0.2.0"
OLD_TARGET, NEW_TARGET = "v6e/libtpu-0.0.21", "v6e/libtpu-0.0.42"
# By kernel and target: the status of the read check, and a part of its detail.
EXPECTED_READ_CHECKS = {
    ("correct", OLD_TARGET): ("passed", ""),
    ("correct", NEW_TARGET): ("passed", ""),
    ("newer_jax", OLD_TARGET): ("failed", "no entry function"),
    ("newer_jax", NEW_TARGET): ("undecided", "an element type or a rank"),
    ("layout", OLD_TARGET): ("passed", ""),
    ("layout", NEW_TARGET): ("failed", "strided layouts"),
    ("precision", OLD_TARGET): ("undecided", "a bf16 product"),
    ("barrier", NEW_TARGET): ("undecided", "share a collective_id"),
    ("side_effect", OLD_TARGET): ("undecided", "side effects"),
    ("unsigned", OLD_TARGET): ("undecided", "unsigned operands"),
}


@pytest.fixture(scope="module")
def old_project(tmp_path_factory):
    return Project(shutil.copytree(FROZEN_DIRECTORY, tmp_path_factory.mktemp("defects") / "project"))


def get_read_checks(project, status):
    reports = json.loads(project.run_cli("verify", "--json", "--python", "/bin/false", status=status).stdout)
    return {(report["kernel"], report["target"]): report["checks"]["read"] for report in reports}


@pytest.fixture(scope="module")
def old_read_checks(old_project):
    return get_read_checks(old_project, status=1)


@pytest.mark.parametrize(("kernel", "target"), EXPECTED_READ_CHECKS)
def test_verify_reports_known_defect_in_payload_built_by_0_2_0(old_read_checks, kernel, target):
    expected_status, expected_cause = EXPECTED_READ_CHECKS[kernel, target]
    check = old_read_checks[kernel, target]

    assert check["status"] == expected_status
    assert expected_cause in check["detail"]
    assert ("Run `pallas-aot build`" in check["detail"]) == (expected_status != "passed")


def test_doctor_lists_each_defective_kernel_built_by_0_2_0(old_project):
    stdout = old_project.run_cli("doctor", status=1).stdout

    reported = set(re.findall(r"^(\w+) on (\S+): pallas-aot 0\.2\.0 or earlier", stdout, re.MULTILINE))

    defective = {key for key, (status, _) in EXPECTED_READ_CHECKS.items() if status != "passed"}
    assert reported & EXPECTED_READ_CHECKS.keys() == defective


@requires_backend
@pytest.mark.parametrize(("libtpu", "expected_status"), [("0.0.21", 1), ("0.0.42", 0)])
def test_doctor_fails_only_if_build_for_host_libtpu_is_definitely_defective(
    old_project, fake_host, monkeypatch, libtpu, expected_status
):
    from click.testing import CliRunner

    from pallas_aot.cli.doctor import doctor

    fake_host(libtpu=libtpu)
    monkeypatch.setattr("pallas_aot.runtime.backends.xla._get_device_type", lambda: "TPU")

    result = CliRunner().invoke(doctor, [str(old_project.registry)], catch_exceptions=False)

    assert f"v6e/libtpu-{libtpu}  fits" in result.stdout
    assert result.exit_code == expected_status


def test_verify_and_doctor_report_no_defect_after_rebuild(tmp_path):
    project = Project(shutil.copytree(FROZEN_DIRECTORY, tmp_path / "project"))
    source = (project.path / "defective.py").read_text()
    project.write(
        "defective.py", source.replace("x[...], x[...], preferred", "*[x[...].view(jnp.int8)] * 2, preferred")
    )
    project.build(
        "--python",
        get_builder_python(OLDEST_JAX),
        *(f"--only={name}" for name in ("layout", "precision", "side_effect", "unsigned")),
    )
    project.build("--python", get_builder_python(NEWEST_JAX), "--only=newer_jax", "--only=barrier")

    assert {check["status"] for check in get_read_checks(project, status=0).values()} == {"passed"}
    assert "0.2.0" not in project.run_cli("doctor", status=1).stdout
