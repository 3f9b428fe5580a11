"""Tests of kernels under autograd, torch.compile and scan."""

import functools
import re

import pytest
from support import (
    COMPILE_BACKEND,
    DEVICE,
    format_tpu_target,
    make_add_kernel_source,
    make_manifest,
    requires_torch_xla,
    skip_without_backend,
)

skip_without_backend()

import torch
import torch.utils.checkpoint
from support import references as ref
from support.models import affine, attention, compile_fullgraph, mark_dynamic, mixed, scan_in_python
from support.references import (
    assert_close,
    assert_same_gradients,
    defer_execution,
    get_pending_hlo,
    make_int32_tensor,
    make_random_tensors,
    open_device,
    randn,
    to_device,
)
from torch._dynamo.testing import CompileCounterWithBackend

import pallas_aot

MIXED_INPUTS = randn(8, 128), randn(128), torch.tensor(0.5), make_int32_tensor(3)[0]
AFFINE_INPUTS = randn(8, 128), randn(128, 128) / 8


@pytest.fixture(scope="module")
def training(build_fixture):
    open_device()
    return build_fixture("training", "cpu", format_tpu_target("v6e"))


@pytest.fixture(scope="module")
def kernels(training):
    return pallas_aot.load(training.registry)


@pytest.fixture(autouse=True)
def _dynamo_reset():
    torch._dynamo.reset()


def test_flash_gradients_match_reference(kernels, maybe_compile):
    actual_function = maybe_compile(lambda q, k, v: kernels["flash"](q, k, v, causal=True, sm_scale=0.125))
    assert_same_gradients(actual_function, attention, *make_random_tensors(3, 1, 2, 256, 128))


def test_gmm_gradients_match_reference(kernels, maybe_compile):
    gmm = kernels["gmm"]
    inputs = randn(128, 128), randn(3, 128, 128), make_int32_tensor(100, 0, 28)
    assert_same_gradients(maybe_compile(lambda *args: gmm(*args)), ref.gmm, *inputs)


@pytest.mark.parametrize("grad_indices", [[0], [1], [0, 1]])
@pytest.mark.parametrize("output_index", [0, 2])
def test_gradients_match_for_input_subsets_with_unused_outputs(kernels, maybe_compile, grad_indices, output_index):
    kernel = kernels["mixed"]
    actual_function = maybe_compile(lambda *args: kernel(*args)[output_index])
    assert_same_gradients(
        actual_function,
        lambda *args: mixed(*args)[output_index] + 0 * args[1].sum(),
        *MIXED_INPUTS,
        grad_indices=grad_indices,
    )


def test_integer_output_has_no_gradient(kernels):
    x, *rest = to_device(*MIXED_INPUTS)
    outputs = kernels["mixed"](x.requires_grad_(), *rest)
    assert [output.requires_grad for output in outputs] == [True, False, True]
    assert outputs[1].tolist() == mixed(*MIXED_INPUTS)[1].tolist()


def test_gradient_matches_when_physical_dtypes_differ(kernels, maybe_compile):
    def make_model(function):
        def run_model(x, w, shift, steps):
            return function(x + shift.double(), w, shift, (steps[None] + steps.long())[0])[0]

        return run_model

    def compute_gradient(function, x, *rest):
        output = function(x.requires_grad_(), *rest)
        return torch.autograd.grad(output, x, x.detach() + rest[1].double())[0]

    actual_function = maybe_compile(make_model(kernels["mixed"]))
    assert_close(
        compute_gradient(actual_function, *to_device(*MIXED_INPUTS)),
        compute_gradient(make_model(mixed), MIXED_INPUTS[0].clone(), *MIXED_INPUTS[1:]),
    )


def test_backward_reuses_random_key_residual(kernels):
    x, seed = to_device(randn(8, 128), make_int32_tensor(7)[0])
    output = kernels["noisy"](x.requires_grad_(), seed)
    output.sum().backward()
    assert 300 < (output != 0).sum().item() < 700  # The kernel zeroes about half of the 1024 elements.
    assert_close(x.grad, (2 * x * (output != 0)).cpu())


def test_complex_gradients_follow_torch(kernels):
    z = torch.complex(*make_random_tensors(2, 4))
    actual_z = to_device(z)[0].requires_grad_()
    expected_z = z.requires_grad_()
    cotangent = torch.complex(*make_random_tensors(3, 4)[1:])
    kernels["spiral"](actual_z).backward(*to_device(cotangent))
    (expected_z * expected_z * (1 + 2j)).backward(cotangent)
    torch.testing.assert_close(actual_z.grad.cpu(), expected_z.grad)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference_needs_no_backward_pass(kernels, context, maybe_compile):
    kernel = kernels["forward_only"]
    x = torch.nn.Parameter(*to_device(randn(8, 128)))
    with context():
        output = maybe_compile(lambda x: kernel(x) + 1)(x)
    assert not output.requires_grad
    assert_close(output, randn(8, 128) + 1)


