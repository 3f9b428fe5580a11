"""Tests that under each torch tracer and transform, a kernel matches plain torch or raises a pallas_aot error."""

import re

import pytest
from support import DEVICE, format_tpu_target, requires_torch_xla, skip_without_backend

skip_without_backend()

import torch
from support.models import compile_fullgraph, mixed
from support.references import assert_close, make_int32_tensor, make_random_tensors, open_device, randn, to_device
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import pallas_aot
from pallas_aot.runtime.kernel_impl import KernelImpl

X, Y = make_random_tensors(2, 2, 3)
MIXED_EXTRA_INPUTS = randn(3), torch.tensor(0.5), make_int32_tensor(3)[0]


def cube(x):
    return (x + 1) ** 3


def make_loss(f):
    return lambda x: f(x).sin().sum()


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def transforms(build_fixture):
    open_device()
    return build_fixture("transforms", "cpu")


@pytest.fixture(scope="module")
def kernels(transforms):
    return pallas_aot.load(transforms.registry)


@pytest.fixture
def kernel(kernels):
    """Return the `cube` kernel after direct calls have filled its call cache and guards, which tracers must bypass."""
    torch._dynamo.reset()
    for requires_grad in (False, True) * 2:
        kernels["cube"](to_device(X)[0].requires_grad_(requires_grad))
    return lambda x: kernels["cube"](x)


TRACERS = {
    "make_fx before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "make_fx symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "make_fx functionalize": lambda f, x: make_fx(functionalize(f), tracing_mode="fake")(x),
    "export": lambda f, x: torch.export.export(FunctionModule(f), (x,), strict=False).module(),
    "export strict": lambda f, x: torch.export.export(FunctionModule(f), (x,), strict=True).module(),
    "export decomposed": lambda f, x: torch.export.export(FunctionModule(f), (x,)).run_decompositions().module(),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_graph_depends_on_its_input(kernel, tracer):
    x, y = to_device(X, Y)
    out = TRACERS[tracer](kernel, x)(y.requires_grad_())
    assert_close(out, cube(Y))
    assert_close(torch.autograd.grad(out.sum(), y)[0], 3 * (Y + 1) ** 2)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: grad(make_loss(f))], ids=["call", "grad"])
@requires_torch_xla
def test_make_fx_rejects_real_xla_tensors(kernel, transform):
    with pytest.raises(pallas_aot.DeviceError, match='tracing_mode="fake"'):
        make_fx(transform(kernel))(*to_device(X))


