"""Prints the HLO digests of several shapes, traced with new MLIR contexts and with pooled contexts in two orders.

Usage, in a builder's interpreter: context_pool_script.py STORE_DIRECTORY LOWERING_OPTIONS_JSON
"""

import json
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_aot.compiler.toolchain.releases import LoweringOptions
from pallas_aot.compiler.worker.jax_patches.context_pool import MlirContextPool
from pallas_aot.compiler.worker.jax_patches.target import TargetContext, install_common_patches
from pallas_aot.compiler.worker.lowering.pipeline import Lowerer
from pallas_aot.payloads.serialization import decode_json
from pallas_aot.payloads.targets import CHIPS
from pallas_aot.registry.stores import CacheStore


def call_nested_functions(x, sizes):
    variant_index = len(x) // 8 % 3

    def body(x_ref, out_ref):
        with jax.named_scope(f"rows{len(x)}"):  # The scope's name is stored in the payload.
            step = pl.program_id(0) // 2 + pl.program_id(0) % 3
        out_ref[...] = jnp.where(x_ref[...] > 0.0, x_ref[...] * 2, -0.0) + step.astype(x.dtype)

    # Each shape calls the nested functions in another order, and with scalars that are equal but of another type.
    operations = [lambda: sizes // 2, lambda: jnp.where(sizes > 0, sizes, sizes), lambda: jnp.roll(sizes, sizes[0]) % 3]
    extra = [operation() for operation in operations[variant_index:]] + [sizes + [1, 1.0, True][variant_index]]
    # `jnp.digitize` calls `jnp.searchsorted`, so that function is traced both nested and directly.
    extra += [jnp.digitize(sizes, sizes), jnp.searchsorted(sizes, sizes, side="right")]
    with jax.default_matmul_precision("highest" if len(x) % 16 else "default"):
        extra += [jnp.matmul(sizes * 1.0, sizes * 1.0), jnp.cumsum(sizes) // sizes]
    return [pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(2,))(x), *extra]


def compute_digests(target_context, store, row_counts):
    digests = {}
    for row_count in row_counts:
        target_context.begin_trace()
        inputs = [jax.ShapeDtypeStruct((row_count, 128), "float32"), jax.ShapeDtypeStruct((4,), "int32")]
        digests[row_count] = Lowerer(target_context, store).lower_function(call_nested_functions, inputs).hlo.digest
    return digests


def main(store_directory, options_json):
    install_common_patches()
    target_context = TargetContext(CHIPS["v6e"], decode_json(LoweringOptions, options_json))
    store = CacheStore(Path(store_directory))
    row_counts = range(8, 56, 8)
    # Without `end_trace`, no context returns to the pool.
    with mock.patch.object(MlirContextPool, "end_trace"):
        digests = {"unpooled": compute_digests(target_context, store, row_counts)}
    digests["ascending"] = compute_digests(target_context, store, row_counts)
    digests["descending"] = compute_digests(target_context, store, row_counts[::-1])
    print(json.dumps(digests))


if __name__ == "__main__":
    main(*sys.argv[1:])