def test_autocast_does_not_cast_kernel_inputs(kernels):
    def actual_function(x, w):
        with torch.autocast(DEVICE, dtype=torch.bfloat16):
            return kernels["affine"](x, w)

    assert_same_gradients(actual_function, affine, *AFFINE_INPUTS)


@requires_torch_xla
def test_torch_xla_checkpoint_preserves_gradients(kernels):
    from torch_xla.utils.checkpoint import checkpoint

    assert_same_gradients(lambda x, w: checkpoint(kernels["affine"], x, w), affine, *AFFINE_INPUTS)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_torch_checkpoint_preserves_gradients(kernels, use_reentrant):
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=use_reentrant)
    assert_same_gradients(lambda x, w: checkpoint(kernels["affine"], x, w), affine, *AFFINE_INPUTS)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_recomputes_same_dropout_mask(kernels, use_reentrant):
    def run_layer(x, w):
        return torch.nn.functional.dropout(kernels["affine"](x, w), 0.5)

    x, w = to_device(*AFFINE_INPUTS)
    output = torch.utils.checkpoint.checkpoint(run_layer, x.requires_grad_(), w, use_reentrant=use_reentrant)
    random_before = torch.rand(8, device=DEVICE)
    output.sum().backward()
    random_after = torch.rand(8, device=DEVICE)
    expected_x = AFFINE_INPUTS[0].clone().requires_grad_()
    (affine(expected_x, AFFINE_INPUTS[1]) * 2 * (output.cpu() != 0)).sum().backward()
    assert_close(x.grad, expected_x.grad)
    # Recomputing the checkpoint has not rewound the random number generator.
    assert not torch.equal(random_before.cpu(), random_after.cpu())


def test_unbuilt_gradient_raises(kernels, maybe_compile):
    x, w, shift, steps = to_device(*MIXED_INPUTS)
    kernel = kernels["mixed"]
    with pytest.raises(Exception, match=r"no backward pass for shift.*grad: \[x, w, shift\]"):
        maybe_compile(lambda *args: kernel(*args))(x, w, shift.requires_grad_(), steps)


def test_second_derivative_raises(kernels):
    x, w = to_device(*AFFINE_INPUTS)
    with pytest.raises(pallas_aot.GradientError, match="second derivative"):
        torch.autograd.grad(kernels["affine"](x.requires_grad_(), w).sum(), x, create_graph=True)


def test_forward_mode_raises(kernels):
    x, w = to_device(*AFFINE_INPUTS)
    kernels["affine"](x, w)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(pallas_aot.GradientError, match="forward-mode"),
    ):
        kernels["affine"](torch.autograd.forward_ad.make_dual(x, x), w)


def test_flash_emits_three_custom_calls_for_training_one_for_inference(training):
    flash = pallas_aot.load(training.registry, target="v6e")["flash"]
    inputs = [tensor.requires_grad_() for tensor in to_device(*make_random_tensors(3, 1, 2, 256, 128))]
    with defer_execution():
        output = flash(*inputs, causal=True, sm_scale=0.125)
        gradients = torch.autograd.grad(output, inputs, torch.ones_like(output))
        assert len(re.findall('["@]tpu_custom_call', get_pending_hlo(output, *gradients))) == 3
        with torch.no_grad():
            text = get_pending_hlo(flash(*inputs, causal=True, sm_scale=0.125))
    (results,) = re.findall({"xla": "= (.*) custom-call", "tpu": "custom_call.* -> (.*)"}[DEVICE], text)
    assert results.count("f32") == 1  # Inference outputs no softmax statistics for a backward pass.


@requires_torch_xla
def test_scan_gradients_match_python_loop(kernels):
    from torch_xla.experimental.scan import scan

    def make_model(flash, gmm, loop):
        def run_layer(carry, weights):
            h = flash(carry, carry * weights[0], carry)
            output = gmm(h[0, 0], weights[1], make_int32_tensor(100, 0, 28).to(h.device)) / 8
            return h + output, output

        return lambda x, *weights: sum(part.sum(0) for part in loop(run_layer, x, weights))

    flash = functools.partial(kernels["flash"], causal=True, sm_scale=0.125)
    inputs = randn(1, 2, 128, 128), randn(2, 128), randn(2, 3, 128, 128)
    assert_same_gradients(
        make_model(flash, kernels["gmm"], scan), make_model(attention, ref.gmm, scan_in_python), *inputs
    )


@requires_torch_xla
def test_scan_layers_gradients_match_sequential(kernels):
    from torch_xla.experimental.scan_layers import scan_layers

    class Layer(torch.nn.Module):
        def __init__(self, function, seed):
            super().__init__()
            self.function = function
            self.w = torch.nn.Parameter(randn(128, 128, seed=seed) / 8)

        def forward(self, x):
            return self.function(x, self.w)

    actual_layers, expected_layers = (
        [Layer(function, seed) for seed in range(3)] for function in (kernels["affine"], affine)
    )
    actual_layers = [layer.to("xla") for layer in actual_layers]
    assert_same_gradients(
        lambda x: scan_layers(actual_layers, x), torch.nn.Sequential(*expected_layers), AFFINE_INPUTS[0]
    )
    for actual_layer, expected_layer in zip(actual_layers, expected_layers):
        assert_close(actual_layer.w.grad, expected_layer.w.grad)


