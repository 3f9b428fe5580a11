"""A kernel runs with the arguments that the caller passed, even if a wrapper changes the function's defaults."""

import pytest
from support import DEVICE, Project, format_targets_line, skip_without_backend

skip_without_backend()

import torch

import pallas_aot

SOURCE = """
    import functools, inspect
    import jax, numpy as np

    def base(x, causal=False): return x + (1 if causal else 0)

    # The signature of each wrapper below has the default False, but the wrapper uses True.
    partial = functools.update_wrapper(functools.partial(base, causal=True), base)

    @functools.wraps(base)
    def decorator(*args, **kwargs): return base(*args, **{"causal": True} | kwargs)

    @functools.wraps(base)
    def own_default(x, *, causal=True): return base(x, causal)

    def stated(x, causal=True): return base(x, causal)
    stated.__signature__ = inspect.signature(base)

    class Callable:
        def __init__(self): functools.update_wrapper(self, base)
        def __call__(self, *args, **kwargs): return decorator(*args, **kwargs)
    instance = Callable()

    jitted = jax.jit(decorator, static_argnames="causal")
    relabelled = functools.wraps(base)(jax.jit(partial, static_argnames="causal"))
    relabelled_function = functools.wraps(base)(jax.named_call(partial))

    # Each function below uses the default in its signature.
    jit = jax.jit(base, static_argnums=1)
    custom_vjp = jax.custom_vjp(jit, nondiff_argnums=(1,))
    custom_vjp.defvjp(lambda x, causal: (base(x, causal), None), lambda causal, _, g: (g,))
    checkpoint = jax.checkpoint(jax.named_call(base))
    plain_partial = functools.partial(jit)
    class Layer:
        def method(self, x, causal=False): return base(x, causal)
    method = Layer().method

    def strong(x, scale=np.float32(2)): return x.astype("bfloat16") * scale
    def other_default(x, causal=True): return base(x, causal)
"""
MISLEADING_DEFAULT_KERNELS = [
    "partial",
    "decorator",
    "own_default",
    "stated",
    "instance",
    "jitted",
    "relabelled",
    "relabelled_function",
]
RELIABLE_DEFAULT_KERNELS = ["base", "jit", "custom_vjp", "checkpoint", "plain_partial", "method"]
MANIFEST = """
x-omitted: &omitted {args: {x: "f32[1]"}}
x-passed: &passed {args: {x: "f32[2]"}, static: {causal: false}}
kernels:
  strong: {function: k:strong, signatures: [*omitted, {<<: *omitted, static: {scale: 2.0}}]}
  checked: {function: k:base, reference: k:other_default, signatures: *omitted}
"""


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    entries = [
        f"  {name}: {{function: k:{name}, signatures: [*omitted, *passed]}}\n"
        for name in MISLEADING_DEFAULT_KERNELS + RELIABLE_DEFAULT_KERNELS
    ]
    project = Project(tmp_path_factory.mktemp("wrappers")).write("k.py", SOURCE)
    project.write("kernels.yaml", format_targets_line() + MANIFEST + "".join(entries)).build()
    return project


@pytest.fixture(scope="module")
def kernels(wrappers):
    return pallas_aot.load(wrappers.registry)


def make_zeros(size):
    return torch.zeros(size, device=DEVICE)


@pytest.mark.parametrize("name", MISLEADING_DEFAULT_KERNELS)
def test_omitted_argument_uses_wrapper_default_not_wrapped_function_default(kernels, name):
    assert kernels[name](make_zeros(1)).tolist() == [1]
    assert kernels[name](make_zeros(2), causal=False).tolist() == [0, 0]
    with pytest.raises(pallas_aot.UndeclaredCallError):
        kernels[name](make_zeros(1), causal=False)


@pytest.mark.parametrize("name", RELIABLE_DEFAULT_KERNELS)
def test_explicit_default_value_matches_same_signature_as_omitted_argument(kernels, name):
    assert kernels[name](make_zeros(1), False).tolist() == [0]
    assert kernels[name](make_zeros(2)).tolist() == [0, 0]


def test_numpy_default_and_equal_python_float_give_different_dtypes(kernels):
    assert [kernels["strong"](make_zeros(1), *scale).dtype for scale in ([], [2.0])] == [torch.float32, torch.bfloat16]


def test_numeric_check_passes_kernel_default_argument_to_reference(wrappers):
    from pallas_aot.payloads.targets import CPU
    from pallas_aot.registry.revisions import open_revision
    from pallas_aot.registry.stores import open_store
    from pallas_aot.runtime.device.numeric_checks import run_numeric_checks

    results = run_numeric_checks(open_revision(open_store(wrappers.registry)), CPU, "checked")
    assert [result.status for result in results] == ["passed"]
