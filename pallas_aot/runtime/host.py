"""Detection of the host's TPU generation and libtpu version, and selection of the built target that matches them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pallas_aot.payloads.errors import TargetError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and, quote_name
from pallas_aot.payloads.tables import TableHeader
from pallas_aot.payloads.targets import CHIPS, CPU, Target, find_matching_targets

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR_ID = "0x1ae0"


class Host(NamedTuple):
    """The framework, device and libtpu that this process uses."""

    framework: str
    device: str  # The PJRT device type, such as "TPU" or "CPU".
    is_device_chosen: bool  # Whether the user selected the device, rather than the framework detecting it.
    chip: str | None = None  # The TPU generation, or None if it cannot be detected.
    libtpu: str | None = None

    @property
    def is_tpu(self) -> bool:
        """Whether the framework's device is a TPU."""
        return self.device == "TPU"

    def __str__(self) -> str:
        if not self.is_tpu:
            return f"{self.framework}'s {self.device} device"
        return f"a TPU {self.chip or 'of unknown generation'} with libtpu {self.libtpu or 'of unknown version'}"

    def format_build_hint(self) -> str:
        """Return a sentence that tells the user which manifest target to add for this host."""
        tpu_fields = f'libtpu: "{self.libtpu or "..."}", tpu: {self.chip or "..."}'
        if self.framework == "torch_tpu":
            release = ".".join(self.get_framework_version().split(".")[:2])
            entry = f'`- {{torch_tpu: "{release}", {tpu_fields}}}`'
            if not self.is_tpu:
                entry += " and `- cpu`"
        elif self.is_tpu:
            entry = f"`- {{{tpu_fields}}}`"
        else:
            entry = "`- cpu`"
        return f"Add {entry} under `targets` and run `pallas-aot build`."

    def get_framework_version(self) -> str:
        """Return the installed version of torch_xla or torch_tpu."""
        from importlib import metadata

        return metadata.version(self.framework)

    def get_target_mismatch_reason(self, target: Target) -> str | None:
        """Return why `target` cannot run on this host, or None if no mismatch is known."""
        if target == CPU:
            return None if self.device == "CPU" else "runs only on the CPU device"
        if not self.is_tpu:
            return "needs a TPU"
        if self.chip not in (None, target.chip):
            return f"is for {target.chip}, not {self.chip}"
        if self.libtpu not in (None, target.libtpu):
            return f"is for libtpu {target.libtpu}, not {self.libtpu}"
        return None

    def get_native_target(self) -> Target:
        """Return the target that matches this host exactly. Raise TargetError if it cannot be determined."""
        if self.device == "CPU":
            return CPU
        if not self.is_tpu:
            raise TargetError(
                f"Kernels run on a TPU or on the CPU device, not on {self}. Set PJRT_DEVICE to TPU or CPU."
            )
        if self.chip is None or self.libtpu is None:
            cause = "the device does not report its TPU generation"
            if self.libtpu is None:
                cause = "the library in use (see TPU_LIBRARY_PATH) does not belong to an installed libtpu package"
            raise TargetError(
                f"Cannot detect the target, because {cause}. "
                'Pass `target`, as in `load(..., target="v6e/libtpu-0.0.21")`.'
            )
        return Target(self.chip, self.libtpu)


def select_target(host: Host, built_targets: list[Target], requested_target: str | None) -> Target:
    """Return the one built target that matches the user's request, or by default the host's native target.

    Raises:
        TargetError: No built target matches the host, or the requested name is ambiguous.
    """
    if requested_target is None:
        native_target = host.get_native_target()
        if native_target in built_targets:
            return native_target
        raise _create_no_matching_target_error(host, built_targets)
    candidates = find_matching_targets(requested_target, built_targets)
    # A host without a TPU may request a TPU target, in order to inspect the graph without running it.
    compatible_targets = [
        candidate
        for candidate in candidates
        if not host.get_target_mismatch_reason(candidate) or (candidate != CPU and not host.is_tpu)
    ]
    if not compatible_targets:
        raise _create_no_matching_target_error(host, candidates)
    if len(compatible_targets) > 1:
        raise TargetError(
            f"The target {escape_control_characters(requested_target)} is ambiguous: it matches "
            f"{join_with_and(map(str, compatible_targets))}. Pass one of those full names."
        )
    return compatible_targets[0]


def check_framework_modules(host: Host, target: Target, headers: Mapping[str, TableHeader]) -> None:
    """Raise TargetError unless every kernel of `target` has modules for the host's framework.

    `headers` maps the name of each kernel to the header of its table.
    """
    missing_kernels = [quote_name(name) for name, header in headers.items() if host.framework not in header.runtimes]
    if missing_kernels and len(missing_kernels) == len(headers):
        raise TargetError(f"{target} is built with no modules for {host.framework}. {host.format_build_hint()}")
    if missing_kernels:
        raise TargetError(
            f"{target} has no {host.framework} modules for {join_with_and(missing_kernels)}. "
            "Run `pallas-aot build` without --only."
        )


def _create_no_matching_target_error(host: Host, targets: list[Target]) -> TargetError:
    reasons = [f"  {target}: {host.get_target_mismatch_reason(target)}" for target in targets]
    return TargetError(
        "\n".join([f"No built target matches this host, which is {host}.", *reasons, host.format_build_hint()])
    )


def detect_pci_chip() -> str | None:
    """Return the TPU generation on the PCI bus, whether or not the framework uses it, or None if there is none."""
    chip_names_by_id = {chip.pci_device_id: chip.name for chip in CHIPS.values()}
    for device_directory in PCI_DEVICES.glob("*"):
        vendor_id = (device_directory / "vendor").read_text().strip()
        device_id = (device_directory / "device").read_text().strip()
        if vendor_id == _GOOGLE_PCI_VENDOR_ID and device_id in chip_names_by_id:
            return chip_names_by_id[device_id]
    return None


def get_chip_name(device_kind: str) -> str:
    """Return the manifest's name for a PJRT `device_kind`, or `device_kind` itself if it is unknown."""
    return next((chip.name for chip in CHIPS.values() if device_kind in chip.device_kinds), device_kind)


def get_installed_libtpu_version() -> str | None:
    """Return the version of the libtpu package in use, or None if the library belongs to no installed package.

    Importing libtpu sets TPU_LIBRARY_PATH to its own file, so the variable alone does not indicate an override.
    """
    from importlib import metadata

    library = os.environ.get("TPU_LIBRARY_PATH") or os.environ.get("PTXLA_TPU_LIBRARY_PATH")
    for name in "libtpu", "libtpu-nightly":
        for package in metadata.distributions(name=name):
            package_library = os.path.realpath(str(package.locate_file("libtpu/libtpu.so")))
            if not library or os.path.realpath(library) == package_library:
                return package.version
    return None
