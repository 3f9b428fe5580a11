"""The client of the payload analysis, which runs in another interpreter because it needs jaxlib."""

import contextlib
from collections.abc import Iterator, Sequence

from pallas_aot.compiler.environment.discovery import find_ambient_python, find_interpreter, log_to_stderr
from pallas_aot.compiler.inspect.messages import AnalysisFailure, AnalysisRequest, CallAnalysis
from pallas_aot.compiler.scheduling.worker_client import get_worker_variables
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES
from pallas_aot.ipc.child_process import ChildExitError, ChildProcess, format_exit_status
from pallas_aot.payloads.errors import UsageError
from pallas_aot.registry.filesystem import get_cache_directory

_NO_JAX_FAILURE = AnalysisFailure("no JAX is installed. Pass --roofline to install its jaxlib, or --python")


def analyze_payloads(
    requests: Sequence[AnalysisRequest], jax_version: str, python: str | None, *, may_install: bool
) -> list[CallAnalysis | AnalysisFailure]:
    """Return the analysis of each payload from the first interpreter that can read it, or else the last failure.

    Args:
        requests: The payloads.
        jax_version: The newest JAX release that built any of them.
        python: The only interpreter to use, or None to try the ambient one and then those in the cache.
        may_install: Whether to install the jaxlib of `jax_version` if no interpreter can read a payload.
    """
    if not requests:
        return []
    results: list[CallAnalysis | AnalysisFailure] = [_NO_JAX_FAILURE] * len(requests)
    for interpreter in [find_interpreter(python)] if python else _iter_interpreters(jax_version, may_install):
        server: ChildProcess[AnalysisRequest, CallAnalysis | AnalysisFailure] = ChildProcess(
            "pallas_aot.compiler.worker.analysis_server",
            python=interpreter,
            env=get_worker_variables(interpreter, {}),
            capture_output=True,
        )
        with contextlib.closing(server):
            pending_indices = [index for index, result in enumerate(results) if isinstance(result, AnalysisFailure)]
            while pending_indices:
                try:
                    results[pending_indices[0]] = server.send_request(requests[pending_indices[0]])
                except ChildExitError as error:
                    for index in pending_indices:
                        results[index] = _describe_exit(interpreter, error)
                    break
                del pending_indices[0]
        if not any(isinstance(result, AnalysisFailure) for result in results):
            break
    return results


def _describe_exit(interpreter: str, error: ChildExitError) -> AnalysisFailure:
    cause = error.output.strip().rpartition("\n")[2] or format_exit_status(error.status)
    return AnalysisFailure(
        f"the analysis failed in {interpreter} ({cause}). Pass --python with an interpreter that has JAX"
    )


def _iter_interpreters(jax_version: str, may_install: bool) -> Iterator[str]:
    """Yield the ambient interpreter, and then one in the cache that has the jaxlib of `jax_version`."""
    with contextlib.suppress(UsageError):  # An invalid PALLAS_AOT_PYTHON must not hide the stored metadata.
        if ambient_python := find_ambient_python():
            yield ambient_python
    if jax_version not in JAX_RELEASES:
        return
    if may_install:
        from pallas_aot.compiler.environment.installer import provision_jaxlib

        yield provision_jaxlib(jax_version, log_to_stderr)
        return
    for directory in "builders", "readers":
        pattern = f"*/lib/*/site-packages/jaxlib-{jax_version}.dist-info"
        for metadata_directory in sorted((get_cache_directory() / directory).glob(pattern)):
            if (python := metadata_directory.parents[3] / "bin" / "python").exists():
                yield str(python)
                return
