"""The measurements that `run.py` runs inside a torch_xla process.

Usage: torch_xla_measurements.py NAME ARGUMENTS_JSON

NAME is a key of `MEASUREMENTS`, and the last line of output is its result as JSON. Times are in seconds. TPU graphs are
built and never executed. pallas-aot and JAX are imported inside functions, because their import time is part of the
startup measurement.
"""

import functools
import json
import os
import statistics
import sys
import time
import timeit
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import workloads
from torch_xla.experimental import custom_kernel

sys.path.append(os.environ["JAX_SITE_PACKAGES"])  # torch_xla's wrappers need JAX.

Kernel = Callable[..., torch.Tensor]
Times = dict[str, float]

WRAPPER_NAMES = {"flash": "flash_attention", "gmm": "gmm", "ragged": "ragged_paged_attention"}
ROUND_COUNT = 11
ROUND_SECONDS = 0.03  # The approximate duration for which one timing round repeats each call.
CALIBRATION_CALL_COUNT = 3
MISS_COUNT = 20
# With `on_miss="build"`, the first calls also start the builder process, so their times are discarded.
WARMUP_MISS_COUNT = 2


def patch_jax_for_tpu() -> None:
    """Import JAX and make it lower for a v6e, so that torch_xla's wrappers build TPU graphs on a CPU host."""
    import jax
    from jax._src import stages

    stages.Traced.lower = functools.partialmethod(stages.Traced.lower, lowering_platforms=("tpu",))
    jax.devices = lambda: [types.SimpleNamespace(device_kind="TPU v6 lite")]


def make_inputs(
    kernel: str, seed: int, size_index: int = 1, requires_grad: bool = False
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """Return the uninitialized device tensors and the static arguments of a call of `kernel`."""
    specs, static = workloads.make_call(kernel, seed, size_index)
    tensors = [torch.empty(shape, dtype=getattr(torch, dtype)).to("xla") for dtype, shape in specs.values()]
    return [tensor.requires_grad_(requires_grad and tensor.is_floating_point()) for tensor in tensors], static


def load_registry(registry: str) -> Any:
    """Import pallas-aot, and load the v6e kernels of `registry`."""
    import pallas_aot

    return pallas_aot.load(registry, target="v6e")


def get_torch_xla_wrapper(kernel: str) -> Kernel:
    """Return torch_xla's function for `kernel`, which traces with JAX."""
    if kernel != "tiny":
        return getattr(custom_kernel, WRAPPER_NAMES[kernel])
    from tiny_kernel import tiny

    wrapper = custom_kernel.make_kernel_from_pallas(tiny, lambda q, *_: [(q.shape, q.dtype)])
    return functools.partial(wrapper, static_argnames=["causal"])


def measure_medians(calls: Mapping[str, Callable[[], object]], clock: Callable[[], float] = time.perf_counter) -> Times:
    """Return the median time of each call. The calls alternate, so that machine load affects all alike."""
    call_counts = {}
    for name, call in calls.items():
        call()
        call_seconds = timeit.timeit(call, number=CALIBRATION_CALL_COUNT) / CALIBRATION_CALL_COUNT
        call_counts[name] = max(1, int(ROUND_SECONDS / call_seconds))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUND_COUNT):
        for name, call_count in call_counts.items():
            samples[name].append(timeit.timeit(calls[name], timer=clock, number=call_count) / call_count)
    return {name: statistics.median(times) for name, times in samples.items()}


def compile_call(function: Kernel, arguments: list[Any], static: Mapping[str, Any]) -> Callable[[], object]:
    """Return a lambda that passes each argument explicitly, so that the timing includes no `*` or `**` unpacking."""
    variables = {f"argument_{index}": argument for index, argument in enumerate(arguments)}
    expressions = [*variables, *(f"{name}={value!r}" for name, value in static.items())]
    return eval(f"lambda: function({', '.join(expressions)})", variables | {"function": function})


def make_trace_pallas_call(kernel: str, tensors: list[torch.Tensor], static: dict[str, Any]) -> Callable[[], object]:
    """Return torch_xla's fastest way to call "tiny" or "flash": a cached `trace_pallas` and a custom call."""
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
    from tiny_kernel import tiny

    function = {"tiny": tiny, "flash": flash_attention}[kernel]
    q = tensors[0]

    def call_payload() -> object:
        payload, arguments = custom_kernel.trace_pallas(
            function, *tensors, static_argnames=["causal"], use_cache=True, **static
        )
        return torch_xla._XLAC._xla_tpu_custom_call(arguments, payload, [q.shape], [q.dtype])

    return call_payload


