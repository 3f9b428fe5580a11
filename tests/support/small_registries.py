"""Helpers for storage tests: registries that need no build, and an in-process CLI runner."""

from pathlib import Path

from click.testing import CliRunner

from pallas_aot.cli import main
from pallas_aot.registry.lockfile import make_lockfile
from pallas_aot.registry.publishing import open_store_for_writing, publish_revision
from pallas_aot.registry.revisions import Revision, open_revision
from pallas_aot.registry.stores import open_store
from pallas_aot.registry.traversal import list_revision_blobs
from support import ROOT

FORMAT_1_DIRECTORY = ROOT / "tests" / "format-1"


def invoke_cli(*args, status=0):
    """Run the CLI in this process, assert that it exits with `status`, and return its output."""
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def make_registry(directory):
    """Copy the frozen registry, renaming its kernel after the directory so that the revision is distinct."""
    frozen = open_revision(open_store(FORMAT_1_DIRECTORY / "payloads"))
    store = open_store(directory)
    with open_store_for_writing(store):
        for ref in list_revision_blobs(frozen)[:-1]:
            store.write_blob(frozen.store.read_blob(ref))
        tables = {target: {Path(directory).name: refs["rms_norm"]} for target, refs in frozen.tables.items()}
        revision = Revision.write_root(store, tables)
        publish_revision(revision, store, revision.targets, repair=False)
    return revision


def write_revision_lockfile(revision, path=None):
    """Write a lockfile that pins `revision`, and return its path."""
    path = Path(path or f"{revision.ref.digest[:12]}.lock")
    path.write_bytes(make_lockfile(revision).to_bytes())
    return path
