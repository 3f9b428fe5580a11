"""The working directory of one manifest's mutants, and the pallas-aot commands that build and verify them."""

import hashlib
import json
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from mutators import Mutation
from oracle import BuiltKernel

from pallas_aot.compiler.manifest.loader import is_local_requirement, read_manifest
from pallas_aot.compiler.manifest.types import KernelSettings
from pallas_aot.registry.lockfile import BuilderRequirement

_ENTRY_MODULE = """\
# {unique_id}
import sys

sys.path.append({hooks_directory!r})
import worker_hooks

function = worker_hooks.{hook}(*{arguments!r})
"""
_BUILD_FAILURE_PATTERN = re.compile(r'^"?([^"\n]+?)"? failed for ', re.MULTILINE)
_STATUSES_BY_SEVERITY = "failed", "undecided", "not run", "passed"


class CommandOptions(NamedTuple):
    """The options that each pallas-aot command gets. None selects the command's default."""

    python: str | None
    jobs: int | None
    timeout: int


class Verdict(NamedTuple):
    """The most severe `status` among a kernel's runs in `verify --run`, and that run's `detail`."""

    status: str
    detail: str


class Mutant(NamedTuple):
    """The kernel `kernel`, with `mutation` applied to the file `source_path`."""

    kernel: str
    source_path: Path
    mutation: Mutation

    @property
    def name(self) -> str:
        """The mutant's kernel name, which depends only on its code."""
        return f"mutant_{compute_digest(self.kernel, str(self.source_path), self.mutation.source)}"


def compute_digest(*texts: str) -> str:
    """Return a short digest of `texts`."""
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]


def _to_node(value: object) -> yaml.Node:
    return yaml.compose(json.dumps(value))


def _make_mapping_node(values: Mapping[str, yaml.Node], base: yaml.Node | None = None) -> yaml.Node:
    """Return a mapping with `values`, which override those that it merges from `base`."""
    pairs = [(_to_node(key), value) for key, value in values.items()]
    if base:
        pairs.insert(0, (yaml.ScalarNode("tag:yaml.org,2002:merge", "<<"), base))
    return yaml.MappingNode("tag:yaml.org,2002:map", pairs)


def _get_children(node: yaml.Node) -> dict[str, yaml.Node]:
    return {key.value: value for key, value in node.value}


