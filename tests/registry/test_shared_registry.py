"""Several manifests that build into one registry."""

import os
import shutil

import pytest
from support import make_manifest
from support.small_registries import invoke_cli, make_registry, write_revision_lockfile


@pytest.fixture
def displaced_revision(tmp_path, monkeypatch):
    """Publish two revisions to `project/out/payloads`, and return the first, which is no longer the head."""
    monkeypatch.chdir(tmp_path)
    revisions = [make_registry(name) for name in ("ra", "rb")]
    for name in "ra", "rb":
        invoke_cli("copy", name, "project/out/payloads")
    return revisions[0]


def test_build_warns_when_replacing_revision_of_other_manifest_and_gc_keeps_both(project):
    project.write_default_project().write("b.yaml", make_manifest(signatures='{args: {x: "f32[16, 128]"}}'))
    assert "displaces" not in project.build().stdout
    assert "displaces another manifest's revision" in (stdout := project.build("b.yaml").stdout)
    assert "kernels.lock" in stdout
    # Rebuilding b.yaml replaces its own revision, which needs no warning.
    assert "displaces" not in project.write_default_project(2).build("b.yaml").stdout
    assert "Deleted 4 files" in invoke_cli("gc", project.registry)
    for lock in "kernels.lock", "b.lock":
        invoke_cli("copy", project.registry, project.path / "complete.zip", "--lock", project.path / lock)


@pytest.mark.parametrize("manifest", ["project/out/a.yaml", "project/a.b.yml", "project/out/team/a.json"])
@pytest.mark.parametrize("conflict", [False, True])
def test_gc_finds_local_lockfile_from_any_working_directory(displaced_revision, tmp_path, manifest, conflict):
    manifest = tmp_path / manifest
    manifest.parent.mkdir(exist_ok=True)
    manifest.touch()
    lock = write_revision_lockfile(displaced_revision, manifest.with_suffix(".lock"))
    if conflict:
        lock.write_text(f"<<<<<<< ours\nrevision nonsense\n=======\n{lock.read_text()}>>>>>>> theirs\n")
    assert "Deleted 0 files" in invoke_cli("gc", "project/out/payloads")
    manifest.unlink()
    assert "Deleted 1 file" in invoke_cli("gc", "project/out/payloads")


def test_gc_requires_lock_option_if_manifest_is_not_in_ancestor_or_sibling_directory(project, tmp_path):
    registry = tmp_path / "far/away/payloads"
    project.write_default_project().write("kernels.yaml", f"registry: {registry}\n" + make_manifest()).build()
    local_project = shutil.copytree(project.path, tmp_path / "far/away", dirs_exist_ok=True)
    (local_project / "kernels.lock").unlink()
    (local_project / "kernels.yaml").write_text(make_manifest(signatures='{args: {x: "f32[16, 128]"}}'))
    assert "displaces another manifest's revision" in project.build(local_project / "kernels.yaml").stdout
    assert "cannot find its lock" in invoke_cli("gc", registry, status=1)
    assert "Deleted 0 files" in invoke_cli("gc", registry, "--lock", project.lock)
    assert "Deleted 4 files" in invoke_cli("gc", registry, "--lock", registry / "CURRENT")


def test_gc_requires_lock_option_with_symlinked_blob_directory(displaced_revision):
    os.mkdir("other")
    os.symlink("../project/out/payloads/blobs", "other/blobs")
    invoke_cli("copy", "ra", "other")
    assert "is a symbolic link" in invoke_cli("gc", "other", status=1)
    assert "Deleted 0 files" in invoke_cli("gc", "other", "--lock", "project/out/payloads/CURRENT")
