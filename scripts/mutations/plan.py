"""The selection of a manifest's mutants: which lines its kernels trace, and in which order their mutants are tried."""

import collections
import itertools
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from mutators import KINDS, list_mutations
from workspace import Mutant, Workspace, compute_digest

T = TypeVar("T")


class TracedFile(NamedTuple):
    """The lines of the file `path` that `kernel` runs, and that its reference and its sample do not.

    Attributes:
        kernel: The kernel's name.
        path: The source file.
        digest: The digest of the file's text when the lines were recorded.
        kernel_lines: The lines that run while Pallas traces a kernel body or an index map.
        wrapper_lines: The other lines.
    """

    kernel: str
    path: str
    digest: str
    kernel_lines: Sequence[int]
    wrapper_lines: Sequence[int]


class Plan(NamedTuple):
    """The `files` to mutate, and the reason for each kernel that cannot be mutated."""

    files: Sequence[TracedFile]
    skipped_kernels: Mapping[str, str]


def _read_line_log(kernel: str, log_path: Path) -> list[TracedFile]:
    lines: dict[str, dict[str, set[int]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for role, path, line_number in map(json.loads, log_path.read_text().splitlines() if log_path.exists() else []):
        lines[path][role].add(line_number)
    return [
        TracedFile(
            kernel,
            path,
            compute_digest(Path(path).read_text()),
            sorted(lines_by_role["kernel"] - lines_by_role["check"]),
            sorted(lines_by_role["wrapper"] - lines_by_role["check"]),
        )
        for path, lines_by_role in sorted(lines.items())
    ]


def _make_plan(workspace: Workspace) -> Plan:
    """Build and verify the unmutated kernels. A kernel that does not pass is skipped, as all its mutants would fail."""
    built_kernels = workspace.build_originals()
    skipped_kernels = {
        kernel: f"It does not build for the cpu target. See {workspace.directory / 'commands.log'}."
        for kernel in workspace.list_kernels()
        if kernel not in built_kernels
    }
    for kernel in built_kernels:
        if any((artifact.call.devices or 1) > 1 for artifact in workspace.get_original(kernel).read_cpu_artifacts()):
            skipped_kernels[kernel] = "It needs several devices, and the oracle has one."
    files = []
    verdicts = workspace.verify_kernels([kernel for kernel in built_kernels if kernel not in skipped_kernels])
    for kernel, verdict in verdicts.items():
        if verdict.status == "passed":
            files += _read_line_log(kernel, workspace.get_line_log_path(kernel))
        else:
            skipped_kernels[kernel] = f"With no mutation, its status is {verdict.status}: {verdict.detail}"
    return Plan(files, skipped_kernels)


def get_plan(workspace: Workspace, *, refresh: bool) -> Plan:
    """Return the plan of an earlier run, or make one if `refresh` is set, there is none, or a source has changed."""
    path = workspace.directory / "plan.json"
    if path.exists() and not refresh:
        files, skipped_kernels = json.loads(path.read_text())
        plan = Plan([TracedFile(*file) for file in files], skipped_kernels)
        if all(file.digest == compute_digest(Path(file.path).read_text()) for file in plan.files):
            return plan
    plan = _make_plan(workspace)
    path.write_text(json.dumps(plan))
    return plan


def interleave_sequences(sequences: Iterable[Sequence[T]]) -> list[T]:
    """Return the first item of each sequence, then the second of each, and so on."""
    return [item for items in itertools.zip_longest(*sequences) for item in items if item is not None]


def order_mutants(plan: Plan, seed: int) -> list[Mutant]:
    """Return all mutants of `plan` in a seeded order, which alternates between the kernels and between the kinds."""
    mutants_by_kernel = collections.defaultdict(list)
    for file in plan.files:
        path = Path(file.path)
        mutations = list_mutations(path.read_text(), file.kernel_lines, file.wrapper_lines)
        mutants_by_kernel[file.kernel] += [Mutant(file.kernel, path, mutation) for mutation in mutations]
    sequences = []
    for kernel, mutants in mutants_by_kernel.items():
        generator = random.Random(f"{seed} {kernel}")
        generator.shuffle(mutants)
        kinds = generator.sample(KINDS, len(KINDS))
        mutants_by_kind = ([mutant for mutant in mutants if mutant.mutation.kind == kind] for kind in kinds)
        sequences.append(interleave_sequences(mutants_by_kind))
    return interleave_sequences(sequences)
