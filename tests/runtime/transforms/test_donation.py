"""`kernel.in_place` donates a buffer only if no other tensor can still read it."""

import copy

import pytest
from support import DEVICE, format_tpu_target, make_slow_case, requires_torch_xla, skip_without_backend

skip_without_backend()

import torch
from support.models import compile_fullgraph
from support.references import (
    assert_close,
    defer_execution,
    make_random_tensors,
    open_device,
    randn,
    synchronize_device,
    to_device,
)

import pallas_aot

X, Y = make_random_tensors(2, 8, 128)


def assign_to_slice(tensor):
    destination = torch.empty_like(tensor)
    destination[:] = tensor
    return destination


# Ways to copy a tensor. In torch_xla and torch_tpu, most return a tensor that shares the source's device buffer.
COPY_FUNCTIONS = {
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "product": lambda tensor: tensor * 10 / 10,
    "copy_": lambda tensor: torch.empty_like(tensor).copy_(tensor),
    "to": lambda tensor: tensor.to(tensor.device, copy=True),
    "slice_assignment": assign_to_slice,
}


@pytest.fixture(scope="module")
def kernels(build_fixture):
    open_device()
    return pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)


@pytest.fixture
def subtract_(kernels):
    torch._dynamo.reset()
    return kernels["subtract"].in_place({"x": 0})


def upload_tensors(*tensors):
    uploaded = to_device(*tensors)
    synchronize_device()
    return uploaded


@pytest.mark.parametrize("should_sync", [False, True], ids=["pending", "synced"])
def test_update_preserves_copies_of_tensor(subtract_, maybe_compile, should_sync):
    step = maybe_compile(lambda x, y: subtract_(x, y))
    x, y = upload_tensors(X, Y)
    for step_count, make_copy in enumerate([*COPY_FUNCTIONS.values(), torch.clone]):
        with defer_execution():
            snapshot = make_copy(x)
        if should_sync:
            synchronize_device()
        step(x, y)
        synchronize_device()
        assert_close(snapshot, X - step_count * Y)
        assert_close(x, X - (step_count + 1) * Y)


@pytest.mark.parametrize("should_sync", [False, True], ids=["pending", "synced"])
def test_update_of_copy_preserves_its_source(subtract_, maybe_compile, should_sync):
    step = maybe_compile(lambda x, y: subtract_(x, y))
    template, y = upload_tensors(X, Y)
    for make_copy in [*COPY_FUNCTIONS.values(), torch.clone]:
        x = make_copy(template)
        if should_sync:
            synchronize_device()
        step(x, y)
        synchronize_device()
        assert_close(template, X)
        assert_close(x, X - Y)


@pytest.mark.parametrize("should_sync", [False, True], ids=["uploaded", "synced"])
def test_update_preserves_copy_that_is_read_before_the_next_sync(subtract_, maybe_compile, should_sync):
    step = maybe_compile(lambda x, y: subtract_(x, y))
    for make_copy in COPY_FUNCTIONS.values():
        x, y = upload_tensors(X, Y) if should_sync else to_device(X, Y)
        snapshot = make_copy(x)
        step(x, y)
        assert_close(snapshot, X)
        synchronize_device()
        assert_close(snapshot, X)
        assert_close(x, X - Y)


def test_compiled_update_after_eager_update_preserves_earlier_clone(subtract_):
    step = compile_fullgraph(lambda x, y: subtract_(x, y))
    x, y = upload_tensors(X, Y)
    step(x, y)
    synchronize_device()
    snapshot = x.clone()
    subtract_(x, y)
    step(x, y)
    assert_close(snapshot, X - Y)
    assert_close(x, X - 3 * Y)


def test_compiled_update_after_torch_update_preserves_pending_product(subtract_):
    step = compile_fullgraph(lambda x, y: subtract_(x, y))
    x, y = upload_tensors(X, Y)
    step(x, y)
    synchronize_device()
    product = x * 10
    x.mul_(2)
    step(x, y)
    assert_close(product, 10 * (X - Y))


def test_eager_update_after_compiled_update_of_copy_preserves_its_source(subtract_):
    step = compile_fullgraph(lambda x, y: subtract_(x, y))
    template, x, y = upload_tensors(X, X, Y)
    step(x, y)
    x.copy_(template)
    step(x, y)
    subtract_(x, template)
    synchronize_device()
    assert_close(template, X)
    assert_close(x, -Y)


def test_compiled_read_of_eagerly_updated_tensor_preserves_earlier_copies(subtract_):
    """torch_xla computes only the pending inputs of a compiled graph, and donates their sources in doing so."""
    double = compile_fullgraph(lambda x: x * 2)
    x, y = upload_tensors(X, Y)
    double(x)
    snapshot = x.clone()
    product = x * 10
    subtract_(x, y)
    assert_close(double(x), 2 * (X - Y))
    assert_close(snapshot, X)
    assert_close(product, 10 * X)


