"""Tests that `pallas-aot record` keeps its recording after signals, invalid edits and failed writes."""

import os
import signal
import sys

import pytest
from support import DEVICE, format_targets_line, make_manifest, run_command, skip_without_backend

from pallas_aot.compiler.manifest.loader import read_manifest

skip_without_backend()

# Calls the kernel with 8 rows, which the manifest declares, and with 16.
PROGRAM = f"""
import os, pathlib, time, torch, pallas_aot
kernel = pallas_aot.load("payloads")["k"]
for row_count in 8, 16:
    kernel(torch.zeros(row_count, 128, device="{DEVICE}"))
"""
OTHER_RECORDING = 'kernels: {k: {signatures: [{args: {x: "f32[32, 128]"}}]}}'


def record_program(project, epilogue, **options):
    project.write("main.py", PROGRAM + epilogue)
    return project.run_cli("record", "--", sys.executable, "main.py", **options)


def format_write_statement(name, text):
    return f"pathlib.Path({name!r}).write_text({text!r})\n"


def read_row_counts(project):
    """Restore the manifest, and return the row count of each signature in it and in the recorded file."""
    manifest = read_manifest(project.write_default_project().path / "kernels.yaml")
    manifest.raise_diagnostics()
    signatures = [signature for item in manifest.kernels["k"].signature_groups for signature in item.signatures]
    return [signature.get_tensor_specs()["x"].shape[0] for signature in signatures]


@pytest.mark.slow
def test_record_forwards_sighup_and_saves_recording(project):
    record_program(
        project.write_default_project(),
        f"os.kill(os.getppid(), {signal.SIGHUP:d})\ntime.sleep(20)",
        status=128 + signal.SIGHUP,
        # Restore the default SIGHUP handler, since the child would inherit SIG_IGN if pytest runs under `nohup`.
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    assert read_row_counts(project) == [8, 16]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [("kernel.py", "def f(:"), ("kernels.yaml", make_manifest().replace("kernels:", "kernles:"))],
    ids=["source-syntax-error", "manifest-typo"],
)
def test_record_saves_undeclared_signatures_after_invalid_edit(project, name, text):
    # The manifest declares `amount: 1`, which the program's call omits because it is the default.
    project.write_default_project(signatures='{args: {x: "f32[8, 128]"}, static: {amount: 1}}')
    record_program(
        project.write("kernel.py", "def f(x, amount=1): return x + amount"), format_write_statement(name, text)
    )
    assert read_row_counts(project) == [8, 16]


def test_record_keeps_concurrent_recording_when_sources_are_invalid(project):
    files = {"kernel.py": "def f(:", "kernels.yaml": "targets: [", "kernels.recorded.yaml": OTHER_RECORDING}
    record_program(project.write_default_project(), "".join(format_write_statement(*file) for file in files.items()))
    assert read_row_counts(project) == [8, 32, 16]


@pytest.mark.slow
def test_record_saves_signatures_of_kernel_that_was_removed_from_manifest(project):
    record_program(project.write_default_project(), format_write_statement("kernels.yaml", format_targets_line()))
    assert "pallas_aot.stock" not in (project.path / "kernels.recorded.yaml").read_text()
    assert set(read_row_counts(project)) == {8, 16}


@pytest.mark.slow
def test_record_backs_up_recorded_file_that_became_invalid(project):
    project.write_default_project().write("kernels.recorded.yaml", OTHER_RECORDING)

    stderr = record_program(project, format_write_statement("kernels.recorded.yaml", "<<<<<<< HEAD\nkernels: [")).stderr

    (backup,) = project.path.glob("kernels.recorded.yaml.*")
    assert backup.read_text() == "<<<<<<< HEAD\nkernels: ["
    assert backup.name in stderr
    assert read_row_counts(project) == [8, 32, 16]


@pytest.mark.slow
def test_next_record_recovers_journal_of_killed_record(project):
    record_program(project.write_default_project(), "os.kill(os.getppid(), 9)", status=-signal.SIGKILL)

    stderr = project.run_cli("record", "--", "true").stderr

    assert "Recovered 1 signature" in stderr
    assert read_row_counts(project) == [8, 16]
    assert "Recovered" not in project.run_cli("record", "--", "true").stderr


@pytest.mark.slow
def test_next_record_recovers_journal_that_could_not_be_saved(project):
    project.write_default_project().write("kernels.recorded.yaml", OTHER_RECORDING)
    # A second hard link makes `record` refuse to replace the recorded file.
    os.link(project.path / "kernels.recorded.yaml", project.path / "link")

    stderr = record_program(project, "", status=1).stderr
    (project.path / "link").unlink()
    project.run_cli("record", "--", "true")

    assert "pallas-aot record -- true" in stderr
    assert read_row_counts(project) == [8, 32, 16]


@pytest.mark.slow
def test_next_record_recovers_calls_of_process_that_outlived_record(project):
    project.write_default_project().write(
        "main.py", "import os, time\nwhile not os.path.exists('exited'): time.sleep(0.05)" + PROGRAM
    )
    script = '"$0" -m pallas_aot record -- sh -c \'"$0" main.py &\' "$0"; touch exited'

    # The command returns only when main.py, which outlives `record`, has closed its output pipes.
    run_command("sh", "-c", script, sys.executable, cwd=project.path)
    project.run_cli("record", "--", "true")

    assert read_row_counts(project) == [8, 16]
