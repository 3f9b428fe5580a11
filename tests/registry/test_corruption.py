"""Handling of corrupt files, unrelated files and newer formats in a registry."""

import zipfile

import pytest

import pallas_aot
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.registry.pointers import RevisionPointer, read_lockfile
from pallas_aot.registry.stores import open_store


class TestInvalidFiles:
    def test_build_repairs_corrupt_files(self, two_revision_project):
        two_revision_project.run_cli("gc")
        before = two_revision_project.read_files()
        for file in [
            two_revision_project.lock,
            two_revision_project.registry / "CURRENT",
            *(two_revision_project.registry / "blobs").iterdir(),
        ]:
            file.write_bytes(file.read_bytes()[:-2])
        two_revision_project.build()
        assert two_revision_project.read_files() == before

    @pytest.mark.parametrize("name", ["notes.txt", "CURRENT", "blobs/photo.jpg"])
    def test_build_rejects_directory_with_unrelated_files(self, project, name):
        project.write_default_project().write(f"payloads/{name}", "mine")
        assert "is not a registry" in project.build(status=1).stderr
        assert project.read_files() == {f"payloads/{name}": b"mine"}

    def test_build_does_not_overwrite_unrelated_lockfile(self, project):
        project.write_default_project().write("kernels.lock", "[[package]]")
        assert "not a pallas-aot lock" in project.build(status=1).stderr
        assert project.lock.read_text() == "[[package]]"

    @pytest.mark.parametrize("file", ["kernels.lock", "payloads/CURRENT"])
    def test_newer_format_error_names_required_release(self, two_revision_project, file):
        two_revision_project.write(file, "pallas-aot format 3 needs 3.1.4\nanything")
        before = two_revision_project.read_files()
        for args in ["build"], ["list", *(["--lock", file] if "lock" in file else [])]:
            assert "Install pallas-aot 3.1.4 or later" in two_revision_project.run_cli(*args, status=1).stderr
        assert two_revision_project.read_files() == before

    @pytest.mark.parametrize("ref", ["../../secret:6", "/" * 64 + ":1", "a" * 64 + ":-1", "a" * 64 + f":{2**40}", 7])
    def test_copy_rejects_invalid_blob_reference(self, two_revision_project, ref):
        store = open_store(two_revision_project.registry)
        root = store.write_blob(encode_json({"format": 1, "targets": {"cpu": {"../k": ref}}}))
        store.write_file("CURRENT", RevisionPointer(root, "cpu\n").to_bytes())
        assert "not written by pallas-aot" in two_revision_project.run_cli("copy", "payloads", "out", status=1).stderr

    def test_zip_blob_read_is_limited_to_declared_size(self, two_revision_project):
        import tracemalloc

        ref = read_lockfile(two_revision_project.lock).revision
        with zipfile.ZipFile(two_revision_project.path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(f"blobs/{ref.digest}", bytes(2**26))
        tracemalloc.start()
        with pytest.raises(pallas_aot.DamagedRegistryError):
            open_store(two_revision_project.path / "bomb.zip").read_blob(ref)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 2**22
