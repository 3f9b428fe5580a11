"""`pallas_aot.attention`, against torch's own function."""

import inspect
import pickle

import pytest
from support import DEVICE, ROOT, Project, skip_without_backend

skip_without_backend()

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from support.attention_cases import (
    AttentionSignature,
    assert_matches_torch,
    draw_attention_case,
    make_attention_manifest,
)
from support.references import assert_close, assert_same_gradients, randn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

import pallas_aot
from pallas_aot import CallError, UndeclaredCallError, UnknownKernelError

SIGNATURES = [
    AttentionSignature(),
    AttentionSignature(mask="bqk"),
    AttentionSignature("bf16", (1, 1), (80, 24), 0.2, batch=2, length=640),
]


def build_attention(tmp_path_factory, signatures):
    project = Project(tmp_path_factory.mktemp("attention")).write("kernels.yaml", make_attention_manifest(signatures))
    project.build()
    return pallas_aot.attention(pallas_aot.load(project.registry))


@pytest.fixture(scope="module")
def sdpa(tmp_path_factory):
    return build_attention(tmp_path_factory, SIGNATURES)


def make_operands(batch=2, queries=7, keys=11, heads=(4, 2, 2), device=DEVICE):
    lengths = queries, keys, keys
    return [randn(batch, count, n, 16, seed=seed).to(device) for seed, (count, n) in enumerate(zip(heads, lengths))]


@settings(max_examples=10)
@given(case=draw_attention_case(SIGNATURES))
def test_random_attention_calls_match_torch(sdpa, case):
    assert_matches_torch(sdpa, case)


@pytest.mark.slow
@settings(max_examples=30)
@given(case=draw_attention_case(SIGNATURES))
def test_additional_random_attention_calls_match_torch(sdpa, case):
    assert_matches_torch(sdpa, case)


def test_attention_has_torch_signature(sdpa):
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    actual_parameters = [
        (parameter.name, None if parameter.default is parameter.empty else parameter.default)
        for parameter in inspect.signature(sdpa).parameters.values()
    ]
    assert actual_parameters == [(argument.name, argument.default_value) for argument in schema.arguments]


def test_attention_survives_pickling(sdpa):
    assert pickle.loads(pickle.dumps(sdpa))(*make_operands(device="meta"), enable_gqa=True).shape == (2, 4, 7, 16)


def test_compiled_attention_gradients_match_torch(sdpa):
    from support.models import compile_fullgraph

    def make_layer(function):
        return lambda q, k, v, mask: (
            function(q, k, v, mask, enable_gqa=True) + function(q, k, v, None, 0, True, enable_gqa=True)
        )

    mask = randn(2, 1, 7, 11)
    assert_same_gradients(
        compile_fullgraph(make_layer(sdpa)),
        make_layer(F.scaled_dot_product_attention),
        *make_operands(device="cpu"),
        mask,
    )


def test_replacement_of_torch_function_compiles_and_exports(build_fixture):
    """torch inspects its own functions once, at the first compilation, so this needs a new process."""
    program = """
        import torch, torch.nn.functional as F, pallas_aot
        from support.models import compile_fullgraph
        from support.references import assert_close, randn, to_device

        class Layer(torch.nn.Module):
            def forward(self, q, k):
                return F.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.25, enable_gqa=True)

        inputs = randn(2, 4, 8, 16), randn(2, 2, 8, 16)
        expected = Layer()(*inputs)
        kernels = pallas_aot.load()
        F.scaled_dot_product_attention = pallas_aot.attention(kernels)
        F.embedding = kernels["take_rows"]  # A plain kernel may replace a function too.
        assert_close(compile_fullgraph(Layer())(*to_device(*inputs)), expected)
        exported = torch.export.export(Layer(), tuple(to_device(*inputs)), strict=True)
        assert "pallas_aot.masked_attention" in str(exported.graph)
    """
    build_fixture("transformers", "cpu").run_python(program, env={"PYTHONPATH": str(ROOT / "tests")})


@pytest.mark.parametrize("bias", [causal_lower_right(7, 11), causal_upper_left(7, 11)], ids=["lower", "upper"])
def test_causal_bias_with_fewer_value_heads_matches_torch(sdpa, bias):
    q, k, v = make_operands(heads=(4, 2, 1), device="cpu")
    expected = F.scaled_dot_product_attention(q, k, v.expand_as(k), bias._materialize(), enable_gqa=True)
    assert_close(sdpa(*make_operands(heads=(4, 2, 1)), bias, enable_gqa=True), expected)


