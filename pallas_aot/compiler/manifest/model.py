"""The data model of a parsed manifest, including its recorded manifest and its tuned file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.manifest.tuned_file import SelectedConfigs
from pallas_aot.compiler.manifest.types import DEFAULT_CPU_MODE, CpuMode, KernelSettings, TuningConfig
from pallas_aot.compiler.manifest.yaml_parser import FILE_START, Diagnostic, YamlNode, make_manifest_error
from pallas_aot.payloads.errors import UnknownKernelError
from pallas_aot.payloads.formatting import escape_control_characters, format_suggestion, join_with_and, quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.lockfile import BuilderRequirement

_STOCK_PREFIX = "pallas_aot.stock:"


class SignatureGroup(NamedTuple):
    """One item of a kernel's `signatures`, with its matrix expanded."""

    node: YamlNode
    signatures: tuple[Signature, ...]


@dataclass(frozen=True)
class KernelSpec:
    """A kernel's entry in the manifest.

    Attributes:
        name: The key under `kernels`.
        node: The YAML node of the entry, for diagnostics.
        settings: The functions and build settings. None if the entry has no valid `function`.
        cpu: What the cpu target runs.
        signature_groups: The items of `signatures`, from the manifest and the recorded manifest.
        candidates: The configs under `tune`. None selects the candidates of a stock kernel.
    """

    name: str
    node: YamlNode
    settings: KernelSettings | None
    cpu: CpuMode = DEFAULT_CPU_MODE
    signature_groups: tuple[SignatureGroup, ...] = ()
    candidates: tuple[TuningConfig, ...] | None = None

    @property
    def stock(self) -> str | None:
        """The name of the stock kernel that `function` refers to, or None for a user function."""
        function = self.settings.function if self.settings else ""
        return function.removeprefix(_STOCK_PREFIX) if function.startswith(_STOCK_PREFIX) else None

    def is_built_for(self, target: Target) -> bool:
        """Return whether the kernel is built for `target`. Only `cpu: skip` excludes a target."""
        return target != CPU or self.cpu != "skip"

    def check_parameters(self, parameters: ParameterList) -> None:
        """Report each name in the signatures, `tune` or `grad` that does not match the function's `parameters`."""
        tensor_names = {
            name for group in self.signature_groups for name, _ in group.node.get_child("args").iter_entries()
        }
        for group in self.signature_groups:
            _check_signature_names(group.node, parameters)
        for name, child in self.node.get_child("tune").iter_entries():
            if name not in parameters.names and not parameters.has_var_keyword:
                child.report_error(_format_unknown_parameter(name, parameters.names), at_key=True)
            elif name in tensor_names:
                child.report_error(
                    f"{quote_name(name)} is under `args`, and only static values can be tuned.", at_key=True
                )
        self._check_grad_names(parameters, tensor_names)

    def _check_grad_names(self, parameters: ParameterList, tensor_names: set[str]) -> None:
        for child in self.node.get_child("grad").get_items():
            name = str(child.value)
            if name in tensor_names:
                continue
            if name not in parameters.names:
                child.report_error(_format_unknown_parameter(name, parameters.names))
            elif any(name in signature.static for group in self.signature_groups for signature in group.signatures):
                child.report_error(f"{quote_name(name)} is static, and only tensors have gradients. Move it to `args`.")

    def get_signature_keys(self, parameters: ParameterList) -> list[str]:
        """Return the canonical key of each declared signature, without duplicates."""
        return list(
            dict.fromkeys(
                parameters.canonicalize_signature(signature).key
                for group in self.signature_groups
                for signature in group.signatures
            )
        )


