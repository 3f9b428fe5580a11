"""Loads a manifest from its YAML file."""

import json
import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import cast

from pallas_aot.compiler.manifest.matrix import SignatureTemplate
from pallas_aot.compiler.manifest.model import (
    KernelSpec,
    Manifest,
    SignatureGroup,
    get_recorded_manifest_path,
    get_tuned_file_path,
)
from pallas_aot.compiler.manifest.tuned_file import SelectedConfigs, parse_tuned_file, parse_tuning_candidates
from pallas_aot.compiler.manifest.types import (
    DEFAULT_CPU_MODE,
    DEFAULT_REGISTRY,
    IGNORED_KEY_PREFIX,
    CpuMode,
    KernelSettings,
)
from pallas_aot.compiler.manifest.validation import ValidationCache, validate_mapping
from pallas_aot.compiler.manifest.yaml_parser import Diagnostic, YamlFloat, YamlNode, make_manifest_error
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES
from pallas_aot.compiler.toolchain.selection import (
    check_torch_tpu,
    check_torch_tpu_chip,
    get_pinned_libtpu,
    make_target,
)
from pallas_aot.payloads.formatting import quote_name, quote_yaml_string
from pallas_aot.payloads.targets import CPU, Target, parse_chip
from pallas_aot.registry.lockfile import BuilderRequirement


def parse_builder_requirements(builder: YamlNode) -> tuple[BuilderRequirement, ...]:
    """Return the requirements under `builder`, normalized and sorted so that formatting cannot change the lockfile."""
    requirements = set()
    for item in builder.get_items():
        no_deps = isinstance(item.value, dict) and list(item.value) == ["no_deps"]
        for node in item.get_child("no_deps").get_items() if no_deps else [item]:
            try:
                requirements.add(BuilderRequirement(_normalize_requirement(node.value), no_deps))
            except ValueError as error:
                node.report_error(error)
    return tuple(sorted(requirements))


def is_local_requirement(requirement: str) -> bool:
    """Return whether a normalized requirement is the path of a wheel or a project directory."""
    return requirement.startswith(".")


def split_extras(local_requirement: str) -> tuple[str, str]:
    """Split `./path[extra]` into `./path` and `[extra]`. The second part may be empty."""
    match = re.search(r"(\[[A-Za-z0-9._, -]+\])?\Z", local_requirement)
    assert match
    return local_requirement[: match.start()], match[0]


def _normalize_local_requirement(text: str) -> str:
    if not text.isprintable():
        raise ValueError(
            f"The path {quote_yaml_string(text)} has a control character, which a lockfile cannot store. Rename it."
        )
    if text.startswith(("/", "~")):
        raise ValueError(
            f"The path {quote_yaml_string(text)} is absolute. Make it relative to the manifest, so it is portable."
        )
    path, extras = split_extras(text)
    path = posixpath.normpath(path)
    return (path if path.partition("/")[0] in (".", "..") else f"./{path}") + extras


def _normalize_requirement(text: object) -> str:
    # Import `packaging` lazily, since most manifests have no `builder` requirements to parse.
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    if not isinstance(text, str):
        raise ValueError(
            "Expected a requirement such as `jax==0.12.1`, `./my-kernels` or `{no_deps: my-kernels==1.4}`."
        )
    # The message omits the requirement, since a URL may contain a password.
    if not text.startswith(".") and ("@" in text or ":" in text):
        raise ValueError(
            "A lockfile cannot store a URL requirement. Specify a version on an index, or a relative path."
        )
    if text.startswith(".") or "/" in text or split_extras(text)[0].endswith(".whl"):
        return _normalize_local_requirement(text)
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(
            f"Invalid requirement {quote_yaml_string(text)}. Expected one per item, such as `jax==0.12.1`."
        ) from None
    requirement.name = canonicalize_name(requirement.name)
    if requirement.name == "jax" and not any(jax in requirement.specifier for jax in JAX_RELEASES):
        raise ValueError(
            f"No supported JAX release matches {quote_yaml_string(text)}. "
            f"The oldest supported release is {JAX_RELEASES[0]}, and the newest is {JAX_RELEASES[-1]}."
        )
    return str(requirement)


MAX_KERNEL_NAME_LENGTH = 200
MAX_SIGNATURES = 100_000
MAX_EXPANDED_VALUES = 5_000_000
# The default TPU target whose payloads the cpu target runs. It has no libtpu version, so it is lowered for the libtpu
# that matches the builder's JAX.
_DEFAULT_CPU_MODEL = Target("v6e")