def measure_call(registry: str, kernel: str, seed: int, hlo_path: str) -> Times:
    """Time an eager call, a call of the same HLO module through the bare binding, and torch_xla's alternatives."""
    patch_jax_for_tpu()
    tensors, static = make_inputs(kernel, seed)
    binding = torch_xla._XLAC._xla_user_computation
    computation = torch_xla._XLAC._xla_op_computation_from_module_proto("bare", Path(hlo_path).read_bytes())
    calls = {
        "pallas_aot": compile_call(load_registry(registry)[kernel], tensors, static),
        "binding": lambda: binding("bench::bare", tensors, computation),
        "wrapper": compile_call(get_torch_xla_wrapper(kernel), tensors, static),
    }
    if kernel == "flash":
        calls["repeated_tensor"] = compile_call(load_registry(registry)[kernel], [tensors[0]] * len(tensors), static)
    # torch_xla's `trace_pallas` keeps only the Mosaic payload. Kernels other than "tiny" and "flash" also need the XLA
    # operations around it.
    if kernel in ("tiny", "flash"):
        calls["trace_pallas"] = make_trace_pallas_call(kernel, tensors, static)
    return measure_medians(calls)


def measure_gradient_call(registry: str, kernel: str, seed: int) -> Times:
    """Time a forward call whose inputs require a gradient."""
    patch_jax_for_tpu()
    tensors, static = make_inputs(kernel, seed, requires_grad=True)
    if kernel == "gmm":
        wrapper_call = compile_call(custom_kernel.GMM.apply, [*tensors, static["tiling"]], {})
    else:
        wrapper_call = compile_call(get_torch_xla_wrapper(kernel), tensors, static)
    loaded_call = compile_call(load_registry(registry)[kernel], tensors, static)
    return measure_medians({"pallas_aot": loaded_call, "wrapper": wrapper_call})


def measure_sharded_call(registry: str, seed: int) -> Times:
    """Time a call of flash attention whose batch and heads are sharded over a 2 x 2 mesh."""
    patch_jax_for_tpu()
    torch_xla.runtime.use_spmd()
    mesh = xs.Mesh(np.arange(4), (2, 2), ("x", "y"))
    partition_spec = ("x", "y", None, None)
    shards, static = make_inputs("flash", seed)
    batch_size, head_count, length, head_size = shards[0].shape
    global_shape = 2 * batch_size, 2 * head_count, length, head_size
    tensors = [torch.empty(global_shape, dtype=shard.dtype).to("xla") for shard in shards]
    functions = {
        "pallas_aot": load_registry(registry)["flash"].sharded(mesh, [partition_spec] * 3, partition_spec),
        "wrapper": functools.partial(custom_kernel.flash_attention, partition_spec=partition_spec, mesh=mesh),
    }
    return measure_medians({name: compile_call(function, tensors, static) for name, function in functions.items()})


def measure_adapters(registry: str, seed: int) -> Times:
    """Time `Kernel.padded` and `pallas_aot.attention` in thread CPU time.

    Each is called with the sequence length that was built, and with one token fewer, which needs padding.
    """
    import pallas_aot

    kernels = load_registry(registry)
    tensors, static = make_inputs("flash", seed)
    query_axes = ("batch", None, "queries", None)
    key_axes = ("batch", None, "keys", None)
    padded = kernels["flash"].padded([query_axes, key_axes, key_axes], query_axes)
    attention = pallas_aot.attention(kernels)
    shorter_tensors = [tensor[:, :, 1:].cpu().to("xla") for tensor in tensors]
    calls = {"direct": compile_call(kernels["flash"], tensors, static)}
    for length, inputs in ("exact", tensors), ("shorter", shorter_tensors):
        calls[f"padded_{length}"] = compile_call(padded, inputs, static)
        calls[f"attention_{length}"] = compile_call(attention, inputs, {"is_causal": True})
    return measure_medians(calls, time.thread_time)


