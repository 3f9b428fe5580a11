"""Reads, extends and formats `<manifest name>.recorded.yaml`, without JAX or the kernels' source code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.manifest.matrix import SignatureTemplate
from pallas_aot.compiler.manifest.model import Manifest
from pallas_aot.compiler.manifest.types import IGNORED_KEY_PREFIX
from pallas_aot.compiler.manifest.yaml_parser import Diagnostic, YamlNode, make_manifest_error, read_document
from pallas_aot.ipc.messages import JournalRecord
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.serialization import Json
from pallas_aot.payloads.signatures import Signature, format_yaml_value
from pallas_aot.stock import KERNELS

_HEADER = """\
# Written by `pallas-aot record`, and read by `pallas-aot build` with the manifest of the same name.
# You may delete entries or move them into the manifest. Comments added here are not kept.
"""


class RecordedKernel(NamedTuple):
    """One kernel's entry in the recorded file."""

    # The entry's YAML keys other than `signatures`, unparsed. Empty if the main manifest declares the kernel.
    settings: Mapping[str, Json]
    signatures: tuple[Signature, ...]


RecordedKernels = Mapping[str, RecordedKernel]


def read_recorded_kernels(path: Path) -> RecordedKernels:
    """Return the entries of the recorded file `path`, if it exists. Raise ManifestError if it is invalid."""
    if not path.exists():
        return {}
    diagnostics: list[Diagnostic] = []
    root = read_document(path, diagnostics)
    entries = dict(root.get_child("kernels").iter_entries())
    for node in root, root.get_child("kernels"), *entries.values():
        if not isinstance(node.value, dict | None):
            node.report_error(f"Expected a mapping, got {node.describe_value()}.")
    for key, node in root.iter_entries():
        if key != "kernels" and not key.startswith(IGNORED_KEY_PREFIX):
            node.report_error(f"Unknown key {quote_name(key)}. Expected `kernels`.", at_key=True)
    kernels = {name: _read_kernel(node) for name, node in entries.items()}
    if diagnostics:
        raise make_manifest_error(diagnostics)
    return kernels


def _read_kernel(node: YamlNode) -> RecordedKernel:
    settings = {key: child.value for key, child in node.iter_entries() if key != "signatures"}
    templates = map(SignatureTemplate, node.get_child("signatures").get_items())
    return RecordedKernel(settings, tuple(signature for template in templates for signature in template.expand()))


def add_uses(kernels: RecordedKernels, manifest: Manifest, uses: Sequence[JournalRecord]) -> RecordedKernels:
    """Return `kernels` extended with the undeclared stock kernels, gradients and signatures of the calls in `uses`."""
    extended = dict(kernels)
    for name in {use.kernel for use in uses}:
        kernel_uses = [use for use in uses if use.kernel == name]
        settings, recorded = kernels.get(name, RecordedKernel({}, ()))
        declared = list(recorded)
        kernel = manifest.kernels.get(name)
        if kernel and not manifest.is_recorded(kernel.node):
            manifest_groups = [group for group in kernel.signature_groups if not manifest.is_recorded(group.node)]
            declared += [signature for group in manifest_groups for signature in group.signatures]
        elif name in KERNELS and "function" not in settings:
            settings = {"function": f"pallas_aot.stock:{name}", "grad": [], **settings}
        added = _find_undeclared_signatures(kernel_uses, declared)
        extended[name] = RecordedKernel(_add_gradients(settings, kernel_uses), recorded + added)
    return {name: kernel for name, kernel in extended.items() if kernel.settings or kernel.signatures}


def _find_undeclared_signatures(uses: Sequence[JournalRecord], declared: Sequence[Signature]) -> tuple[Signature, ...]:
    """Return the signatures of the recorded calls `uses` that are not in `declared`.

    A recorded call omits arguments that equal their default, so `declared` is canonicalized in the same way.
    """
    declared_keys = {signature.key for signature in declared}
    for parameters in [ParameterList(use.parameters) for use in uses if use.parameters]:
        declared_keys |= {parameters.canonicalize_signature(signature).key for signature in declared}
    return tuple(Signature.from_key(use.key) for use in uses if use.key is not None and use.key not in declared_keys)


def _add_gradients(settings: Mapping[str, Json], uses: Sequence[JournalRecord]) -> Mapping[str, Json]:
    """Extend `grad`, if `settings` has it, with the arguments whose gradients `uses` needed."""
    if (grad := settings.get("grad")) is None:
        return settings
    names = {str(name) for name in (grad if isinstance(grad, list) else [grad])}
    return {**settings, "grad": sorted(names.union(*(use.grad for use in uses)))}


def format_recorded_kernels(kernels: RecordedKernels) -> str:
    """Return the text of the recorded file."""
    lines = ["kernels:"]
    for name, (settings, signatures) in sorted(kernels.items()):
        lines.append(f"  {quote_name(name)}:")
        lines += [f"    {quote_name(key)}: {format_yaml_value(value)}" for key, value in settings.items()]
        if signatures:
            lines.append("    signatures:")
            lines += [f"      {line}" for signature in signatures for line in signature.to_yaml().split("\n")]
    return _HEADER + "".join(f"{line}\n" for line in lines)
