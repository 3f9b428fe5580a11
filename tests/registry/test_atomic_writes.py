"""Atomic writes preserve a file's mode and links, and concurrent writers lose no update."""

import os
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.small_registries import invoke_cli, make_registry, write_revision_lockfile

import pallas_aot
from pallas_aot.registry.filesystem import lock_cache_key, lock_file_for_writing, write_atomically
from pallas_aot.registry.layout import get_blob_name
from pallas_aot.registry.pointers import read_head
from pallas_aot.registry.publishing import open_store_for_writing, publish_revision
from pallas_aot.registry.stores import open_store


@pytest.fixture(autouse=True)
def revisions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_registry("ra"), make_registry("rb")


def read_head_revision(location):
    return read_head(open_store(location)).revision


@pytest.mark.parametrize("second_path", ["z.zip", "elsewhere/link.zip"])
def test_copies_to_one_zip_exclude_each_other_with_different_cache_directories(
    revisions, tmp_path, monkeypatch, second_path
):
    make_registry("first")
    invoke_cli("copy", "first", "z.zip")
    os.mkdir("elsewhere")
    os.symlink("../z.zip", "elsewhere/link.zip")
    store = open_store("z.zip")
    copy_thread = threading.Thread(target=invoke_cli, args=("copy", "rb", second_path))
    with open_store_for_writing(store):
        publish_revision(revisions[0], store, revisions[0].targets, repair=False)
        monkeypatch.setenv("PALLAS_AOT_CACHE", str(tmp_path / "another cache"))
        copy_thread.start()
        copy_thread.join(0.5)  # A copy that ignored the lock would finish within this time.
    copy_thread.join()
    for revision in revisions:
        invoke_cli("list", "z.zip", "--lock", write_revision_lockfile(revision))
    assert not list(tmp_path.glob(".*"))


def test_file_lock_excludes_concurrent_writers(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment_counter(_):
        with lock_file_for_writing(counter):
            write_atomically(counter, b"%d" % (int(counter.read_text()) + 1), durable=False)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(200)))
    assert counter.read_text() == "200"


@pytest.mark.parametrize(("location", "file"), [("m.zip", "m.zip"), ("out", "out/CURRENT")])
class TestCopy:
    @pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
    def test_copy_preserves_mode_and_owner(self, revisions, location, file, mode):
        invoke_cli("copy", "ra", location)
        os.chmod(file, mode)
        owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
        os.chown(file, *owner)
        os.utime(file, (0, 0))
        invoke_cli("copy", "rb", location)
        file_stat = os.stat(file)
        assert (stat.S_IMODE(file_stat.st_mode), file_stat.st_uid, file_stat.st_gid) == (mode, *owner)
        assert read_head_revision(location) == revisions[1].ref
        assert file_stat.st_mtime > 0

    def test_copy_preserves_symbolic_link(self, revisions, tmp_path, location, file):
        invoke_cli("copy", "ra", location)
        os.rename(file, "real")
        os.symlink(tmp_path / "real", file)
        invoke_cli("copy", "rb", location)
        assert os.path.islink(file)
        assert read_head_revision(location) == revisions[1].ref

    def test_copy_rejects_hard_linked_file(self, location, file):
        invoke_cli("copy", "ra", location)
        os.link(file, "hard-link")
        assert "other hard links" in invoke_cli("copy", "rb", location, status=1)
        assert os.path.samefile(file, "hard-link")


def test_lockfile_and_recorded_manifest_keep_mode_and_symlink(project):
    project.write_default_project(1).write("kernels.recorded.yaml", "kernels: {}").build()
    project.lock.chmod(0o600)
    project.write_default_project(2).build()
    recorded, link_target = project.path / "kernels.recorded.yaml", project.path / "shared.yaml"
    recorded.rename(link_target)
    recorded.symlink_to(link_target)
    link_target.chmod(0o600)
    write_atomically(recorded, b"new")
    assert [stat.S_IMODE(file.stat().st_mode) for file in (project.lock, link_target)] == [0o600] * 2
    assert recorded.is_symlink()
    assert link_target.read_bytes() == b"new"


def test_repair_does_not_overwrite_symlink_target(revisions, tmp_path):
    user_file = tmp_path / "mine"
    user_file.write_text("mine")
    invoke_cli("copy", "ra", "out")
    for name, status in (get_blob_name(revisions[0].ref), 0), ("CURRENT", 1):
        os.remove(f"out/{name}")
        os.symlink(user_file, f"out/{name}")
        invoke_cli("copy", "ra", "out", status=status)
        assert user_file.read_text() == "mine"


def test_atomic_write_rejects_fifo(tmp_path):
    os.mkfifo("pipe")
    with pytest.raises(OSError, match="not a regular file"):
        write_atomically(tmp_path / "pipe", b"")


def test_copy_to_zip_preserves_other_members_and_comment():
    invoke_cli("copy", "ra", "mine.zip")
    modes = {"run.sh": 0o100755, "latest": 0o120777, "notes/": 0o40755}
    with zipfile.ZipFile("mine.zip", "a") as archive:
        archive.comment = b"release 3"
        for name, mode in modes.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = mode << 16
            archive.writestr(member, "")
    invoke_cli("copy", "rb", "mine.zip")
    with zipfile.ZipFile("mine.zip") as archive:
        assert {name: archive.getinfo(name).external_attr >> 16 for name in modes} == modes
        assert archive.comment == b"release 3"


def test_unwritable_cache_fails_cache_lock_but_not_zip_copy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PALLAS_AOT_CACHE", "file/c")
    invoke_cli("copy", "ra", "new.zip")
    with pytest.raises(pallas_aot.RegistryError, match=r"cache \S*file/c: .* PALLAS_AOT_CACHE"), lock_cache_key("any"):
        pass
