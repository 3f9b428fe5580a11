"""The baseline of the build benchmark: a serial `jax.export` loop over the signatures, for two TPU generations.

Usage: export_loop.py KERNEL SEED SIGNATURE_COUNT OUTPUT_DIRECTORY
"""

import functools
import importlib
import sys
import types
from pathlib import Path

import jax
import jax.export
import workloads


def export_signatures(kernel: str, seed: int, signature_count: int, output_directory: Path) -> None:
    """Export each signature of `kernel` for each generation, and write the serialized modules."""
    module_name, _, function_name = workloads.BUILD_FUNCTIONS[kernel].rpartition(":")
    function = getattr(importlib.import_module("tiny_kernel" if kernel == "tiny" else module_name), function_name)
    for device_kind in "TPU v5 lite", "TPU v6 lite":
        jax.clear_caches()  # Without this, the second TPU generation would reuse JAX's traces for the first.
        jax.devices = functools.partial(list, [types.SimpleNamespace(device_kind=device_kind)])
        for size_index in range(signature_count):
            tensors, static = workloads.make_call(kernel, seed, size_index)
            structs = [jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in tensors.values()]
            exported = jax.export.export(jax.jit(functools.partial(function, **static)), platforms=["tpu"])(*structs)
            (output_directory / f"{device_kind}-{size_index}").write_bytes(exported.mlir_module_serialized)


if __name__ == "__main__":
    export_signatures(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
