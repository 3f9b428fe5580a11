"""Benchmark pallas-aot against torch_tpu's custom kernel binding and its `jax_op`, and print Markdown tables.

torch_tpu runs on XLA's CPU plugin, through tests/cpu_plugin.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads
from harness import BENCHMARKS_DIRECTORY, run_measurement_script
from internals import find_module_path, install_jax_environment
from report import format_duration, print_environment, print_header, print_row

JAX_VERSION = "0.12.1"
LIBTPU_VERSION = "0.0.53"  # The libtpu version that was released with JAX `JAX_VERSION`.
# The kernel and the target of each table row. For v6e, the graph is built and never executed. For cpu, both pallas-aot
# and `jax_op` execute the kernel.
CASES = [("tiny", "v6e"), ("flash", "v6e"), ("tiny", "cpu")]


def build_registry(directory: Path, seed: int) -> str:
    """Install JAX, build the kernels of `CASES` in `directory`, and return the registry's path."""
    python, site_packages = install_jax_environment("jax-op", [f"jax=={JAX_VERSION}", f"jaxlib=={JAX_VERSION}"])
    os.environ |= {
        "PALLAS_AOT_CACHE": str(directory / "cache"),
        "JAX_SITE_PACKAGES": site_packages,
        "JAX_PLATFORMS": "cpu",
    }
    kernels = {kernel: (workloads.BUILD_FUNCTIONS[kernel], [workloads.make_call(kernel, seed)]) for kernel, _ in CASES}
    manifest = workloads.make_manifest(kernels, [])
    manifest["targets"] = ["cpu", {"torch_tpu": "0.3", "libtpu": LIBTPU_VERSION, "tpu": "v6e"}]
    (directory / "kernels.yaml").write_text(json.dumps(manifest))
    command = [sys.executable, "-m", "pallas_aot", "build", "--python", python]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"pallas-aot build exited with status {process.returncode}:\n{process.stderr}")
    return str(directory / "payloads")


def measure_case(registry: str, kernel: str, target: str, seed: int) -> dict[str, float]:
    """Measure one case in a new torch_tpu process."""
    module_path = find_module_path(registry, kernel, target, stablehlo=True)
    arguments = {"registry": registry, "kernel": kernel, "target": target, "seed": seed, "module_path": module_path}
    env = {"PYTHONPATH": str(BENCHMARKS_DIRECTORY.parent / "tests" / "cpu_plugin")}
    return run_measurement_script("torch_tpu_measurements.py", json.dumps(arguments), env=env)


def print_results(results: list[dict[str, float]]) -> None:
    """Print the call times and the startup times of `CASES`."""
    print_header("One call", "kernel", "target", "pallas-aot", "bare binding", "ratio", "`jax_op`", "ratio")
    for case, times in zip(CASES, results):
        seconds = times["pallas_aot"]
        print_row(
            *case,
            format_duration(seconds),
            format_duration(times["binding"]),
            f"{seconds / times['binding']:.2f}x its cost",
            format_duration(times["jax_op"]),
            f"{times['jax_op'] / seconds:.1f}x faster",
        )
    print_header("Import, load and the first result", "kernel", "target", "pallas-aot", "`jax_op`", "ratio")
    for case, times in zip(CASES, results):
        seconds = times["pallas_aot_startup"]
        baseline_seconds = times["jax_op_startup"]
        ratio = f"{baseline_seconds / seconds:.0f}x sooner"
        print_row(*case, format_duration(seconds), format_duration(baseline_seconds), ratio)


def main() -> None:
    """Measure each of `CASES` `--repeats` times, and print the minimum of each measured time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed that selects the shapes")
    parser.add_argument("--repeats", type=int, default=3, help="the number of processes for each case")
    options = parser.parse_args()
    print_environment(options.seed)
    with tempfile.TemporaryDirectory() as directory:
        registry = build_registry(Path(directory), options.seed)
        rounds = [[measure_case(registry, *case, options.seed) for case in CASES] for _ in range(options.repeats)]
    print_results([{name: min(sample[name] for sample in samples) for name in samples[0]} for samples in zip(*rounds)])


if __name__ == "__main__":
    main()
