"""Tests of the stock kernels on the CPU: through the drop-in replacement in torch_xla, and by name in torch_tpu."""

import re

import pytest
from support import DEVICE, Project, format_tpu_target, make_slow_case, requires_torch_xla, skip_without_backend

skip_without_backend()

import torch
from stock_cases import CASES, UNUSED_ROW_CASES, build_selected_cases, make_ragged_inputs, use_kernels
from support import references as ref
from support.references import assert_close, assert_same_gradients, make_random_tensors, to_device

import pallas_aot

if DEVICE == "xla":
    from torch_xla.experimental import custom_kernel
    from torch_xla.experimental.custom_kernel import FlashAttention, flash_attention, gmm, gmm_backward
    from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention

# The cases that are marked slow. Faster cases cover the same kernels, and no other test in this module needs a build
# for these input shapes.
SLOW_CASES = {"flash causal bf16", "flash bias", "flash rank 5", "flash short", "flash padded", "flash padded bias"}
SLOW_CASES |= {"flash padded segments", "splash grouped heads", "splash causal window", "splash padded", "tgmm padded"}
SLOW_CASES |= {"paged capped f32", "paged padded", "multi-query padded", "quantized tuned"}
INDEX_INPUT_CASES = ["gmm transposed with an offset", "tgmm", "paged", "multi-query", "ragged"]
MAX_SPLASH_REGISTRY_BYTES = 300_000  # A registry that stored the attention mask as boolean blocks would be larger.


@pytest.fixture(scope="module")
def kernels(tmp_path_factory, request):
    ref.open_device()
    project = Project(tmp_path_factory.mktemp("stock")).write("kernels.yaml", "targets: cpu")
    kernels = pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")
    return build_selected_cases(kernels, request)


@pytest.fixture
def active_kernels(kernels):
    """Route the calls of the cases to the stock kernels for the duration of a test."""
    with use_kernels(kernels) as context:
        yield context


@pytest.fixture
def replacement(active_kernels):
    """Return the active replacement of torch_xla's kernels. Skip the test on another backend."""
    if DEVICE != "xla":
        pytest.skip("This test calls torch_xla's own functions.")
    return active_kernels


@pytest.mark.parametrize("name", [make_slow_case(name) if name in SLOW_CASES else name for name in CASES])
def test_stock_kernel_matches_torch_reference(active_kernels, name):
    case = CASES[name]
    inputs = case.make_inputs()
    output = case.call(*to_device(*inputs))
    assert output.dtype == inputs[0].dtype
    assert_close(output, case.reference(*inputs))
    if case.grad_indices:
        assert_same_gradients(case.call, case.reference, *inputs, grad_indices=case.grad_indices)


@pytest.mark.parametrize("name", UNUSED_ROW_CASES)
def test_rows_outside_groups_and_sequences_are_zero(active_kernels, name):
    case = UNUSED_ROW_CASES[name]
    inputs = case.make_inputs()
    output = case.call(*to_device(*inputs))
    expected = case.reference(*inputs)
    assert_close(output, expected)
    is_invalid_row = (expected == 0).all(-1)
    assert is_invalid_row.any()
    assert not output.cpu()[is_invalid_row].any()
    if case.grad_indices:
        assert_same_gradients(case.call, case.reference, *inputs, grad_indices=case.grad_indices)


def test_stock_kernel_replaces_torch_xla_flash_attention_imported_earlier(replacement):
    q = ref.randn(2, 128, 128)
    (k, v) = make_random_tensors(2, 2, 256, 128)
    expected = ref.attention(q, k, v, scale=0.125)
    assert_close(flash_attention(*to_device(q, k, v), sm_scale=0.125), expected)
    assert_close(FlashAttention.apply(*to_device(q, k, v), False, None, None, 0.125, None, None, None), expected)


def test_stock_kernel_replaces_torch_xla_gmm_imported_earlier(replacement):
    lhs, rhs, sizes = CASES["GMM"].make_inputs()
    assert_close(gmm(*to_device(lhs, rhs, sizes), (512, 512, 512)), ref.gmm(lhs, rhs, sizes))
    lhs_gradient, rhs_gradient = gmm_backward(*to_device(lhs, lhs, rhs, sizes))
    assert_close(lhs_gradient, ref.gmm(lhs, rhs.transpose(1, 2), sizes))
    assert_close(rhs_gradient, ref.tgmm(lhs.T, lhs, sizes))


def test_replaced_torch_ops_xla_flash_attention_has_gradients_under_torch_compile(replacement):
    function = torch.compile(lambda *qkv: torch.ops.xla.flash_attention(*qkv, True), backend="openxla", fullgraph=True)
    assert_same_gradients(function, lambda *qkv: ref.attention(*qkv, True), *make_random_tensors(3, 1, 2, 128, 128))


def test_compiled_flash_attention_bypasses_torch_xla_forward(replacement):
    function = torch.compile(lambda *qkv: 2 * flash_attention(*qkv, True), backend="openxla")
    assert_same_gradients(function, lambda *qkv: 2 * ref.attention(*qkv, True), *make_random_tensors(3, 1, 2, 128, 128))


