"""The tune driver: tunes each signature that has no valid config, and saves each result immediately."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pallas_aot.compiler.environment.discovery import resolve_builder
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.model import Manifest, get_tuned_file_path
from pallas_aot.compiler.manifest.tuned_file import SelectedConfig, format_tuned_file, read_tuned_file
from pallas_aot.compiler.manifest.types import TuningConfig
from pallas_aot.compiler.manifest.yaml_parser import Diagnostic, make_manifest_error
from pallas_aot.compiler.protocol import Job, KernelTarget
from pallas_aot.compiler.scheduling.failures import raise_failures
from pallas_aot.compiler.scheduling.inspection import inspect_manifest
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, Scheduler, SchedulerOptions
from pallas_aot.compiler.scheduling.tuned_configs import KernelTuning, TuningTable
from pallas_aot.compiler.tune.autotuner import Autotuner, TuningResult
from pallas_aot.compiler.tune.benchmark_client import BenchmarkClient
from pallas_aot.compiler.tune.candidates import CandidateBuilder
from pallas_aot.compiler.verify.driver import StaticVerifier
from pallas_aot.compiler.verify.jaxlib_checks import JaxlibChecker
from pallas_aot.ipc.messages import BenchmarkSetup
from pallas_aot.payloads.formatting import pluralize, quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.filesystem import get_cache_directory, lock_cache_key, write_atomically


def tune_manifest(
    path: Path,
    options: SchedulerOptions,
    listener: ProgressListener,
    *,
    only: Sequence[str] = (),
    again: bool = False,
    requested_target: str | None = None,
) -> Iterator[TuningResult]:
    """Tune the manifest's signatures on the local device, and yield each result after saving it.

    Args:
        path: The manifest file.
        options: The worker settings.
        listener: The receiver of progress messages.
        only: The kernels to tune, or empty for all.
        again: Also tune the signatures that already have a valid config.
        requested_target: The host's target, for a host whose libtpu version cannot be detected.
    """
    manifest = read_manifest(path)
    manifest.raise_diagnostics()
    kernel_names = manifest.select_kernels(only)
    options = options._replace(python=resolve_builder(manifest, options.python, listener.on_message).python)
    setup = BenchmarkSetup(manifest.targets, requested_target, str(get_cache_directory()), options.timeout)
    with BenchmarkClient(setup) as device:
        target = device.device_info.target
        manifest = manifest.adapt_to_runtime(device.device_info.runtime)
        kernel_targets = [
            KernelTarget(name, target)
            for name in kernel_names
            if target != CPU or manifest.kernels[name].cpu == "payload"
        ]
        with Scheduler(manifest, options, _MessageOnlyListener(listener)) as scheduler:
            inspection = inspect_manifest(scheduler, kernel_targets, will_tune=True)
            scheduler.check_sources()
            raise_failures(inspection.failures)
            jobs, tuned_count = _select_jobs(manifest, inspection.tuning_table, again=again)
            listener.on_message(
                f"{pluralize(len(jobs), 'signature')} to tune for {target}, and {tuned_count:,} tuned before."
            )
            builder = CandidateBuilder(scheduler, options, StaticVerifier(JaxlibChecker(options, listener.on_message)))
            autotuner = Autotuner(device, listener.on_message)
            for ordinal, job in enumerate(jobs, 1):
                tuning = inspection.tuning_table.kernel_tunings[job.kernel_target]
                listener.on_message(f"[{ordinal}/{len(jobs)}] {quote_name(job.kernel)}: {Signature.from_key(job.key)}")
                listener.on_message(f"  building {len(tuning.get_candidates(job.key))} candidates")
                candidates = builder.build_candidates(job, tuning, inspection.kernel_infos[job.kernel_target])
                result = autotuner.tune_signature(job, candidates)
                if result.best_index is not None:
                    _save_tuning_config(manifest, job, tuning, candidates.configs[result.best_index])
                elif result.candidates_disagree and job.key in tuning.entries:
                    # The candidates' outputs disagree, so the config in the tuned file may be incorrect. Remove it.
                    _save_tuning_config(manifest, job, tuning, None)
                yield result


def _select_jobs(manifest: Manifest, tuning_table: TuningTable, *, again: bool) -> tuple[list[Job], int]:
    """Return the signatures to tune, and the number that are skipped because they already have a valid config.

    If a signature needs no tuning but has an outdated config, that config is removed from the tuned file.
    """
    jobs = []
    tuned_count = 0
    for (name, target), tuning in tuning_table.kernel_tunings.items():
        for key in manifest.kernels[name].get_signature_keys(ParameterList(tuning.parameters)):
            job = Job(name, target, key)
            if len(tuning.get_candidates(key)) <= 1 or tuning.has_cpu_model_entry(key):
                if key in tuning.entries and not tuning.has_valid_entry(key):
                    _save_tuning_config(manifest, job, tuning, None)
            elif tuning.has_valid_entry(key) and not again:
                tuned_count += 1
            else:
                jobs.append(job)
    return jobs, tuned_count


class _MessageOnlyListener(ProgressListener):
    """A listener that forwards messages and ignores the progress of individual jobs."""

    def __init__(self, listener: ProgressListener) -> None:
        self._listener = listener

    def on_message(self, text: str) -> None:
        """Forward `text` to the wrapped listener."""
        self._listener.on_message(text)


def _save_tuning_config(manifest: Manifest, job: Job, tuning: KernelTuning, config: TuningConfig | None) -> None:
    """Set the config of `job` in the tuned file, or remove it if `config` is None.

    The file is read again, because a user or a run for another target may have modified it.
    """
    path = get_tuned_file_path(manifest.path)
    target_kernel = job.target, job.kernel
    parameters = ParameterList(tuning.parameters)
    diagnostics: list[Diagnostic] = []
    with lock_cache_key(str(path.resolve())):
        tuned = read_tuned_file(path, diagnostics)
        if diagnostics:
            raise make_manifest_error(diagnostics)
        entries = [
            selected
            for selected in tuned.get(target_kernel, ())
            if parameters.canonicalize_signature(selected.signature).key != job.key
        ]
        if config is not None:
            entries.append(SelectedConfig(Signature.from_key(job.key), config))
        write_atomically(path, format_tuned_file({**tuned, target_kernel: tuple(entries)}).encode())
