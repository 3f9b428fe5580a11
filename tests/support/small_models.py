"""Small random Transformers models, each paired with a copy that runs Transformers' eager code on the CPU."""

import copy
import sys

import torch
import transformers

import pallas_aot
from support import DEVICE
from support.references import assert_close

SIZES = {
    "vocab_size": 50,
    "hidden_size": 72,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # Weights this large make the attention probabilities far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"num_hidden_layers": 2, "sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
}


def register_with_build_on_miss(project):
    """Register the Transformers adapter with a registry that builds each signature on first use."""
    manifest = project.write("kernels.yaml", "targets: cpu").path / "kernels.yaml"
    pallas_aot.register_transformers(pallas_aot.load(project.registry, on_miss="build", manifest=manifest))


def make_decoder_config(model_type, **settings):
    return transformers.AutoConfig.for_model(model_type, **SIZES | SETTINGS.get(model_type, {}) | settings)


def create_model(config, implementation, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": implementation}
    return auto.from_config(copy.deepcopy(config), **options).eval()


def move_model_to_device(model):
    """Move `model` to the device. On torch_xla, sync after each inference step, so `generate` recomputes no step."""
    if torch_xla := sys.modules.get("torch_xla"):
        model.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else torch_xla.sync())
    model.to(DEVICE).tie_weights()  # Moving to the xla device unties shared weights.
    return model


def create_model_pair(config, **options):
    return move_model_to_device(create_model(config, "pallas_aot", **options)), create_model(config, "eager", **options)


def make_batch(rows=3, length=13):
    """Return model inputs. The first row has no padding, and the others alternate between left and right padding."""
    ids = torch.randint(1, 50, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    for row in range(1, rows):
        mask[row, slice(row + 1) if row % 2 else slice(-row - 1, None)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def add_labels(inputs):
    """Add labels that ignore padding, where eager attention attends to every key and the kernel attends to none."""
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return inputs | {"labels": inputs["input_ids"].masked_fill(mask * mask.roll(1, 1) == 0, -100)}


def make_prompts(rows, length):
    ids = make_batch(1, rows * length)["input_ids"].view(rows, length)
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def move_inputs_to_device(inputs):
    return {name: value.to(DEVICE) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def compute_loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    values = [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]
    return torch.cat([value.flatten() for value in values]).cpu().split([value.numel() for value in values])


def assert_same_training(actual_model, eager_model, inputs, eager_inputs=None):
    actual, expected = (
        compute_loss_and_gradients(actual_model, move_inputs_to_device(inputs)),
        compute_loss_and_gradients(eager_model, eager_inputs or inputs),
    )
    # The key projection's bias has a zero gradient apart from rounding noise, so the tolerance needs a minimum.
    minimum_scale = 1e-3 * max(value.abs().max() for value in expected[1:])
    for actual_value, expected_value in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            actual_value, expected_value, rtol=0, atol=2e-4 * max(expected_value.abs().max(), minimum_scale)
        )


def assert_same_generation(actual_model, eager_model, inputs, tokens=3, **options):
    """Assert that greedy decoding gives both models the same tokens and logits. Return the tokens."""
    options |= {"max_new_tokens": tokens, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (
        actual_model.generate(**move_inputs_to_device(inputs), **options),
        eager_model.generate(**inputs, **options),
    )
    assert actual.sequences.cpu().equal(expected.sequences)
    assert_close(torch.stack([logits.cpu() for logits in actual.logits]), torch.stack(expected.logits))
    return expected.sequences