def test_attention_matches_torch_when_consecutive_calls_change_length_or_causality(sdpa):
    for keys, is_causal in (11, False), (11, True), (5, True), (5, True):
        options = {"is_causal": is_causal, "enable_gqa": True}
        expected = F.scaled_dot_product_attention(*make_operands(keys=keys, device="cpu"), **options)
        assert_close(sdpa(*make_operands(keys=keys), **options), expected)


def test_attention_without_keys_returns_zeros(sdpa):
    assert sdpa(*make_operands(keys=0), enable_gqa=True).cpu().equal(torch.zeros(2, 4, 7, 16))


@pytest.mark.slow
def test_full_mask_signature_serves_decoding_step(tmp_path_factory):
    """With one query, a full mask has the shape of a key padding mask, which normally uses another signature."""
    sdpa = build_attention(tmp_path_factory, SIGNATURES[1:2])
    mask = randn(2, 1, 1, 11) > 0
    expected = F.scaled_dot_product_attention(*make_operands(queries=1, device="cpu"), mask, enable_gqa=True)
    assert_close(sdpa(*make_operands(queries=1), mask.to(DEVICE), enable_gqa=True), expected)


def test_mask_cached_under_inference_autocast_supports_backward(sdpa):
    q, k, v = randn(1, 9, 80), randn(1, 9, 80, seed=1), randn(1, 9, 24)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        output = sdpa(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE).bfloat16(), scale=0.2)
    assert output.dtype == torch.bfloat16
    assert_close(output, F.scaled_dot_product_attention(q, k, v, scale=0.2))
    sdpa(*(t.bfloat16().to(DEVICE).requires_grad_() for t in (q, k, v)), scale=0.2).sum().backward()


@pytest.mark.parametrize("mask", [None, torch.ones(2, 1, 1, 150, dtype=torch.bool, device="meta")])
def test_attention_creates_no_quadratic_tensor(sdpa, mask):
    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            shapes.extend(tensor.shape for tensor in torch.utils._pytree.tree_leaves(result))
            return result

    shapes = []
    tensors = [tensor.requires_grad_() for tensor in make_operands(2, 140, 150, device="meta")]
    with RecordingMode():
        sdpa(*tensors, mask, is_causal=True, enable_gqa=True).sum().backward()
    assert max(sum(size >= 140 for size in shape) for shape in shapes) == 1


@pytest.mark.parametrize(
    ("override_arguments", "error", "message"),
    [
        (lambda q, k, v: {"dropout_p": 0.1}, CallError, "does not support dropout"),
        (lambda q, k, v: {"enable_gqa": False}, CallError, "Pass `enable_gqa=True`"),
        (lambda q, k, v: {"query": q[:, :3]}, CallError, "divide that of the query"),
        (lambda q, k, v: {"value": v[:, :, :5]}, CallError, r"value \[2, 2, 5, 16\] are incompatible"),
        (lambda q, k, v: {"key": k.bfloat16()}, CallError, "float32, torch.bfloat16 and"),
        (lambda q, k, v: {"query": q.half(), "key": k.half(), "value": v.half()}, CallError, "all to bfloat16"),
        (lambda q, k, v: {"attn_mask": q.new_ones(7, 11).long()}, CallError, "mask dtype torch.int64"),
        (lambda q, k, v: {"attn_mask": q.new_ones(7, 10)}, CallError, "does not broadcast"),
        (lambda q, k, v: {"attn_mask": q.new_ones(3, 1, 7, 11)}, CallError, "does not broadcast"),
        (lambda q, k, v: {"attn_mask": causal_lower_right(7, 10)}, CallError, "the call's lengths"),
        (lambda q, k, v: {"query": torch.nested.as_nested_tensor(torch.ones(2, 4, 7, 16))}, CallError, "nested"),
        (lambda q, k, v: {"query": q.repeat(1, 1, 23, 1)}, UndeclaredCallError, r"\n      q: f32\[2, 4, 256, 16\]"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_rejects_unsupported_arguments(sdpa, override_arguments, error, message):
    q, k, v = make_operands()
    with pytest.raises(error, match=message):
        sdpa(**{"query": q, "key": k, "value": v, "enable_gqa": True} | override_arguments(q, k, v))


def test_attention_raises_if_registry_lacks_kernel(build_fixture):
    with pytest.raises(UnknownKernelError, match=r"function: pallas_aot\.stock:masked_attention"):
        pallas_aot.attention(pallas_aot.load(build_fixture("padding", "cpu").registry))
