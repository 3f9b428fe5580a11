"""Benchmark pallas-aot against torch_xla and plain JAX, and print the results as Markdown tables."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import build_benchmarks
import call_benchmarks
import load_benchmarks
import verify_benchmarks
import workloads
from harness import FULL_COUNTS, SMOKE_COUNTS, Harness
from report import print_environment

BENCHMARK_GROUPS: dict[str, Callable[[Harness], None]] = {
    "calls": call_benchmarks.benchmark_calls,
    "adapters": call_benchmarks.benchmark_adapters,
    "start": load_benchmarks.benchmark_startup,
    "misses": load_benchmarks.benchmark_build_on_miss,
    "remote": load_benchmarks.benchmark_remote_preload,
    "model": call_benchmarks.benchmark_model_tracing,
    "cpu": call_benchmarks.benchmark_cpu_target,
    "builds": build_benchmarks.benchmark_builds,
    "builders": build_benchmarks.benchmark_newer_builder,
    "commands": build_benchmarks.benchmark_commands,
    "interpreter": verify_benchmarks.benchmark_interpreter,
    "dmas": verify_benchmarks.benchmark_unrolled_dmas,
}
KERNELS = list(dict.fromkeys([*workloads.CALL_FUNCTIONS, *workloads.VERIFY_KERNELS]))


def main() -> None:
    """Run the selected groups in a temporary directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=BENCHMARK_GROUPS, help="run only this group (repeatable)")
    parser.add_argument("--kernel", action="append", choices=KERNELS, help="measure only this kernel (repeatable)")
    parser.add_argument("--seed", type=int, default=0, help="the seed that selects the shapes")
    parser.add_argument("--repeats", type=int, default=3, help="the number of runs of a per-process measurement")
    parser.add_argument("--smoke", action="store_true", help="use few signatures, to check that the benchmarks run")
    parser.add_argument(
        "--interpreter-timeout", type=int, default=600, help="the seconds after which JAX's interpreter is stopped"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        harness = Harness(
            directory=Path(directory),
            seed=options.seed,
            repeat_count=options.repeats,
            kernels=options.kernel or KERNELS,
            counts=SMOKE_COUNTS if options.smoke else FULL_COUNTS,
            interpreter_timeout=options.interpreter_timeout,
        )
        print_environment(options.seed)
        for group in options.part or BENCHMARK_GROUPS:
            BENCHMARK_GROUPS[group](harness)


if __name__ == "__main__":
    main()
