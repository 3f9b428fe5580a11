"""Benchmarks of repeated calls of a loaded kernel in torch_xla."""

import workloads
from harness import Harness
from internals import find_module_path, format_byte_size
from report import format_duration, print_comparison_header, print_cost_row, print_header, print_row, print_speedup_row

# The dtype and the block size of each signature that the cpu target runs.
_CPU_CONFIGS = [("bfloat16", 128), ("bfloat16", 512), ("float32", 128), ("float32", 512)]


def benchmark_calls(harness: Harness) -> None:
    """Compare the host time of one call with torch_xla's binding and its kernel wrappers."""
    print_comparison_header("One call")
    registry = harness.build_call_registry()
    for kernel in harness.kernels:
        hlo_path = find_module_path(registry, kernel, "v6e")
        times = harness.measure_in_torch_xla("call", registry=registry, kernel=kernel, hlo_path=hlo_path)
        seconds = times["pallas_aot"]
        print_cost_row("the bare binding", kernel, seconds, times["binding"])
        if "repeated_tensor" in times:
            print_cost_row("our call with distinct tensors", f"{kernel}(q, q, q)", times["repeated_tensor"], seconds)
        if "trace_pallas" in times:
            print_speedup_row("cached `trace_pallas`", kernel, seconds, times["trace_pallas"])
        print_speedup_row("torch_xla's wrapper", kernel, seconds, times["wrapper"])
    for kernel in harness.select_kernels(*workloads.DIFFERENTIABLE_KERNELS):
        times = harness.measure_in_torch_xla("gradient_call", registry=registry, kernel=kernel)
        print_speedup_row("its wrapper, recording a gradient", kernel, times["pallas_aot"], times["wrapper"])
    times = harness.measure_in_torch_xla("sharded_call", env={"CPU_NUM_DEVICES": "4"}, registry=registry)
    print_speedup_row("its wrapper, sharded", "flash", times["pallas_aot"], times["wrapper"])


def benchmark_adapters(harness: Harness) -> None:
    """Compare a call through `Kernel.padded` or `pallas_aot.attention` with a direct call."""
    print_comparison_header("One call through `padded` and `attention`, in CPU time")
    kernels = {
        "flash": (workloads.CALL_FUNCTIONS["flash"], [workloads.make_call("flash", harness.seed)]),
        "masked": ("pallas_aot.stock:masked_attention", [workloads.make_masked_attention_call(harness.seed)]),
    }
    registry = harness.build_registry("adapters", workloads.make_manifest(kernels, ["v6e"]))
    times = harness.measure_in_torch_xla("adapters", registry=registry)
    for length, label in ("exact", "nothing to pad"), ("shorter", "three tensors to pad"):
        for adapter in "padded", "attention":
            seconds = times[f"{adapter}_{length}"]
            print_cost_row("a plain call of flash", f"`{adapter}`, {label}", seconds, times["direct"])


def benchmark_model_tracing(harness: Harness) -> None:
    """Compare the time to trace a model to HLO, and the size of that HLO, with torch_xla's wrappers."""
    title = f"Tracing {workloads.MODEL_LAYER_COUNT} layers through to HLO"
    print_header(title, "kernel", "pallas-aot", "torch_xla", "ratio", "graph size")
    for kernel in harness.kernels:
        result = harness.measure_in_torch_xla("model_tracing", registry=harness.build_call_registry(), kernel=kernel)
        times = result["seconds"]
        sizes = result["hlo_bytes"]
        print_row(
            kernel,
            format_duration(times["pallas_aot"]),
            format_duration(times["wrapper"]),
            f"{times['wrapper'] / times['pallas_aot']:.1f}x faster",
            f"{format_byte_size(sizes['pallas_aot'])} against {format_byte_size(sizes['wrapper'])}",
        )


def benchmark_cpu_target(harness: Harness) -> None:
    """Compare the run time of the cpu target with that of Pallas's HLO interpreter."""
    print_comparison_header("Running the cpu target, against Pallas's HLO interpreter")
    kernels = {}
    for kernel, stock_name in workloads.CPU_STOCK_NAMES.items():
        calls = [workloads.make_cpu_call(kernel, harness.seed, dtype, block_size) for dtype, block_size in _CPU_CONFIGS]
        kernels[kernel] = f"pallas_aot.stock:{stock_name}", calls
    registry = harness.build_registry("cpu", workloads.make_manifest(kernels, [], gradients=False))
    for kernel in kernels:
        results = harness.measure_in_torch_xla("cpu_target", registry=registry, kernel=kernel, configs=_CPU_CONFIGS)
        for (dtype, block_size), times in zip(_CPU_CONFIGS, results):
            print_speedup_row(f"{dtype}, blocks of {block_size}", kernel, times["pallas_aot"], times["interpreter"])