def test_dynamic_graph_serves_every_declared_token_count(kernels):
    counter = CompileCounterWithBackend(COMPILE_BACKEND)
    kernel = kernels["affine"]
    function = torch.compile(lambda x, w: kernel(x, w) + x, backend=counter, fullgraph=True)

    def actual_function(x, w):
        mark_dynamic(x, 0)
        return function(x, w)

    # Start with 128 rows, which equals the width, so shape inference could confuse the two dimensions.
    for rows in 128, 8, 32, 16:
        assert_same_gradients(actual_function, lambda x, w: affine(x, w) + x, randn(rows, 128), AFFINE_INPUTS[1])
    assert counter.frame_count == {"xla": 1, "tpu": 4}[DEVICE]
    with pytest.raises(
        {"xla": pallas_aot.UndeclaredCallError, "tpu": RuntimeError}[DEVICE], match=r"x: f32\[24, 128\]"
    ):
        actual_function(*(tensor.requires_grad_() for tensor in to_device(randn(24, 128), AFFINE_INPUTS[1])))


def test_shape_inference_handles_affine_and_irregular_output_sizes(kernels):
    kernel = kernels["halves"]

    @compile_fullgraph
    def function(x):
        half, irregular_output = kernel(x)
        return half.reshape(half.shape[0] * 128) / irregular_output.shape[0], irregular_output + half.shape[0]

    for rows, length in (16, 7), (8, 3), (32, 5), (16, 7):
        x = randn(rows, 128)
        (device_x,) = to_device(x)
        mark_dynamic(device_x, 0)
        half, irregular_output = function(device_x)
        assert_close(half, (x[::2] * 2).flatten() / length)
        assert_close(irregular_output, torch.ones(length) * x.sum() + rows // 2)


def test_compiled_graph_distinguishes_initially_equal_scalars(kernels):
    def make_model(kernel):
        def function(x, w, shift, scale, steps, count):
            count.add_(1)
            return kernel(x * 2.5, w, shift, steps)[0] * scale + count

        return function

    actual_function = compile_fullgraph(make_model(kernels["mixed"]))
    expected_function = make_model(mixed)
    for shift, scale, steps, count in (2.5, 2.5, 3, 3), (0.5, 4.0, 5, 7), (1.0, 0.0, 2, 2):
        inputs = (
            *MIXED_INPUTS[:2],
            torch.tensor(shift),
            torch.tensor(scale),
            make_int32_tensor(steps)[0],
            make_int32_tensor(count)[0],
        )
        on_device = to_device(*inputs[:2]) + [
            torch.full((), tensor.item(), dtype=tensor.dtype, device=DEVICE) for tensor in inputs[2:]
        ]
        assert_close(actual_function(*on_device), expected_function(*inputs))
        assert on_device[-1].item() == count + 1


def test_compiled_call_returns_nested_results(build_fixture):
    kernel = pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)["nested"]
    x, y = make_random_tensors(2, 8, 128)

    @compile_fullgraph
    def function(x, y, unused):
        output = kernel([x, y], {"a": x, "b": y, "c": None}, unused)
        return output["z"][0] + output["a"][0], output["z"][1]

    total, missing_output = function(*to_device(x, y, make_int32_tensor(0)[0]))
    assert missing_output is None
    assert_close(total, x + y + x * y)


@pytest.mark.parametrize("name", ["flash", "gmm"])
def test_operator_passes_opcheck(kernels, name):
    inputs, static = {
        "flash": (make_random_tensors(3, 1, 2, 128, 128), {"causal": True, "sm_scale": 0.125}),
        "gmm": ([randn(128, 128), randn(3, 128, 128), make_int32_tensor(100, 0, 28)], {}),
    }[name]
    tensors = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in to_device(*inputs)]
    results = torch.library.opcheck(kernels[name].operator(*tensors, **static), (tensors,), raise_exception=False)
    # torch implements `test_autograd_registration` only for CPU, CUDA and XPU tensors.
    assert "NYI devices" in str(results.pop("test_autograd_registration"))
    assert list(results.values()) == ["SUCCESS"] * 3


def test_rebuilt_kernel_registers_new_operator(project):
    x = torch.zeros(8, 128, device=DEVICE)
    function = compile_fullgraph(lambda kernel, x: kernel(x))
    loaded_kernels = []
    for amount in 1, 2:
        project.write("kernel.py", make_add_kernel_source(amount)).write("kernels.yaml", make_manifest()).build()
        loaded_kernels.append(pallas_aot.load(project.registry)["k"])
    assert loaded_kernels[0].operator(x).name() != loaded_kernels[1].operator(x).name()
    assert loaded_kernels[1].operator(x) is pallas_aot.load(project.registry)["k"].operator(x)
    assert [function(kernel, x)[0, 0].item() for kernel in loaded_kernels * 2] == [1, 2, 1, 2]