def test_replaced_torch_xla_operators_run_in_inference_mode(replacement):
    case = CASES["ragged windowed f32"]
    with torch.inference_mode():
        assert_close(case.call(*to_device(*case.make_inputs())), case.reference(*case.make_inputs()))


def test_ragged_attention_with_use_kernel_false_calls_torch_xla_reference(replacement):
    inputs = make_ragged_inputs(torch.float32)
    assert_close(custom_kernel.ragged_paged_attention(*inputs, use_kernel=False), ref.compute_ragged_attention(*inputs))


def test_undo_restores_torch_xla_kernels(replacement):
    imported_while_replaced = custom_kernel.gmm
    replacement.undo()
    inputs = to_device(*CASES["gmm"].make_inputs())
    for call in gmm, imported_while_replaced, custom_kernel.gmm, torch.ops.xla.gmm, flash_attention:
        with pytest.raises(ModuleNotFoundError, match="jax"):
            call(*inputs)


@requires_torch_xla
def test_splash_with_long_window_has_small_registry_and_passes_verify(project):
    qkv = ", ".join(f'{name}: "bf16[1, 1, 8192, 128]"' for name in "qkv")
    config = '{"attentiontype_local_sliding": true, "slide_window_size": 4096}'
    signature = f"{{args: {{{qkv}}}, static: {{config: '{config}'}}}}"
    project.write_default_project(
        function="pallas_aot.stock:splash_attention", targets=format_tpu_target("v6e"), signatures=signature
    ).build()
    assert sum(map(len, project.read_files().values())) < MAX_SPLASH_REGISTRY_BYTES
    assert "3 payloads: 3 passed" in project.run_cli("verify").stdout


def test_splash_rejects_segment_ids_for_unequal_lengths(replacement):
    q, kv, ids = to_device(torch.ones(1, 1, 1, 128), torch.ones(1, 1, 128, 128), torch.zeros(1, 128, dtype=torch.int32))
    with pytest.raises(pallas_aot.BuildError, match="as long as both q and k"):
        splash_attention(q, kv, kv, SplashAttentionConfig().to_json(), ids, False)


def test_flash_attention_follows_edits_of_default_block_sizes(kernels, replacement, monkeypatch):
    case = CASES["flash padded causal"]
    inputs = to_device(*case.make_inputs())
    original_hlo = ref.get_pending_hlo(case.call(*inputs))
    edits = {"block_q": 128, "block_k_major": 384, "block_k_dkv": 128}
    with monkeypatch.context() as patch:
        patch.setattr(FlashAttention, "DEFAULT_BLOCK_SIZES", FlashAttention.DEFAULT_BLOCK_SIZES | edits)
        assert ref.get_pending_hlo(case.call(*inputs)) != original_hlo
        assert_same_gradients(case.call, case.reference, *case.make_inputs())
    assert kernels["flash_attention"].supports(*inputs, True, sm_scale=0.125, **edits)
    assert ref.get_pending_hlo(case.call(*inputs)) == original_hlo


def test_gmm_backward_accepts_inputs_that_require_grad(replacement):
    lhs, rhs, sizes = CASES["GMM"].make_inputs()
    lhs_gradient, rhs_gradient = gmm_backward(
        *to_device(lhs), *(tensor.requires_grad_() for tensor in to_device(lhs, rhs)), *to_device(sizes)
    )
    assert_close(lhs_gradient, ref.gmm(lhs, rhs.transpose(1, 2), sizes))
    assert_close(rhs_gradient, ref.tgmm(lhs.T, lhs, sizes))


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [(name, False) for name in ("tgmm", "paged", "multi-query", "ragged", "quantized untuned")]
    + [("tgmm", True), ("quantized untuned", True)],
)
def test_missing_gradient_raises_only_in_backward_pass(replacement, name, is_compiled):
    case = CASES[name]
    first, *rest = to_device(*case.make_inputs())
    call = torch.compile(case.call, backend="openxla", fullgraph=True) if is_compiled else case.call
    output = call(first.requires_grad_(), *rest)
    assert_close(output, case.reference(*case.make_inputs()))
    with pytest.raises(pallas_aot.GradientError, match="no backward pass"):
        output.sum().backward()


def widen_to_int64(tensors):
    return [tensor.long() if tensor.dtype == torch.int32 else tensor for tensor in tensors]


@pytest.mark.parametrize("name", INDEX_INPUT_CASES)
def test_stock_kernels_accept_int64_index_inputs(replacement, name):
    case = CASES[name]
    inputs = widen_to_int64(case.make_inputs())
    output = case.call(*to_device(*inputs))
    assert output.dtype == inputs[0].dtype
    assert_close(output, case.reference(*inputs))


