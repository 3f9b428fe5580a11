"""`register_transformers`, against Transformers' eager code."""

import copy
import operator
import pickle
import sys

import pytest
from support import COMPILE_BACKEND, DEVICE, ROOT, format_tpu_target, make_slow_case, skip_without_backend

skip_without_backend()

import torch
import transformers
from support.references import assert_close, attention, make_random_tensors, randn, to_device
from support.small_models import (
    add_labels,
    assert_same_generation,
    assert_same_training,
    create_model,
    create_model_pair,
    make_batch,
    make_decoder_config,
    make_prompts,
    move_inputs_to_device,
    register_with_build_on_miss,
)
from transformers import masking_utils as masks

import pallas_aot
from pallas_aot import CallError, MissingDependencyError, UndeclaredCallError

POSITIONS = torch.tensor([[*range(4), *range(9), *range(2)], [*range(3, 18)]])


@pytest.fixture(scope="module")
def kernels(build_fixture):
    return pallas_aot.load(build_fixture("transformers", "cpu").registry)


@pytest.fixture(autouse=True)
def _registration(kernels):
    pallas_aot.register_transformers(kernels)


@pytest.mark.parametrize(
    "model_type", [make_slow_case("llama"), make_slow_case("mistral"), "gemma2", "mixtral", make_slow_case("qwen3_moe")]
)
def test_losses_and_gradients_match_eager_on_padded_batch(model_type):
    assert_same_training(*create_model_pair(make_decoder_config(model_type)), add_labels(make_batch()))


@pytest.mark.parametrize(
    ("model_type", "cache"),
    [
        ("mistral", "dynamic"),
        ("llama", "static"),
        make_slow_case("gemma2", "static"),
        make_slow_case("mixtral", "dynamic"),
    ],
)
def test_generate_matches_eager(model_type, cache):
    """Generation runs long enough to fill the sliding window."""
    tokens = 2 if model_type == "llama" else 4
    assert_same_generation(
        *create_model_pair(make_decoder_config(model_type)),
        make_prompts(2, 3),
        tokens,
        cache_implementation=cache,
        disable_compile=True,
    )


@pytest.mark.parametrize("options", [None, make_slow_case({"use_reentrant": True})], ids=["default", "reentrant"])
def test_gradient_checkpointing_preserves_losses_and_gradients(options):
    actual_model, expected_model = create_model_pair(make_decoder_config("llama", use_cache=False))
    actual_model.train().gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    assert_same_training(actual_model, expected_model, add_labels(make_batch()))


@pytest.mark.slow
def test_packed_sequences_match_eager():
    packed = add_labels({"input_ids": make_batch(2, 15)["input_ids"], "position_ids": POSITIONS})
    assert_same_training(*create_model_pair(make_decoder_config("mistral", use_cache=False)), packed)


def test_cu_seq_lens_separate_packed_sequences():
    """With a cache, Transformers' mask does not separate packed sequences, so only `cu_seq_lens` does."""
    actual_model, expected_model = create_model_pair(make_decoder_config("llama"))
    inputs = {"input_ids": make_batch(1, 15)["input_ids"], "position_ids": POSITIONS[:1]}
    bounds = torch.tensor([0, 4, 13, 15])
    actual = actual_model(
        **move_inputs_to_device(inputs), cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=9, max_length_k=9
    )
    assert_close(actual.logits, expected_model(**inputs, use_cache=False).logits)


@pytest.mark.slow
def test_compiled_model_matches_eager():
    from support.models import compile_fullgraph

    actual_model, expected_model = create_model_pair(make_decoder_config("mixtral", sliding_window=20))
    assert_same_training(compile_fullgraph(actual_model, fullgraph=False), expected_model, add_labels(make_batch()))
    torch._dynamo.reset()
    actual_model.model.layers[0] = compile_fullgraph(actual_model.model.layers[0])
    assert_same_training(actual_model, expected_model, add_labels(make_batch()))