class Workspace:
    """The generated manifest, entry modules and registries for the user's manifest at `manifest_path`."""

    def __init__(self, manifest_path: Path, parent_directory: Path, options: CommandOptions) -> None:
        self._manifest = read_manifest(manifest_path)
        self._manifest.raise_diagnostics()
        self._source_directory = manifest_path.parent
        self._options = options
        text = manifest_path.read_text()
        # Nodes keep the text of each scalar, which a manifest and PyYAML would interpret differently.
        self._root_nodes = _get_children(yaml.compose(text))
        self._kernel_nodes = _get_children(self._root_nodes["kernels"])
        self.directory = parent_directory / f"{manifest_path.stem}-{compute_digest(str(manifest_path), text)}"
        self.directory.mkdir(parents=True, exist_ok=True)

    def list_kernels(self) -> list[str]:
        """Return the kernels whose payloads the cpu target runs, since the oracle can run no others."""
        return [name for name in self._kernel_nodes if self._manifest.kernels[name].cpu == "payload"]

    def get_original(self, kernel: str) -> BuiltKernel:
        """Return the location of the unmutated `kernel`, after `build_originals`."""
        return BuiltKernel(self.directory / "originals", kernel)

    def get_mutant(self, mutant: Mutant) -> BuiltKernel:
        """Return the location of `mutant`, until the next `build_mutants`."""
        return BuiltKernel(self.directory / "mutants", mutant.name)

    def get_line_log_path(self, kernel: str) -> Path:
        """Return the file in which the commands log the lines that the unmutated `kernel` runs."""
        return self.directory / "modules" / f"lines_{compute_digest(kernel)}.jsonl"

    def build_originals(self) -> list[str]:
        """Build the unmutated kernels with line logging, and return the names of those that build."""
        entries = {}
        for kernel in self.list_kernels():
            settings = self._get_settings(kernel)
            checks = [check for check in (settings.reference, settings.sample) if check]
            log_path = self.get_line_log_path(kernel)
            log_path.unlink(missing_ok=True)
            entries[kernel] = self._write_entry(kernel, log_path.stem, "import_and_record_lines", checks, str(log_path))
        return self._build_kernels("originals", entries, with_cpu_target=True)

    def build_mutants(self, mutants: Sequence[Mutant], *, with_cpu_target: bool) -> list[Mutant]:
        """Build `mutants`, and return those that build."""
        entries = {}
        for mutant in mutants:
            mutant_path = self.directory / "modules" / f"{mutant.name}_{mutant.source_path.name}"
            mutant_path.write_text(mutant.mutation.source)
            arguments = str(mutant.source_path), str(mutant_path)
            entries[mutant.name] = self._write_entry(mutant.kernel, mutant.name, "import_mutant", *arguments)
        built_names = self._build_kernels("mutants", entries, with_cpu_target=with_cpu_target)
        return [mutant for mutant in mutants if mutant.name in built_names]

    def verify_kernels(self, names: Sequence[str]) -> dict[str, Verdict]:
        """Return the verdict of `verify --run` for each of `names`, which are kernels of the last build."""
        if not names:
            return {}
        process = self._run_cli("verify", "--run", "--json", *(f"--only={name}" for name in names))
        if not process.stdout:
            raise RuntimeError(f"`verify` exited with status {process.returncode}:\n{process.stderr}")
        verdicts: dict[str, list[Verdict]] = {name: [] for name in names}
        for item in json.loads(process.stdout):
            run = item["checks"]["run"]
            verdicts[item["kernel"]].append(Verdict(run["status"], run["detail"]))
        return {
            name: min(verdicts[name], key=lambda verdict: _STATUSES_BY_SEVERITY.index(verdict.status)) for name in names
        }

    def _get_settings(self, kernel: str) -> KernelSettings:
        settings = self._manifest.kernels[kernel].settings
        assert settings
        return settings

    def _write_entry(self, kernel: str, module_name: str, hook: str, *arguments: object) -> yaml.Node:
        """Write a module that imports `kernel` with a function of `worker_hooks`, and return its manifest entry."""
        path = self.directory / "modules" / f"{module_name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            _ENTRY_MODULE.format(
                unique_id=uuid.uuid4(),  # A cached trace would log no lines, and a cached run would be a stale verdict.
                hooks_directory=str(Path(__file__).resolve().parent),
                hook=hook,
                arguments=[str(self._source_directory), self._get_settings(kernel).function, *arguments],
            )
        )
        return _make_mapping_node({"function": _to_node(f"{path}:function")}, base=self._kernel_nodes[kernel])

    def _build_kernels(self, registry: str, entries: Mapping[str, yaml.Node], *, with_cpu_target: bool) -> list[str]:
        """Build `entries` into `registry`, and return the names of those that build."""
        while entries:
            self._write_manifest(registry, entries, with_cpu_target)
            process = self._run_cli("build")
            if process.returncode == 0:
                break
            failed_names = entries.keys() & _BUILD_FAILURE_PATTERN.findall(process.stderr)
            if not failed_names:
                raise RuntimeError(f"`build` exited with status {process.returncode}:\n{process.stderr}")
            # A failed build publishes nothing, but it caches the other kernels.
            entries = {name: entry for name, entry in entries.items() if name not in failed_names}
        return list(entries)

    def _write_manifest(self, registry: str, entries: Mapping[str, yaml.Node], with_cpu_target: bool) -> None:
        tpu = self._manifest.cpu_model
        targets: list[object] = [{"tpu": tpu.chip, "libtpu": tpu.libtpu}] if tpu.libtpu else []
        if with_cpu_target or not targets:
            targets.append("cpu")
        nodes = self._root_nodes | {
            "registry": _to_node(registry),
            "targets": _to_node(targets),
            "kernels": _make_mapping_node(entries),
        }
        if self._manifest.builder:
            nodes["builder"] = _to_node(list(map(self._relocate_requirement, self._manifest.builder)))
        (self.directory / "kernels.yaml").write_text(yaml.serialize(_make_mapping_node(nodes)))

    def _relocate_requirement(self, item: BuilderRequirement) -> object:
        """Return `item` as the generated manifest declares it, with a local path relative to that manifest."""
        requirement = item.requirement
        if is_local_requirement(requirement):
            requirement = f"./{os.path.relpath(self._source_directory / requirement, self.directory)}"
        return {"no_deps": requirement} if item.no_deps else requirement

    def _run_cli(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run a pallas-aot command on the generated manifest, and append its messages to `commands.log`."""
        options = [f"--{name}={value}" for name, value in self._options._asdict().items() if value is not None]
        command = [sys.executable, "-m", "pallas_aot", *arguments, *options]
        process = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        with open(self.directory / "commands.log", "a") as log:
            print("$ pallas-aot", *arguments, f"\n{process.stderr}", file=log)
        return process
