"""Targets: a TPU generation with a libtpu build, or the CPU."""

from collections.abc import Iterable
from typing import NamedTuple

from pallas_aot.payloads.errors import TargetError
from pallas_aot.payloads.formatting import escape_control_characters, format_suggestion, join_with_and, quote_name

MIB = 2**20


class DeviceGeometry(NamedTuple):
    """The properties of a chip that change what a payload computes or may access."""

    core_count: int = 1  # The number of TensorCores in one device.
    sublane_count: int = 8  # The number of rows in a tile of 32-bit words.


DEFAULT_GEOMETRY = DeviceGeometry()


class Chip(NamedTuple):
    """The hardware properties of one TPU model.

    Attributes:
        name: The name used in targets, such as "v5e".
        generation: The TPU generation number.
        device_kinds: The device kinds that PJRT reports. The first is reported to JAX during tracing.
        aliases: Other names that `parse_chip` accepts.
        pci_device_id: The PCI device id, in hexadecimal.
        core_count: The number of TensorCores in one device.
        vmem_bytes: The VMEM capacity.
        default_vmem_limit: The VMEM limit in bytes of one kernel, unless the kernel or a libtpu flag overrides it. None
            if unknown.
        smem_bytes: The SMEM capacity.
        sublane_count: The number of rows in a tile of 32-bit words.
    """

    name: str
    generation: int
    device_kinds: tuple[str, ...]
    aliases: tuple[str, ...]
    pci_device_id: str
    core_count: int
    vmem_bytes: int
    default_vmem_limit: int | None
    smem_bytes: int = MIB
    sublane_count: int = 8

    @property
    def geometry(self) -> DeviceGeometry:
        """The chip's core count and sublane count."""
        return DeviceGeometry(self.core_count, self.sublane_count)


# Device kinds, PCI ids and capacities are those of JAX 0.12.2 (tpu_info.py, hardware_utils.py). The default limits
# are libtpu's, as its out-of-memory errors report them.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", 4, ("TPU v4",), (), "0x005e", 2, 16 * MIB, 16 * MIB),
        Chip("v5e", 5, ("TPU v5 lite", "TPU v5e"), ("v5litepod",), "0x0063", 1, 128 * MIB, 16 * MIB),
        Chip("v5p", 5, ("TPU v5", "TPU v5p"), (), "0x0062", 2, 64 * MIB, 16 * MIB),
        Chip("v6e", 6, ("TPU v6 lite", "TPU v6e"), ("trillium",), "0x006f", 1, 128 * MIB, 32 * MIB),
        Chip("v7x", 7, ("TPU7x",), ("ironwood",), "0x0076", 1, 64 * MIB, 32 * MIB),
        Chip("v8i", 8, ("TPU8i",), (), "0x0083", 1, 192 * MIB, None),
        Chip("v8t", 8, ("TPU8t",), (), "0x007c", 1, 128 * MIB, None, sublane_count=16),
    )
}


def parse_chip(text: str) -> Chip:
    """Return the chip for a name, alias, device kind or accelerator type (`v5litepod-8`), or raise ValueError."""

    def normalize_name(name: str) -> str:
        stem, _, size = name.rpartition("-")
        name = stem if stem and size.isdigit() else name
        return "".join(filter(str.isalnum, name.lower())).removeprefix("tpu").removeprefix("v")

    if normalize_name(text) == "5":
        raise ValueError("Ambiguous TPU generation v5. Specify v5e or v5p.")
    for chip in CHIPS.values():
        if normalize_name(text) in map(normalize_name, (chip.name, *chip.device_kinds, *chip.aliases)):
            return chip
    raise ValueError(f"Unknown TPU generation {quote_name(text)}. {format_suggestion(text, CHIPS)}")


class Target(NamedTuple):
    """A compilation target, stored as text such as "v6e/libtpu-0.0.21".

    Attributes:
        chip: A key of `CHIPS`, or "cpu".
        libtpu: The libtpu version. Empty for the cpu target.
    """

    chip: str
    libtpu: str = ""

    def __str__(self) -> str:
        return f"{self.chip}/libtpu-{self.libtpu}" if self.libtpu else self.chip

    @classmethod
    def parse(cls, name: str) -> "Target":
        """Parse the text that `str` returns, without validating the chip or the version."""
        chip, _, libtpu = name.partition("/libtpu-")
        return cls(chip, libtpu)


CPU = Target("cpu")


def find_matching_targets(name: str, targets: Iterable[Target]) -> list[Target]:
    """Return the `targets` that match `name`, a chip name or a full target name. Raise TargetError if none does."""
    targets = list(targets)
    chip, libtpu = Target.parse(name.strip().lower())
    try:
        chip = chip if chip == CPU.chip else parse_chip(chip).name
    except ValueError as error:
        raise TargetError(str(error)) from None
    matches = [target for target in targets if target.chip == chip and libtpu in ("", target.libtpu)]
    if not matches:
        raise TargetError(
            f"{escape_control_characters(name)} is not built. Built targets: {join_with_and(map(str, targets))}."
        )
    return matches
