"""The index of a revision: a root that references one table for each kernel and target, and those tables."""

from collections.abc import Mapping
from typing import NamedTuple

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.parameters import Parameter
from pallas_aot.payloads.serialization import (
    Json,
    decode_json,
    encode_json,
    get_decoder,
    parse_registry_data,
    to_json,
    to_json_without_defaults,
)
from pallas_aot.payloads.targets import Target


class RevisionRoot(NamedTuple):
    """The root blob of a revision. Its digest identifies the revision.

    Attributes:
        format: The registry format version.
        targets: For each target, the reference to each kernel's table by kernel name.
    """

    format: int
    targets: Mapping[Target, Mapping[str, BlobRef]]

    @classmethod
    def from_bytes(cls, data: bytes) -> "RevisionRoot":
        """Decode a root blob, and raise ValueError if a target name has whitespace or control characters."""
        root = decode_json(cls, data)
        for name in map(str, root.targets):  # The head and the lockfile delimit target names with whitespace.
            if not name.isprintable() or " " in name:
                raise ValueError(f"Invalid target name {name!r}. Expected no whitespace or control characters")
        return root

    @classmethod
    def from_json(cls, data: Mapping[str, Json]) -> "RevisionRoot":
        """Decode a root of any format version."""
        format_version = get_decoder(int)(data["format"])
        return cls(format_version, get_decoder(cls.__annotations__["targets"])(data[_get_targets_key(format_version)]))

    def to_json(self) -> Json:
        """Return the JSON form, with the targets under the key that the format version uses."""
        return {"format": self.format, _get_targets_key(self.format): to_json(self.targets)}


def _get_targets_key(format: int) -> str:
    """Return the JSON key under which a root of this format version stores its targets.

    Release 0.1.0 checks the format of a head or lockfile but not of a root, and its `gc` can reach a root without
    either. The different key makes it fail on a newer root instead of deleting modules that it does not recognize.
    """
    return "targets" if format == 1 else "tables"


class TableHeader(NamedTuple):
    """The metadata that all signatures in a table share.

    Attributes:
        parameters: The parameters of the kernel function.
        stock: The name of the stock kernel, if the function is one.
        jax: The JAX version that built the table.
        mosaic: The Mosaic serialization version, if there is one.
        stablehlo: The StableHLO version, if each program also has a StableHLO module.
    """

    parameters: tuple[Parameter, ...]
    stock: str | None
    jax: str
    mosaic: int | None
    stablehlo: str | None = None

    def to_json(self) -> Json:
        """Return the JSON form, omitting `stablehlo` if it is unset."""
        return to_json_without_defaults(self, "stablehlo")

    @property
    def format(self) -> int:
        """The oldest registry format version that can store the table."""
        return 2 if self.stablehlo else 1

    @property
    def runtimes(self) -> tuple[str, ...]:
        """The runtimes for which the table has modules."""
        return ("torch_xla", "torch_tpu") if self.stablehlo else ("torch_xla",)


class Entry(NamedTuple):
    """The blobs of one signature on one target.

    Attributes:
        artifact: The reference to the `Artifact` record.
        check: The reference to the `Check` record, if there is one.
    """

    artifact: BlobRef
    check: BlobRef | None

    def __str__(self) -> str:
        return f"{self.artifact}\t{self.check or '-'}"

    @classmethod
    def parse(cls, text: str) -> "Entry":
        """Parse the two tab-separated references of a table line, where "-" means no check."""
        artifact, check = text.split("\t")
        return cls(BlobRef.parse(artifact), None if check == "-" else BlobRef.parse(check))


class Table:
    """The signatures of one kernel on one target: a header line, then a line with each signature's key and entry.

    A lookup searches the raw bytes for its key, so a load does not parse the other signatures.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.header = decode_json(TableHeader, data[: data.index(b"\n")])

    @classmethod
    def from_entries(cls, header: TableHeader, entries: Mapping[str, Entry]) -> "Table":
        """Serialize `header` and `entries` into a table that is sorted by signature key."""
        lines = "".join(f"{key}\t{entries[key]}\n" for key in sorted(entries))
        return cls(encode_json(header) + b"\n" + lines.encode())

    def find_entry(self, key: str) -> Entry | None:
        """Return the entry for the signature `key`, or None if the table does not contain it."""
        line_prefix = f"\n{key}\t".encode()
        if (start := self.data.find(line_prefix)) < 0:
            return None
        start += len(line_prefix)
        return parse_registry_data(
            Entry.parse, self.data[start : self.data.index(b"\n", start)].decode(), "A table line"
        )

    def parse_entries(self) -> dict[str, Entry]:
        """Return every entry by signature key."""
        lines = (line.partition("\t") for line in self.data.decode().split("\n")[1:-1])
        return {key: parse_registry_data(Entry.parse, rest, "A table line") for key, _, rest in lines}