def read_manifest(path: Path) -> Manifest:
    """Parse the manifest at `path`, with its recorded manifest and its tuned file.

    Recoverable errors are collected in `Manifest.diagnostics`, and the caller must call `raise_diagnostics`.

    Raises:
        ManifestError: A file cannot be read or parsed, or exceeds a size limit.
    """
    diagnostics: list[Diagnostic] = []
    cache = ValidationCache()
    root = cache.read_document(path, diagnostics)
    validate_mapping("ManifestFile", root, ignored_prefixes=(IGNORED_KEY_PREFIX,))
    registry = _parse_registry(root.get_child("registry"))
    kernels = {name: _parse_kernel(name, node) for name, node in root.get_child("kernels").iter_entries()}
    kernel_nodes = [(name, kernel.node) for name, kernel in kernels.items()]
    if get_recorded_manifest_path(path).exists():
        recorded_root = cache.read_document(get_recorded_manifest_path(path), diagnostics)
        for name, node in recorded_root.get_child("kernels").iter_entries():
            if name not in kernels:
                if node.get_child("function").value is None:
                    node.report_error(
                        f"The kernel {quote_name(name)} is no longer in {root.file}. Remove its recorded signatures.",
                        at_key=True,
                    )
                    continue
                kernels[name] = _parse_kernel(name, node)
            kernel_nodes.append((name, node))
    kernels = _add_signature_groups(kernels, kernel_nodes, diagnostics)
    targets = _parse_targets(root)
    tuned: SelectedConfigs = {}
    if get_tuned_file_path(path).exists():
        tuned = parse_tuned_file(cache.read_document(get_tuned_file_path(path), diagnostics))
    manifest = Manifest(
        path=path,
        registry=path.parent / os.path.expanduser(registry),
        targets=tuple(sorted(set(targets))),
        cpu_model=next((target for target in targets if target != CPU), _DEFAULT_CPU_MODEL),
        stablehlo=any(node.get_child("torch_tpu").value is not None for node in root.get_child("targets").get_items()),
        builder=parse_builder_requirements(root.get_child("builder")),
        env=_parse_env(root.get_child("env")),
        kernels=kernels,
        tuned=tuned,
        diagnostics=diagnostics,
    )
    if not diagnostics:
        cache.save_as_valid()
    return manifest


def _parse_registry(node: YamlNode) -> str:
    """Return the output directory as it is written in the manifest, or the default if it is missing or invalid."""
    registry = node.get_text()
    if registry is None:
        return DEFAULT_REGISTRY
    if "://" in registry or "\0" in registry or registry.lower().endswith(".zip"):
        node.report_error(
            f"Invalid value for registry: {node.describe_value()}. Expected a local directory. "
            "To publish to a zip file or a URL, run `pallas-aot copy` after the build."
        )
        return DEFAULT_REGISTRY
    return registry


def _add_signature_groups(
    kernels: dict[str, KernelSpec], kernel_nodes: list[tuple[str, YamlNode]], diagnostics: list[Diagnostic]
) -> dict[str, KernelSpec]:
    """Return `kernels` with the expanded `signatures` of `kernel_nodes`, which pairs kernel names with entries."""
    templates = [
        (name, SignatureTemplate(item))
        for name, node in kernel_nodes
        for item in node.get_child("signatures").get_items()
    ]
    _check_size([template for _, template in templates], diagnostics)
    groups: dict[str, list[SignatureGroup]] = {name: [] for name in kernels}
    for name, template in templates:
        groups[name].append(SignatureGroup(template.node, tuple(template.expand())))
    return {name: replace(kernel, signature_groups=tuple(groups[name])) for name, kernel in kernels.items()}


def _check_size(templates: list[SignatureTemplate], diagnostics: list[Diagnostic]) -> None:
    """Raise ManifestError if expanding `templates` would exceed MAX_SIGNATURES or MAX_EXPANDED_VALUES."""
    signature_count = 0
    value_count = 0
    for template in templates:
        signature_count += template.combination_count
        value_count += template.expanded_value_count
        if signature_count > MAX_SIGNATURES or value_count > MAX_EXPANDED_VALUES:
            template.node.report_error(
                f"With this item, the manifest exceeds the limit of {MAX_SIGNATURES:,} signatures or "
                f"{MAX_EXPANDED_VALUES:,} values in total. Shrink the matrix, or pad calls to fewer sizes."
            )
            raise make_manifest_error(diagnostics)


