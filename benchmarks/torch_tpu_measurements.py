"""The measurements that `against_jax_op.py` runs inside a torch_tpu process.

Usage: torch_tpu_measurements.py ARGUMENTS_JSON

The arguments are those of `measure_kernel`, and the last line of output is its result as JSON. pallas-aot and JAX are
imported inside functions, because their import time is part of the startup measurement.
"""

import contextlib
import functools
import json
import os
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import workloads
from torch_tpu._internal import sync
from torch_tpu._internal.execution_mode import _EagerMode
from torch_tpu._internal.pallas import tpu_torch_pallas

sys.path.append(os.environ["JAX_SITE_PACKAGES"])  # `jax_op` needs JAX.

Kernel = Callable[..., torch.Tensor]
ROUND_COUNT = 100
CALLS_PER_ROUND = 100


def make_inputs(kernel: str, seed: int) -> list[torch.Tensor]:
    """Return the inputs of `kernel` on the device, filled with ones."""
    specs = workloads.make_call(kernel, seed).tensors.values()
    tensors = [torch.ones(shape, dtype=getattr(torch, dtype)).to("tpu") for dtype, shape in specs]
    (tensors[0] + 1).cpu()  # This starts XLA's compiler, outside the timed code.
    return tensors


def select_execution_mode(target: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context that defers all execution for a TPU target, whose payloads cannot run on the CPU plugin."""
    return contextlib.nullcontext() if target == "cpu" else torch.tpu.set_eager_mode(_EagerMode.INTERNAL_DEFER_ALL)


def load_kernel(registry: str, kernel: str, target: str) -> Kernel:
    """Import pallas-aot, and load `kernel` from `registry`."""
    import pallas_aot

    return pallas_aot.load(registry, target=target)[kernel]


def make_jax_op(kernel: str, target: str) -> Kernel:
    """Import JAX, and wrap `kernel` with torch_tpu's `jax_op`. For the cpu target, Pallas's HLO interpreter runs it."""
    import jax
    from jax.experimental import pallas as pl
    from torch_tpu._internal.pallas import jax_op

    if kernel == "tiny":
        from tiny_kernel import tiny as function
    else:
        from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention as function
    if target == "cpu":
        pl.pallas_call = functools.partial(pl.pallas_call, interpret=True)

    # `jax_op` derives the operator's schema from these annotations.
    def call_kernel(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> jax.Array:
        return function(q, k, v, causal=causal)

    return jax_op(f"bench::{kernel}", call_kernel)


def make_binding_call(kernel: str, module_path: Path, tensors: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Return a function that calls the module at `module_path` with torch_tpu's `call_custom_kernel`, unchecked."""
    q, k, v = tensors
    key = module_path.name
    tpu_torch_pallas.register_custom_kernel(kernel, key, serialized_mlir_module=module_path.read_bytes())
    binding = tpu_torch_pallas.call_custom_kernel
    output_shapes = [torch.empty_like(q, device="meta")]
    return lambda: binding(kernel, key, inputs=[q, k, v], output_shapes=output_shapes, donate_argnums=[])[0]


def measure_minima(calls: dict[str, Callable[[], object]], *, synchronize: bool) -> dict[str, float]:
    """Return the minimum thread CPU time of each call. The calls alternate, so that machine load affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUND_COUNT):
        for name, call in calls.items():
            samples[name].append(timeit.timeit(call, number=CALLS_PER_ROUND, timer=time.thread_time) / CALLS_PER_ROUND)
            if synchronize:
                torch.accelerator.synchronize()
    return {name: min(times) for name, times in samples.items()}


def measure_startup(
    make_kernel: Callable[[], Kernel], tensors: list[torch.Tensor], target: str
) -> tuple[Kernel, float]:
    """Create a kernel and call it once. Return the kernel and the CPU time of all threads.

    For the cpu target, the time includes the copy of the result to the host. Otherwise the result stays pending.
    """
    start_time = time.process_time()
    function = make_kernel()
    output = function(*tensors, causal=True)
    if target == "cpu":
        output = output.cpu()
    seconds = time.process_time() - start_time
    if target == "cpu":
        assert (output == 2).all()
    else:
        assert "tpu_custom_call" in sync.computation_mlir([output])
    return function, seconds


def measure_kernel(registry: str, kernel: str, target: str, seed: int, module_path: str) -> dict[str, float]:
    """Return the startup time and the call time of pallas-aot and of its baselines.

    pallas-aot starts first, so it pays for any initialization that it shares with `jax_op`.
    """
    tensors = make_inputs(kernel, seed)
    q, k, v = tensors
    with select_execution_mode(target):
        loaded_kernel, startup_seconds = measure_startup(lambda: load_kernel(registry, kernel, target), tensors, target)
        assert "jax" not in sys.modules
        jax_op, jax_op_startup_seconds = measure_startup(lambda: make_jax_op(kernel, target), tensors, target)
        calls = {
            "pallas_aot": lambda: loaded_kernel(q, k, v, causal=True),
            "binding": make_binding_call(kernel, Path(module_path), tensors),
            "jax_op": lambda: jax_op(q, k, v, causal=True),
        }
        times = measure_minima(calls, synchronize=target == "cpu")
    return times | {"pallas_aot_startup": startup_seconds, "jax_op_startup": jax_op_startup_seconds}


if __name__ == "__main__":
    print(json.dumps(measure_kernel(**json.loads(sys.argv[1]))))