def get_resident_bytes() -> int:
    """Return the resident set size of this process."""
    _, resident_pages, *_ = Path("/proc/self/statm").read_text().split()
    return int(resident_pages) * os.sysconf("SC_PAGE_SIZE")


def measure_startup(registry: str | None, kernel: str, seed: int, size_indices: list[int]) -> dict[str, float]:
    """Return the time and the memory that the imports and one call of each size add to a torch_xla process.

    If `registry` is None, the calls use torch_xla's wrapper.
    """
    inputs = [make_inputs(kernel, seed, size_index) for size_index in size_indices]
    # Finish copying the inputs to the device now, or the copy would free host memory during the measurement.
    torch_xla.sync(wait=True)
    time.sleep(0.5)
    start_bytes = get_resident_bytes()
    start_time = time.perf_counter()
    if registry is None:
        patch_jax_for_tpu()
        function = get_torch_xla_wrapper(kernel)
    else:
        function = load_registry(registry)[kernel]
    outputs = [function(*tensors, **static) for tensors, static in inputs]
    usage = {"seconds": time.perf_counter() - start_time, "memory_bytes": get_resident_bytes() - start_bytes}
    assert "tpu_custom_call" in torch_xla._XLAC._get_xla_tensors_hlo(outputs)
    return usage


def list_miss_size_indices(kernel: str, seed: int) -> list[int]:
    """Return `MISS_COUNT` size indices that torch_xla's wrapper of `kernel` supports."""
    if kernel != "flash":
        return list(range(MISS_COUNT))
    # torch_xla's backward pass of flash attention requires a length that is a multiple of 1024.
    lengths = [workloads.make_call(kernel, seed, index).tensors["q"].shape[2] for index in range(2 * MISS_COUNT)]
    return [index for index, length in enumerate(lengths) if length % 1024 == 0]


def call_differentiable_gmm(*tensors: torch.Tensor, tiling: tuple[int, int, int]) -> torch.Tensor:
    """Call torch_xla's `GMM`, since its function `gmm` has no backward pass."""
    return custom_kernel.GMM.apply(*tensors, tiling)


def measure_build_on_miss(manifest_path: str, kernel: str, seed: int, requires_grad: bool) -> Times:
    """Time the first call with a new shape, including its backward pass if `requires_grad` is set."""
    import pallas_aot

    patch_jax_for_tpu()
    kernels = pallas_aot.load(f"{manifest_path}.missing", target="v6e", on_miss="build", manifest=manifest_path)
    wrapper = call_differentiable_gmm if kernel == "gmm" and requires_grad else get_torch_xla_wrapper(kernel)
    functions = {"pallas_aot": kernels[kernel], "wrapper": wrapper}
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for size_index in list_miss_size_indices(kernel, seed):
        for name, function in functions.items():
            tensors, static = make_inputs(kernel, seed, size_index, requires_grad)
            # The builder process writes its cache after it responds. Wait, so that this does not slow the timed call.
            time.sleep(0.05)
            start_time = time.perf_counter()
            output = function(*tensors, **static)
            if requires_grad:
                output.sum().backward()
            samples[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(times[WARMUP_MISS_COUNT:]) for name, times in samples.items()}


def measure_preload(url: str, seed: int) -> Times:
    """Time one round trip to the registry at `url`, its `load` and its `preload`. `seed` is unused."""
    import urllib.request

    round_trip = min(timeit.repeat(lambda: urllib.request.urlopen(f"{url}/CURRENT").read(), number=1, repeat=5))
    start_time = time.perf_counter()
    kernels = load_registry(url)
    load_end_time = time.perf_counter()
    kernels.preload()
    preload_seconds = time.perf_counter() - load_end_time
    return {"round_trip": round_trip, "load": load_end_time - start_time, "preload": preload_seconds}


