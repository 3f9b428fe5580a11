"""A repeated call is matched by a guard, which must distinguish everything that the call cache key does."""

import math
import types

import pytest
from support import DEVICE, format_tpu_target, skip_without_backend

skip_without_backend()

import torch
from support.references import assert_close, make_int32_tensor, make_random_tensors, randn, to_device

import pallas_aot
from pallas_aot import CallError, DeviceError, GradientError, UndeclaredCallError

# The kernel `scaled` adds an offset that identifies the type of its static `factor`, with the sign of `factor`.
TYPE_OFFSETS = {bool: 10, int: 100, float: 1000}


@pytest.fixture
def kernels(build_fixture):
    return pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)


def warm_up(kernel, *args, **kwargs):
    """Call `kernel` twice, which caches a launcher and then creates its guard. Return `kernel`."""
    for _ in range(2):
        kernel(*args, **kwargs)
    return kernel


def test_alternating_calls_compute_no_cache_key(kernels, monkeypatch):
    def make_calls():
        for dtype in torch.float32, torch.int32:
            assert kernels["copy"](torch.ones(32, 128, dtype=dtype).to(DEVICE)).dtype == dtype
        with torch.autocast(DEVICE, dtype=torch.bfloat16):
            x = randn(128, 32)
            assert_close(kernels["copy"](to_device(x)[0].T), x.T)

    for _ in range(3):
        make_calls()
    monkeypatch.delattr(pallas_aot.Kernel, "_call_through_cache")
    make_calls()


def test_guard_matches_every_pattern_of_repeated_tensors(kernels, monkeypatch):
    x, y, z = to_device(*make_random_tensors(3, 8, 128))
    patterns = [(x, y, z), (x, x, x), (x, x, y), (x, y, x), (y, x, x)]
    expected = [kernels["three"](*tensors, causal=True).cpu() for tensors in patterns]
    monkeypatch.delattr(pallas_aot.Kernel, "_call_through_cache")
    for tensors, expected_output in zip(patterns, expected):
        assert_close(kernels["three"](*tensors, causal=True), expected_output)


@pytest.fixture
def guard_constructions(monkeypatch):
    """A list that gets an item for each call of torch's `TensorGuards`."""
    constructions = []
    tensor_guards = torch._C._dynamo.guards.TensorGuards

    def create_guard(*tensors, **options):
        constructions.append(len(tensors))
        return tensor_guards(*tensors, **options)

    monkeypatch.setattr(torch._C._dynamo.guards, "TensorGuards", create_guard)
    return constructions


def test_guards_are_reused_when_alternating_calls_exceed_recent_guard_limit(kernels, guard_constructions):
    tensors = to_device(*(torch.ones(32, 128, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.bfloat16)))

    def call_all():
        for tensor in tensors:
            for is_autocast_enabled in False, True:
                with torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=is_autocast_enabled):
                    assert kernels["copy"](tensor).dtype == tensor.dtype

    for _ in range(3):
        call_all()
    guard_constructions.clear()
    call_all()
    assert not guard_constructions


@pytest.mark.parametrize("difference", ["missing", "other parameters", "never matches"])
def test_unusable_guard_falls_back_to_cache_key(kernels, monkeypatch, difference):
    constructions = []

    def create_guard(*tensors, **options):
        constructions.append(len(tensors))
        if difference == "other parameters":
            raise TypeError("unexpected keyword argument 'dynamic_dims_sizes'")
        return types.SimpleNamespace(check=lambda *tensors: False)

    monkeypatch.setattr(torch._C._dynamo.guards, "TensorGuards", create_guard)
    if difference == "missing":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    x, y = make_random_tensors(2, 8, 128)
    for _ in range(5):
        assert_close(kernels["subtract"](*to_device(x, y)), x - y)
    assert len(constructions) <= 1


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda kernel, x: kernel(x, x, x[:4], causal=True), UndeclaredCallError),
        (lambda kernel, x: kernel(x, x, x[None], causal=True), UndeclaredCallError),
        (lambda kernel, x: kernel(x, x.half(), x, causal=True), UndeclaredCallError),
        (lambda kernel, x: kernel(x, x, x, causal=1), UndeclaredCallError),
        (lambda kernel, x: kernel(x, x, x), UndeclaredCallError),
        (lambda kernel, x: kernel(x, x, None, causal=True), UndeclaredCallError),
        (lambda kernel, x: kernel(x, x, x, casual=True), CallError),
        (lambda kernel, x: kernel(x, x, x, True, causal=True), CallError),
        (lambda kernel, x: kernel(x, x, x, causal=True, more=1), CallError),
        (lambda kernel, x: kernel(x, x, causal=True), CallError),
        (lambda kernel, x: kernel(x, x.cpu(), x, causal=True), DeviceError),
        (lambda kernel, x: kernel(x, x, x.clone().requires_grad_(), causal=True), GradientError),
    ],
)
def test_guard_rejects_call_with_different_arguments(kernels, call, error):
    (x,) = to_device(randn(8, 128))
    with pytest.raises(error):
        call(warm_up(kernels["three"], x, x, x, causal=True), x)


def test_guard_preserves_gradient_after_calls_without_one(kernels):
    x = to_device(randn(8, 128))[0].requires_grad_()
    with torch.no_grad():
        kernel = warm_up(kernels["subtract"], x, x)
    with pytest.raises(GradientError):
        kernel(x, x)


def test_guard_distinguishes_equal_numbers_by_type_and_sign(kernels):
    (x,) = to_device(torch.ones(8, 128))
    for factor in 1, 1.0, True, 0.0, -0.0:
        expected = factor + math.copysign(TYPE_OFFSETS[type(factor)], factor)
        assert [kernels["scaled"](x, factor)[0, 0].item() for _ in range(3)] == [expected] * 3


def test_guard_distinguishes_equal_numbers_in_tuple(kernels):
    (x,) = to_device(torch.ones(8, 128))
    with pytest.raises(UndeclaredCallError):
        warm_up(kernels["scaled"], x, axes=(0,))(x, axes=(0.0,))


def test_guard_accepts_reordered_keywords_and_dict_keys(kernels):
    x, y, a, b = make_random_tensors(4, 8, 128)
    device_x, device_y, device_a, device_b, unused = to_device(x, y, a, b, make_int32_tensor(0)[0])
    kernel = warm_up(
        kernels["nested"], pair=[device_x, device_y], named={"a": device_a, "b": device_b, "c": None}, unused=unused
    )
    output = kernel(unused=unused, named={"c": None, "b": device_b, "a": device_a}, pair=[device_x, device_y])
    assert_close(output["a"][1], b + torch.arange(1024).reshape(8, 128) - a)
    with pytest.raises(UndeclaredCallError):
        kernel(pair=[device_x, device_y], named={"a": device_a, "b": device_b, "d": None}, unused=unused)
