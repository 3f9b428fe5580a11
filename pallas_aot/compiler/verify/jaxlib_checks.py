"""The read and compile checks. They use a jaxlib of the same age as the target's libtpu as a proxy for it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pallas_aot.compiler.cache.storage import compute_cache_key, load_checksummed, save_checksummed
from pallas_aot.compiler.disassembly import ModuleSlice
from pallas_aot.compiler.environment.installer import provision_jaxlib
from pallas_aot.compiler.protocol import (
    FAILED,
    NOT_RUN,
    PASSED,
    UNDECIDED,
    CheckResult,
    Failure,
    MalformedPayload,
    PassesUnavailable,
    ReadConfig,
    ReadReply,
    ReadRequest,
    ReadSuccess,
)
from pallas_aot.compiler.scheduling.pool import Task, WorkerPool
from pallas_aot.compiler.scheduling.scheduler import SchedulerOptions
from pallas_aot.compiler.toolchain.backend_config import find_unsupported_keys
from pallas_aot.compiler.toolchain.selection import get_toolchain
from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import join_with_and
from pallas_aot.payloads.mosaic_calls import MosaicCall
from pallas_aot.payloads.targets import CHIPS, Target
from pallas_aot.registry.revisions import read_payloads
from pallas_aot.registry.stores import CacheStore, Store


class StoredPayload(NamedTuple):
    """A stored Mosaic payload, with the target to check it for.

    Attributes:
        store: The store that contains the program's modules.
        program: The program that contains the payload.
        call: The metadata of the payload's Mosaic call.
        target: The target to check the payload for.
        jax: The JAX release that built the payload.
        config: The call's `backend_config`, as JSON text.
    """

    store: Store
    program: Program
    call: MosaicCall
    target: Target
    jax: str
    config: str

    @classmethod
    def list_from_program(cls, store: Store, program: Program, target: Target, jax: str) -> list["StoredPayload"]:
        """Return the payload of each Mosaic call in `program`."""
        pairs = zip(program.calls, read_payloads(store, program))
        return [cls(store, program, call, target, jax, config) for call, config in pairs]


class JaxlibCheckResults(NamedTuple):
    """The results of the read check and the compile check for one payload."""

    read: CheckResult
    compile: CheckResult


class JaxlibChecker:
    """The runner of the jaxlib checks. It installs each proxy jaxlib on first use, and caches results by payload.

    `is_complete` becomes False if a proxy jaxlib cannot be installed.
    """

    def __init__(self, options: SchedulerOptions, log: Callable[[str], None]) -> None:
        self._options = options
        self._log = log
        self._cache = CacheStore()
        self.is_complete = True

    def check_payloads(self, payloads: Sequence[StoredPayload]) -> list[JaxlibCheckResults]:
        """Return the results for `payloads` in order, running the checks only for those that are not cached."""
        cache_keys = [_compute_payload_cache_key(payload) for payload in payloads]
        results: dict[str, JaxlibCheckResults] = {}
        pending_by_jaxlib: dict[str, dict[str, StoredPayload]] = {}
        for cache_key, payload in dict(zip(cache_keys, payloads)).items():
            if cached := load_checksummed(self._cache, cache_key, JaxlibCheckResults):
                results[cache_key] = cached
            else:
                pending_by_jaxlib.setdefault(get_toolchain(payload.target).proxy_jaxlib, {})[cache_key] = payload
        for proxy_jaxlib, group in pending_by_jaxlib.items():
            results.update(self._run_checks(proxy_jaxlib, group))
        return [results[cache_key] for cache_key in cache_keys]

    def _run_checks(
        self, proxy_jaxlib: str, payloads: dict[str, StoredPayload]
    ) -> Iterator[tuple[str, JaxlibCheckResults]]:
        """Check `payloads` in workers that have `proxy_jaxlib`, and yield each cache key with its results."""
        try:
            python = provision_jaxlib(proxy_jaxlib, self._log)
        except MissingDependencyError as error:
            self.is_complete = False
            not_run_result = CheckResult(NOT_RUN, str(error))
            yield from ((cache_key, JaxlibCheckResults(not_run_result, not_run_result)) for cache_key in payloads)
            return

        def make_task(cache_key: str, request: ReadRequest) -> Task[tuple[str, ReadRequest]]:
            return Task(ReadConfig(), request, (cache_key, request))

        pool: WorkerPool[tuple[str, ReadRequest], ReadReply]
        pool = WorkerPool(python, "jaxlib_session", env={}, jobs=self._options.jobs, timeout=self._options.timeout)
        with pool:
            for cache_key, payload in payloads.items():
                request = ModuleSlice(payload.store, payload.program, payload.call).make_request()
                generation = CHIPS[payload.target.chip].generation
                pool.add_tasks([make_task(cache_key, request._replace(step="read", generation=generation))])
            for task_result in pool.iter_results():
                cache_key, request = task_result.context
                reply = task_result.reply
                payload = payloads[cache_key]
                read_result = (
                    CheckResult(PASSED) if request.step == "compile" else _interpret_read_reply(reply, payload)
                )
                if request.step == "compile":
                    compile_result = _interpret_compile_reply(reply, proxy_jaxlib)
                elif read_result.status != PASSED:
                    compile_result = CheckResult(NOT_RUN, "the payload was not read")
                elif payload.call.sparsecore:
                    compile_result = CheckResult(NOT_RUN, "jaxlib has no SparseCore passes")
                else:
                    pool.add_tasks([make_task(cache_key, request._replace(step="compile"))])
                    continue
                check_results = JaxlibCheckResults(_check_config_keys(read_result, payload), compile_result)
                # A worker's crash may be specific to this machine, so do not cache the check results after one.
                if not isinstance(reply, Failure):
                    save_checksummed(self._cache, cache_key, check_results)
                yield cache_key, check_results


def _compute_payload_cache_key(payload: StoredPayload) -> str:
    generation = CHIPS[payload.target.chip].generation
    return compute_cache_key("verified", payload.config, payload.jax, payload.target.libtpu, generation)


def _interpret_compile_reply(reply: ReadReply | Failure, proxy_jaxlib: str) -> CheckResult:
    if isinstance(reply, PassesUnavailable):
        return CheckResult(NOT_RUN, f"jaxlib {proxy_jaxlib} has no Mosaic passes")
    if isinstance(reply, MalformedPayload):
        return CheckResult(FAILED, reply.message)
    return CheckResult(PASSED) if isinstance(reply, ReadSuccess) else CheckResult(FAILED, reply.message, reply.frame)


def _interpret_read_reply(reply: ReadReply | Failure, payload: StoredPayload) -> CheckResult:
    if isinstance(reply, ReadSuccess | PassesUnavailable):
        return CheckResult(PASSED)
    if isinstance(reply, MalformedPayload):
        return CheckResult(FAILED, reply.message)
    if isinstance(reply, Failure) or "Unsupported version" in reply.message:
        return CheckResult(FAILED, reply.message, reply.frame)
    toolchain = get_toolchain(payload.target)
    cause = f"jaxlib {toolchain.proxy_jaxlib} cannot read {reply.feature or 'the payload'}"
    # The jaxlib that stands in for the target's libtpu is older than that libtpu. If the JAX released with that libtpu
    # built the payload, the real libtpu may still be able to read it.
    if toolchain.is_newer_than_proxy and payload.jax in toolchain.jax:
        return CheckResult(UNDECIDED, f"{cause}, but libtpu {payload.target.libtpu} may be able to.\n{reply.message}")
    return CheckResult(FAILED, f"{cause}.\n{reply.message}", reply.frame)


def _check_config_keys(read_result: CheckResult, payload: StoredPayload) -> CheckResult:
    """Return `read_result`, downgraded to undecided if `backend_config` has keys that libtpu may not accept."""
    unsupported_keys = find_unsupported_keys(payload.config, get_toolchain(payload.target).libtpu)
    if read_result.status == FAILED or not unsupported_keys:
        return read_result
    keys = join_with_and(f"the key {key}" for key in unsupported_keys)
    detail = f"libtpu {payload.target.libtpu} is not known to read {keys}. {read_result.detail}"
    return CheckResult(UNDECIDED, detail.strip())