def measure_model_tracing(registry: str, kernel: str, seed: int) -> dict[str, Mapping[str, float]]:
    """Return the time to trace a model to HLO, and the HLO size. A layer is a kernel, a projection and a residual."""
    patch_jax_for_tpu()
    (x, *other_inputs), static = make_inputs(kernel, seed)
    output_width = other_inputs[0].shape[-1] if kernel == "gmm" else x.shape[-1]
    weights = [
        torch.empty(output_width, x.shape[-1], dtype=x.dtype).to("xla") for _ in range(workloads.MODEL_LAYER_COUNT)
    ]

    def trace_model(function: Kernel) -> bytes:
        hidden = x
        for weight in weights:
            hidden = hidden + function(hidden, *other_inputs, **static) @ weight
        return torch_xla._XLAC._get_xla_tensors_hlo_proto([hidden])

    calls = {
        "pallas_aot": functools.partial(trace_model, load_registry(registry)[kernel]),
        "wrapper": functools.partial(trace_model, get_torch_xla_wrapper(kernel)),
    }
    return {"seconds": measure_medians(calls), "hlo_bytes": {name: len(call()) for name, call in calls.items()}}


def make_index_arrays(
    kernel: str, specs: Mapping[str, workloads.TensorSpec], generator: np.random.Generator
) -> list[np.ndarray]:
    """Return valid random values for the int32 inputs of `kernel`."""
    if kernel == "gmm":
        row_count, _ = specs["lhs"].shape
        (group_count,) = specs["group_sizes"].shape
        return [generator.multinomial(row_count, generator.dirichlet([2] * group_count)).astype(np.int32)]
    if kernel == "paged":
        batch_size, pages_per_sequence = specs["page_indices"].shape
        lengths = generator.integers(1, workloads.PAGE_SIZE * pages_per_sequence, batch_size)
        page_indices = generator.permutation(batch_size * pages_per_sequence).reshape(batch_size, pages_per_sequence)
        return [lengths.astype(np.int32), page_indices.astype(np.int32)]
    return []


def measure_cpu_config(registry: str, kernel: str, seed: int, dtype: str, block_size: int) -> Times:
    """Time the cpu target and Pallas's HLO interpreter on torch_xla's CPU device, and check that they agree."""
    import jax
    from jax.experimental.pallas import tpu as pltpu

    import pallas_aot
    import pallas_aot.stock

    specs, static = workloads.make_cpu_call(kernel, seed, dtype, block_size)
    generator = np.random.default_rng(seed)
    floats = [generator.standard_normal(spec.shape, np.float32) / 4 for spec in specs.values() if spec.dtype == dtype]
    index_arrays = make_index_arrays(kernel, specs, generator)
    tensors = [torch.from_numpy(array).to(getattr(torch, dtype)).to("xla") for array in floats]
    tensors += [torch.from_numpy(array).to("xla") for array in index_arrays]
    jax_inputs = [jax.numpy.asarray(array, dtype) for array in floats] + index_arrays

    stock_kernel = getattr(pallas_aot.stock, workloads.CPU_STOCK_NAMES[kernel])
    with pltpu.force_tpu_interpret_mode(True):
        lowered = jax.jit(lambda *arrays: [stock_kernel(*arrays, **static)]).lower(*jax_inputs)
    hlo = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    computation = torch_xla._XLAC._xla_op_computation_from_module_proto("interpreter", hlo)
    binding = torch_xla._XLAC._xla_user_computation
    loaded_kernel = pallas_aot.load(registry)[kernel]
    calls = {
        "pallas_aot": lambda: loaded_kernel(*tensors, **static).cpu(),
        "interpreter": lambda: binding("bench::interpreter", tensors, computation)[0].cpu(),
    }
    torch.testing.assert_close(calls["pallas_aot"](), calls["interpreter"](), atol=0.03, rtol=0.03)
    return measure_medians(calls)


def measure_cpu_target(registry: str, kernel: str, seed: int, configs: list[tuple[str, int]]) -> list[Times]:
    """Run `measure_cpu_config` for each dtype and block size of `configs`."""
    return [measure_cpu_config(registry, kernel, seed, dtype, block_size) for dtype, block_size in configs]


MEASUREMENTS: dict[str, Callable[..., object]] = {
    "call": measure_call,
    "gradient_call": measure_gradient_call,
    "sharded_call": measure_sharded_call,
    "adapters": measure_adapters,
    "startup": measure_startup,
    "build_on_miss": measure_build_on_miss,
    "preload": measure_preload,
    "model_tracing": measure_model_tracing,
    "cpu_target": measure_cpu_target,
}

if __name__ == "__main__":
    print(json.dumps(MEASUREMENTS[sys.argv[1]](**json.loads(sys.argv[2]))))
