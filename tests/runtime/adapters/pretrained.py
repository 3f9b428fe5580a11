"""Pretrained models against Transformers' eager code. They are downloaded, so pytest runs this file only by name."""

import importlib.util

import pytest
import torch
import transformers
from support import Project
from support.references import assert_close, randn
from support.small_models import (
    assert_same_generation,
    move_inputs_to_device,
    move_model_to_device,
    register_with_build_on_miss,
)

TEXTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there lived"]


@pytest.fixture(scope="module", autouse=True)
def _registration(tmp_path_factory):
    assert importlib.util.find_spec("jax") is None
    register_with_build_on_miss(Project(tmp_path_factory.mktemp("pretrained")))
    with torch.no_grad():
        yield


def load_model_pair(auto, name):
    actual_model, expected_model = (
        auto.from_pretrained(name, attn_implementation=implementation, dtype="float32")
        for implementation in ("pallas_aot", "eager")
    )
    return move_model_to_device(actual_model), expected_model


def assert_same_tokens(actual, expected, inputs):
    is_token = inputs["attention_mask"].bool()
    assert_close(actual.cpu()[is_token], expected[is_token])


@pytest.mark.parametrize(
    ("name", "cache"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "static"), ("distilbert/distilgpt2", "dynamic")]
)
def test_decoder_logits_and_greedy_text_match_eager(name, cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    actual_model, expected_model = load_model_pair(transformers.AutoModelForCausalLM, name)
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    assert_same_tokens(actual_model(**move_inputs_to_device(inputs)).logits, expected_model(**inputs).logits, inputs)
    tokens = assert_same_generation(
        actual_model, expected_model, inputs, 6, cache_implementation=cache, disable_compile=True
    )
    print(tokenizer.batch_decode(tokens, skip_special_tokens=True))


def test_bert_matches_eager():
    name = "google-bert/bert-base-uncased"
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt"))
    actual_model, expected_model = load_model_pair(transformers.AutoModel, name)
    assert_same_tokens(
        actual_model(**move_inputs_to_device(inputs)).last_hidden_state,
        expected_model(**inputs).last_hidden_state,
        inputs,
    )


def test_vit_matches_eager():
    actual_model, expected_model = load_model_pair(
        transformers.AutoModelForImageClassification, "google/vit-base-patch16-224"
    )
    inputs = {"pixel_values": randn(1, 3, 224, 224)}
    assert_close(actual_model(**move_inputs_to_device(inputs)).logits, expected_model(**inputs).logits)


def test_whisper_matches_eager():
    name = "openai/whisper-tiny"
    sound = torch.sin(torch.arange(32000) ** 1.3 / 200).numpy()
    inputs = dict(
        transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    )
    inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363, 264]])
    actual_model, expected_model = load_model_pair(transformers.AutoModelForSpeechSeq2Seq, name)
    actual = actual_model(**move_inputs_to_device(inputs))
    expected = expected_model(**inputs)
    assert_close(actual.encoder_last_hidden_state, expected.encoder_last_hidden_state)
    assert_close(actual.logits, expected.logits)
