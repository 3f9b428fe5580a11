"""The outcome of each mutant, its storage between runs, and the report."""

import collections
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mutators import DROPPED_WAIT, KINDS, format_diff
from workspace import Mutant, Verdict

CATEGORIES = "not built", "unchanged", "found", "survived"


class Outcome(NamedTuple):
    """What is known about one mutant.

    Attributes:
        is_built: Whether the mutant builds.
        change: The oracle's largest relative difference. It is None if the oracle did not run.
        verdict: The verdict of `verify --run`, which runs only for a mutant that changes a result.
    """

    is_built: bool
    change: float | None = None
    verdict: Verdict | None = None


class Trial(NamedTuple):
    """A mutant with its outcome."""

    mutant: Mutant
    outcome: Outcome

    @property
    def changes_result(self) -> bool:
        """Whether the mutant changes a result. A dropped wait does so on a TPU, even if it does not on the CPU."""
        return self.outcome.is_built and (self.mutant.mutation.kind == DROPPED_WAIT or bool(self.outcome.change))

    @property
    def category(self) -> str:
        """One of `CATEGORIES`. Only the status "failed" counts as found."""
        if not self.changes_result:
            return "unchanged" if self.outcome.is_built else "not built"
        return "found" if self.outcome.verdict and self.outcome.verdict.status == "failed" else "survived"


class OutcomeLog:
    """The outcomes of earlier runs, in a file with one JSON line for each update."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._outcomes = {}
        for name, is_built, change, verdict in map(json.loads, path.read_text().splitlines() if path.exists() else []):
            self._outcomes[name] = Outcome(is_built, change, Verdict(*verdict) if verdict else None)

    def get_trial(self, mutant: Mutant) -> Trial | None:
        """Return `mutant` with its latest outcome, or None if it has none."""
        outcome = self._outcomes.get(mutant.name)
        return Trial(mutant, outcome) if outcome else None

    def put_outcome(self, mutant: Mutant, outcome: Outcome) -> None:
        """Store the `outcome` of `mutant`."""
        self._outcomes[mutant.name] = outcome
        with self._path.open("a") as file:
            print(json.dumps([mutant.name, *outcome]), file=file)


def _format_survivor(trial: Trial) -> str:
    kernel, source_path, mutation = trial.mutant
    _, change, verdict = trial.outcome
    assert verdict
    lines = [f"{source_path}:{mutation.line_number}"]
    if change:
        lines.append(f"The oracle's largest relative difference is {change:.3g}.")
    lines += [
        f"verify --run: {verdict.status}: {verdict.detail}",
        format_diff(source_path.read_text(), mutation.source),
    ]
    return f"{kernel}: {mutation.kind} ({trial.mutant.name})\n" + textwrap.indent("\n".join(lines), "    ")


def _format_table(label: str, groups: Sequence[tuple[str, Sequence[Trial]]]) -> str:
    rows: list[Sequence[object]] = [[label, *CATEGORIES], ["---"] * (1 + len(CATEGORIES))]
    for name, trials in groups:
        counts = collections.Counter(trial.category for trial in trials)
        rows.append([name, *(counts[category] for category in CATEGORIES)])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def format_report(trials: Sequence[Trial]) -> str:
    """Return each survivor with its diff, and then the counts by kernel and by kind as Markdown tables."""
    kernels = sorted({trial.mutant.kernel for trial in trials})
    by_kernel = [(kernel, [trial for trial in trials if trial.mutant.kernel == kernel]) for kernel in kernels]
    by_kind = [(kind, [trial for trial in trials if trial.mutant.mutation.kind == kind]) for kind in KINDS]
    survivors = [_format_survivor(trial) for trial in trials if trial.category == "survived"]
    tables = _format_table("kernel", by_kernel), _format_table("kind", [*by_kind, ("all", trials)])
    return "\n\n".join([*survivors, *tables])
