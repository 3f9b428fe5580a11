"""The lockfile and head formats."""

import hashlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from pallas_aot.compiler.environment.indexes.settings import read_index_settings
from pallas_aot.compiler.environment.local_packages import prepare_local_packages
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.registry.lockfile import (
    BuilderRequirement,
    LocalPin,
    LockedEnvironment,
    make_listing,
    make_lockfile,
    parse_listing,
    parse_locked_environment,
)
from pallas_aot.registry.pointers import RevisionPointer, read_lockfile
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import open_store
from pallas_aot.registry.traversal import list_revision_blobs

# A frozen project whose `builder` has a local wheel. It is an example of stored data, so never rebuild it.
LOCAL_BUILDER_PROJECT = ROOT / "tests" / "local-builder-lock"
LOCAL_WHEEL = "./wheels/pallas_aot_test_frozen-1.0-py3-none-any.whl"


@pytest.mark.parametrize("frozen", ["format-1", "format-2", "local-builder-lock"])
def test_frozen_lockfile_matches_its_registry(frozen):
    directory = ROOT / "tests" / frozen
    revision = open_revision(open_store(directory / "payloads"))
    assert revision.ref == read_lockfile(directory / "kernels.lock").revision
    assert parse_listing(read_lockfile(directory / "kernels.lock")) == make_listing(revision)
    assert {ref.digest for ref in list_revision_blobs(revision)} == set(os.listdir(directory / "payloads" / "blobs"))
    assert all(map(revision.store.is_blob_valid, list_revision_blobs(revision)))


def test_frozen_lockfile_with_local_builder_parses_every_builder_line():
    environment = parse_locked_environment(read_lockfile(LOCAL_BUILDER_PROJECT / "kernels.lock"))
    wheel_digest = hashlib.sha256((LOCAL_BUILDER_PROJECT / LOCAL_WHEEL).read_bytes()).hexdigest()
    assert environment == LockedEnvironment(
        requirements=(BuilderRequirement(LOCAL_WHEEL, no_deps=True), BuilderRequirement("jax==0.7.1", no_deps=False)),
        min_python_minor=11,
        versions=(
            "jax==0.7.1",
            "jaxlib==0.7.1",
            "ml-dtypes==0.7.0",
            "numpy==2.4.6",
            "opt-einsum==3.4.0",
            "scipy==1.17.1",
        ),
        local_pins=(LocalPin(LOCAL_WHEEL, wheel_digest),),
    )


def test_frozen_lockfile_with_local_builder_reencodes_to_identical_bytes():
    path = LOCAL_BUILDER_PROJECT / "kernels.lock"
    revision = open_revision(open_store(LOCAL_BUILDER_PROJECT / "payloads"))
    assert make_lockfile(revision, parse_locked_environment(read_lockfile(path))).to_bytes() == path.read_bytes()


def test_frozen_lockfile_with_local_builder_is_up_to_date_with_its_manifest():
    """`build --locked` makes these two comparisons before it installs the builder."""
    environment = parse_locked_environment(read_lockfile(LOCAL_BUILDER_PROJECT / "kernels.lock"))
    manifest = read_manifest(LOCAL_BUILDER_PROJECT / "kernels.yaml")
    packages = prepare_local_packages(manifest, read_index_settings(LOCAL_BUILDER_PROJECT), print)
    assert manifest.builder == environment.requirements
    assert tuple(package.pin for package in packages) == environment.local_pins


refs = st.binary(max_size=8).map(BlobRef.from_content)


@given(revision=refs, lines=st.lists(st.text(st.characters(categories=["L", "P", "N"]))))
def test_revision_pointer_round_trips_through_bytes(revision, lines):
    pointer = RevisionPointer(revision, "".join(f"{line}checksum \n" for line in lines))
    assert RevisionPointer.from_bytes(pointer.to_bytes(), "name") == pointer
