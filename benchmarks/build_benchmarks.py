"""Benchmarks of `pallas-aot build` and the other commands."""

import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import workloads
from harness import BENCHMARKS_DIRECTORY, Harness, Usage
from internals import format_byte_size
from report import format_duration, print_comparison_header, print_header, print_row, print_speedup_row

_NEWER_JAX = "0.12.1"
_NEWER_JAX_LIBTPU = "0.0.53"


def _compare_build_with_export(harness: Harness, kernel: str, signature_count: int) -> None:
    functions = {kernel: workloads.BUILD_FUNCTIONS[kernel]}
    manifest = harness.make_manifest(functions, range(signature_count), ["v5e", "v6e"])
    manifest_path = harness.write_manifest("timed", manifest)
    cache_directory = harness.directory / "timed-cache"

    def time_build() -> Usage:
        return harness.time_cli("build", manifest_path, env={"PALLAS_AOT_CACHE": str(cache_directory)})

    def time_cold_build() -> Usage:
        for directory in cache_directory, harness.directory / "timed":
            shutil.rmtree(directory, ignore_errors=True)
        return time_build()

    def time_export_loop() -> Usage:
        arguments = kernel, harness.seed, signature_count, harness.directory
        return harness.time_process(harness.jax_python, BENCHMARKS_DIRECTORY / "export_loop.py", *arguments)

    cold, unchanged, baseline = harness.measure_medians(time_cold_build, time_build, time_export_loop)
    print_speedup_row(f"cold, {signature_count} signatures", kernel, cold.seconds, baseline.seconds)
    print_speedup_row(f"unchanged, {signature_count} signatures", kernel, unchanged.seconds, baseline.seconds)


def benchmark_builds(harness: Harness) -> None:
    """Compare a cold build and an unchanged build with a serial `jax.export` loop."""
    print_comparison_header("Building for two generations, against a `jax.export` loop")
    small_count, large_count = harness.counts.builds
    for kernel in harness.kernels:
        _compare_build_with_export(harness, kernel, small_count)
    for kernel in harness.select_kernels(*workloads.FAST_TRACING_KERNELS):
        _compare_build_with_export(harness, kernel, large_count)


def _write_builder_manifest(harness: Harness, name: str, signature_count: int, overrides: Mapping[str, object]) -> Path:
    """Write a flash attention manifest whose `builder` is `_NEWER_JAX`. Its signatures differ only in `sm_scale`."""
    call = workloads.make_cpu_call("flash", harness.seed, "bfloat16", 512)
    calls = [call._replace(static=call.static | {"sm_scale": 1 / (index + 1)}) for index in range(signature_count)]
    manifest = workloads.make_manifest({"flash": (workloads.CALL_FUNCTIONS["flash"], calls)}, ["v6e"], gradients=False)
    manifest |= {"builder": f"jax=={_NEWER_JAX}", **overrides}
    return harness.write_manifest(f"{name}-{signature_count}", manifest)


def benchmark_newer_builder(harness: Harness) -> None:
    """Measure `build` and `verify --run`, once each, with a `builder` that is newer than torch_xla's JAX."""
    counts = harness.counts.builders
    print_header("A later JAX, and `verify --run`, for flash", "command", *(f"{count} signatures" for count in counts))
    install_manifest = _write_builder_manifest(harness, "install", 1, {})
    install_time = format_duration(harness.time_cli("build", install_manifest).seconds)
    print_row(f"the first `build`, of one signature, which installs jax {_NEWER_JAX}", install_time, "")
    # The first `verify` installs the jaxlib that parses the payloads, so run it before the timed runs.
    harness.time_cli("verify", install_manifest)
    native_targets = {"targets": {"libtpu": _NEWER_JAX_LIBTPU, "tpu": "v6e"}}
    native_manifests = [_write_builder_manifest(harness, "native", count, native_targets) for count in counts]
    downgrade_manifests = [_write_builder_manifest(harness, "downgrade", count, {}) for count in counts]
    steps = [
        ("`build` for its own libtpu", ["build"], native_manifests),
        ("`build` for libtpu 0.0.21, with the downgrade", ["build"], downgrade_manifests),
        ("the same, unchanged", ["build"], downgrade_manifests),
        ("`verify --run`", ["verify", "--run"], downgrade_manifests),
        ("the same, unchanged", ["verify", "--run"], downgrade_manifests),
    ]
    for label, arguments, manifest_paths in steps:
        print_row(label, *(format_duration(harness.time_cli(*arguments, path).seconds) for path in manifest_paths))


def _format_usage(usage: Usage) -> str:
    return f"{format_duration(usage.seconds)}, {format_byte_size(int(usage.memory_bytes))}"


def benchmark_commands(harness: Harness) -> None:
    """Measure how the time and the memory of each command grow with the number of signatures."""
    small_count, large_count = harness.counts.commands
    count_columns = f"{small_count:,} signatures", f"{large_count:,} signatures"
    print_header("Commands, at ten times the input", "command", *count_columns, "time", "memory")
    # `diff` compares with a registry that has half of the small registry's signatures, and as many others.
    overlapping_indices = range(small_count // 2, small_count // 2 + small_count)
    diff_manifest = harness.make_manifest({"flash": workloads.BUILD_FUNCTIONS["flash"]}, overlapping_indices)
    diff_registry = harness.build_registry("diff", diff_manifest)
    # The first `verify` installs the jaxlib that parses the payloads, so run it before the timed runs.
    harness.time_cli("verify", f"{diff_registry}.yaml")

    def time_after_removing(directory: str, *arguments: str) -> Usage:
        shutil.rmtree(harness.directory / directory, ignore_errors=True)
        return harness.time_cli(*arguments)

    commands: dict[str, Callable[[str], Usage]] = {
        "--help": lambda registry: harness.time_cli("--help"),
        "list": lambda registry: harness.time_cli("list", registry),
        # `doctor` fails, because the registry has no target for a CPU host.
        "doctor": lambda registry: harness.time_cli("doctor", registry, expected_status=1),
        "diff": lambda registry: harness.time_cli("diff", diff_registry, registry),
        "copy": lambda registry: time_after_removing("copied", "copy", registry, "copied"),
        "gc": lambda registry: harness.time_cli("gc", registry),
        "verify": lambda registry: time_after_removing("cache/verified", "verify", f"{registry}.yaml"),
        "verify (cached)": lambda registry: harness.time_cli("verify", f"{registry}.yaml"),
        "build (cold, one run)": lambda registry: harness.cold_build_usage[registry],
        "build (unchanged)": lambda registry: harness.time_cli("build", f"{registry}.yaml"),
    }
    registries = [harness.build_flash_registry(count) for count in (small_count, large_count)]
    for name, time_command in commands.items():
        small, large = harness.measure_medians(*(functools.partial(time_command, registry) for registry in registries))
        print_row(
            f"`{name}`",
            _format_usage(small),
            _format_usage(large),
            f"{large.seconds / small.seconds:.1f}x",
            f"{large.memory_bytes / small.memory_bytes:.1f}x",
        )
