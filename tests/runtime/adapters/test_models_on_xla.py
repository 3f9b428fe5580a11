"""Tests of the model adapters that need torch_xla: the graph for a TPU target."""

import re

import pytest
from support import format_tpu_target, skip_without_backend

skip_without_backend()

import torch
from support.references import get_pending_hlo

import pallas_aot

LLAMA = """
    kernels:
      masked_attention:
        function: pallas_aot.stock:masked_attention
        signatures:
          - args:
              q: bf16[1, 32, 8192, 128]
              k: bf16[1, 8, 8192, 128]
              v: bf16[1, 8, 8192, 128]
              spans: i32[1, 3, 8192]
              key_segments: i32[1, 8192]
            static: {scale: 0.08838834764831845}
"""


@pytest.mark.slow
def test_llama_layer_calls_kernel_without_quadratic_tensor(project):
    from support.small_models import create_model, make_decoder_config

    project.write("kernels.yaml", f"    targets: [{format_tpu_target('v6e')}]{LLAMA}").build()
    assert "4 payloads: 4 passed." in project.run_cli("verify").stdout
    pallas_aot.register_transformers(pallas_aot.load(project.registry, target="v6e"))
    config = make_decoder_config("llama", num_attention_heads=32, num_key_value_heads=8, head_dim=128, hidden_size=64)
    model = create_model(config, "pallas_aot").to("xla", torch.bfloat16)
    ids = torch.ones(1, 8192, dtype=torch.long).to("xla")
    loss = model(ids, attention_mask=ids, labels=ids).loss
    loss.backward()
    text = get_pending_hlo(loss, *(parameter.grad for parameter in model.parameters()))
    assert text.count('custom_call_target="tpu_custom_call"') == 3
    shapes = {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"\w\[([\d,]+)\]", text)}
    assert (1, 32, 8192, 128) in shapes
    assert [shape for shape in shapes if sum(size > 4096 for size in shape) > 1 or max(shape) > 4 * 8192] == []
