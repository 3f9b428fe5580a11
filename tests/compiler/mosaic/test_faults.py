"""Tests that the executor detects each kind of fault, with its source line and grid step.

The tests read the trailing comment of a faulting line to identify that line, so those comments are test data.
"""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from lowering import (
    DMA,
    IN_HBM,
    IN_SMEM,
    REGULAR,
    TILE,
    lower_to_hlo,
    make_int32_array,
    make_random_floats,
    to_shape_struct,
)

from pallas_aot.compiler.mosaic import executor
from pallas_aot.compiler.mosaic.executor import FaultKind
from pallas_aot.payloads.targets import DeviceGeometry

X = make_random_floats(16, 128)
UNMATCHED_VALUE = 77  # No input has this value, so a comparison with it is false.


def get_only_fault(result):
    """Return the only fault of `result`, and the trailing comment on its innermost source line in this file."""
    [fault] = result.faults
    line = next(line for path, line in fault.frames if path == __file__)
    return fault, linecache.getline(__file__, line).partition("# ")[2].strip()


def trigger_fault(selector, x, out, buffer, semaphore, regular):
    """Trigger the fault that `selector[0]` selects, at grid step (1, 2). Sharing one kernel saves compilations."""
    selected_fault = jnp.where((pl.program_id(0) == 1) & (pl.program_id(1) == 2), selector[0], -1)
    index = selector[1]
    copy = pltpu.make_async_copy(x.at[:8], buffer.at[0], semaphore)
    out[...] = jnp.zeros(TILE)

    def load():
        out[...] = buffer[index]  # load

    def store_through_slice():
        buffer.at[0, :4][pl.ds(index, 3)] = out[:3]  # store through slice

    def masked_store():
        mask = lax.broadcasted_iota(np.int32, TILE, 0) < 7
        pltpu.store(out.at[pl.ds(index, 8)], buffer[0], mask=mask)  # masked store

    def dma():
        pltpu.make_async_copy(x.at[pl.ds(index * 8, 8)], buffer.at[0], semaphore).start()  # dma

    def dma_of_dynamic_size():
        rows = pl.ds(0, index)
        pltpu.make_async_copy(x.at[rows], buffer.at[0, rows], semaphore).start()  # dma of dynamic size

    def no_wait():
        pltpu.make_async_copy(x.at[:8], buffer.at[0], semaphore).start()  # no wait

    def second_wait():
        copy.start()
        copy.wait()
        copy.wait()  # second wait

    def short_signal():
        pl.semaphore_signal(regular, 1)
        pl.semaphore_wait(regular, 2)  # short signal

    def extra_signal():
        pl.semaphore_signal(regular, 3)  # extra signal

    def scoped_signal():
        def scoped(semaphores):
            pl.semaphore_signal(semaphores.at[1])  # scoped signal

        pl.run_scoped(scoped, REGULAR((3,)))

    def early_read():
        copy.start()
        out[...] = buffer[index]  # early read
        copy.wait()

    def early_read_through_bitcast():
        copy.start()
        out[...] = buffer.bitcast(jnp.bfloat16)[index, :8].astype(np.float32)  # early read through bitcast
        copy.wait()

    def early_copy():
        copy.start()
        second_copy = pltpu.make_async_copy(buffer.at[0], out, semaphore)
        second_copy.start()  # early copy
        copy.wait()
        second_copy.wait()

    def guarded_scalar():
        # If `index` is past the end of `selector`, the tests of `index` below decide both expressions, so the
        # out-of-bounds value `loaded` has no effect. If `index` is negative, it has one.
        loaded = selector[index]  # guarded scalar
        out[...] += jnp.where((index >= 2) | (loaded == UNMATCHED_VALUE), 0.0, jnp.where(index < 2, loaded, 0) * 0.0)
        pl.when((index < 2) & (loaded == UNMATCHED_VALUE))(load)

    def scalar():
        out[...] += selector[index] * 0.0  # scalar

    def check():
        pl.debug_check(index < 2, "index is below 2")  # check

    triggers = locals()
    for fault_index, name in enumerate(FAULT_NAMES):
        pl.when(selected_fault == fault_index)(triggers[name.replace(" ", "_")])


# For each case: the value of `index`, the expected fault kind, and a substring of the expected detail.
FAULT_CASES = {
    "load": (2, FaultKind.OUT_OF_BOUNDS, "[2:3] does not fit in dimension 0, whose size is 2"),
    "store through slice": (2, FaultKind.OUT_OF_BOUNDS, "[2:5] does not fit in dimension 1, whose size is 4"),
    "masked store": (2, FaultKind.OUT_OF_BOUNDS, "[2:9] does not fit in dimension 0, whose size is 8"),
    "dma": (-1, FaultKind.OUT_OF_BOUNDS, "[-8:0] does not fit in dimension 0, whose size is 16"),
    "dma of dynamic size": (2**30, FaultKind.OUT_OF_BOUNDS, f"[0:{2**30}] does not fit in dimension 0"),
    "scalar": (2, FaultKind.OUT_OF_BOUNDS, "[2:3] does not fit in dimension 0, whose size is 2"),
    "guarded scalar": (-1, FaultKind.OUT_OF_BOUNDS, "[-1:0] does not fit in dimension 0, whose size is 2"),
    "no wait": (0, FaultKind.UNAWAITED_DMA, "4,096 bytes"),
    "second wait": (0, FaultKind.DEADLOCK, "requires 4,096 bytes, but the semaphore count is 0"),
    "short signal": (0, FaultKind.DEADLOCK, "requires 2, but the semaphore count is 1"),
    "extra signal": (0, FaultKind.NONZERO_SEMAPHORE, "final semaphore count is 3"),
    "scoped signal": (0, FaultKind.NONZERO_SEMAPHORE, "final semaphore count is 1"),
    "early read": (0, FaultKind.READ_BEFORE_DMA_WAIT, "1,024"),
    "early read through bitcast": (0, FaultKind.READ_BEFORE_DMA_WAIT, "1,024"),
    "early copy": (0, FaultKind.READ_BEFORE_DMA_WAIT, "1,024"),
    "check": (2, FaultKind.FAILED_CHECK, "index is below 2"),
}
FAULT_NAMES = list(FAULT_CASES)


