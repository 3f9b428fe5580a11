"""The harness of `run.py`: it builds registries, starts the measured processes and takes medians."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import workloads
from internals import install_jax_environment

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
_ERROR_TAIL_LENGTH = 3000  # The number of characters of a failed process's output that its error includes.


class SignatureCounts(NamedTuple):
    """The numbers of signatures and of DMAs with which the benchmarks run."""

    token_buckets: int
    preload: int
    # Two registry sizes for the build benchmark. Only `FAST_TRACING_KERNELS` are built with the second.
    builds: tuple[int, int]
    builders: tuple[int, int]
    # Two registry sizes for the CLI benchmark. The startup benchmark also uses the second for its large registry.
    commands: tuple[int, int]
    # Two numbers of DMAs in one kernel, for the `verify --run` benchmark.
    unrolled_dmas: tuple[int, int]


FULL_COUNTS = SignatureCounts(
    token_buckets=10, preload=200, builds=(32, 256), builders=(2, 20), commands=(300, 3000), unrolled_dmas=(256, 1024)
)
SMOKE_COUNTS = SignatureCounts(
    token_buckets=2, preload=2, builds=(1, 2), builders=(1, 2), commands=(2, 20), unrolled_dmas=(4, 16)
)


class Usage(NamedTuple):
    """The wall time and the memory of one measured run."""

    seconds: float
    memory_bytes: float


class ProcessError(RuntimeError):
    """A measured process exited with an unexpected `status`, after using `cpu_seconds` of CPU time."""

    def __init__(self, message: str, status: int, usage: Usage, cpu_seconds: float) -> None:
        super().__init__(message)
        self.status = status
        self.usage = usage
        self.cpu_seconds = cpu_seconds


def run_measurement_script(script: str, *arguments: str, env: Mapping[str, str] | None = None) -> Any:
    """Run `script` of this directory in a new process, and return the JSON value on its last line of output."""
    command = [sys.executable, str(BENCHMARKS_DIRECTORY / script), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})})
    if process.returncode:
        raise RuntimeError(f"{script} exited with status {process.returncode}:\n{process.stderr[-_ERROR_TAIL_LENGTH:]}")
    return json.loads(process.stdout.splitlines()[-1])


class Harness:
    """The options, the working directory and the registries that the benchmark groups of one run share.

    The constructor installs JAX for the builds and the baselines, and sets the environment of all child processes.
    """

    def __init__(
        self,
        directory: Path,
        seed: int,
        repeat_count: int,
        kernels: Sequence[str],
        counts: SignatureCounts,
        interpreter_timeout: int,
    ) -> None:
        self.directory = directory
        self.seed = seed
        self.repeat_count = repeat_count
        self.kernels = [kernel for kernel in kernels if kernel in workloads.CALL_FUNCTIONS]
        self.verify_kernels = [kernel for kernel in kernels if kernel in workloads.VERIFY_KERNELS]
        self.counts = counts
        self.interpreter_timeout = interpreter_timeout
        # The time and the memory of each registry's first build, keyed by the registry's path.
        self.cold_build_usage: dict[str, Usage] = {}
        self.jax_python, site_packages = install_jax_environment("peers", ["jax==0.7.1", "jaxlib==0.7.1", "flax"])
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {
            "PJRT_DEVICE": "CPU",
            "TPU_SKIP_MDS_QUERY": "1",
            "JAX_SITE_PACKAGES": site_packages,
            "PALLAS_AOT_PYTHON": self.jax_python,
            "PALLAS_AOT_CACHE": str(directory / "cache"),
        }

    def select_kernels(self, *supported_kernels: str) -> list[str]:
        """Return the kernels of this run that are among `supported_kernels`."""
        return [kernel for kernel in self.kernels if kernel in supported_kernels]

    def time_process(
        self,
        *command: object,
        expected_status: int = 0,
        env: Mapping[str, str] | None = None,
        stdout_path: Path | None = None,
    ) -> Usage:
        """Run `command`, and return its wall time and the peak memory of its largest process.

        The standard output goes to `stdout_path` if that is set, and otherwise only into the message of an error.
        """
        arguments = [str(argument) for argument in command]
        process_env = {**os.environ, **(env or {})}
        with tempfile.TemporaryFile() as log, stdout_path.open("wb") if stdout_path else nullcontext(log) as stdout:
            start_time = time.perf_counter()
            process = subprocess.Popen(arguments, stdout=stdout, stderr=log, cwd=self.directory, env=process_env)
            _, wait_status, resource_usage = os.wait4(process.pid, 0)
            usage = Usage(time.perf_counter() - start_time, resource_usage.ru_maxrss * 1024)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
            if process.returncode != expected_status:
                log.seek(0)
                raise ProcessError(
                    f"{' '.join(arguments)} exited with status {process.returncode}. Expected {expected_status}.\n"
                    f"{log.read().decode()[-_ERROR_TAIL_LENGTH:]}",
                    process.returncode,
                    usage,
                    resource_usage.ru_utime + resource_usage.ru_stime,
                )
        return usage

    def time_cli(self, *arguments: object, **options: Any) -> Usage:
        """Run a pallas-aot command with the `options` of `time_process`, and return its wall time and peak memory."""
        return self.time_process(sys.executable, "-m", "pallas_aot", *arguments, **options)

    def measure_medians(self, *measurements: Callable[[], Usage]) -> list[Usage]:
        """Run `measurements` in turn, `repeat_count` times, and return the median time and memory of each."""
        rounds = [[measure() for measure in measurements] for _ in range(self.repeat_count)]
        return [Usage(*map(statistics.median, zip(*samples))) for samples in zip(*rounds)]

    def measure_in_torch_xla(self, name: str, *, env: Mapping[str, str] | None = None, **arguments: object) -> Any:
        """Run the measurement `name` of `torch_xla_measurements.py` in a new process, and return its result."""
        encoded_arguments = json.dumps(arguments | {"seed": self.seed})
        process_env = {"CPU_NUM_DEVICES": "1", **(env or {})}
        return run_measurement_script("torch_xla_measurements.py", name, encoded_arguments, env=process_env)

    def write_manifest(self, name: str, manifest: Mapping[str, object]) -> Path:
        """Write `manifest` to `<name>.yaml`, with the registry `name`, and return its path."""
        path = self.directory / f"{name}.yaml"
        # `env` is part of the cache key, so that no manifest reuses the traces of another.
        path.write_text(json.dumps({"registry": name, "env": {"REGISTRY": name}, **manifest}, indent=1))
        return path

    def make_manifest(
        self, functions: Mapping[str, str], size_indices: range, chips: Sequence[str] = ("v6e",)
    ) -> dict[str, Any]:
        """Return a manifest in which each kernel of `functions` has one signature for each of `size_indices`."""
        kernels = {
            kernel: (function, [workloads.make_call(kernel, self.seed, index) for index in size_indices])
            for kernel, function in functions.items()
        }
        return workloads.make_manifest(kernels, chips)

    def build_registry(self, name: str, manifest: Mapping[str, object]) -> str:
        """Build `manifest` into the registry `name`, unless this run already has, and return the registry's path."""
        registry = str(self.directory / name)
        if registry not in self.cold_build_usage:
            self.cold_build_usage[registry] = self.time_cli("build", self.write_manifest(name, manifest))
        return registry

    def build_call_registry(self) -> str:
        """Return the path of a registry with one signature of each kernel that the call benchmarks use."""
        return self.build_registry("calls", self.make_manifest(workloads.CALL_FUNCTIONS, range(1, 2)))

    def build_flash_registry(self, signature_count: int) -> str:
        """Return the path of a registry with `signature_count` signatures of JAX's flash attention."""
        manifest = self.make_manifest({"flash": workloads.BUILD_FUNCTIONS["flash"]}, range(signature_count))
        return self.build_registry(f"flash-{signature_count}", manifest)
