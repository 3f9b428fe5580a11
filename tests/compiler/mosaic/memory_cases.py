"""Test kernels for memory accesses, DMAs, control flow and multiple cores, with expected outputs from NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from lowering import (
    DMA,
    IN_HBM,
    IN_SMEM,
    IS_OLD_JAX,
    REGULAR,
    TILE,
    Case,
    make_int32_array,
    make_mosaic_text_case,
    make_random_floats,
    run_on_two_cores,
    to_shape_struct,
)

PARALLEL = pltpu.CompilerParams(dimension_semantics=["parallel"])


def make_nan_array(*shape):
    return np.full(shape, np.nan, np.float32)


def make_load_store_case():
    x = make_random_floats(16, 128)
    bf16_values = make_random_floats(16, 128, dtype=jnp.bfloat16)

    def kernel(offsets, x, bf16_values, strided_load, strided_store, masked, reshaped, words, doubled):
        strided_load[...] = x[pl.ds(pl.multiple_of(offsets[0], 2), 4, stride=3)]
        strided_store[pl.ds(1, 4, stride=2)] = x[:4]
        # The rows that would lie past the end are masked off.
        rows = lax.broadcasted_iota(np.int32, TILE, 0)
        pltpu.store(masked.at[pl.ds(offsets[1], 8)], x[:8], mask=rows < 3)
        reshaped.reshape(2, 4, 128).at[1][1:3] = x.reshape(4, 4, 128)[2, :2]
        words[...] = bf16_values[...]
        words.bitcast(np.int32)[2:3] = bf16_values.bitcast(np.int32)[0:1]
        doubled[0] = offsets[1] * 2

    expected = {"strided_load": x[2:14:3]} | {
        name: make_nan_array(*TILE) for name in ("strided_store", "masked", "reshaped")
    }
    expected["strided_store"][1::2], expected["masked"][5:], expected["reshaped"][5:7] = x[:4], x[:3], x[8:10]
    expected |= {
        "words": np.vstack([bf16_values[:4], bf16_values[:2], bf16_values[6:]]),
        "doubled": make_int32_array(10),
    }
    outputs = list(map(to_shape_struct, expected.values()))
    full_block = pl.BlockSpec()
    call = pl.pallas_call(
        kernel, outputs, in_specs=[IN_SMEM, full_block, full_block], out_specs=[*[full_block] * 5, IN_SMEM]
    )
    return Case(call, [make_int32_array(2, 5), x, bf16_values], expected)


def make_zero_stride_case():
    x = make_random_floats(16, 128)

    def kernel(row, x, out):
        out[...] = x[pl.ds(row[0], 8, stride=0)]

    call = pl.pallas_call(kernel, to_shape_struct(x[:8]), in_specs=[IN_SMEM, pl.BlockSpec()])
    # The load is in bounds, although a dense load of 8 rows from the last row would not be.
    return Case(call, [make_int32_array(15), x], {"out": np.tile(x[15], (8, 1))})


def make_masked_load_and_add_store_case():
    x = make_random_floats()
    segments = "operandSegmentSizes = array<i32: 1, 2, 1>"
    checks = {
        f"""%t1 = arith.constant dense<0.0> : !x
            %t2 = arith.cmpf ogt, %x, %t1 : !x
            "tpu.vector_load"(%x_ref, %c0, %c0, %t2) {{strides = array<i32>, {segments}}} : \
                (!x_ref, index, index, vector<8x128xi1>) -> !out""": np.where(x > 0, x, np.nan),
    }
    if not IS_OLD_JAX:
        add_store_source = """ "tpu.vector_store"(%x, %x_ref, %c0, %c0) {add = true, strides = array<i32>, \
                operandSegmentSizes = array<i32: 1, 1, 2, 0>} : (!x, !x_ref, index, index) -> ()
            vector.load %x_ref[%c0, %c0] : !x_ref, !x"""
        checks[add_store_source] = 2 * x
    return make_mosaic_text_case({"x": x}, checks)


def make_control_flow_case():
    def kernel(values, out):
        step = pl.program_id(0)
        value = values[step]
        out[step, 0] = lax.fori_loop(1, value, lambda i, total: total + i * i, 0)
        out[step, 1] = lax.while_loop(lambda x: x < 100, lambda x: x * 3 + 1, value)
        out[step, 2] = lax.switch(value, [lambda: 10, lambda: 11, lambda: 12, lambda: 13])
        out[step, 3] = lax.cond(value > 1, lambda: pl.num_programs(0), lambda: -1)
        with jax.named_scope("marked"):
            (pl if hasattr(pl, "delay") else pltpu).delay(10)
            pl.debug_check(value < 10, "n is small")
        pl.debug_print("step {} has {}.", step, value)

        @pl.when(value == 7)
        def _():
            pl.debug_print("a vector {}", jnp.full((1, 2), 1.5, jnp.bfloat16))

    def function(values):
        specs = {"in_specs": [IN_SMEM], "out_specs": IN_SMEM}
        return pl.pallas_call(kernel, to_shape_struct(expected), grid=(values[1] + 1,), **specs)(values)

    expected = np.array([[0, 121, 10, -1], [1, 202, 12, 3], [91, 202, 13, 3]], np.int32)
    printed = "step 0 has 0.", "step 1 has 2.", "step 2 has 7.", "a vector [[1.5 1.5]]"
    return Case(function, [make_int32_array(0, 2, 7)], {"out": expected}, printed=printed)


def make_window_case():
    """Cover ragged edges, prefetched indices, padded element windows, scratch memory and a revisited output."""
    x = make_random_floats(20, 200)
    order = make_int32_array(2, 0, 1)

    def kernel(order, x, shifted, doubled, sums, edges, total):
        doubled[...] = x[...] * 2
        edges[...] = shifted[...]

        @pl.when(pl.program_id(1) == 0)
        def _():
            total[...] = sums[...] = jnp.zeros(TILE)

        total[...] += x[...]
        sums[...] += total[...]

    element_spec = pl.BlockSpec((pl.Element(8, (3, 0)), pl.Element(128)), lambda i, j, order: (i * 8, 0))
    row_spec = pl.BlockSpec(TILE, lambda i, j, order: (i, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(3, 2),
        in_specs=[pl.BlockSpec(TILE, lambda i, j, order: (order[i], j)), element_spec],
        out_specs=[pl.BlockSpec(TILE, lambda i, j, order: (order[i], j)), row_spec, row_spec],
        scratch_shapes=[pltpu.VMEM(TILE, np.float32)],
    )
    padded = np.pad(x, [(0, 4), (0, 56)], constant_values=np.nan).reshape(3, 8, 256)[order].reshape(24, 256)
    expected = {
        "doubled": x * 2,
        "sums": padded[:, :128] + (padded[:, :128] + padded[:, 128:]),
        "edges": np.pad(x[:, :128], [(3, 1), (0, 0)], constant_values=np.nan),
    }
    return Case(
        pl.pallas_call(kernel, list(map(to_shape_struct, expected.values())), grid_spec=grid), [order, x, x], expected
    )


def make_alias_case():
    """Cover aliasing: writes to an input reach its output, output blocks are not loaded, and unvisited ones persist."""
    cache = make_random_floats(4, *TILE)
    rows = make_random_floats(seed=1)
    blocks = make_random_floats(24, 128, seed=2)

    def kernel(cache, rows, block, _cache_out, block_out):
        pltpu.sync_copy(rows, cache.at[2])
        block_out[:4] = block[:4] + 1

    middle_block = pl.BlockSpec(TILE, lambda i: (1, 0))
    specs = {"in_specs": [IN_HBM, pl.BlockSpec(), middle_block], "out_specs": [IN_HBM, middle_block]}
    call = pl.pallas_call(
        kernel, [to_shape_struct(cache), to_shape_struct(blocks)], grid=(1,), input_output_aliases={0: 0, 2: 1}, **specs
    )
    expected = {"cache": cache.copy(), "blocks": blocks.copy()}
    expected["cache"][2] = rows
    expected["blocks"][8:12] += 1
    expected["blocks"][12:16] = np.nan
    return Case(call, [cache, rows, blocks], expected)


def make_dma_case():
    x = make_random_floats(4, 16, 256)

    def kernel(sizes, x, strided, dynamic, early, counts, semaphores):
        # Two DMAs share a semaphore, and one wait of their joint size covers both.
        for half in range(2):
            pltpu.make_async_copy(x.at[:, half * 8, 128:], strided.at[half], semaphores.at[0]).start()
        pltpu.make_async_copy(strided, strided, semaphores.at[0]).wait()
        part = pl.ds(sizes[0], sizes[1])
        pltpu.async_copy(x.at[1, part], dynamic.at[pl.ds(1, sizes[1])], semaphores.at[sizes[2]]).wait()

        def run_in_scope(buffer, regular):
            first, second = (pltpu.async_copy(x.at[i, :8, :128], buffer.at[i], semaphores.at[1]) for i in range(2))
            first.wait()
            early[...] = buffer[0]
            second.wait()
            pl.semaphore_signal(regular, 5)
            pl.semaphore_wait(regular, 2)
            counts[0] = pl.semaphore_read(regular)
            pl.semaphore_wait(regular, 3)

        pl.run_scoped(run_in_scope, pltpu.VMEM((2, *TILE), np.float32), REGULAR)

    expected = {"strided": x[:, ::8, 128:].swapaxes(0, 1), "dynamic": make_nan_array(8, 256)}
    expected["dynamic"][1:6] = x[1, 3:8]
    expected |= {"early": x[0, :8, :128], "counts": make_int32_array(3)}
    specs = {"in_specs": [IN_SMEM, IN_HBM], "out_specs": [IN_HBM, IN_HBM, pl.BlockSpec(), IN_SMEM]}
    call = pl.pallas_call(kernel, list(map(to_shape_struct, expected.values())), scratch_shapes=[DMA((2,))], **specs)
    return Case(call, [make_int32_array(3, 5, 1), x], expected)


def make_emit_pipeline_case():
    """Cover ragged last blocks, whose DMAs reach into the padding of the array."""
    x = make_random_floats(12, 400)

    def body(x, out):
        out[...] = x[...] + 1

    def kernel(x, out):
        block = pl.BlockSpec((8, 256), lambda i, j: (i, j))
        pltpu.emit_pipeline(body, grid=(2, 2), in_specs=[block], out_specs=[block])(x, out)

    return Case(pl.pallas_call(kernel, to_shape_struct(x), in_specs=[IN_HBM], out_specs=IN_HBM), [x], {"out": x + 1})


def make_cross_kernel_dma_case():
    """Cover a DMA that one kernel starts and the next waits for. Its destination comes from a `pl.empty` kernel."""
    x = make_random_floats()
    semaphore = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)

    def start(x, _empty, out, semaphore):
        pltpu.make_async_copy(x, out, semaphore).start()

    def finish(x, out, semaphore, _out):
        pltpu.make_async_copy(x, out, semaphore).wait()

    def function(x):
        empty = pl.pallas_call(lambda out: None, to_shape_struct(x), out_specs=IN_HBM)()
        specs = {"in_specs": [IN_HBM] * 2, "out_specs": [IN_HBM, semaphore], "input_output_aliases": {1: 0}}
        started = pl.pallas_call(start, [to_shape_struct(x), DMA(())], **specs)(x, empty)
        specs |= {"in_specs": [IN_HBM, IN_HBM, semaphore], "out_specs": IN_HBM}
        return pl.pallas_call(finish, to_shape_struct(x), **specs)(x, *started)

    return Case(function, [x], {"out": x})


def make_core_map_case():
    x = make_random_floats(2, *TILE)

    def update_refs(refs):
        @run_on_two_cores
        def _():
            def run_in_scope(buffer):
                core = lax.axis_index("core")
                pltpu.sync_copy(refs.at[core], buffer)
                buffer[...] += (core + 1).astype(np.float32)
                pltpu.sync_copy(buffer, refs.at[core])

            pl.run_scoped(run_in_scope, pltpu.VMEM(TILE, np.float32))

    return Case(pl.run_state(update_refs), [x], {"out": x + np.float32([1, 2])[:, None, None]}, cores=2)


def make_per_core_memory_case():
    """Check that the second core sees neither the first core's scratch nor its writes to prefetched scalars."""

    def kernel(count, out, scratch):
        @pl.when(pl.program_id(0) == 0)
        def _():
            scratch[0] = 0.5

        count[0] += 1
        out[pl.program_id(0), 0], out[pl.program_id(0), 1] = count[0].astype(np.float32), scratch[0]

    grid = pltpu.PrefetchScalarGridSpec(1, (5,), [], IN_SMEM, [pltpu.SMEM((1,), np.float32)])
    expected = np.float32([[1, 0.5], [2, 0.5], [3, 0.5], [1, np.nan], [2, np.nan]])
    call = pl.pallas_call(kernel, to_shape_struct(expected), grid_spec=grid, compiler_params=PARALLEL)
    return Case(call, [make_int32_array(0)], {"out": expected}, cores=2)