def make_inputs(name, index):
    """Return the inputs with which `trigger_fault` runs the case `name` at `index`."""
    return [make_int32_array(FAULT_NAMES.index(name), index), X]


@pytest.fixture(scope="module")
def hlo():
    scratch = [pltpu.VMEM((2, *TILE), np.float32), DMA, REGULAR]
    call = pl.pallas_call(
        trigger_fault, to_shape_struct(X[:8]), grid=(2, 4), in_specs=[IN_SMEM, IN_HBM], scratch_shapes=scratch
    )
    with pl.enable_debug_checks(True):
        return lower_to_hlo(call, make_int32_array(0, 0), X)


@pytest.fixture(scope="module")
def runner(hlo):
    return executor.ModuleRunner(hlo)


@pytest.fixture(scope="module")
def translated_function(hlo):
    return jax.jit(executor.translate_module(hlo).function)


@pytest.mark.parametrize("name", FAULT_CASES)
def test_fault_has_kind_source_line_and_grid_step(runner, name):
    index, kind, detail = FAULT_CASES[name]
    fault, comment = get_only_fault(runner.run(make_inputs(name, index)))
    assert (fault.kind, fault.kernel, fault.step, comment) == (kind, "trigger_fault", (1, 2), name)
    assert detail in fault.detail


@pytest.mark.parametrize(
    "name", ["load", "store through slice", "masked store", "early read", "early read through bitcast", "check"]
)
def test_access_at_valid_index_has_no_fault(runner, name):
    assert runner.run(make_inputs(name, 1)).faults == ()


def test_out_of_bounds_scalar_load_whose_value_is_discarded_is_not_reported(runner):
    assert runner.run(make_inputs("guarded scalar", 2)).faults == ()


def test_out_of_bounds_scalar_load_whose_value_is_discarded_leaves_output_valid(translated_function):
    np.testing.assert_array_equal(translated_function(*make_inputs("guarded scalar", 2))[0], np.zeros(TILE))


@pytest.mark.parametrize("name", FAULT_CASES)
def test_cpu_output_is_nan_only_after_out_of_bounds_access_deadlock_or_failed_check(translated_function, name):
    index, kind, _ = FAULT_CASES[name]
    [out] = translated_function(*make_inputs(name, index))
    halts = kind in (FaultKind.OUT_OF_BOUNDS, FaultKind.DEADLOCK, FaultKind.FAILED_CHECK)
    np.testing.assert_array_equal(out, np.full(TILE, np.nan if halts else 0))


def test_index_map_out_of_bounds_is_reported_at_first_use():
    def kernel(x, out):
        block = x[...]  # the first use
        out[...] = block

    call = pl.pallas_call(kernel, to_shape_struct(X[:8]), grid=(3,), in_specs=[pl.BlockSpec(TILE, lambda i: (i, 0))])
    fault, comment = get_only_fault(executor.execute_module(lower_to_hlo(call, X), [X]))
    assert (fault.kind, fault.step, comment) == (FaultKind.OUT_OF_BOUNDS, (2,), "the first use")
    assert "input 0 returns 2 for dimension 0" in fault.detail


def test_unwritten_output_is_reported():
    def kernel(row, partly_written, never_written):
        partly_written[:1] = jnp.ones((1, 128))

        @pl.when(row[0] > 0)
        def _():
            never_written[...] = partly_written[...]  # never reached

    call = pl.pallas_call(kernel, [to_shape_struct(X)] * 2, in_specs=[IN_SMEM])
    fault, comment = get_only_fault(
        executor.execute_module(lower_to_hlo(call, make_int32_array(0)), [make_int32_array(0)])
    )
    assert (fault.kind, fault.step, comment) == (FaultKind.UNWRITTEN_OUTPUT, None, "never reached")
    assert fault.detail == "The kernel writes no element of output 1."


def test_unsignalled_core_is_reported_as_deadlock():
    def kernel(x, out, semaphore):
        core = pl.program_id(0)
        pl.semaphore_signal(semaphore, core, core_index=0)
        pl.semaphore_wait(semaphore)  # core 1 gets nothing
        out[...] = x[...]

    parallel = pltpu.CompilerParams(dimension_semantics=["parallel"])
    call = pl.pallas_call(kernel, to_shape_struct(X), grid=(2,), scratch_shapes=[REGULAR], compiler_params=parallel)
    fault, comment = get_only_fault(
        executor.execute_module(lower_to_hlo(call, X), [X], geometry=DeviceGeometry(core_count=2))
    )
    assert (fault.kind, fault.step, comment) == (FaultKind.DEADLOCK, (1,), "core 1 gets nothing")