@pytest.mark.slow
def test_encoder_decoder_with_learned_bias_matches_eager(project):
    register_with_build_on_miss(project)
    config = transformers.T5Config(
        vocab_size=50, d_model=24, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    inputs = make_batch(3, 13) | {"labels": make_batch(3, 11)["input_ids"]}
    assert_same_training(*create_model_pair(config, auto=transformers.AutoModelForSeq2SeqLM), inputs)


BLOCKS = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1, -1, -1, -1, -1, -1, -1], [-1] * 13 + [4, 4]])
PACKED = masks.packed_sequence_mask_function(torch.tensor([[0] * 4 + [1] * 9 + [0] * 2, [5] * 15]))
CAUSAL = masks.causal_mask_function
REMAPPED_MASKS = []
# The last Transformers release for Python 3.10 lacks `remap_positions_for_packed_sequence`.
if sys.version_info >= (3, 11):
    CHUNKS = masks.remap_positions_for_packed_sequence(masks.chunked_causal_mask_function(4, torch.zeros(2)), POSITIONS)
    SEQUENCES = masks.packed_sequence_mask_function(masks.find_packed_sequence_indices(POSITIONS))
    REMAPPED_MASKS = [masks.and_masks(CHUNKS, SEQUENCES)]


def drop_qualified_name(function):
    """Imitate a closure that Dynamo has rebuilt on Python 3.10, which loses its qualified name."""
    function.__qualname__ = function.__name__
    return function


@pytest.mark.parametrize(
    "function",
    [
        CAUSAL,
        masks.bidirectional_mask_function,
        masks.sliding_window_causal_mask_function(3),
        masks.sliding_window_bidirectional_mask_function(2),
        masks.chunked_causal_mask_function(4, torch.tensor([0, 3])),
        masks.and_masks(CAUSAL, PACKED),
        masks.and_masks(masks.padding_mask_function(BLOCKS < 0), CAUSAL),
        masks.or_masks(masks.sliding_window_causal_mask_function(2), masks.blockwise_overlay(BLOCKS)),
        *REMAPPED_MASKS,
        drop_qualified_name(masks.sliding_window_causal_mask_function(3)),
    ],
)
@pytest.mark.parametrize(("queries", "q_offset", "keys", "kv_offset"), [(15, 0, 15, 0), (3, torch.tensor(6), 12, 2)])
def test_packed_mask_matches_transformers_dense_mask(function, queries, q_offset, keys, kv_offset):
    from pallas_aot.runtime.adapters.transformers.masks import unpack_mask

    call = {"batch_size": 2, "q_length": queries, "q_offset": q_offset, "kv_length": keys, "kv_offset": kv_offset}
    call |= {"mask_function": function, "attention_mask": randn(2, 12) < 0.4}
    spans, segments = unpack_mask(masks.ALL_MASK_ATTENTION_FUNCTIONS["pallas_aot"](**call), queries, keys)
    start, end, query_segments = spans[..., None].unbind(1)
    key = torch.arange(keys)
    visible = (start <= key) & (key < end) & (query_segments == segments[:, None])
    assert visible.equal(masks.sdpa_mask(**call, allow_is_causal_skip=False)[:, 0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (masks.and_masks(CAUSAL, lambda batch, head, query, key: key % 2 == 0), "the mask function <lambda>"),
        (masks.or_masks(CAUSAL, masks.blockwise_overlay(BLOCKS.clamp(max=0))), "not adjacent"),
        (masks.or_masks(CAUSAL, PACKED), "`or_masks` of a mask that has sequence ids"),
        (masks.and_masks(PACKED, PACKED), "two sets of sequence ids"),
    ],
)
def test_make_mask_rejects_mask_not_expressible_as_spans(function, message):
    with pytest.raises(CallError, match=message):
        masks.ALL_MASK_ATTENTION_FUNCTIONS["pallas_aot"](
            batch_size=2, q_length=15, kv_length=15, mask_function=function
        )


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (make_decoder_config("llama", attention_dropout=0.1), {}, "an attention dropout of 0.1"),
        (make_decoder_config("llama"), {"output_attentions": True}, "`output_attentions`"),
        (
            transformers.GPT2Config(n_layer=1, n_embd=12, attn_pdrop=0),
            {"output_attentions": True},
            "`output_attentions`",
        ),
        (make_decoder_config("llama"), {"head_mask": torch.ones(4)}, "`head_mask` of LlamaAttention"),
        (make_decoder_config("llama"), {"cu_seq_lens_q": torch.tensor([0, 13])}, "unless both are passed"),
        (transformers.BloomConfig(vocab_size=50, n_layer=1), {}, "the model type bloom"),
    ],
)
def test_model_with_unsupported_feature_raises(config, arguments, message):
    with pytest.raises(CallError, match=f'attn_implementation="pallas_aot" does not support .*{message}'):
        create_model(config, "pallas_aot").to(DEVICE).train()(**move_inputs_to_device(make_batch()), **arguments)


