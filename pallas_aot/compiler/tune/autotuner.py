"""The autotuner, which benchmarks the built candidates of one signature and selects the fastest correct one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pallas_aot.compiler.manifest.tuned_file import format_tuning_config
from pallas_aot.compiler.manifest.types import TuningConfig
from pallas_aot.compiler.protocol import Job
from pallas_aot.compiler.tune.benchmark_client import BenchmarkClient
from pallas_aot.compiler.tune.candidates import CandidateSet
from pallas_aot.ipc.messages import BaselineRequest, BenchmarkRequest, Measurement, Rejection

# A tuning candidate must be faster than the best earlier candidate by this fraction to be selected instead.
_MIN_RELATIVE_SPEEDUP = 0.02


class CandidateResult(NamedTuple):
    """The values of the tuned parameters for one candidate, with its time or the reason for its rejection."""

    config: TuningConfig
    outcome: Measurement | Rejection


class TuningResult(NamedTuple):
    """The result of tuning one signature.

    Attributes:
        job: The kernel, target and signature that were tuned.
        results: The result of each candidate, in the manifest's order.
        reference: The time of the reference or the reason why it has none, or None without a reference.
        best_index: The index of the selected config in `results`, or None if none was selected.
        candidates_disagree: Whether the candidates' outputs differ and no reference shows which are correct.
            `best_index` is then None.
    """

    job: Job
    results: list[CandidateResult]
    reference: Measurement | Rejection | None
    best_index: int | None
    candidates_disagree: bool


class _BaselineSelection(NamedTuple):
    """The outcome of the search for a program whose outputs the candidates must match.

    Attributes:
        request: The baseline, or None if neither the reference nor any candidate runs.
        reference: The value for `TuningResult.reference`.
        rejections: The candidates that failed when they were tried as the baseline, by index.
    """

    request: BaselineRequest | None
    reference: Measurement | Rejection | None
    rejections: dict[int, Rejection]


@dataclass(frozen=True)
class Autotuner:
    """The search for the fastest correct config of a signature on `device`. `log` receives progress messages."""

    device: BenchmarkClient
    log: Callable[[str], None]

    def tune_signature(self, job: Job, candidates: CandidateSet) -> TuningResult:
        """Compare each remaining candidate of `job` with a baseline, time those that match, and select the fastest."""
        baseline, reference, baseline_rejections = self._select_baseline(job.key, candidates)
        outcomes: dict[int, Measurement | Rejection] = {**candidates.rejections, **baseline_rejections}
        best_index = None
        best_seconds = None
        for index, entry in candidates.entries.items():
            if baseline is None or index in outcomes:
                continue
            config = candidates.configs[index]
            self.log(f"  timing {index + 1} of {len(candidates.configs)}: {format_tuning_config(config)}")
            outcome = self.device.benchmark_candidate(baseline, BenchmarkRequest(entry, best_seconds))
            outcomes[index] = outcome
            if isinstance(outcome, Rejection):
                continue
            if best_seconds is None or outcome.seconds < best_seconds * (1 - _MIN_RELATIVE_SPEEDUP):
                best_index = index
                best_seconds = outcome.seconds
        has_mismatch = any(isinstance(outcome, Rejection) and outcome.is_mismatch for outcome in outcomes.values())
        candidates_disagree = has_mismatch and baseline is not None and not baseline.is_reference
        results = [CandidateResult(config, outcomes[index]) for index, config in enumerate(candidates.configs)]
        return TuningResult(job, results, reference, None if candidates_disagree else best_index, candidates_disagree)

    def _select_baseline(self, key: str, candidates: CandidateSet) -> _BaselineSelection:
        """Make the reference the device's baseline, or else the first candidate that runs."""
        reference = None
        if candidates.has_untraceable_reference:
            reference = Rejection("cannot be built, so `verify --run` compared the candidates with the reference")
        elif candidates.reference_entry:
            request = BaselineRequest(key, candidates.reference_entry, is_reference=True)
            reply = self.device.set_baseline(request)
            if isinstance(reply, Measurement):
                return _BaselineSelection(request, reply, {})
            reference = Rejection(f"{reply.reason}. The candidates were compared with the first candidate that ran")
        rejections: dict[int, Rejection] = {}
        for index, entry in candidates.entries.items():
            request = BaselineRequest(key, entry, is_reference=False)
            reply = self.device.set_baseline(request)
            if isinstance(reply, Measurement):
                return _BaselineSelection(request, reference, rejections)
            rejections[index] = reply
        return _BaselineSelection(None, reference, rejections)
