"""Tests of the check that JAX still has the function names by which pallas-aot's patches recognize their callers.

The tests need JAX in the test process.
"""

import inspect

import pytest
from jax._src import tpu_custom_call
from jax._src.pallas.mosaic import lowering as pallas_lowering
from lowering import IS_OLD_JAX

from pallas_aot.compiler.worker.jax_patches.callers import check_caller_names, is_called_by_jax, is_called_by_pallas


def test_check_caller_names_accepts_unmodified_jax():
    check_caller_names()


@pytest.mark.skipif(IS_OLD_JAX, reason="this JAX queries libtpu's build date, whose patch ignores its caller")
def test_check_caller_names_rejects_renamed_function(monkeypatch):
    function = inspect.unwrap(pallas_lowering.lower_jaxpr_into_pipelined_module)
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="lower_pipelined_module"))

    with pytest.raises(AttributeError, match=r"lower_jaxpr_into_pipelined_module of \S+ is expected to use is_libtpu"):
        check_caller_names()


def test_check_caller_names_rejects_caller_that_moved_to_another_module(monkeypatch):
    def get_ir_version(context):
        return context.is_forward_compat()

    for name, value in list(vars(tpu_custom_call).items()):
        if inspect.isfunction(value):
            monkeypatch.setattr(tpu_custom_call, name, get_ir_version)

    with pytest.raises(AttributeError, match=r"jax\._src\.tpu_custom_call is expected to use is_forward_compat"):
        check_caller_names()


@pytest.mark.parametrize(
    ("module_name", "expected"),
    [
        ("jax._src.pallas.mosaic.lowering", (True, True)),
        ("jax._src.tpu_custom_call", (True, True)),
        ("jax._src.lax.lax", (False, True)),
        ("user_kernels", (False, False)),
    ],
)
def test_is_called_by_pallas_and_is_called_by_jax_check_caller_module(module_name, expected):
    def classify_caller():
        return is_called_by_pallas(), is_called_by_jax()

    assert eval("classify_caller()", {"__name__": module_name, "classify_caller": classify_caller}) == expected