def _check_signature_names(node: YamlNode, parameters: ParameterList) -> None:
    """Report the unknown names in one item of `signatures`, and the required `parameters` that it omits."""
    declared = dict(node.get_child("args").iter_entries()) | dict(node.get_child("static").iter_entries())
    for name, child in declared.items():
        if name not in parameters.names and not parameters.has_var_keyword:
            undeclared_names = [parameter for parameter in parameters.names if parameter not in declared]
            child.report_error(_format_unknown_parameter(name, undeclared_names or parameters.names), at_key=True)
    missing_names = [name for name in parameters.required_names if name not in declared]
    if missing_names and isinstance(node.value, dict):
        node.report_error(f"The function also needs {join_with_and(missing_names)}. Add each under `args` or `static`.")


def _format_unknown_parameter(name: str, candidates: Sequence[str]) -> str:
    return f"The function has no parameter {quote_name(name)}. {format_suggestion(name, candidates)}"


@dataclass(frozen=True)
class Manifest:
    """A parsed manifest.

    Attributes:
        path: The manifest file.
        registry: The output directory.
        targets: The distinct targets, sorted.
        cpu_model: The TPU target whose payloads the cpu target runs.
        stablehlo: Whether programs are also stored as StableHLO, which torch_tpu needs.
        builder: The requirements under `builder`.
        env: The environment variables that kernel code sees.
        kernels: The kernels by name.
        tuned: The contents of the tuned file.
        diagnostics: The errors found so far.
    """

    path: Path
    registry: Path
    targets: tuple[Target, ...]
    cpu_model: Target
    stablehlo: bool
    builder: tuple[BuilderRequirement, ...]
    env: Mapping[str, str]
    kernels: Mapping[str, KernelSpec]
    tuned: SelectedConfigs
    # Each `YamlNode` appends its errors to this list. They are raised only after the kernel functions have been
    # inspected, so that one run reports every error.
    diagnostics: list[Diagnostic]

    def raise_diagnostics(self) -> None:
        """Raise ManifestError if any error has been reported."""
        if self.diagnostics:
            raise make_manifest_error(self.diagnostics)

    def select_kernels(self, only: Sequence[str]) -> list[str]:
        """Return the kernel names in `only`, or all if it is empty. Raise UnknownKernelError for an unknown name."""
        for name in set(only) - self.kernels.keys():
            self.raise_diagnostics()
            raise UnknownKernelError(
                f"The manifest has no kernel {quote_name(name)}. {format_suggestion(name, self.kernels)}"
            )
        return [name for name in self.kernels if not only or name in only]

    def adapt_to_runtime(self, runtime: str) -> "Manifest":
        """Return a manifest whose programs `runtime` can load, even if no target names that runtime."""
        return replace(self, stablehlo=self.stablehlo or runtime == "torch_tpu")

    def is_recorded(self, node: YamlNode) -> bool:
        """Return whether `node` comes from the recorded manifest."""
        return node.file == escape_control_characters(str(get_recorded_manifest_path(self.path)))

    def make_stock_kernel(self, name: str) -> KernelSpec:
        """Return the spec of the stock kernel `name`, as if the manifest declared it with no signatures."""
        node = YamlNode(None, escape_control_characters(str(self.path)), FILE_START, FILE_START, self.diagnostics)
        return KernelSpec(name, node, KernelSettings(_STOCK_PREFIX + name))


def get_lockfile_path(manifest: Path) -> Path:
    """Return the path of the lockfile that belongs to `manifest`."""
    return manifest.with_suffix(".lock")


def get_recorded_manifest_path(manifest: Path) -> Path:
    """Return the path of the file that `pallas-aot record` writes for `manifest`."""
    return manifest.with_suffix(".recorded.yaml")


def get_tuned_file_path(manifest: Path) -> Path:
    """Return the path of the file that `pallas-aot tune` writes for `manifest`."""
    return manifest.with_suffix(".tuned.yaml")


def list_manifest_files(manifest: Path) -> list[Path]:
    """Return the paths of all the files that `read_manifest` reads, whether or not they exist."""
    return [manifest, get_recorded_manifest_path(manifest), get_tuned_file_path(manifest)]
