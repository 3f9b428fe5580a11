"""Publishing a revision to a store: write the blobs first, then update the head atomically."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import DamagedRegistryError, RegistryError
from pallas_aot.payloads.targets import Target
from pallas_aot.registry.layout import HEAD_FILE, get_blob_name, is_blob_name
from pallas_aot.registry.pointers import RevisionPointer, read_head
from pallas_aot.registry.revisions import Revision, read_head_targets
from pallas_aot.registry.stores import Store
from pallas_aot.registry.traversal import list_revision_blobs

_MAX_CONCURRENT_TRANSFERS = 8  # Transfers mostly wait for the network or for fsync.
_MAX_HEAD_UPDATE_ATTEMPTS = 8


class PublishResult(NamedTuple):
    """The number of blobs that a published revision needs, and the blobs that had to be transferred."""

    blob_count: int
    transferred_blobs: list[BlobRef]


def check_destination(store: Store) -> None:
    """Raise RegistryError if `store` contains unrelated files or was written by a newer release."""
    try:
        store.check_no_foreign_files()
    except OSError as error:
        raise store.make_io_error("write to", error) from error
    try:
        read_head(store)
    except DamagedRegistryError:
        # Other programs also create files called CURRENT. If there are blobs next to it, the file is a corrupt head,
        # and publishing replaces it.
        if not any(map(is_blob_name, store.list_files())):
            raise RegistryError(
                f"{store.name} is not a registry, and contains unrelated files such as {HEAD_FILE}. "
                "Specify a new or empty location."
            ) from None


@contextlib.contextmanager
def open_store_for_writing(store: Store) -> Iterator[None]:
    """Validate `store` and open it for writing. An OSError, such as a full disk, becomes a RegistryError."""
    check_destination(store)
    try:
        with store.open_for_writing():
            yield
    except OSError as error:
        raise store.make_io_error("write to", error) from error


def publish_revision(revision: Revision, store: Store, targets: list[Target], *, repair: bool) -> PublishResult:
    """Copy the blobs of `targets` to `store`, and point the head to `revision`.

    Call this inside `open_store_for_writing`. With `repair`, verify the existing blobs and replace corrupt ones.
    """
    refs = list_revision_blobs(revision, targets)
    names = set(store.list_files())
    missing = [ref for ref in refs if get_blob_name(ref) not in names or (repair and not store.is_blob_valid(ref))]
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_TRANSFERS)
    try:
        list(pool.map(lambda ref: store.write_blob(revision.store.read_blob(ref)), missing))
    finally:
        pool.shutdown(cancel_futures=True)
    # A partial copy adds its targets to those in the head. A conditional write keeps it from dropping a target that a
    # concurrent copy adds.
    is_conditional = set(targets) != set(revision.tables) and store.supports_conditional_write()
    for attempts_left in reversed(range(_MAX_HEAD_UPDATE_ATTEMPTS)):
        head_version = store.get_version(HEAD_FILE) if is_conditional else None
        try:
            _update_head(revision, store, targets, head_version)
            break
        except FileExistsError:
            if not attempts_left:
                raise
    return PublishResult(len(refs), missing)


def _update_head(revision: Revision, store: Store, targets: list[Target], if_version: str | None) -> None:
    """Point the head to `revision`, keeping the targets that it already lists for that revision."""
    head_targets: list[Target] = []
    with contextlib.suppress(DamagedRegistryError):
        head_targets = read_head_targets(store, revision.ref)
    if not head_targets or not set(targets) <= set(head_targets):
        body = "".join(f"{target}\n" for target in sorted({*head_targets, *targets}))
        store.write_file(
            HEAD_FILE, RevisionPointer(revision.ref, body, revision.format).to_bytes(), if_version=if_version
        )