@pytest.mark.parametrize("name", INDEX_INPUT_CASES)
def test_int64_input_that_overflows_int32_raises(replacement, name):
    case = CASES[name]
    inputs = widen_to_int64(case.make_inputs())
    case.call(*to_device(*inputs))  # Cache the call first, since the int32 overflow check must also run on a cache hit.
    inputs[-1] += 2**32  # A truncating cast to int32 would discard the added 2**32.
    with pytest.raises(pallas_aot.CallError, match=r"has the value 42949\d+, which overflows int32"):
        case.call(*to_device(*inputs))


def test_int32_overflow_in_unevaluated_lazy_int64_tensor_returns_nan(replacement):
    case = CASES["gmm large"]
    lhs, rhs, group_sizes = to_device(*widen_to_int64(case.make_inputs()))
    assert case.call(lhs, rhs, group_sizes + 2**32).cpu().isnan().all()


def test_int64_overflow_after_in_place_update_raises(replacement):
    case = CASES["gmm large"]
    lhs, rhs, group_sizes = to_device(*widen_to_int64(case.make_inputs()))
    case.call(lhs, rhs, group_sizes)
    group_sizes -= 2**32
    ref.synchronize_device()
    with pytest.raises(pallas_aot.CallError, match="group_sizes of gmm has the value -42949"):
        case.call(lhs, rhs, group_sizes)


def test_compiled_operator_narrows_int64_with_overflow_check(replacement):
    case = CASES["gmm large"]
    function = torch.compile(case.call, backend="openxla", fullgraph=True)
    assert_same_gradients(function, case.reference, *widen_to_int64(case.make_inputs()))
    lhs, rhs, group_sizes = to_device(*widen_to_int64(case.make_inputs()))
    with pytest.raises(pallas_aot.CallError, match="group_sizes of gmm has the value 42949"):
        function(lhs.requires_grad_(), rhs.requires_grad_(), group_sizes + 2**32)


@requires_torch_xla
def test_renumbering_segment_ids_uses_no_scatter_or_gather():
    """On a TPU, torch_xla lowers a scatter or a gather to a comparison of shape `[batch, length, length]`."""
    from pallas_aot.runtime.adapters.torch_xla.calls import narrow_segment_ids

    ids = torch.randint(3, (2, 4096), generator=torch.Generator().manual_seed(0))
    (renumbered,) = narrow_segment_ids(*to_device(ids * 2**40))
    assert not re.search(r"scatter|gather|4096,4096", ref.get_pending_hlo(renumbered))
    assert torch.equal(renumbered.cpu(), ids.int() + 1)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
@pytest.mark.parametrize("name", ["flash segments", "splash"])
def test_64_bit_segment_ids_stay_distinct(replacement, name, dtype):
    case = CASES[name]
    q, k, v, *ids = case.make_inputs()
    # The keys have a segment id that no query has. All the ids become equal if they are narrowed to 32 bits.
    ids[0] = torch.arange(256).expand_as(ids[0]) % 2 * 2
    ids = [(2**60 - tensor.long() * 2**32).to(dtype) for tensor in ids]
    assert_close(case.call(*to_device(q, k, v, *ids)), case.reference(q, k, v, *ids))


def test_float_segment_ids_that_require_grad_get_no_gradient(replacement):
    case = CASES["flash float segments"]
    inputs = [tensor.requires_grad_() for tensor in to_device(*case.make_inputs())]
    case.call(*inputs).sum().backward()
    assert [tensor.grad is None for tensor in inputs] == [False, False, False, True, True]


def test_gmm_accepts_python_integer_as_group_offset(replacement):
    case = CASES["gmm transposed with an offset"]
    assert_same_gradients(
        lambda *args: case.call(*args, 1), lambda *args: case.reference(*args, 1), *case.make_inputs()[:3]
    )


def test_flash_attention_accepts_cpu_tensors_as_static_arguments(replacement):
    qkv = CASES["flash rank 3"].make_inputs()
    output = flash_attention(*to_device(*qkv), torch.tensor(False), sm_scale=torch.tensor(0.125))
    assert_close(output, ref.attention(*qkv, scale=0.125))


def test_splash_attention_accepts_cpu_tensor_as_static_argument(replacement):
    qkv = CASES["splash capped"].make_inputs()
    output = splash_attention(*to_device(*qkv), SplashAttentionConfig().to_json(), None, False, torch.tensor(3.0))
    assert_close(output, ref.attention(*qkv, cap=3.0))


def test_quantized_matmul_accepts_cpu_scales_and_partial_block_sizes(replacement):
    x, w, scalar = CASES["quantized blocks"].make_inputs()
    output = custom_kernel.quantized_matmul_int8(*to_device(x, w), scalar, in_block_size=256)
    assert_close(output, CASES["quantized blocks"].reference(x, w, scalar))


def test_quantized_matmul_rejects_zero_point(replacement):
    x, w, scalar = to_device(*CASES["quantized untuned"].make_inputs())
    with pytest.raises(pallas_aot.BuildError, match="does not support zero_point"):
        custom_kernel.quantized_matmul_int8(x, w, scalar, zero_point=scalar)
