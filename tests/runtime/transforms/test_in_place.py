"""`kernel.in_place`, and the effect of a kernel's input-output alias on the caller's tensors."""

import pickle

import pytest
from support import format_tpu_target, requires_torch_xla, skip_without_backend

skip_without_backend()

import torch
from support.models import affine, compile_fullgraph
from support.references import (
    assert_close,
    assert_same_gradients,
    make_int32_tensor,
    make_random_tensors,
    open_device,
    randn,
    synchronize_device,
    to_device,
)

import pallas_aot
from pallas_aot import CallError, UsageError
from pallas_aot.runtime.dispatch.binding import TORCH_DTYPES

CACHE = randn(6, 8, 128)
ROWS = randn(3, 8, 128)
SLOTS = make_int32_tensor(4, 1, 2)
UPDATED_CACHE = CACHE.index_put((SLOTS.long(),), 2 * ROWS)


@pytest.fixture(scope="module")
def kernels(build_fixture):
    open_device()
    return pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)


@pytest.fixture
def inputs():
    torch._dynamo.reset()
    tensors = to_device(CACHE, ROWS, SLOTS, make_int32_tensor(3)[0])
    synchronize_device()
    return tensors


def test_alias_without_in_place_preserves_input(kernels, maybe_compile, inputs):
    step = maybe_compile(lambda *args: kernels["update"](*args))
    for _ in range(3):
        output = step(*inputs)
        synchronize_device()
        assert_close(output, UPDATED_CACHE)
    assert torch.equal(inputs[0].cpu(), CACHE)


def test_in_place_updates_tensor_and_its_views(kernels, maybe_compile, inputs):
    cache, rows, slots, count = inputs
    update = kernels["update"].in_place({"cache": 0})
    row = cache[4]
    step = maybe_compile(lambda cache, rows: update(count=count, slots=slots, rows=rows, cache=cache))
    for factor in 1, 2, 3:
        assert step(cache, rows * factor) is cache
        synchronize_device()
        assert_close(cache, CACHE.index_put((SLOTS.long(),), 2 * factor * ROWS))
    assert_close(row, 6 * ROWS[0])
    assert torch.equal(rows.cpu(), ROWS)
    kernels["update"](cache, rows, slots, count)  # The kernel without `in_place` still leaves `cache` unchanged.
    assert_close(cache[4], 6 * ROWS[0])


def test_in_place_preserves_clones_and_rest_of_base_tensor(kernels, inputs):
    cache, *rest = inputs
    update = kernels["update"].in_place({"cache": 0})
    snapshot = cache.clone()
    layers = torch.stack([cache, cache])
    updated_clone = snapshot.clone()
    for tensor in updated_clone, cache, layers[1]:
        update(tensor, *rest)
    synchronize_device()
    for actual, expected in (
        (snapshot, CACHE),
        (updated_clone, UPDATED_CACHE),
        (cache, UPDATED_CACHE),
        (layers, torch.stack([CACHE, UPDATED_CACHE])),
    ):
        assert_close(actual, expected)


def test_in_place_on_clone_or_slice_in_graph_preserves_source(kernels, maybe_compile, inputs):
    cache, *rest = inputs
    update = kernels["update"].in_place({"cache": 0})
    layers = to_device(torch.stack([CACHE, CACHE]))[0]
    step = maybe_compile(lambda cache, layers, *rest: (update(cache.clone(), *rest), update(layers[0], *rest).sum()))
    for _ in range(2):
        output, _ = step(cache, layers, *rest)
        synchronize_device()
    for actual, expected in (output, UPDATED_CACHE), (cache, CACHE), (layers, torch.stack([UPDATED_CACHE, CACHE])):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", sorted(TORCH_DTYPES.keys() - {"c64"}))
def test_in_place_supports_every_dtype(kernels, name):
    x = (randn(32, 128).abs() * 20 + 1).to(TORCH_DTYPES[name])
    (tensor,) = to_device(x)
    assert kernels["copy"].in_place({"x": 0})(tensor) is tensor
    assert torch.equal(tensor.cpu().float(), x.float())


@requires_torch_xla
def test_in_place_donates_buffer_in_torch_xla(kernels, maybe_compile, inputs):
    import torch_xla

    update = kernels["update"].in_place({"cache": 0})
    address = torch_xla._XLAC._unsafe_buffer_pointer(inputs[0])
    maybe_compile(lambda *args: update(*args))(*inputs)
    synchronize_device()
    assert torch_xla._XLAC._unsafe_buffer_pointer(inputs[0]) == address


def test_in_place_supports_nested_tensors_and_results(kernels):
    x, y, a, b = make_random_tensors(4, 8, 128)
    device_x, device_y, device_a, device_b, unused = to_device(x, y, a, b, make_int32_tensor(0)[0])
    kernel = pickle.loads(pickle.dumps(kernels["nested"].in_place({"pair[1]": 0, "named.a": 1})))
    output = kernel([device_x, device_y], {"b": device_b, "a": device_a, "c": None}, unused)
    assert output["z"][0] is device_y
    assert output["a"][0] is device_a
    assert output["z"][1] is None
    for actual, expected in (device_x, x), (device_y, x + y), (device_a, x * y), (device_b, b):
        assert_close(actual, expected)


def test_in_place_updates_padded_tensor(kernels, maybe_compile):
    x, y = make_random_tensors(2, 10, 256)
    spec = ("rows", None)
    kernel = kernels["blocked"].padded([spec, spec], spec).in_place({"x": 0})
    device_x, device_y = to_device(x, y)
    maybe_compile(lambda x, y: kernel(x, y))(device_x, device_y)
    assert_close(device_x, x - y)


@pytest.fixture(scope="module")
def affine_in_place(build_fixture):
    registry = build_fixture("training", "cpu", format_tpu_target("v6e")).registry
    return pallas_aot.load(registry)["affine"].in_place({"x": 0})


def test_compiled_in_place_gradients_match_reference(affine_in_place):
    actual_function = compile_fullgraph(lambda x, w: affine_in_place(x * 2, w))
    assert_same_gradients(actual_function, lambda x, w: affine(x * 2, w), randn(8, 128), randn(128, 128) / 8)


def test_in_place_rejects_leaf_that_requires_gradient(affine_in_place):
    x = randn(8, 128)
    w = randn(128, 128) / 8
    leaf = to_device(x)[0].requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        affine_in_place(leaf, *to_device(w))
    assert torch.equal(leaf.cpu(), x)


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        ("cache", UsageError, "Invalid `outputs` 'cache'"),
        ({"cache": 0, "rows": 0}, UsageError, "one output to two tensors"),
        ({"cahce": 0}, CallError, r"no tensor cahce to update\. Did you mean cache"),
        ({"cache": 1}, CallError, "output 1 to cache, which is out of range: update has 1 output"),
        ({"rows": 0}, CallError, r"output 0: f32\[6, 8, 128\] into rows: f32\[3, 8, 128\]"),
    ],
)
def test_invalid_in_place_call_modifies_nothing(kernels, inputs, outputs, error, message):
    with pytest.raises(error, match=message):
        kernels["update"].in_place(outputs)(*inputs)
    assert torch.equal(inputs[0].cpu(), CACHE)
