"""Parses a kernel's `tune` key, and reads and formats the tuned file that `pallas-aot tune` writes."""

import itertools
import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.manifest.matrix import SignatureTemplate, ValueParser
from pallas_aot.compiler.manifest.types import TuningConfig
from pallas_aot.compiler.manifest.validation import validate_mapping
from pallas_aot.compiler.manifest.yaml_parser import Diagnostic, YamlNode, read_document
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.signatures import Signature, format_manifest_value
from pallas_aot.payloads.targets import CHIPS, CPU, Target

MAX_CANDIDATES = 4096  # The maximum number of tuning candidates of one kernel.
_HEADER = "# `pallas-aot tune` rewrites this file, and `pallas-aot build` takes its choices. Commit it.\n"


class SelectedConfig(NamedTuple):
    """An entry of the tuned file.

    Attributes:
        signature: The signature of the call, without the tuned parameters.
        choice: The selected values of the tuned parameters.
        node: The YAML node of the entry, if it was read from a file.
        kernel_node: The YAML node of the kernel's list of entries, if it was read from a file.
    """

    signature: Signature
    choice: TuningConfig
    node: YamlNode | None = None
    kernel_node: YamlNode | None = None


# The entries of the tuned file, keyed by target and kernel name.
SelectedConfigs = Mapping[tuple[Target, str], tuple[SelectedConfig, ...]]


class _ConfigParser(ValueParser):
    def parse_candidates(self, node: YamlNode) -> tuple[TuningConfig, ...]:
        """Return the Cartesian product of the axes under `node`, and report one that exceeds MAX_CANDIDATES."""
        axes = {name: self._parse_axis(axis) for name, axis in node.iter_entries()}
        if math.prod(map(len, axes.values())) > MAX_CANDIDATES:
            node.report_error(f"`tune` exceeds the limit of {MAX_CANDIDATES:,} candidates. List fewer values.")
            axes = {name: axis[:1] for name, axis in axes.items()}
        return tuple(dict(zip(axes, values)) for values in itertools.product(*axes.values()))

    def parse_config(self, node: YamlNode) -> TuningConfig:
        """Return the static values in the mapping `node`."""
        return {name: self._parse_static(value)({}) for name, value in node.iter_entries()}


def parse_tuning_candidates(node: YamlNode) -> tuple[TuningConfig, ...] | None:
    """Return every combination of the values under `tune`, in declaration order, or None if there is no `tune`."""
    return _ConfigParser().parse_candidates(node) if isinstance(node.value, dict) else None


def read_tuned_file(path: Path, diagnostics: list[Diagnostic]) -> SelectedConfigs:
    """Return the entries of the tuned file `path`, if it exists. Recoverable errors are appended to `diagnostics`."""
    return parse_tuned_file(read_document(path, diagnostics)) if path.exists() else {}


def parse_tuned_file(root: YamlNode) -> SelectedConfigs:
    """Return the entries of the tuned file whose parsed document is `root`."""
    tuned = {}
    for name, kernels in _get_mapping_entries(root, "targets"):
        target = Target.parse(name)
        if str(target) != name or (target != CPU and (target.chip not in CHIPS or not target.libtpu)):
            kernels.report_error(
                f"Invalid target {quote_name(name)}. Expected a name such as `cpu` or `v6e/libtpu-0.0.21`.", at_key=True
            )
        for kernel, items in _get_mapping_entries(kernels, "kernels"):
            tuned[target, kernel] = tuple(filter(None, (_parse_entry(item, items) for item in items.get_items())))
    return tuned


def _get_mapping_entries(node: YamlNode, key_description: str) -> list[tuple[str, YamlNode]]:
    if not isinstance(node.value, dict | None):
        node.report_error(
            f"Expected a mapping of {key_description}. Remove this value and run `pallas-aot tune` again."
        )
    return list(node.iter_entries())


def _parse_entry(node: YamlNode, kernel_node: YamlNode) -> SelectedConfig | None:
    if not validate_mapping("TunedEntry", node):
        return None
    if (template := SignatureTemplate(node.get_child("signature"))).combination_count > 1:
        node.report_error("A tuned entry must have exactly one signature. Remove `matrix`.")
        return None
    choice = _ConfigParser().parse_config(node.get_child("choice"))
    return next((SelectedConfig(signature, choice, node, kernel_node) for signature in template.expand()), None)


def format_tuning_config(choice: TuningConfig) -> str:
    """Return `choice` as a YAML flow mapping."""
    return (
        "{" + ", ".join(f"{quote_name(name)}: {format_manifest_value(value)}" for name, value in choice.items()) + "}"
    )


def format_tuned_file(tuned: SelectedConfigs) -> str:
    """Return the text of the tuned file. The entries are sorted, to keep diffs minimal."""
    lines = []
    for target in sorted({target for (target, _), entries in tuned.items() if entries}):
        lines.append(f"{quote_name(str(target))}:")
        for kernel in sorted(
            kernel for (kernel_target, kernel), entries in tuned.items() if kernel_target == target and entries
        ):
            lines.append(f"  {quote_name(kernel)}:")
            for selected in sorted(tuned[target, kernel], key=lambda selected: selected.signature.key):
                signature = textwrap.indent(" " + selected.signature.to_yaml().removeprefix("-"), " " * 6)
                lines += ["    - signature:", signature, f"      choice: {format_tuning_config(selected.choice)}"]
    return _HEADER + "".join(f"{line}\n" for line in lines)
