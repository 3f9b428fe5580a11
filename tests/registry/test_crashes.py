"""Crash consistency: after a writer fails, the registry has the complete old or new revision."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import Project, make_add_kernel_source, make_manifest, make_slow_case
from support.small_registries import FORMAT_1_DIRECTORY, invoke_cli

from pallas_aot.registry.pointers import read_lockfile
from pallas_aot.registry.revisions import apply_to_revision
from pallas_aot.registry.stores import open_store
from pallas_aot.registry.traversal import list_revision_blobs

# This script runs a build, and injects SIGKILL or ENOSPC at the Nth write operation in the project.
FAULT_INJECTION_SCRIPT = """
import errno, itertools, os, signal, sys
from pallas_aot.cli import main
failure_mode, failing_step = sys.argv[1:]
steps = itertools.count(1)

def inject_fault():
    if next(steps) >= int(failing_step):
        if failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

def handle_audit_event(event, args):
    is_write = event == "os.rename" or (event == "open" and args[2] & os.O_EXCL)
    if is_write and os.path.abspath(args[0]).startswith(os.getcwd()):
        inject_fault()

fsync = os.fsync
os.fsync = lambda descriptor: (inject_fault(), fsync(descriptor))
sys.addaudithook(handle_audit_event)
main(["build"])
"""


def verify_revision(project, pinned=None):
    """Read every blob of the pinned or current revision, and return the revision's reference."""

    def read_all_blobs(revision):
        for ref in list_revision_blobs(revision):
            revision.store.read_blob(ref)
        return revision.ref

    return apply_to_revision(open_store(project.registry), pinned, read_all_blobs)


@pytest.mark.parametrize("failure_mode", ["kill", "full disk"])
@pytest.mark.parametrize("is_first_build", [False, make_slow_case(True)], ids=["update", "first build"])
def test_build_failure_at_each_write_leaves_complete_revision(project, tmp_path, failure_mode, is_first_build):
    project.write_default_project(1).build()
    old_revision = verify_revision(project)
    old_lock = project.lock.read_bytes()
    shutil.copytree(project.registry, tmp_path / "old")
    project.write_default_project(2).build()
    new_revision = verify_revision(project)
    observed_revisions = set()
    for step in range(1, 100):
        shutil.rmtree(project.registry)
        if not is_first_build:
            shutil.copytree(tmp_path / "old", project.registry)
            project.lock.write_bytes(old_lock)
        process = subprocess.run(
            [sys.executable, "-c", FAULT_INJECTION_SCRIPT, failure_mode, str(step)],
            cwd=project.path,
            capture_output=True,
            text=True,
        )
        if process.returncode == 0:
            break
        if failure_mode == "kill":
            assert process.returncode == -signal.SIGKILL
        else:
            assert "No space left" in process.stderr
        assert "Traceback" not in process.stderr
        if is_first_build:
            project.build()  # The partial registry must not be rejected as an unrelated directory.
        observed_revisions.add(verify_revision(project))
        verify_revision(project, read_lockfile(project.lock).revision)
    assert step > 15
    assert observed_revisions == ({new_revision} if is_first_build else {old_revision, new_revision})


def test_copy_syncs_blobs_and_directory_before_head(tmp_path, monkeypatch):
    """Check the order of fsync calls, since killing a process does not lose unsynced data as a power failure does."""
    synced_inodes = []
    fsync = os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (synced_inodes.append(os.fstat(descriptor).st_ino), fsync(descriptor))
    )
    invoke_cli("copy", FORMAT_1_DIRECTORY / "payloads", tmp_path)
    *blobs, directory, head = synced_inodes
    assert sorted(blobs) == sorted(path.stat().st_ino for path in (tmp_path / "blobs").iterdir())
    assert [directory, head] == [(tmp_path / name).stat().st_ino for name in ("blobs", "CURRENT")]


def test_truncated_write_leaves_registry_unchanged(project):
    project.write_default_project(1).build()
    old_revision = verify_revision(project)
    old_lockfile = project.lock.read_bytes()
    project.write_default_project(2)
    project.write("warm.yaml", "registry: elsewhere\n" + make_manifest()).build("warm.yaml")
    # Disable bytecode writing: the size limit would truncate .pyc files, and break later imports.
    set_limit_code = (
        "import resource, sys; sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))"
    )
    assert (
        "File too large"
        in project.run_python(
            f"{set_limit_code}\nfrom pallas_aot.cli import main; main(['copy', 'elsewhere', 'payloads'])", status=1
        ).stderr
    )
    assert (verify_revision(project), project.lock.read_bytes()) == (old_revision, old_lockfile)
    assert not list(project.registry.rglob(".pallas-aot-tmp-*"))


@pytest.mark.slow
def test_readers_see_complete_revisions_during_builds_and_gc(tmp_path):
    shared = Project(tmp_path)
    writers = [Project(tmp_path / name) for name in "ab"]
    for amount, writer in enumerate(writers):
        writer.write("kernel.py", make_add_kernel_source(amount)).write(
            "kernels.yaml", "registry: ../payloads\n" + make_manifest()
        ).build()
    observed_revisions = set()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(lambda w=writer: [w.build() for _ in range(12)]) for writer in writers]
        futures.append(pool.submit(lambda: [shared.run_cli("gc") for _ in range(20)]))
        while not all(future.done() for future in futures):
            observed_revisions.add(verify_revision(shared))
            time.sleep(0.001)
    assert all(future.result() for future in futures)
    assert observed_revisions == {read_lockfile(writer.lock).revision for writer in writers}


def test_reader_retries_when_its_revision_is_collected(project):
    project.write_default_project(1).build()
    opened_revisions = []

    def collect_and_read(revision):
        opened_revisions.append(revision.ref)
        if len(opened_revisions) == 1:
            project.write_default_project(2).build()
            project.run_cli("gc")
        return list_revision_blobs(revision)[-1]

    assert (
        apply_to_revision(open_store(project.registry), None, collect_and_read)
        == read_lockfile(project.lock).revision
        != opened_revisions[0]
    )


def is_running(pid):
    try:
        os.kill(int(pid), 0)
        return sys.platform != "linux" or ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_workers_exit_when_build_is_signalled(project, signal_number):
    project.write_default_project(signatures='{matrix: {n: [1, 2, 3, 4]}, args: {x: "f32[n]"}}').write("pids/x", "")
    project.write(
        "kernel.py",
        "import os, time\ndef f(x):\n  open(f'pids/{os.getpid()} {os.getppid()}', 'w')\n  time.sleep(600)",
    )
    command = [sys.executable, "-m", "pallas_aot", "build", "--jobs", "2"]
    reset_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  # A background job inherits SIG_IGN.
    build = subprocess.Popen(command, cwd=project.path, stderr=subprocess.PIPE, text=True, preexec_fn=reset_sigint)
    wait_until(lambda: len(os.listdir(project.path / "pids")) == 3)
    pids = [pid for name in os.listdir(project.path / "pids") if name != "x" for pid in name.split()]
    assert all(map(is_running, pids))
    build.send_signal(signal_number)
    stderr = build.communicate(timeout=60)[1]
    wait_until(lambda: not any(map(is_running, pids)))
    assert (build.returncode, stderr) == (
        (130, "Interrupted.\n") if signal_number == signal.SIGINT else (-signal_number, "")
    )
    assert not project.registry.exists()
