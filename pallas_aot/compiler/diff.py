"""The diff driver: compares two registries or lockfiles, down to the MLIR of each payload."""

import contextlib
import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.disassembly import ModuleSlice, disassemble
from pallas_aot.compiler.toolchain.releases import parse_version
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import BuildError, LockError, MissingDependencyError, RegistryError
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.lockfile import ListingChange, LockfileListing, diff_listings, make_listing, parse_listing
from pallas_aot.registry.pointers import read_lockfile
from pallas_aot.registry.redaction import redact_location
from pallas_aot.registry.revisions import Revision, open_revision, read_artifact
from pallas_aot.registry.stores import Store, open_store
from pallas_aot.registry.traversal import iter_signature_rows


class _DiffInput(NamedTuple):
    """One of the two revisions to compare.

    Attributes:
        listing: The kernels, targets and signatures of the revision.
        revision: The opened revision, or None for a lockfile whose revision is in none of the searched registries.
    """

    listing: LockfileListing
    revision: Revision | None


class _ArtifactListing(NamedTuple):
    """The HLO modules of one artifact, and the disassembled MLIR of all its payloads."""

    hlo_refs: list[BlobRef]
    mlir_lines: list[str]


class RevisionDiff(NamedTuple):
    """The differences between two revisions.

    Attributes:
        changes: The differences between their listings.
        patches: A unified diff for each changed payload.
        note: The reason why the payloads could not be compared, or empty.
    """

    changes: list[ListingChange]
    patches: dict[ListingChange, str]
    note: str = ""


def compute_diff(old: str, new: str, registries: tuple[str, ...], python: str | None, *, brief: bool) -> RevisionDiff:
    """Compare `old` with `new`, each of which is a registry or a lockfile.

    Args:
        old: The location of the earlier revision.
        new: The location of the later revision.
        registries: Additional registries to search for a lockfile's revision.
        python: The interpreter that disassembles payloads, or None to select one.
        brief: Skip the MLIR diffs.
    """
    lockfile_paths = [path for path in (old, new) if _is_lockfile(path)]
    search_locations = [*registries, *(path for path in (old, new) if path not in lockfile_paths)]
    search_locations += [*(str(Path(path).parent / "payloads") for path in lockfile_paths), "payloads"]
    old_input, new_input = (
        _load_lockfile_input(path, search_locations) if path in lockfile_paths else _load_registry_input(path)
        for path in (old, new)
    )
    changes = diff_listings(old_input.listing, new_input.listing)
    payload_changes = [change for change in changes if change.is_artifact_changed and change.target != str(CPU)]
    if brief or not payload_changes:
        return RevisionDiff(changes, {})
    if not (old_input.revision and new_input.revision):
        note = "No MLIR is shown, because a lockfile's revision was not found. Pass its registry with --registry."
        return RevisionDiff(changes, {}, note)
    try:
        return RevisionDiff(changes, _compute_patches(payload_changes, old_input.revision, new_input.revision, python))
    except (MissingDependencyError, BuildError, RegistryError) as error:
        return RevisionDiff(changes, {}, f"No MLIR is shown. {error}")


def _is_lockfile(path: str) -> bool:
    # `Path.is_file` would raise for a long signed URL, and the error would contain its credentials.
    return redact_location(path).endswith(".lock") or (os.path.isfile(path) and Path(path).suffix.lower() != ".zip")


def _load_registry_input(location: str) -> _DiffInput:
    revision = open_revision(open_store(location))
    return _DiffInput(make_listing(revision), revision)


def _load_lockfile_input(path: str, registries: list[str]) -> _DiffInput:
    lockfile = read_lockfile(path)
    for location in registries:
        with contextlib.suppress(RegistryError, LockError):
            return _DiffInput(parse_listing(lockfile), open_revision(open_store(location), lockfile.revision))
    return _DiffInput(parse_listing(lockfile), None)


def _compute_patches(
    changes: list[ListingChange], old: Revision, new: Revision, python: str | None
) -> dict[ListingChange, str]:
    """Return a unified diff of the payloads' MLIR for each of `changes`."""
    old_refs = _find_artifact_refs(old, changes)
    new_refs = _find_artifact_refs(new, changes)
    stores = dict.fromkeys(new_refs, new.store) | dict.fromkeys(old_refs, old.store)
    jax_versions = {
        revision.read_table(target, kernel).header.jax
        for revision in (old, new)
        for target in revision.targets
        for kernel in revision.tables[target]
    }
    listings = _disassemble_artifacts(stores, max(jax_versions, key=parse_version), python)
    ref_pairs = list(zip(old_refs, new_refs))
    patches = {
        (old_ref, new_ref): _format_patch(listings[old_ref], listings[new_ref]) for old_ref, new_ref in set(ref_pairs)
    }
    return {change: patches[ref_pair] for change, ref_pair in zip(changes, ref_pairs)}


def _find_artifact_refs(revision: Revision, changes: list[ListingChange]) -> list[BlobRef]:
    """Return the artifact in `revision` of each changed signature."""
    changed_targets = {change.target for change in changes}
    targets = [target for target in revision.targets if str(target) in changed_targets]
    refs = {
        (quote_name(row.kernel), str(row.target), str(Signature.from_key(row.key))): row.entry.artifact
        for row in iter_signature_rows(revision, targets)
    }
    return [refs[change.kernel, change.target, change.signature] for change in changes]


def _disassemble_artifacts(
    stores: Mapping[BlobRef, Store], jax_version: str, python: str | None
) -> dict[BlobRef, _ArtifactListing]:
    """Disassemble the payloads of every artifact in one batch. `stores` maps each artifact to its store."""
    listings = {}
    module_slices = []
    titles = []  # The artifact and the title line of each item in `module_slices`.
    for ref, store in stores.items():
        programs = read_artifact(store, ref).get_programs()
        listings[ref] = _ArtifactListing([program.hlo for program in programs.values()], [])
        for program_kind, program in programs.items():
            for call in program.calls:
                module_slices.append(ModuleSlice(store, program, call))
                titles.append((ref, f"// {program_kind}: {quote_name(call.name)}"))
    for (ref, title), text in zip(titles, disassemble(module_slices, jax_version, python)):
        listings[ref].mlir_lines.extend([title, *text.splitlines()])
    return listings


def _format_patch(old: _ArtifactListing, new: _ArtifactListing) -> str:
    if old.hlo_refs == new.hlo_refs:
        return "The HLO modules and their payloads are identical."
    patch = "\n".join(difflib.unified_diff(old.mlir_lines, new.mlir_lines, "old", "new", lineterm=""))
    return patch or "The MLIR is identical. The payload's options or the HLO operations around it differ."
