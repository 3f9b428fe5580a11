"""The downgrade rejects each form that JAX's tests skip for an older libtpu and that no pattern rewrites."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from lowering import (
    IN_HBM,
    IN_SMEM,
    IS_NEWEST_JAX,
    REGULAR,
    TILE,
    make_random_floats,
    make_random_integers,
    to_shape_struct,
)

from pallas_aot.compiler.mosaic.downgrade.restrictions import RESTRICTIONS
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS, LoweringOptions
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.lowering.convert_calls import downgrade_calls

pytestmark = pytest.mark.skipif(not IS_NEWEST_JAX, reason="only the newest JAX writes all of these forms")
BF16 = jnp.bfloat16


def make_reference_kernel(evaluate, *inputs, **options):
    """Return a kernel that stores `evaluate(*input_references)`, and its inputs."""
    output = jax.eval_shape(lambda *arrays: evaluate(*map(jax.new_ref, arrays)), *inputs)

    def body(*references):
        references[-1][...] = evaluate(*references[:-1])

    return pl.pallas_call(body, to_shape_struct(output), **options), inputs


def make_product(formula_dimensions, *shapes):
    return make_reference_kernel(
        lambda x, y: lax.dot_general(x[...], y[...], formula_dimensions),
        *(make_random_floats(*shape) for shape in shapes),
    )


def copy_block(x, output):
    output[...] = x[...]


def make_printing_index_map():
    def index_map(i):
        pl.debug_print("{}", i)
        return i, 0

    return pl.pallas_call(
        copy_block, to_shape_struct(make_random_floats()), grid=(1,), in_specs=[pl.BlockSpec(TILE, index_map)]
    ), [make_random_floats()]


def make_zero_stride():
    def body(x, output):
        output[...] = x[pl.Slice(0, 8, 0), :]

    return pl.pallas_call(body, to_shape_struct(make_random_floats())), [make_random_floats()]


def make_dma_with_regular_semaphore():
    def body(x, output, semaphore):
        pltpu.async_copy(x, output, semaphore)
        pl.semaphore_wait(semaphore)

    call = pl.pallas_call(
        body, to_shape_struct(make_random_floats()), in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=[REGULAR]
    )
    return call, [make_random_floats()]


def make_low_padding():
    spec = pl.BlockSpec((pl.Element(8, (3, 0)), pl.Element(128)), lambda i: (0, 0))
    return pl.pallas_call(copy_block, to_shape_struct(make_random_floats()), grid=(1,), in_specs=[spec]), [
        make_random_floats()
    ]


def make_small_blocks():
    spec = pl.BlockSpec((128,), lambda i: i)
    return pl.pallas_call(
        copy_block, to_shape_struct(make_random_floats(2048)), grid=(16,), in_specs=[spec], out_specs=spec
    ), [make_random_floats(2048)]


def increment_scalar(x, output):
    output[0] = x[0] + 1


def make_smem_alias():
    specs = {"in_specs": [IN_SMEM], "out_specs": IN_SMEM}
    return pl.pallas_call(
        increment_scalar, to_shape_struct(make_random_floats(1)), input_output_aliases={0: 0}, **specs
    ), [make_random_floats(1)]


def make_dynamic_grid_with_smem_output():
    def function(size):
        specs = {"in_specs": [IN_SMEM], "out_specs": IN_SMEM}
        return pl.pallas_call(increment_scalar, pltpu.SMEM((1,), np.int32), grid=(size[0],), **specs)(size)

    return function, [make_random_integers(1)]


def make_packing(source_dtype, packed_dtype, count):
    x = make_random_integers(32, 128, dtype=source_dtype)
    return make_reference_kernel(lambda x: pltpu.pack_elementwise([x[...]] * count, packed_dtype=packed_dtype), x)


def make_unpacking():
    options = {"index": 0, "packed_dtype": np.int8, "unpacked_dtype": np.int16}
    return make_reference_kernel(
        lambda x: pltpu.unpack_elementwise(x[...], **options), make_random_integers(16, 128, dtype=np.uint16)
    )


def make_stochastic_rounding():
    def evaluate(x, bits):
        return pltpu.stochastic_round(x[...], bits[...], target_dtype=jnp.int4)

    return make_reference_kernel(evaluate, make_random_floats(), make_random_integers(dtype=np.uint32))


def make_gather():
    def evaluate(x, indices):
        return jnp.take_along_axis(x[...], indices[...], 2, mode="promise_in_bounds")

    return make_reference_kernel(evaluate, make_random_floats(2, *TILE), make_random_integers(2, *TILE))


# Each row has a fragment of the error message, the first libtpu that supports the form, and a kernel factory.
FORMS = [
    (
        "moves a leading dimension",
        "0.0.23",
        lambda: make_reference_kernel(lambda x: x[...].T, make_random_floats(8, 8, 128)),
    ),
    ("debug print in an index map", "0.0.23", make_printing_index_map),
    (
        "scalar load of a float",
        "0.0.23",
        lambda: make_reference_kernel(
            lambda x: jnp.full(TILE, x[0]), make_random_floats(2, dtype=BF16), in_specs=[IN_SMEM]
        ),
    ),
    ("not adjacent", "0.0.24", lambda: make_product((([1], [0]), ([], [])), (8, 128, 8), (128, 128))),
    ("input_output_aliases for an array in SMEM", "0.0.24", make_smem_alias),
    ("SMEM output of a kernel with a dynamic grid", "0.0.30", make_dynamic_grid_with_smem_output),
    ("batch dimension is not", "0.0.32", lambda: make_product((([2], [2]), ([1], [0])), (8, 2, 128), (2, 8, 128))),
    ("stride 0", "0.0.32", make_zero_stride),
    ("packing of a type", "0.0.34", lambda: make_packing(np.int16, np.int8, 2)),
    ("packing into a 2-bit", "0.0.35", lambda: make_packing(np.int32, jnp.int2, 16)),
    ("regular semaphore", "0.0.35", make_dma_with_regular_semaphore),
    ("1-D block", "0.0.37", make_small_blocks),
    ("gather of rank 3", "0.0.40", make_gather),
    ("pl.Element block with padding", "0.0.41", make_low_padding),
    ("unpacking to a type", "0.0.42", make_unpacking),
    ("several batch or contracted", "0.0.46", lambda: make_product((([1, 2], [1, 2]), ([], [])), *[(8, 8, 128)] * 2)),
    ("stochastic rounding", "0.0.46", make_stochastic_rounding),
    (
        "strided load",
        "0.0.48",
        lambda: make_reference_kernel(lambda x: x[::2], make_random_floats(32, 128, dtype=BF16)),
    ),
]


def downgrade_kernel(toolchain, function, inputs):
    lowered = jax.jit(function).trace(*inputs).lower(lowering_platforms=("tpu",))
    options = LoweringOptions(
        jax.__version__, toolchain.libtpu, toolchain.mosaic, toolchain.as_of, as_exported=True, downgrades=True
    )
    return downgrade_calls(lowered.compiler_ir("stablehlo"), options, keep_locations=False)


@pytest.mark.parametrize(
    ("description", "supported_since", "make_kernel"), FORMS, ids=[fragment for fragment, _, _ in FORMS]
)
def test_downgrade_rejects_restricted_operation_only_before_first_supporting_libtpu(
    description, supported_since, make_kernel
):
    index = [row.libtpu for row in TOOLCHAINS].index(supported_since)

    with pytest.raises(LoweringError, match=f"does not support .*{description}.* this feature is {supported_since}"):
        downgrade_kernel(TOOLCHAINS[index - 1], *make_kernel())
    assert downgrade_kernel(TOOLCHAINS[index], *make_kernel())


def test_restrictions_all_have_test_case():
    fragments = [fragment for fragment, _, _ in FORMS]
    untested = [item for item in RESTRICTIONS if not any(fragment in item.description for fragment in fragments)]
    assert untested == []


def test_downgrade_accepts_store_of_narrow_scalar():
    def body(x, output):
        output[0] = x[0].astype(BF16)

    call = pl.pallas_call(
        body, to_shape_struct(make_random_floats(2, dtype=BF16)), in_specs=[IN_SMEM], out_specs=IN_SMEM
    )
    [toolchain] = [toolchain for toolchain in TOOLCHAINS if toolchain.libtpu == "0.0.21"]
    assert downgrade_kernel(toolchain, call, [make_random_floats(1)])