def _parse_kernel(name: str, node: YamlNode) -> KernelSpec:
    """Return the spec of a kernel without its signatures. An invalid entry keeps its valid function references."""
    is_valid = validate_mapping("KernelEntry", node)
    if not 1 <= len(name) <= MAX_KERNEL_NAME_LENGTH:
        node.report_error(
            f"The kernel name has {len(name):,} characters. Expected 1 to {MAX_KERNEL_NAME_LENGTH}.", at_key=True
        )
    functions = {}
    for key in "function", "reference", "sample":
        value = node.get_child(key).value
        if isinstance(value, str) and re.fullmatch(r"[^\0]+:\w+(\.\w+)*", value):
            functions[key] = value
        elif isinstance(value, str):
            node.get_child(key).report_error(
                f"Invalid value for {key}: {quote_yaml_string(value)}. Expected `module:name` or `file.py:name`."
            )
    if "function" not in functions:
        return KernelSpec(name, node, None)
    settings = KernelSettings(functions["function"], functions.get("reference"), functions.get("sample"))
    if not is_valid:
        return KernelSpec(name, node, settings)
    grad = node.get_child("grad")
    precision = node.get_child("precision").get_text()
    tolerance = node.get_child("tolerance").value
    tune = node.get_child("tune")
    settings = settings._replace(
        grad=None if grad.value is None else tuple(item.get_text() or "" for item in grad.get_items()),
        precision=precision and precision.lower(),
        tolerance=float(tolerance) if isinstance(tolerance, int | float) else None,
        tuned=tuple(parameter for parameter, _ in tune.iter_entries()),
        partial_outputs=node.get_child("partial_outputs").value is True,
    )
    cpu_mode = cast(CpuMode, (node.get_child("cpu").get_text() or DEFAULT_CPU_MODE).lower())
    return KernelSpec(name, node, settings, cpu_mode, candidates=parse_tuning_candidates(tune))


def _parse_targets(root: YamlNode) -> list[Target]:
    """Return the manifest's targets in declaration order."""
    targets = []
    items = root.get_child("targets").get_items()
    if not items and isinstance(root.value, dict) and "targets" in root.value:
        root.get_child("targets").report_error("`targets` is empty. Add `cpu`, or `torch_xla` with `tpu`.")
    for node in items:
        if isinstance(node.value, str):
            if node.value.lower() == CPU.chip:
                targets.append(CPU)
            else:
                name = quote_name(node.value)
                node.report_error(f'Invalid target {name}. Expected `cpu`, or `{{torch_xla: "2.9", tpu: {name}}}`.')
        elif validate_mapping("TpuTarget", node):
            targets += _parse_tpu_targets(node)
    return targets


def _parse_tpu_targets(node: YamlNode) -> list[Target]:
    """Return a target for each chip of a mapping that matches the `TpuTarget` model."""
    torch_xla = node.get_child("torch_xla").get_text()
    torch_tpu = node.get_child("torch_tpu").get_text()
    libtpu = node.get_child("libtpu").get_text()
    chip_nodes = node.get_child("tpu").get_items()
    if torch_tpu is not None:
        if torch_xla is not None:
            node.report_error("This target has both `torch_xla` and `torch_tpu`. Put them in separate targets.")
            return []
        try:
            check_torch_tpu(torch_tpu, libtpu)
        except ValueError as error:
            node.get_child("torch_tpu").report_error(error)
            return []
    if (torch_xla is None) == (libtpu is None) or not chip_nodes:
        node.report_error("A TPU target requires `tpu` and exactly one of `torch_xla` and `libtpu`.")
        return []
    chips = []
    for chip_node in chip_nodes:
        try:
            chips.append(parse_chip(chip_node.get_text() or "").name)
            if torch_tpu is not None:
                check_torch_tpu_chip(chips[-1])
        except ValueError as error:
            chip_node.report_error(error)
    try:
        version = libtpu if libtpu is not None else get_pinned_libtpu(torch_xla or "")
        return [make_target(chip, version) for chip in chips]
    except ValueError as error:
        node.get_child("torch_xla" if libtpu is None else "libtpu").report_error(error)
        return []


def _parse_env(node: YamlNode) -> dict[str, str]:
    """Return the variables under `env`. A list copies them from the current environment, and a mapping sets them."""
    env = {}
    is_mapping = isinstance(node.value, dict)
    for name, child in node.iter_entries() if is_mapping else [(item.value, item) for item in node.get_items()]:
        value = child.value if is_mapping else None
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
            child.report_error("Invalid environment variable name. To set values, make `env` a mapping.", at_key=True)
        elif isinstance(value, list | dict) or "\0" in str(value):
            child.report_error(f"Invalid value for {name}. Expected a string without NUL, a number or a bool.")
        elif value is not None:
            env[name] = _format_env_value(value)
        elif name in os.environ:
            env[name] = os.environ[name]
    return env


def _format_env_value(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return value.text if isinstance(value, YamlFloat) else json.dumps(value)
