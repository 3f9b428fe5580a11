"""Kernels whose FLOPs and bytes tests/cli/test_inspect_roofline.py derives by hand. They are never run."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention

TILE = (8, 128)
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
TILE_OUTPUT = jax.ShapeDtypeStruct(TILE, jnp.float32)


def run_case(*, name, case, **options):
    """Call the function named `case`. `name` only labels the signature, so that one `inspect` reports all cases."""
    return globals()[case](**options)


def make_array(*shape, dtype=jnp.float32):
    return jnp.zeros(shape, dtype)


def multiply_tile(out_ref):
    """Do one product of [8, 128] and [128, 128]."""
    out_ref[...] = jnp.dot(out_ref[...], jnp.ones((128, 128)))


def matmul(sizes, block, dtype="bfloat16"):
    def body(x_ref, y_ref, out_ref):
        out_ref[...] += jnp.dot(x_ref[...], y_ref[...], preferred_element_type=out_ref.dtype)

    m, k, n = sizes
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((m, n), jnp.int32 if dtype == "int8" else jnp.float32),
        grid=(pl.cdiv(m, block), pl.cdiv(n, block), pl.cdiv(k, block)),
        in_specs=[
            pl.BlockSpec((block, block), lambda i, j, k: (i, k)),
            pl.BlockSpec((block, block), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((block, block), lambda i, j, k: (i, j)),
        cost_estimate=pl.CostEstimate(flops=1, transcendentals=0, bytes_accessed=1),
    )(make_array(m, k, dtype=dtype), make_array(k, n, dtype=dtype))


def causal_flash(length):
    q = make_array(1, 2, length, 128, dtype=jnp.bfloat16)
    return flash_attention.flash_attention(q, q, q, causal=True)  # Its default blocks have 128 rows.


def paged(is_ragged):
    """Multiply each of 4 queries by its pages, of which it has 6, or `lengths[i]` if `is_ragged` is set."""

    def body(lengths_ref, table_ref, q_ref, pages_ref, out_ref, page_ref):
        sequence = pl.program_id(0)

        @pl.loop(0, lengths_ref[sequence] if is_ragged else 6)
        def _(index):
            pltpu.sync_copy(pages_ref.at[table_ref[sequence, index]], page_ref)
            out_ref[...] += jnp.dot(q_ref[...], page_ref[...])

    block = pl.BlockSpec(TILE, lambda i, *_: (i, 0))
    grid_spec = pltpu.PrefetchScalarGridSpec(2, (4,), [block, IN_HBM], block, [pltpu.VMEM((128, 128), jnp.float32)])
    return pl.pallas_call(body, jax.ShapeDtypeStruct((32, 128), jnp.float32), grid_spec=grid_spec)(
        make_array(4, dtype=jnp.int32),
        make_array(4, 6, dtype=jnp.int32),
        make_array(32, 128),
        make_array(100, 128, 128),
    )


def index_maps(expressions):
    """Fetch one tile for each of `expressions` on a grid of (3, 4, 5). An expression may use `operand0`."""
    names = {"min": jnp.minimum, "max": jnp.maximum, "where": jnp.where, "div": lax.div}
    in_specs = [pl.BlockSpec(TILE, eval(f"lambda i, j, k, operand0: ({text}, 0)", names)) for text in expressions]
    grid_spec = pltpu.PrefetchScalarGridSpec(1, (3, 4, 5), in_specs, pl.BlockSpec(TILE, lambda *_: (0, 0)))
    arrays = [make_array(800, 128)] * len(expressions)
    return pl.pallas_call(lambda *_: None, TILE_OUTPUT, grid_spec=grid_spec)(make_array(8, dtype=jnp.int32), *arrays)


def control_flow(form):
    """Call `multiply_tile` under the control flow `form`, on a grid of 6 steps."""

    def body(flag_ref, out_ref):
        step = pl.program_id(0)

        def multiply(*_):
            multiply_tile(out_ref)

        def multiply_twice():
            multiply()
            multiply()

        def run_inner_loop(*_):
            pl.loop(0, 4)(lambda index: pl.when(index < step)(multiply))

        def double_value(value):
            multiply()
            return 2 * value

        def accumulate_index(index, total):
            pl.when(total % 2 == 1)(multiply)
            return total + index

        forms = {
            "triangular": lambda: pl.loop(0, step + 1)(multiply),
            "strided": lambda: pl.loop(step, 7, step=3)(multiply),
            "nested": lambda: pl.loop(0, 3)(run_inner_loop),
            "while": lambda: lax.while_loop(lambda value: value < 10, double_value, step + 1),
            "carried": lambda: lax.fori_loop(0, 5, accumulate_index, 0),
            "switch": lambda: lax.switch(step % 3, [lambda: None, multiply, multiply_twice]),
            "data_branch": lambda: lax.cond(flag_ref[0] > 0, multiply, multiply_twice),
            "guarded_data_branch": lambda: pl.when((step < 2) & (flag_ref[0] > 0))(multiply),
        }
        forms[form]()

    grid_spec = pltpu.PrefetchScalarGridSpec(1, (6,), [], pl.BlockSpec(TILE, lambda *_: (0, 0)))
    return pl.pallas_call(body, TILE_OUTPUT, grid_spec=grid_spec)(make_array(1, dtype=jnp.int32))


def nested_pipeline():
    """Copy row block i of x to block (i, j) of the output, on an inner grid of (4, 3)."""

    def copy_block(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    def body(x_ref, out_ref):
        in_specs = [pl.BlockSpec(TILE, lambda i, j: (i, 0))]
        out_specs = [pl.BlockSpec(TILE, lambda i, j: (i, j))]
        pltpu.emit_pipeline(copy_block, grid=(4, 3), in_specs=in_specs, out_specs=out_specs)(x_ref, out_ref)

    output = jax.ShapeDtypeStruct((32, 384), jnp.float32)
    return pl.pallas_call(body, output, in_specs=[IN_HBM], out_specs=IN_HBM)(make_array(32, 128))


def sized_copy(is_ragged):
    """Copy 8 * (i + 1) rows at each of 3 steps, or `rows[0]` rows if `is_ragged` is set."""

    def body(rows_ref, x_ref, out_ref, scratch_ref):
        rows = pl.ds(0, rows_ref[0] if is_ragged else 8 * (pl.program_id(0) + 1))
        pltpu.sync_copy(x_ref.at[rows], scratch_ref.at[rows])

    grid_spec = pltpu.PrefetchScalarGridSpec(1, (3,), [IN_HBM], IN_HBM, [pltpu.VMEM((32, 128), jnp.float32)])
    return pl.pallas_call(body, TILE_OUTPUT, grid_spec=grid_spec)(make_array(1, dtype=jnp.int32), make_array(800, 128))


def halo():
    """Fetch 16 rows at every eighth row of 24, which are padded with 8 rows at the start."""
    block = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    output_block = pl.BlockSpec(TILE, lambda i: (0, 0))
    call = pl.pallas_call(lambda *_: None, TILE_OUTPUT, grid=(3,), in_specs=[block], out_specs=output_block)
    return call(make_array(24, 128))


def remote_copy():
    def body(x_ref, out_ref, send_semaphore, receive_semaphore):
        id_type = pl.DeviceIdType.LOGICAL
        pltpu.async_remote_copy(x_ref, out_ref, send_semaphore, receive_semaphore, 1, id_type).wait()

    semaphores = [pltpu.SemaphoreType.DMA] * 2
    call = pl.pallas_call(body, TILE_OUTPUT, in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=semaphores)
    return call(make_array(*TILE))


def pinned_to_vmem():
    """Take one operand and return one output that are in VMEM, and one of each that is in HBM."""
    x = make_array(*TILE)
    outputs = TILE_OUTPUT, pltpu.VMEM(TILE, jnp.float32)
    return pl.pallas_call(lambda *_: None, outputs)(x, pltpu.with_memory_space_constraint(x, pltpu.VMEM))[0]


def dynamic_grid():
    return pl.pallas_call(
        lambda x_ref, out_ref: multiply_tile(out_ref),
        jax.ShapeDtypeStruct((64, 128), jnp.float32),
        grid=(make_array(dtype=jnp.int32) + 1, 4),
        in_specs=[pl.BlockSpec(TILE, lambda i, j: (i, j))],
        out_specs=pl.BlockSpec(TILE, lambda i, j: (i, 0)),
    )(make_array(64, 512))


def entangled_grid():
    """Branch on all indices of a grid of 2**36 steps."""

    def body(out_ref):
        pl.when(pl.program_id(0) + pl.program_id(1) < pl.program_id(2))(lambda: multiply_tile(out_ref))

    return pl.pallas_call(body, TILE_OUTPUT, grid=(4096,) * 3, out_specs=pl.BlockSpec(TILE, lambda *_: (0, 0)))()