MASK_USE_MESSAGE = "a model that uses the attention mask itself"


@pytest.mark.parametrize(
    ("config", "lengths"),
    [  # At each case's first length, the size of the `PackedMask` equals the head count, so it could broadcast.
        pytest.param(transformers.MptConfig(vocab_size=99, d_model=128, n_heads=32, n_layers=1), [8, 5, 1], id="mpt"),
        pytest.param(
            make_decoder_config("doge", hidden_size=128, num_attention_heads=8, num_key_value_heads=8),
            [2, 5, 1],
            id="doge",
            marks=pytest.mark.skipif(DEVICE == "tpu", reason="Transformers' Doge raises NameError beside torch_tpu"),
        ),
    ],
)
def test_model_that_uses_mask_raises_at_every_length(config, lengths):
    model = create_model(config, "pallas_aot").to(DEVICE)
    for length in lengths:
        with pytest.raises(CallError, match=MASK_USE_MESSAGE):
            model(torch.ones(1, length, dtype=torch.long, device=DEVICE))


def make_causal_mask(device="cpu"):
    make_mask = masks.ALL_MASK_ATTENTION_FUNCTIONS["pallas_aot"]
    return make_mask(batch_size=1, q_length=2, kv_length=2, mask_function=CAUSAL, device=device)


MASK_COMPUTATIONS = {
    "add": lambda logits, mask: logits + mask,
    "add_": lambda logits, mask: logits.add_(mask),
    "iadd": operator.iadd,
    "subtract": lambda logits, mask: 1.0 - mask,
    "invert": lambda logits, mask: ~mask,
    "cast": lambda logits, mask: logits.masked_fill(mask.to(torch.bool), 0),
    "compare": lambda logits, mask: torch.where(mask == 0, logits, 0),
    "keyword": lambda logits, mask: torch.add(logits, other=mask),
    "cat": lambda logits, mask: torch.cat([mask, mask], -1),
    "last_row": lambda logits, mask: mask[:, :, -1, :],
    "first_key": lambda logits, mask: mask[..., :1],
    "transpose": lambda logits, mask: mask.mT,
    "clone": lambda logits, mask: logits + mask.clone().detach().contiguous(),
    "tolist": lambda logits, mask: mask.tolist(),
}


@pytest.mark.parametrize("compute", MASK_COMPUTATIONS.values(), ids=MASK_COMPUTATIONS)
def test_computing_with_packed_mask_raises(compute):
    with pytest.raises(CallError, match=MASK_USE_MESSAGE):
        compute(torch.zeros(1, 8, 2, 2), make_causal_mask())


def test_computing_with_packed_mask_raises_under_compile():
    torch._dynamo.reset()
    add_mask = torch.compile(lambda logits, mask: logits + mask, backend=COMPILE_BACKEND)
    with pytest.raises(CallError, match=MASK_USE_MESSAGE):
        add_mask(torch.zeros(1, 8, 2, 2, device=DEVICE), make_causal_mask(DEVICE))


