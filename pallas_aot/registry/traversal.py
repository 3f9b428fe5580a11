"""Traversal of all signatures and blobs in a revision. A load reads lazily, and does not need this module."""

from collections.abc import Iterator
from typing import NamedTuple

from pallas_aot.payloads.artifacts import Check
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import UnknownKernelError
from pallas_aot.payloads.formatting import format_suggestion, quote_name
from pallas_aot.payloads.serialization import decode_json
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import Target
from pallas_aot.registry.redaction import redact_location
from pallas_aot.registry.revisions import Revision, read_artifact, read_record
from pallas_aot.registry.stores import Store


class SignatureRow(NamedTuple):
    """One signature of one kernel on one target, with its table entry.

    Attributes:
        kernel: The kernel name.
        target: The target.
        key: The signature's lookup key.
        entry: The references to the signature's artifact and check.
        runtimes: The runtimes for which the entry has modules.
    """

    kernel: str
    target: Target
    key: str
    entry: Entry
    runtimes: tuple[str, ...]


def iter_signature_rows(
    revision: Revision, targets: list[Target] | None = None, kernel: str | None = None
) -> Iterator[SignatureRow]:
    """Yield the signatures of `revision` in order of kernel name, optionally only for `targets` or one `kernel`.

    Raises:
        UnknownKernelError: None of the targets has `kernel`.
    """
    targets = revision.targets if targets is None else targets
    names = sorted({name for target in targets for name in revision.tables[target]})
    if kernel is not None and kernel not in names:
        # Redact credentials, since `pallas-aot inspect URL` passes the URL as the kernel name by mistake.
        display_name = quote_name(redact_location(kernel))
        raise UnknownKernelError(
            f"{revision.store.name} has no kernel {display_name}. {format_suggestion(kernel, names)}"
        )
    for name in names if kernel is None else [kernel]:
        for target in targets:
            if name in revision.tables[target]:
                table = revision.read_table(target, name)
                for key, entry in table.parse_entries().items():
                    yield SignatureRow(name, target, key, entry, table.header.runtimes)


def list_revision_blobs(revision: Revision, targets: list[Target] | None = None) -> list[BlobRef]:
    """Return every blob that `targets` need (by default, all targets), without duplicates and with the root last."""
    targets = revision.targets if targets is None else targets
    entries = dict.fromkeys(row.entry for row in iter_signature_rows(revision, targets))
    refs = [ref for entry in entries for ref in list_entry_blobs(revision.store, entry)]
    refs += [ref for target in targets for ref in revision.tables[target].values()]
    return list(dict.fromkeys([*refs, revision.ref]))


def read_check(store: Store, ref: BlobRef | None) -> Check:
    """Read and decode the check blob `ref`. Return an empty `Check` if `ref` is None."""
    return read_record(store, ref, lambda data: decode_json(Check, data)) if ref else Check()


def list_entry_blobs(store: Store, entry: Entry) -> list[BlobRef]:
    """Return the artifact blob and the check blob of `entry`, and the modules that they reference."""
    check_blobs = [*read_check(store, entry.check).list_blobs(), entry.check] if entry.check else []
    return [*read_artifact(store, entry.artifact).list_blobs(), *check_blobs, entry.artifact]