def make_alternating_cores_case():
    """Cover interleaved cores: core 0 first waits for core 1, so neither can finish before the other starts."""
    x = make_random_floats()

    def kernel(rounds, x, out, buffer, turn_semaphore):
        core = pl.program_id(0)
        barrier = pltpu.get_barrier_semaphore()

        @pl.when(core == 1)
        def _():
            pltpu.sync_copy(x, out)
            pl.semaphore_signal(turn_semaphore, core_index=0)

        def run_round(_, round_number):
            pl.semaphore_wait(turn_semaphore)
            pltpu.sync_copy(out, buffer)
            buffer[...] = jnp.where(core == 0, buffer[...] * 2, buffer[...] + round_number.astype(np.float32))
            pltpu.sync_copy(buffer, out)
            pl.semaphore_signal(turn_semaphore, core_index=1 - core)
            return round_number + 1

        def wait_at_barrier(remaining_count):
            pl.semaphore_signal(barrier, core_index=1 - core)
            pl.semaphore_wait(barrier)
            return remaining_count - 1

        lax.while_loop(
            lambda remaining_count: remaining_count > 0, wait_at_barrier, lax.fori_loop(0, rounds[0], run_round, 1)
        )
        pl.when(core == 0)(lambda: pl.semaphore_wait(turn_semaphore))

    call = pl.pallas_call(
        kernel,
        to_shape_struct(x),
        grid=(2,),
        in_specs=[IN_SMEM, IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.VMEM(TILE, np.float32), REGULAR],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"], collective_id=0),
    )
    return Case(call, [make_int32_array(3), x], {"out": ((x * 2 + 1) * 2 + 2) * 2 + 3}, cores=2)


