"""Benchmarks of loading in torch_xla: the first call, `on_miss="build"`, and a remote registry."""

import functools
import shutil
import statistics
import subprocess
import sys
import tempfile

import workloads
from harness import BENCHMARKS_DIRECTORY, Harness, Usage
from internals import format_byte_size
from report import format_duration, print_comparison_header, print_header, print_row, print_speedup_row

_SERVER_LATENCY_MS = 30


def _measure_startup(harness: Harness, registry: str | None, kernel: str, size_indices: list[int]) -> Usage:
    result = harness.measure_in_torch_xla("startup", registry=registry, kernel=kernel, size_indices=size_indices)
    return Usage(**result)


def benchmark_startup(harness: Harness) -> None:
    """Compare the time and the memory of the import, the load and the first calls with torch_xla's first calls."""
    print_header("Import, load and first calls", "calls", "kernel", "pallas-aot", "torch_xla", "ratio", "memory added")
    cases = [("the first", kernel, harness.build_call_registry(), [1]) for kernel in harness.kernels]
    if "flash" in harness.kernels:
        _, signature_count = harness.counts.commands
        registry = harness.build_flash_registry(signature_count)
        cases.append((f"the first, of {signature_count:,} signatures", "flash", registry, [1]))
    if "ragged" in harness.kernels:
        buckets = range(harness.counts.token_buckets)
        manifest = harness.make_manifest({"ragged": workloads.CALL_FUNCTIONS["ragged"]}, buckets)
        registry = harness.build_registry("buckets", manifest)
        cases.append((f"{len(buckets)} token buckets", "ragged", registry, list(buckets)))
    for label, kernel, registry, size_indices in cases:
        usage, baseline = harness.measure_medians(
            functools.partial(_measure_startup, harness, registry, kernel, size_indices),
            functools.partial(_measure_startup, harness, None, kernel, size_indices),
        )
        print_row(
            label,
            kernel,
            format_duration(usage.seconds),
            format_duration(baseline.seconds),
            f"{baseline.seconds / usage.seconds:,.0f}x faster",
            f"{format_byte_size(int(usage.memory_bytes))} against {format_byte_size(int(baseline.memory_bytes))}",
        )


def benchmark_build_on_miss(harness: Harness) -> None:
    """Compare a call that builds its signature, once the builder is running, with torch_xla's trace of a new shape."""
    print_comparison_header("A later build on a miss, against torch_xla tracing that shape")
    functions = {kernel: workloads.CALL_FUNCTIONS[kernel] for kernel in harness.kernels}
    manifest_path = harness.write_manifest("misses", harness.make_manifest(functions, range(0)))
    cases = [(kernel, False) for kernel in harness.kernels]
    cases += [(kernel, True) for kernel in harness.select_kernels(*workloads.DIFFERENTIABLE_KERNELS)]
    for kernel, requires_grad in cases:
        shutil.rmtree(harness.directory / "cache" / "builds", ignore_errors=True)
        times = harness.measure_in_torch_xla(
            "build_on_miss", manifest_path=str(manifest_path), kernel=kernel, requires_grad=requires_grad
        )
        label = "forward and backward" if requires_grad else "a call"
        print_speedup_row(label, kernel, times["pallas_aot"], times["wrapper"])


def _measure_cold_preload(harness: Harness, url: str) -> dict[str, float]:
    """Return the median times of loading and preloading `url`, each time with an empty download cache."""
    samples = []
    for _ in range(harness.repeat_count):
        env = {"PALLAS_AOT_CACHE": tempfile.mkdtemp(dir=harness.directory)}
        samples.append(harness.measure_in_torch_xla("preload", env=env, url=url))
    return {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}


def benchmark_remote_preload(harness: Harness) -> None:
    """Measure `load` and `preload` from a loopback server that delays each response."""
    signature_count = harness.counts.preload
    title = f"A cold `preload` of {signature_count} signatures, from a server {_SERVER_LATENCY_MS} ms away"
    print_header(title, "kernel", "`load`", "`preload`", "round trips")
    script = BENCHMARKS_DIRECTORY / "latency_server.py"
    command = [sys.executable, str(script), str(harness.directory), str(_SERVER_LATENCY_MS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            server_url = server.stdout.readline().strip()
            for kernel in harness.select_kernels(*workloads.FAST_TRACING_KERNELS):
                manifest = harness.make_manifest({kernel: workloads.BUILD_FUNCTIONS[kernel]}, range(signature_count))
                harness.build_registry(f"remote-{kernel}", manifest)
                times = _measure_cold_preload(harness, f"{server_url}/remote-{kernel}")
                round_trips = f"{times['preload'] / times['round_trip']:.0f}"
                print_row(kernel, format_duration(times["load"]), format_duration(times["preload"]), round_trips)
        finally:
            server.kill()