@pytest.mark.parametrize(
    ("base", "hook"),
    [(torch.overrides.TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")],
)
def test_torch_mode_intercepts_operator_call(kernels, kernel, base, hook):
    called_functions = []

    def record_call(self, function, types, args=(), kwargs=None):
        called_functions.append(function)
        return function(*args, **kwargs or {})

    (x,) = to_device(X)
    with type("RecordingMode", (base,), {hook: record_call})():
        out = kernel(x)
    assert kernels["cube"].operator(x) in called_functions
    assert_close(out, cube(X))


def test_call_under_default_device_mode_bypasses_dispatcher(kernels, kernel, monkeypatch):
    monkeypatch.delattr(KernelImpl, "call_through_operator")
    with torch.device(DEVICE):
        out = kernel(*to_device(X))
    assert_close(out, cube(X))


def make_batch(x):
    return torch.stack([x, 2 * x, -x])


def compute_input_gradient(function, x):
    x = x.clone().requires_grad_()
    function(x).sum().backward()
    return x.grad


def vmap_backward_of_recorded_call(f, x):
    x = x.clone().requires_grad_()
    out = f(x)
    return vmap(lambda row: torch.autograd.grad(out, x, row, retain_graph=True)[0])(make_batch(x.detach()))


def multiply_by_no_grad_call(f):
    return lambda x: x * torch.no_grad()(f)(x)


TRANSFORMS = {
    "grad": lambda f, x: grad(make_loss(f))(x),
    "grad of two calls": lambda f, x: grad(make_loss(lambda x: f(f(x) / 9)))(x),
    "grad around no_grad": lambda f, x: grad(make_loss(multiply_by_no_grad_call(f)))(x),
    "grad with a constant call": lambda f, x: grad(lambda y: (y * f(x)).sum())(x),
    "grad of an inner constant": lambda f, x: grad(make_loss(lambda x: grad(lambda y: (y * y * f(x)).sum())(x)))(x),
    "grad of a primal": lambda f, x: grad(make_loss(lambda x: vjp(f, x)[0]))(x),
    "grad of vmap": lambda f, x: grad(make_loss(vmap(f)))(make_batch(x)),
    "grad of functionalize": lambda f, x: grad(functionalize(make_loss(lambda x: f(x).add_(1))))(x),
    "vmap of functionalized grad": lambda f, x: vmap(functionalize(grad(make_loss(f))))(make_batch(x)),
    "vjp": lambda f, x: vjp(f, x)[1](2 * x)[0],
    "backward of a primal": lambda f, x: compute_input_gradient(lambda x: vjp(f, x)[0], x),
    "backward of vmap": lambda f, x: compute_input_gradient(vmap(f), make_batch(x)),
    "vmap": lambda f, x: vmap(f)(make_batch(x)),
    "vmap of other dimensions": lambda f, x: vmap(f, in_dims=-1, out_dims=1)(make_batch(x).movedim(0, 2)),
    "vmap nested": lambda f, x: vmap(vmap(f), in_dims=1)(make_batch(make_batch(x))[:2]),
    "vmap of a constant": lambda f, x: vmap(lambda y: y + f(x))(make_batch(x)),
    "vmap in chunks": lambda f, x: vmap(f, chunk_size=2)(make_batch(x)),
    "vmap of grad": lambda f, x: vmap(grad(make_loss(f)))(make_batch(x)),
    "vmap of functionalize": lambda f, x: vmap(functionalize(f))(make_batch(x)),
    "vmap of autograd.grad": vmap_backward_of_recorded_call,
    "jacrev": lambda f, x: jacrev(f)(x),
    "jvp with a constant call": lambda f, x: jvp(lambda y: y * f(x), (x + 1,), (x,))[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_matches_torch(kernel, name):
    assert_close(TRANSFORMS[name](kernel, *to_device(X)), TRANSFORMS[name](cube, X))


@pytest.mark.parametrize("name", ["grad", "vjp", "vmap", "vmap of grad", "grad of vmap", "jacrev"])
def test_compiled_transform_matches_torch(kernel, name):
    transform = TRANSFORMS[name]
    function = compile_fullgraph(lambda x: transform(kernel, x))
    for x in X, Y:
        assert_close(function(*to_device(x)), transform(cube, x))


def test_vmap_over_empty_batch_returns_empty_outputs(kernels, kernel):
    empty = torch.zeros(0, 2, 3, device=DEVICE)
    assert vmap(kernel)(empty).cpu().shape == compute_input_gradient(vmap(kernel), empty).cpu().shape == (0, 2, 3)
    outputs = vmap(kernels["mixed"], (None, None, None, 0))(*to_device(X, *MIXED_EXTRA_INPUTS[:2], make_int32_tensor()))
    assert [out.cpu().shape for out in outputs] == [(0, 2, 3), (0, 2), (0, 2)]


def test_per_sample_gradients_match_with_multiple_inputs_and_outputs(kernels):
    def compute_gradients(f, x, w, shift, steps):
        def compute_loss(w, x, steps):
            first, index, last = f(x, w, shift, steps)
            return first.sum() + last.sum(), index

        # As a model's parameters do, w requires a gradient outside the transform too.
        return vmap(grad(compute_loss, (0, 1), has_aux=True), (None, 0, 0))(w.clone().requires_grad_(), x, steps)

    inputs = make_batch(X), *MIXED_EXTRA_INPUTS[:2], make_int32_tensor(1, 2, 3)
    actual_gradients, actual_index = compute_gradients(kernels["mixed"], *to_device(*inputs))
    expected_gradients, expected_index = compute_gradients(mixed, *inputs)
    assert actual_index.tolist() == expected_index.tolist()
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_close(actual, expected)


def test_grad_handles_unsigned_residual_and_kernel_without_inputs(kernels):
    x, seed = to_device(X, make_int32_tensor(7)[0])
    is_kept = (kernels["noisy"](x, seed) != 0).cpu()
    gradient = grad(lambda x: kernels["noisy"](x, seed).sum() * kernels["no_inputs"](3).mean())(x)
    assert_close(gradient, 6 * X * is_kept)


def compute_batched_gradients(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, make_batch(x.detach()), is_grads_batched=True)


UNSUPPORTED_DERIVATIVES = {
    "jvp": ("forward-mode", lambda f, x: jvp(f, (x,), (x,))),
    "jacfwd": ("forward-mode", lambda f, x: jacfwd(f)(x)),
    "jvp of vmap": ("forward-mode", lambda f, x: jvp(vmap(f), (make_batch(x),), (make_batch(x),))),
    "jvp of a pullback": ("forward-mode", lambda f, x: jvp(vjp(f, x)[1], (x,), (x,))),
    "hessian": ("forward-mode", lambda f, x: hessian(make_loss(f))(x)),
    "grad of grad": ("second derivative", lambda f, x: grad(make_loss(grad(make_loss(f))))(x)),
    "grad of grad with a constant cotangent": (
        "second derivative",
        lambda f, x: grad(lambda x: (x * grad(lambda y: f(y).sum())(x)).sum())(x),
    ),
    "jacrev of jacrev": ("second derivative", lambda f, x: jacrev(jacrev(f))(x)),
    "backward of grad": ("second derivative", lambda f, x: compute_input_gradient(grad(lambda y: f(y).sum()), x)),
    "is_grads_batched": ("jacrev", compute_batched_gradients),
}


@pytest.mark.parametrize("name", UNSUPPORTED_DERIVATIVES)
def test_unsupported_derivative_raises(kernel, name):
    message, transform = UNSUPPORTED_DERIVATIVES[name]
    with pytest.raises(pallas_aot.GradientError, match=message):
        transform(kernel, *to_device(X))


@pytest.mark.parametrize("name", ["jvp", "hessian", "grad of grad"])
def test_unsupported_derivative_raises_under_compile(kernel, name):
    message, transform = UNSUPPORTED_DERIVATIVES[name]
    with pytest.raises(Exception, match=f"cube has no {message}"):
        compile_fullgraph(lambda x: transform(kernel, x))(*to_device(X))


def test_compiled_autograd_differentiates_traced_call(kernel):
    x = to_device(X)[0].requires_grad_()
    output = make_fx(kernel, pre_dispatch=True)(x)(x).sum()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        output.backward()
    assert_close(x.grad, grad(lambda x: cube(x).sum())(X))


def test_grad_error_names_unbuilt_gradient(kernels):
    x, w, shift, steps = to_device(X, *MIXED_EXTRA_INPUTS)
    with pytest.raises(pallas_aot.GradientError, match="no backward pass for shift"):
        grad(lambda shift: kernels["mixed"](x, w, shift, steps)[0].sum())(shift)


def test_exported_program_loads_in_new_process(build_fixture, transforms, kernel):
    program = torch.export.export(FunctionModule(kernel), tuple(to_device(X)))
    torch.export.save(program, transforms.path / "call.pt2")
    gradient_graph = make_fx(grad(lambda x: kernel(x).sum()), tracing_mode="fake")(*to_device(X))
    torch.export.save(torch.export.export(gradient_graph, tuple(to_device(X))), transforms.path / "gradient.pt2")
    other_registry = str(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)
    process = transforms.run_python(f"""
        import gc, pytest, torch, pallas_aot

        pallas_aot.load({other_registry!r})
        with pytest.raises(KeyError if torch.__version__.startswith("2.8.") else RuntimeError):
            torch.export.load("call.pt2")
        pallas_aot.load()
        gc.collect()
        x = torch.ones(2, 3, device="{DEVICE}")
        assert torch.export.load("gradient.pt2").module()(x).tolist() == [[12] * 3] * 2
        assert torch.export.load("call.pt2").module()(x).tolist() == [[8] * 3] * 2
        assert not hasattr(torch.ops.pallas_aot, "cube")
    """)
    # `torch.export.load` replaces pallas-aot's error with its own, so the cause appears only on stderr.
    assert "belongs to no build of cube in this process" in process.stderr


@pytest.fixture
def wrapping_operator(kernel, request):
    """A custom operator whose real and fake implementations both call the kernel."""
    name = "pallas_aot_tests::" + re.sub(r"\W", "_", request.node.name)
    operator = torch.library.custom_op(name, kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(kernel)
    return operator


def test_kernel_in_fake_implementation_returns_fake_tensor(wrapping_operator):
    with FakeTensorMode():
        output = wrapping_operator(torch.empty(X.shape, device=DEVICE))
    assert isinstance(output, FakeTensor)
    assert output.shape == X.shape
    assert output.device.type == DEVICE


def test_kernel_in_fake_implementation_returns_meta_tensor(wrapping_operator):
    output = wrapping_operator(X.to("meta"))
    assert output.is_meta
    assert output.shape == X.shape


def test_kernel_in_fake_implementation_compiles(wrapping_operator):
    assert_close(compile_fullgraph(lambda x: wrapping_operator(x))(*to_device(Y)), cube(Y))


def test_kernel_in_fake_implementation_works_under_jit_trace(wrapping_operator):
    assert_close(torch.jit.trace(FunctionModule(wrapping_operator), to_device(X))(*to_device(Y)), cube(Y))
