"""Inject seeded faults into copies of kernel sources, and count how many of them `pallas-aot verify --run` finds.

The exit status is 1 if fewer than --count mutants change a result, or if fewer than 95% of those are found.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mutators import DROPPED_WAIT
from oracle import Oracle
from outcomes import Outcome, OutcomeLog, Trial, format_report
from plan import get_plan, interleave_sequences, order_mutants
from workspace import CommandOptions, Mutant, Workspace

_STOCK_MANIFEST = Path(__file__).resolve().parent / "stock.yaml"
_DEFAULT_DIRECTORY = Path(__file__).resolve().parents[2] / ".mutations"
_MIN_FOUND_FRACTION = 0.95


class Batch(NamedTuple):
    """The `mutants` of one manifest that share a `build` and a `verify` command."""

    workspace: Workspace
    log: OutcomeLog
    mutants: Sequence[Mutant]

    def list_trials(self) -> list[Trial]:
        """Return the mutants that have an outcome."""
        return list(filter(None, map(self.log.get_trial, self.mutants)))


def _classify_mutant(workspace: Workspace, mutant: Mutant, oracle: Oracle) -> Outcome:
    """Return the outcome of `mutant`, which has just been built, with no verdict."""
    if mutant.mutation.kind == DROPPED_WAIT:
        return Outcome(is_built=True)
    original = workspace.get_original(mutant.kernel)
    built_mutant = workspace.get_mutant(mutant)
    if built_mutant.read_cpu_artifacts() == original.read_cpu_artifacts():
        return Outcome(is_built=True, change=0.0)
    return Outcome(is_built=True, change=oracle.compare_kernels(original, built_mutant))


def _run_batch(batch: Batch, oracle: Oracle, repeated_categories: Sequence[str]) -> None:
    """Store an outcome for each mutant that has none, and a new verdict for each in `repeated_categories`."""
    workspace, log, mutants = batch
    new_mutants = [mutant for mutant in mutants if log.get_trial(mutant) is None]

    def list_unverified_trials() -> list[Trial]:
        trials = [trial for trial in batch.list_trials() if trial.changes_result]
        return [trial for trial in trials if trial.outcome.verdict is None or trial.category in repeated_categories]

    selected_mutants = new_mutants + [trial.mutant for trial in list_unverified_trials()]
    built_mutants = workspace.build_mutants(selected_mutants, with_cpu_target=bool(new_mutants))
    for mutant in selected_mutants:
        if mutant not in built_mutants:
            log.put_outcome(mutant, Outcome(is_built=False))
        elif mutant in new_mutants:
            log.put_outcome(mutant, _classify_mutant(workspace, mutant, oracle))
    trials = list_unverified_trials()
    verdicts = workspace.verify_kernels([trial.mutant.name for trial in trials])
    for mutant, outcome in trials:
        log.put_outcome(mutant, outcome._replace(verdict=verdicts[mutant.name]))


def _make_batches(manifest: Path, options: argparse.Namespace) -> list[Batch]:
    python = options.python and os.path.abspath(options.python)  # Resolving a link would leave its environment.
    command_options = CommandOptions(python, options.jobs, options.timeout)
    workspace = Workspace(manifest.resolve(), options.directory.resolve(), command_options)
    print(f"Tracing the kernels of {manifest} in {workspace.directory}", file=sys.stderr)
    plan = get_plan(workspace, refresh=options.verify_again == "all")
    for kernel, reason in plan.skipped_kernels.items():
        print(f"Skipped {kernel}. {reason}\n")
    mutants = order_mutants(plan, options.seed)
    log = OutcomeLog(workspace.directory / "outcomes.jsonl")
    size = options.batch_size
    return [Batch(workspace, log, mutants[start : start + size]) for start in range(0, len(mutants), size)]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="dev.py mutations", description=__doc__)
    parser.add_argument(
        "manifests", nargs="*", type=Path, metavar="MANIFEST", help="the kernels to mutate (default: the stock kernels)"
    )
    parser.add_argument("--stock", action="store_true", help="mutate the stock kernels as well as each MANIFEST")
    parser.add_argument("--count", type=int, default=100, help="stop after this many mutants that change a result")
    parser.add_argument("--seed", type=int, default=0, help="the seed that selects the mutants")
    parser.add_argument("--batch-size", type=int, default=16, help="the number of mutants in one build")
    parser.add_argument(
        "--directory", type=Path, default=_DEFAULT_DIRECTORY, help="the working directory, from which a run resumes"
    )
    parser.add_argument(
        "--verify-again", choices=["survivors", "all"], help="replace these mutants' verdicts from an earlier run"
    )
    parser.add_argument("--python", help="the builder's interpreter, as for `pallas-aot build`")
    parser.add_argument("--jobs", type=int, help="the number of workers, as for `pallas-aot build`")
    parser.add_argument("--timeout", type=int, default=120, help="the seconds allowed for tracing or running a mutant")
    return parser.parse_args()


def main() -> None:
    """Run batches from each manifest in turn until enough mutants change a result, and print the report."""
    options = _parse_options()
    manifests = options.manifests
    if options.stock or not manifests:
        manifests = [_STOCK_MANIFEST, *manifests]
    repeated_categories = {None: [], "survivors": ["survived"], "all": ["survived", "found"]}[options.verify_again]
    oracle = Oracle(options.timeout)
    trials: list[Trial] = []
    changed_count = found_count = 0
    for batch in interleave_sequences([_make_batches(manifest, options) for manifest in manifests]):
        _run_batch(batch, oracle, repeated_categories)
        trials += batch.list_trials()
        changed_count = sum(trial.changes_result for trial in trials)
        found_count = sum(trial.category == "found" for trial in trials)
        print(f"{len(trials)} mutants: {changed_count} change a result, {found_count} found", file=sys.stderr)
        if changed_count >= options.count:
            break
    oracle.close()
    print(format_report(trials))
    found_fraction = found_count / max(changed_count, 1)
    print(f"\nFound {found_count} of the {changed_count} mutants that change a result ({found_fraction:.1%}).")
    if changed_count < options.count:
        sys.exit(f"Only {changed_count} mutants change a result. Add kernels, or lower --count from {options.count}.")
    sys.exit(found_fraction < _MIN_FOUND_FRACTION)


if __name__ == "__main__":
    main()