@pytest.mark.parametrize(
    ("shape", "make_view"),
    [
        pytest.param((2, 8, 128), lambda base: base[1], id="index"),
        pytest.param((1024,), lambda base: base.view(8, 128), id="reshape"),
        make_slow_case((2, 8, 128), lambda base: base[0]),
        make_slow_case((128, 8), lambda base: base.t()),
        make_slow_case((8, 256), lambda base: base[:, ::2]),
        make_slow_case((8, 128), lambda base: base.detach()),
    ],
)
def test_update_of_view_updates_its_base(subtract_, maybe_compile, shape, make_view):
    step = maybe_compile(lambda x, y: subtract_(x, y))
    expected = randn(*shape)
    base, y = upload_tensors(expected.clone(), Y)
    for _ in range(2):
        step(make_view(base), y)
        make_view(expected).sub_(Y)
        assert_close(base, expected)


@pytest.mark.parametrize(
    ("make_alias", "alias_schedule"),
    [
        pytest.param(lambda tensor: tensor, [True, False], id="same"),
        pytest.param(COPY_FUNCTIONS["copy_"], [True, False, True], id="copy_"),
        # torch itself miscompiles an update of an input that is a view of another input at the first call.
        pytest.param(torch.detach, [False, True], id="detach"),
    ],
)
def test_update_accepts_its_own_buffer_as_another_argument(subtract_, maybe_compile, make_alias, alias_schedule):
    step = maybe_compile(lambda x, y: subtract_(x, y))
    for should_alias in alias_schedule:
        x, y = upload_tensors(X, Y)
        other = make_alias(x) if should_alias else y
        synchronize_device()
        step(x, other)
        synchronize_device()
        assert torch.equal(x.cpu(), X - (X if should_alias else Y))


@pytest.mark.filterwarnings("ignore:Found tensor with shape")
def test_compiled_update_preserves_old_value_for_a_later_partition(subtract_):
    def update_and_read(x, y):
        old = x.clone()
        # Both compilers split a graph at an operation on the CPU.
        total = subtract_(x, y).sum().cpu().abs().to(DEVICE)
        return old * total

    step = compile_fullgraph(update_and_read)
    for _ in range(2):
        x, y = upload_tensors(X, Y)
        assert_close(step(x, y), X * (X - Y).sum().abs())
        assert_close(x, X - Y)


def test_operator_of_in_place_kernel_preserves_its_inputs(subtract_, maybe_compile):
    x, y = upload_tensors(X, Y)
    operator = subtract_.operator(x, y)
    assert_close(maybe_compile(lambda x, y: operator([x, y])[0])(x, y), X - Y)
    synchronize_device()
    assert_close(x, X)


def test_rejected_update_under_vmap_preserves_tensor(subtract_):
    x, batch = upload_tensors(X, torch.stack([Y, Y]))
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(lambda y: subtract_(x, y))(batch)
    synchronize_device()
    assert_close(x, X)


def test_compiled_exported_program_preserves_clone(subtract_):
    class Update(torch.nn.Module):
        def forward(self, x, y):
            return subtract_(x, y).sum()

    program = torch.export.export(Update(), tuple(upload_tensors(X, Y))).module()
    counters = torch._dynamo.utils.counters["aot_autograd"]
    for _ in range(2):
        torch._dynamo.reset()
        hit_count = counters["autograd_cache_hit"]
        x, y = upload_tensors(X, Y)
        snapshot = x.clone()
        compile_fullgraph(program)(x, y)
        assert_close(snapshot, X)
        assert_close(x, X - Y)
    if DEVICE == "tpu":  # torch_tpu has read the second executable from its compilation cache.
        assert counters["autograd_cache_hit"] == hit_count + 1


@requires_torch_xla
def test_torch_xla_resumes_donation_after_copying_shared_buffer(subtract_, maybe_compile):
    import torch_xla

    get_address = torch_xla._XLAC._unsafe_buffer_pointer
    step = maybe_compile(lambda x, y: x.sum() + subtract_(x, y).sum())
    x, y = upload_tensors(X, Y)
    snapshot = x.clone()
    step(x, y)
    synchronize_device()
    address = get_address(x)
    for _ in range(3):
        step(x, y)
        torch_xla.sync()
        step(x, y)
        step(x, y)
        synchronize_device()
        assert get_address(x) == address
    assert_close(snapshot, X)
    assert_close(x, X - 10 * Y)
