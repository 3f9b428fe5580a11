"""Unit tests of the autotuner's selection. A stub with fixed times replaces the device."""

import pytest

from pallas_aot.compiler.protocol import Job
from pallas_aot.compiler.tune.autotuner import Autotuner
from pallas_aot.compiler.tune.candidates import CandidateSet, find_duplicates
from pallas_aot.ipc.messages import Measurement, Rejection
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import CPU

JOB = Job("k", CPU, "signature key")
MISMATCH = Rejection("disagrees", is_mismatch=True)
CRASH = Rejection("crashed the process")


def make_measurement(seconds):
    return Measurement(seconds, run_count=1)


def make_entry(index):
    return Entry(BlobRef.from_content(f"artifact {index}".encode()), None)


class StubDevice:
    """A `BenchmarkClient` that returns `outcomes[index]` for each candidate, and `reference` for the reference."""

    def __init__(self, outcomes, reference=None):
        self.outcomes = outcomes
        self.reference = reference
        self.baselines = []
        self.requests = []
        self._outcomes_by_entry = {make_entry(index): outcome for index, outcome in enumerate(outcomes)}

    def set_baseline(self, baseline):
        return self.reference if baseline.is_reference else self._outcomes_by_entry[baseline.entry]

    def benchmark_candidate(self, baseline, request):
        self.baselines.append(baseline)
        self.requests.append(request)
        return self._outcomes_by_entry[request.entry]


def run_autotuner(device, rejections=None, **options):
    """Tune one candidate for each of the device's outcomes. `rejections` has those that were pruned before."""
    rejections = rejections or {}
    configs = [{"block": index} for index in range(len(device.outcomes))]
    entries = {index: make_entry(index) for index in range(len(configs)) if index not in rejections}
    reference_entry = make_entry(0) if device.reference else None
    candidates = CandidateSet(configs, entries, rejections, reference_entry, **options)
    return Autotuner(device, log=print).tune_signature(JOB, candidates)


@pytest.mark.parametrize(
    ("seconds", "expected_index"),
    [([3.0, 1.0, 2.0], 1), ([1.0, 0.99], 0), ([1.0, 0.97], 1)],
    ids=["fastest", "under 2% faster", "over 2% faster"],
)
def test_autotuner_selects_fastest_candidate_beyond_noise_margin(seconds, expected_index):
    assert run_autotuner(StubDevice(list(map(make_measurement, seconds)))).best_index == expected_index


def test_autotuner_sends_best_time_so_far_for_early_stopping():
    device = StubDevice([make_measurement(seconds) for seconds in (2.0, 3.0, 1.0, 4.0)])

    run_autotuner(device)

    assert [request.best_seconds for request in device.requests] == [None, 2.0, 2.0, 1.0]


def test_autotuner_reports_pruned_candidate_without_benchmarking_it():
    rejection = Rejection("fails verify")
    device = StubDevice([make_measurement(1.0), make_measurement(2.0)])

    result = run_autotuner(device, rejections={0: rejection})

    assert result.results == [({"block": 0}, rejection), ({"block": 1}, make_measurement(2.0))]
    assert [request.entry for request in device.requests] == [make_entry(1)]


def test_autotuner_with_reference_rejects_only_mismatching_candidate():
    result = run_autotuner(StubDevice([MISMATCH, make_measurement(2.0)], reference=make_measurement(1.0)))

    assert result.best_index == 1
    assert result.reference == make_measurement(1.0)
    assert not result.candidates_disagree


@pytest.mark.parametrize("reference", [None, CRASH], ids=["no reference", "crashed reference"])
def test_autotuner_without_working_reference_selects_nothing_on_mismatch(reference):
    result = run_autotuner(StubDevice([make_measurement(1.0), MISMATCH], reference))

    assert result.best_index is None
    assert result.candidates_disagree


def test_autotuner_without_reference_uses_first_candidate_that_runs_as_baseline():
    device = StubDevice([CRASH, make_measurement(2.0), make_measurement(1.0)])

    result = run_autotuner(device)

    assert [baseline.entry for baseline in device.baselines] == [make_entry(1)] * 2
    assert result.results[0].outcome == CRASH
    assert result.best_index == 2


def test_autotuner_selects_nothing_if_no_candidate_runs():
    result = run_autotuner(StubDevice([CRASH, CRASH]))

    assert result.best_index is None
    assert not result.candidates_disagree


def test_autotuner_reports_untraceable_reference():
    result = run_autotuner(StubDevice([make_measurement(1.0)]), has_untraceable_reference=True)

    assert result.reference.reason.startswith("cannot be built")


def test_find_duplicates_rejects_later_candidate_with_same_artifact():
    entries = {1: make_entry(1), 2: make_entry(2), 3: make_entry(1)}

    assert find_duplicates(entries) == {3: Rejection("the same program as candidate 2")}
