"""The kernels and shapes that the benchmarks measure. A seed selects the shapes.

Processes with JAX and processes with torch both import this module, so it uses only the standard library.
"""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_JAX_KERNELS_PACKAGE = "jax.experimental.pallas.ops.tpu"
# The call benchmarks use the stock kernels, because the baseline is torch_xla's wrapper of the same kernel.
CALL_FUNCTIONS = {
    "tiny": f"{Path(__file__).parent / 'tiny_kernel.py'}:tiny",
    "flash": "pallas_aot.stock:flash_attention",
    "gmm": "pallas_aot.stock:gmm",
    "ragged": "pallas_aot.stock:ragged_paged_attention",
}
# The build benchmarks use JAX's functions, which have no gradient or reference, because the baseline is `jax.export`.
BUILD_FUNCTIONS = {
    "tiny": CALL_FUNCTIONS["tiny"],
    "flash": f"{_JAX_KERNELS_PACKAGE}.flash_attention:flash_attention",
    "gmm": f"{_JAX_KERNELS_PACKAGE}.megablox:gmm",
    "ragged": f"{_JAX_KERNELS_PACKAGE}.ragged_paged_attention:ragged_paged_attention",
}
# The stock kernels that the benchmark of the cpu target executes.
CPU_STOCK_NAMES = {"flash": "flash_attention", "splash": "splash_attention", "gmm": "gmm", "paged": "paged_attention"}
DIFFERENTIABLE_KERNELS = ("flash", "gmm")
# The only kernels that the build benchmark builds with hundreds of signatures.
FAST_TRACING_KERNELS = ("tiny", "flash")
# The kernels that the `verify --run` benchmark also runs in JAX's TPU interpreter.
VERIFY_KERNELS = ("flash", "ragged", "all-gather")
MODEL_LAYER_COUNT = 32
PAGE_SIZE = 16


class TensorSpec(NamedTuple):
    """The dtype name and the shape of a tensor argument."""

    dtype: str
    shape: list[int]


class Call(NamedTuple):
    """The tensor arguments of a call, in positional order, and its static arguments."""

    tensors: dict[str, TensorSpec]
    static: dict[str, Any]


class VerifyWorkload(NamedTuple):
    """A `call` of `function` for `verify --run`. `reference` is None for a stock kernel, which has its own."""

    function: str
    call: Call
    reference: str | None = None


def _make_int32_specs(**shapes: list[int]) -> dict[str, TensorSpec]:
    return {name: TensorSpec("int32", shape) for name, shape in shapes.items()}


def make_call(kernel: str, seed: int, size_index: int = 1) -> Call:
    """Return a call of `kernel`. Its token count grows with `size_index`, and its other sizes depend only on `seed`."""
    generator = random.Random(seed)
    head_count = generator.choice([4, 8, 16])
    width = generator.choice([128, 256])
    block_count = generator.choice([1, 2, 4]) + size_index
    if kernel == "tiny":
        return Call(dict.fromkeys("qkv", TensorSpec("float32", [8 * block_count, width])), {"causal": True})
    if kernel == "flash":
        spec = TensorSpec("bfloat16", [2, head_count, 512 * block_count, 128])
        return Call(dict.fromkeys("qkv", spec), {"causal": True})
    if kernel == "gmm":
        group_count = head_count
        tensors = {
            "lhs": TensorSpec("bfloat16", [512 * block_count, 4 * width]),
            "rhs": TensorSpec("bfloat16", [group_count, 4 * width, 1024]),
            **_make_int32_specs(group_sizes=[group_count]),
        }
        return Call(tensors, {"tiling": (512, 512, 512)})
    tensors = {
        "q": TensorSpec("bfloat16", [16 * block_count, 2 * head_count, 128]),
        "kv_pages": TensorSpec("bfloat16", [512, PAGE_SIZE, head_count, 128]),
        **_make_int32_specs(kv_lens=[16], page_indices=[16, 32], cu_q_lens=[17], num_seqs=[1]),
    }
    return Call(tensors, {"sm_scale": 0.125})


def make_masked_attention_call(seed: int) -> Call:
    """Return the call of `masked_attention` that `pallas_aot.attention` makes for the tensors of the "flash" call."""
    tensors = make_call("flash", seed).tensors
    batch_size, _, length, _ = tensors["q"].shape
    return Call(tensors | _make_int32_specs(spans=[batch_size, 3, length], key_segments=[batch_size, length]), {})


