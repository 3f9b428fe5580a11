"""The errors that end a build: failed jobs, and source files that were modified while it ran."""

import collections
from collections.abc import Mapping

from pallas_aot.compiler.diagnostics import format_frame, format_paths
from pallas_aot.compiler.protocol import Failure, Job, KernelTarget
from pallas_aot.payloads.errors import BuildError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and, pluralize, quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import Target


class SourceModifiedError(BuildError):
    """The error for source files that were modified during a build. `paths` lists the files."""

    def __init__(self, paths: set[str]) -> None:
        super().__init__(f"{format_paths(paths)} changed during the build. Nothing was published. Build again.")
        self.paths = paths


def check_unmodified(modified_paths: set[str]) -> None:
    """Raise SourceModifiedError unless `modified_paths` is empty."""
    if modified_paths:
        raise SourceModifiedError(modified_paths)


def raise_failures(
    inspection_failures: Mapping[KernelTarget, Failure] | None = None,
    trace_failures: Mapping[Job, Failure] | None = None,
) -> None:
    """Raise one BuildError that reports every failure, or return if there is none.

    Targets on which a kernel or a signature failed in the same way share one report.
    """
    targets_by_cause: dict[tuple[str, str | None, Failure], list[Target]] = collections.defaultdict(list)
    for (kernel, target), failure in (inspection_failures or {}).items():
        targets_by_cause[kernel, None, failure].append(target)
    for job, failure in (trace_failures or {}).items():
        targets_by_cause[job.kernel, job.key, failure].append(job.target)
    if not targets_by_cause:
        return
    reports = sorted(
        _format_failure(kernel, key, failure, targets) for (kernel, key, failure), targets in targets_by_cause.items()
    )
    failure_count = sum(map(len, targets_by_cause.values()))
    raise BuildError("\n\n".join([*reports, f"{pluralize(failure_count, 'build')} failed. Nothing was changed."]))


def _format_failure(kernel: str, key: str | None, failure: Failure, targets: list[Target]) -> str:
    lines = [f"{quote_name(kernel)} failed for {join_with_and(map(str, sorted(targets)))}"]
    if key is not None:
        lines.append(str(Signature.from_key(key)))
    lines += format_frame(failure.frame)
    lines += map(escape_control_characters, failure.message.splitlines())
    return "\n  ".join(lines)