def make_cross_core_dma_case():
    x = make_random_floats(2, *TILE)

    def update_refs(refs):
        @run_on_two_cores
        def _():
            def run_in_scope(local_buffer, remote_buffer, send_semaphore, receive_semaphore):
                core = lax.axis_index("core")
                pltpu.sync_copy(refs.at[core], local_buffer)
                pltpu.async_remote_copy(
                    local_buffer, remote_buffer, send_semaphore, receive_semaphore, device_id={"core": 1 - core}
                ).wait()
                pltpu.sync_copy(remote_buffer, refs.at[core])

            pl.run_scoped(run_in_scope, *[pltpu.VMEM(TILE, np.float32)] * 2, DMA, DMA)

    return Case(pl.run_state(update_refs), [x], {"out": x[::-1]}, cores=2)


def make_revisited_output_case():
    x = make_random_floats(32, 128)

    def kernel(x, out):
        out[...] = x[...] + jnp.where(pl.program_id(0) < 2, 0, out[...])

    mode = pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    specs = {"in_specs": [pl.BlockSpec(TILE, lambda i: (i, 0))]}
    specs["out_specs"] = pl.BlockSpec(TILE, lambda i: (i % 2, 0), pipeline_mode=mode)
    return Case(pl.pallas_call(kernel, to_shape_struct(x[:16]), grid=(4,), **specs), [x], {"out": x[:16] + x[16:]})


CASES = [
    make_load_store_case,
    make_masked_load_and_add_store_case,
    make_control_flow_case,
    make_window_case,
    make_alias_case,
    make_dma_case,
    make_emit_pipeline_case,
    make_cross_kernel_dma_case,
    make_core_map_case,
    make_per_core_memory_case,
    make_alternating_cores_case,
]
if not IS_OLD_JAX:
    CASES += [make_zero_stride_case, make_cross_core_dma_case, make_revisited_output_case]