def make_cpu_call(kernel: str, seed: int, dtype: str, block_size: int) -> Call:
    """Return a call of a stock kernel that a CPU computes in under a second."""
    generator = random.Random(seed)
    head_count = generator.choice([2, 4])
    length = generator.choice([1024, 1536])
    qkv = dict.fromkeys("qkv", TensorSpec(dtype, [1, head_count, length, 128]))
    if kernel == "flash":
        return Call(qkv, {"causal": True, "block_q": block_size, "block_k_major": block_size, "block_k": block_size})
    if kernel == "splash":
        return Call(qkv, {"block_q": block_size, "block_kv": block_size})
    if kernel == "paged":
        batch_size = 16
        pages_per_sequence = length // PAGE_SIZE
        cache = TensorSpec(dtype, [head_count, batch_size * pages_per_sequence, PAGE_SIZE, 128])
        tensors = {
            "q": TensorSpec(dtype, [batch_size, 8 * head_count, 128]),
            "k_pages": cache,
            "v_pages": cache,
            **_make_int32_specs(lengths=[batch_size], page_indices=[batch_size, pages_per_sequence]),
        }
        return Call(tensors, {"pages_per_compute_block": block_size // PAGE_SIZE})
    group_count = 2 * head_count
    tensors = {
        "lhs": TensorSpec(dtype, [length, 512]),
        "rhs": TensorSpec(dtype, [group_count, 512, 512]),
        **_make_int32_specs(group_sizes=[group_count]),
    }
    return Call(tensors, {"tiling": (block_size, block_size, block_size)})


def make_verify_workload(kernel: str, *, is_smoke: bool) -> VerifyWorkload:
    """Return one of `VERIFY_KERNELS` at a production size, or at a tiny size if `is_smoke` is set."""
    if kernel == "flash":
        spec = TensorSpec("bfloat16", [1, 1, 256, 128] if is_smoke else [1, 8, 2048, 128])
        return VerifyWorkload(CALL_FUNCTIONS[kernel], Call(dict.fromkeys("qkv", spec), {"causal": True}))
    if kernel == "ragged":
        token_count, head_count, sequence_count, pages_per_sequence = (32, 4, 2, 4) if is_smoke else (512, 32, 16, 64)
        tensors = {
            "q": TensorSpec("bfloat16", [token_count, head_count, 128]),
            "kv_pages": TensorSpec("bfloat16", [sequence_count * pages_per_sequence, PAGE_SIZE, head_count // 2, 128]),
            **_make_int32_specs(kv_lens=[sequence_count], page_indices=[sequence_count, pages_per_sequence]),
            **_make_int32_specs(cu_q_lens=[sequence_count + 1], num_seqs=[1]),
        }
        # The tuned block sizes depend on the chip, which the interpreter does not have.
        static = {"sm_scale": 0.125, "num_kv_pages_per_block": pages_per_sequence // 4, "num_queries_per_block": 32}
        return VerifyWorkload(CALL_FUNCTIONS[kernel], Call(tensors, static))
    call = Call(
        {"x": TensorSpec("bfloat16", [128, 128] if is_smoke else [4096, 4096])}, {"mesh": {"mesh": {"ring": 8}}}
    )
    return VerifyWorkload("dma_kernels:gather_shards", call, "dma_kernels:compute_gathered_shards")


def make_dma_workload(dma_count: int) -> VerifyWorkload:
    """Return a kernel with `dma_count` unrolled DMAs of one tile each."""
    call = Call({"x": TensorSpec("float32", [dma_count, 8, 128])}, {})
    return VerifyWorkload("dma_kernels:reverse_tiles", call, "dma_kernels:compute_reversed_tiles")


def _make_signature(call: Call) -> dict[str, Any]:
    args = {name: f"{spec.dtype}{spec.shape}" for name, spec in call.tensors.items()}
    return {"args": args, "static": call.static}


def make_manifest(
    kernels: Mapping[str, tuple[str, list[Call]]], chips: Sequence[str], *, gradients: bool = True
) -> dict[str, Any]:
    """Return a manifest as JSON data.

    Args:
        kernels: The function and the calls of each kernel, by name.
        chips: The TPU generations to build for torch_xla 2.9. If empty, the target is cpu.
        gradients: If False, a stock kernel is built without its default gradients.
    """
    entries: dict[str, dict[str, Any]] = {}
    for name, (function, calls) in kernels.items():
        entries[name] = {"function": function, "signatures": [_make_signature(call) for call in calls]}
        if not gradients:
            entries[name]["grad"] = []
    targets = {"torch_xla": "2.9", "tpu": list(chips)} if chips else "cpu"
    return {"targets": targets, "kernels": entries}