@pytest.mark.parametrize(
    "forward_mask",
    [
        pytest.param(lambda mask: mask.to(DEVICE).contiguous().detach().clone(), id="copy"),
        pytest.param(lambda mask: copy.deepcopy(mask).to(DEVICE), id="deepcopy"),
        pytest.param(lambda mask: pickle.loads(pickle.dumps(mask)).to(DEVICE), id="pickle"),
        pytest.param(lambda mask: mask.to(DEVICE)[:, :, :, :2][..., -2:, :], id="full_slice"),
    ],
)
def test_mask_survives_operations_that_keep_its_values(forward_mask):
    q, k, v = randn(1, 4, 2, 16), *make_random_tensors(2, 1, 2, 2, 16)
    mask = forward_mask(make_causal_mask())
    actual, _ = transformers.AttentionInterface()["pallas_aot"](
        torch.nn.Identity(), *to_device(q, k, v), mask, scaling=0.25
    )
    assert_close(actual, attention(q, k, v, causal=True, scale=0.25).transpose(1, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sliding_window": 3}, "sliding_window=3 without an attention_mask"),
        ({"attention_mask": torch.ones(1, 8)}, "expected 4 dimensions"),
        ({"attention_mask": torch.ones(1, 31, 1, 1, dtype=torch.int32)}, "the model has changed"),
    ],
)
def test_attention_forward_rejects_unsupported_layer_arguments(arguments, message):
    with pytest.raises(CallError, match=message):
        transformers.AttentionInterface()["pallas_aot"](torch.nn.Identity(), *randn(3, 1, 2, 8, 16), **arguments)


@pytest.fixture
def float16_experts():
    return create_model(make_decoder_config("mixtral"), "pallas_aot").model.layers[0].mlp.experts.to("meta").half()


def call_experts(experts):
    return experts(*[tensor.to("meta") for tensor in (randn(3, 72).half(), torch.zeros(3, 2).long(), randn(3, 2))])


def test_experts_forward_rejects_float16_weights(float16_experts):
    with pytest.raises(CallError, match=r"not torch\.float16"):
        call_experts(float16_experts)


def test_experts_forward_rejects_expert_parallelism(float16_experts):
    float16_experts._is_expert_parallel = True
    with pytest.raises(CallError, match="expert parallelism"):
        call_experts(float16_experts)


def test_register_transformers_raises_if_not_installed(kernels, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingDependencyError, match=r"pallas-aot\[transformers\]"):
        pallas_aot.register_transformers(kernels)


@pytest.mark.slow
def test_recorded_signatures_serve_every_smaller_batch_and_length(project):
    program = """
        import torch, pallas_aot
        from support.small_models import DEVICE, create_model, make_decoder_config, move_model_to_device

        pallas_aot.register_transformers(pallas_aot.load("payloads"))
        model = move_model_to_device(create_model(make_decoder_config("mixtral", sliding_window=5), "pallas_aot"))
        ids = torch.ones(4, 16, dtype=torch.long, device=DEVICE)  # The batch matches a signature unpadded.
        model(ids, labels=ids).loss.backward()
        model.generate(ids[:, :14], max_new_tokens=2)
    """
    project.write("kernels.yaml", f"targets: [cpu, {format_tpu_target('v6e')}]").write("main.py", program)
    report = project.run_cli("record", "--", sys.executable, "main.py", env={"PYTHONPATH": str(ROOT / "tests")}).stderr
    assert "Nothing in this run needed JAX.\n" in report
    project.build()
    assert "failed" not in project.run_cli("verify").stdout
    pallas_aot.register_transformers(pallas_aot.load(project.registry))
    models = create_model_pair(make_decoder_config("mixtral", sliding_window=5))
    for rows, length in (3, 13), (1, 2):
        assert_same_training(*models, add_labels(make_batch(rows, length)))
    assert_same_generation(*models, make_prompts(3, 9), 2)
    assert_same_generation(*models, make_prompts(1, 1), 2, cache_implementation="static", disable_compile=True)
    with pytest.raises(UndeclaredCallError):
        models[0](**move_inputs_to_device(make_batch(5, 16)))
