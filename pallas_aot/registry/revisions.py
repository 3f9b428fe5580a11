"""Reading and writing revisions. A revision is an immutable build result: a root blob and all that it references."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

from pallas_aot.payloads.artifacts import Artifact, Program
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import DamagedRegistryError, FormatError, LockError, TargetError
from pallas_aot.payloads.formatting import join_with_and
from pallas_aot.payloads.serialization import decode_json, encode_json, parse_registry_data
from pallas_aot.payloads.tables import RevisionRoot, Table
from pallas_aot.payloads.targets import Target
from pallas_aot.registry.pointers import LATEST_FORMAT, RevisionPointer, read_head, require_head
from pallas_aot.registry.stores import Store

T = TypeVar("T")


class Revision:
    """An open revision in a store, whose tables are read on demand."""

    def __init__(self, store: Store, ref: BlobRef, present_targets: list[Target] | None = None) -> None:
        """Read the root blob `ref`. For a partial copy, `present_targets` lists the targets that it contains."""
        self.store = store
        self.ref = ref
        root = read_record(store, ref, RevisionRoot.from_bytes)
        self.format = root.format
        self.tables = root.targets
        # `gc` opens revisions without a head or lockfile, so the root's format is checked too.
        if not 1 <= self.format <= LATEST_FORMAT:
            raise FormatError(
                f"Revision {ref.digest[:12]} in {store.name} has format {self.format}, and this pallas-aot reads up "
                f"to {LATEST_FORMAT}. Install the release named on the first line of its lockfile."
            )
        self.targets = [target for target in self.tables if present_targets is None or target in present_targets]

    @classmethod
    def write_root(cls, store: Store, tables: Mapping[Target, Mapping[str, BlobRef]]) -> "Revision":
        """Write a root for `tables` in the oldest format that can store them, so that older releases can read it."""
        refs = {ref for kernels in tables.values() for ref in kernels.values()}
        format_version = max((read_record(store, ref, Table).header.format for ref in refs), default=1)
        return cls(store, store.write_blob(encode_json(RevisionRoot(format_version, tables))))

    def drop_missing_targets(self) -> bool:
        """Remove from `targets` those that a partial copy omitted, and return whether any was removed."""
        head_targets: list[Target] = []
        with contextlib.suppress(DamagedRegistryError):
            head_targets = read_head_targets(self.store, self.ref)
        # The head lists targets only for the current revision. For any other, check which tables exist.
        if head_targets:
            present_targets = [target for target in self.targets if target in head_targets]
        else:
            present_targets = [
                target for target in self.targets if all(map(self.store.has_blob, self.tables[target].values()))
            ]
        if not present_targets or present_targets == self.targets:
            return False
        self.targets = present_targets
        return True

    def read_table(self, target: Target, kernel: str) -> Table:
        """Read the signature table of `kernel` on `target`."""
        return read_record(self.store, self.tables[target][kernel], Table)


def read_artifact(store: Store, ref: BlobRef) -> Artifact:
    """Read and decode the artifact blob `ref`."""
    return read_record(store, ref, lambda data: decode_json(Artifact, data))


def read_payloads(store: Store, program: Program) -> list[str]:
    """Read the HLO module of `program`, and return the `backend_config` of each Mosaic call."""
    return program.extract_payloads(store.read_blob(program.hlo))


def apply_to_revision(store: Store, pinned: BlobRef | None, action: Callable[[Revision], T]) -> T:
    """Return the result of `action` on the revision `pinned`, or on the current revision if `pinned` is None.

    Readers take no lock, so a build followed by a garbage collection can delete the current revision while it is being
    read. The head has then changed, and `action` is retried on the new revision.
    """
    if pinned:
        revision = _open_pinned_revision(store, pinned)
        try:
            return action(revision)
        except DamagedRegistryError:
            # The head is read only after a failure, so that a load whose blobs are cached needs no network.
            if not revision.drop_missing_targets():
                raise
        return _apply_with_copy_hint(revision, action)
    head = require_head(store)
    while True:
        try:
            return _apply_with_copy_hint(Revision(store, head.revision, _parse_head_targets(head)), action)
        except DamagedRegistryError:
            previous_head = head
            head = require_head(store)
            if head == previous_head:
                raise


def _apply_with_copy_hint(revision: Revision, action: Callable[[Revision], T]) -> T:
    """Return `action(revision)`. Extend a TargetError's message with the targets that `copy --target` omitted."""
    try:
        return action(revision)
    except TargetError as error:
        missing_targets = [str(target) for target in revision.tables if target not in revision.targets]
        if not missing_targets:
            raise
        raise TargetError(
            f"{revision.store.name} is a partial copy without {join_with_and(missing_targets)}. "
            f"Add a target with `pallas-aot copy --target`.\n{error}"
        ) from None


def open_revision(store: Store, pinned: BlobRef | None = None) -> Revision:
    """Open the revision `pinned`, or the current revision of `store` if `pinned` is None."""
    return apply_to_revision(store, pinned, lambda revision: revision)


def read_head_targets(store: Store, ref: BlobRef) -> list[Target]:
    """Return the targets that the head lists, or an empty list if it does not point to the revision `ref`."""
    head = read_head(store)
    return _parse_head_targets(head) if head and head.revision == ref else []


def _parse_head_targets(head: RevisionPointer) -> list[Target]:
    return [Target.parse(name) for name in head.body.split()]


def _open_pinned_revision(store: Store, pinned: BlobRef) -> Revision:
    try:
        return Revision(store, pinned)
    except DamagedRegistryError as error:
        cause = error
    if not store.has_blob(pinned):
        with contextlib.suppress(DamagedRegistryError):
            require_head(store)  # If the registry does not exist, report that instead of a lockfile error.
    raise LockError(
        f"The lockfile pins revision {pinned.digest[:12]}, which is missing or incomplete in {store.name}. "
        f"Run `pallas-aot build --locked` with the matching sources to rebuild it.\n{cause}"
    )


def read_record(store: Store, ref: BlobRef, parse: Callable[[bytes], T]) -> T:
    """Read the blob `ref` and decode it with `parse`. Raise DamagedRegistryError if it is missing or invalid."""
    return parse_registry_data(parse, store.read_blob(ref), f"Blob {ref.digest} of {store.name}")
