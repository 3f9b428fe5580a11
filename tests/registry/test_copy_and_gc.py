"""`pallas-aot copy` and `gc`."""

import zipfile

from support import V6E

from pallas_aot.registry.pointers import read_lockfile
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import open_store


class TestCopy:
    def test_copy_transfers_only_missing_blobs(self, two_revision_project):
        assert "sent 7 of 7 blobs" in two_revision_project.run_cli("copy", "payloads", "out").stdout
        assert "sent 0 of 7 blobs" in two_revision_project.run_cli("copy", "payloads", "out").stdout
        two_revision_project.run_cli("copy", "payloads", "out", "--lock", "old.lock")
        assert (
            two_revision_project.list_rows("out")
            == two_revision_project.list_rows("--lock", "old.lock")
            != two_revision_project.list_rows("out", "--lock", "kernels.lock")
        )

    def test_copy_repairs_directory_without_repair_option(self, two_revision_project):
        two_revision_project.run_cli("copy", "payloads", "out")
        blob = min((two_revision_project.path / "out" / "blobs").iterdir())
        blob.write_bytes(b"damaged")
        assert "sent 1 of 7 blobs" in two_revision_project.run_cli("copy", "payloads", "out").stdout
        assert blob.read_bytes() == (two_revision_project.registry / "blobs" / blob.name).read_bytes()

    def test_copy_with_target_option_keeps_revision_digest_and_earlier_targets(self, two_revision_project):
        two_revision_project.run_cli("copy", "payloads", "out", "--target", "v6e")
        assert [row["target"] for row in two_revision_project.list_rows("out")] == [V6E]
        assert (
            open_revision(open_store(two_revision_project.path / "out")).ref
            == read_lockfile(two_revision_project.lock).revision
        )
        assert two_revision_project.list_rows("out", "--lock", "kernels.lock") == two_revision_project.list_rows("out")
        two_revision_project.run_cli("gc", "out", "--lock", "kernels.lock")
        two_revision_project.run_cli("copy", "payloads", "out", "--target", "cpu")
        assert [row["target"] for row in two_revision_project.list_rows("out")] == ["cpu", V6E]

    def test_copy_rejects_target_that_was_not_built(self, two_revision_project):
        assert (
            "v4 is not built"
            in two_revision_project.run_cli("copy", "payloads", "out", "--target", "v4", status=2).stderr
        )

    def test_zip_copy_is_reproducible_and_keeps_old_revisions(self, two_revision_project):
        two_revision_project.run_cli("copy", "payloads", "a.zip")
        two_revision_project.run_cli("copy", "a.zip", "unpacked")
        two_revision_project.run_cli("copy", "unpacked", "new/b.zip", env={"TZ": "Asia/Tokyo"})
        assert (two_revision_project.path / "a.zip").read_bytes() == (
            two_revision_project.path / "new/b.zip"
        ).read_bytes()
        two_revision_project.run_cli("copy", "payloads", "a.zip", "--lock", "old.lock")
        assert two_revision_project.list_rows("a.zip", "--lock", "kernels.lock") == two_revision_project.list_rows()

    def test_copy_rejects_unrelated_zip(self, two_revision_project):
        with zipfile.ZipFile(two_revision_project.path / "photos.zip", "w") as archive:
            archive.writestr("cat.jpg", "")
        assert (
            "contains unrelated files"
            in two_revision_project.run_cli("copy", "payloads", "photos.zip", status=1).stderr
        )


def test_gc_deletes_only_unreachable_blobs(two_revision_project):
    two_revision_project.write("payloads/blobs/notes.txt", "mine").write("payloads/README", "mine")
    before = two_revision_project.read_files()
    assert "Deleted 0 files" in two_revision_project.run_cli("gc", "--lock", "old.lock").stdout
    listed = two_revision_project.run_cli("gc", "--dry-run").stdout.splitlines()[:-1]
    two_revision_project.run_cli("gc", "--lock", "absent.lock", status=1)
    assert two_revision_project.read_files() == before
    two_revision_project.run_cli("gc")
    assert before.keys() - two_revision_project.read_files().keys() == {f"payloads/{name}" for name in listed}
    assert len(listed) == 7
    assert len(two_revision_project.list_rows()) == 3
    assert "is missing or incomplete" in two_revision_project.run_cli("list", "--lock", "old.lock", status=1).stderr
