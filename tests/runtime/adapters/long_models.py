"""Slow tests of random attention masks and less common models. pytest runs this file only if it is named."""

import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from support import Project, format_tpu_target
from support.attention_cases import (
    AttentionSignature,
    assert_matches_torch,
    draw_attention_case,
    make_attention_manifest,
)
from support.references import randn
from support.small_models import (
    EXPERTS,
    add_labels,
    assert_same_training,
    create_model_pair,
    make_batch,
    make_decoder_config,
    register_with_build_on_miss,
)

import pallas_aot

MASKS = ["".join(axes) for count in range(5) for axes in itertools.combinations("bhqk", count)]
SIGNATURES = [
    *(AttentionSignature(dtype, (2, 2), (8, 8)) for dtype in ("f32", "bf16")),
    *(
        AttentionSignature(dtype, (2, 2), (8, 8), mask=mask)
        for dtype, mask in zip(itertools.cycle(["f32", "bf16"]), MASKS)
    ),
    AttentionSignature(heads=(1, 1), sizes=(1, 256), scale=2.0),
    AttentionSignature(heads=(1, 1), mask="bqk", batch=2, length=640),
    AttentionSignature(heads=(3, 1), sizes=(5, 130), scale=-0.5),
    AttentionSignature(heads=(6, 2), batch=2, length=1100),
]


@pytest.fixture(scope="module")
def sdpa(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("matrix")).write("kernels.yaml", make_attention_manifest(SIGNATURES))
    project.build()
    project.run_cli("verify")
    return pallas_aot.attention(pallas_aot.load(project.registry))


@settings(max_examples=200)
@given(case=draw_attention_case(SIGNATURES))
def test_random_attention_calls_match_torch(sdpa, case):
    assert_matches_torch(sdpa, case)


def test_masked_attention_payloads_match_reference(project):
    """The signatures cover all attention options together over several blocks, some masked out, and early decoding."""
    project.write(
        "kernels.yaml",
        f"""
        targets: [{format_tpu_target("v6e")}]
        kernels:
          attend:
            function: pallas_aot.stock:masked_attention
            signatures:
              - matrix: {{rows: [1, 384], columns: [1, 500]}}
                args:
                  q: f32[2, 4, 384, 32]
                  k: f32[2, 2, 500, 32]
                  v: f32[2, 2, 500, 80]
                  spans: i32[2, 3, 384]
                  key_segments: i32[2, 500]
                  bias: f32[1, 4, rows, columns]
                  sinks: f32[4]
                static: {{block_q: 128, block_k: 128, soft_cap: 2.0}}
              - matrix: {{keys: [1, 2, 4]}}
                args:
                  q: bf16[2, 2, 1, 64]
                  k: bf16[2, 2, keys, 64]
                  v: bf16[2, 2, keys, 64]
                  spans: i32[2, 3, 1]
                  key_segments: i32[2, keys]
          take:
            function: pallas_aot.stock:take_rows
            signatures: [{{args: {{rows: "bf16[5, 8]", index: "i32[12]"}}}}]
        """,
    ).build()
    assert "8 signatures: 8 passed." in project.run_cli("verify", "--run").stdout


def test_model_with_sinks_and_expert_biases_matches_eager(project):
    register_with_build_on_miss(project)
    models = create_model_pair(make_decoder_config("gpt_oss", sliding_window=5, **EXPERTS))
    for model in models:
        for name, parameter in model.named_parameters():
            if name.endswith("_bias"):
                parameter.data.copy_(randn(*parameter.shape))
    assert_same_training(*models, add_labels(make_batch()))


def test_large_model_experts_fit_smallest_vmem(project):
    program = """
        import torch, transformers, pallas_aot

        pallas_aot.register_transformers(pallas_aot.load("payloads", target="v5e"))
        with torch.device("meta"):
            config = transformers.MixtralConfig(num_hidden_layers=1)
            model = transformers.AutoModel.from_config(config, experts_implementation="pallas_aot")
            for dtype in torch.float32, torch.bfloat16:
                states, chosen = torch.ones(1000, 4096, dtype=dtype), torch.ones(1000, 2, dtype=torch.long)
                model.to(dtype).layers[0].mlp.experts(states, chosen, states[:, :2]).sum().backward()
    """
    project.write("kernels.yaml", f"targets: [{format_tpu_target('v5e')}]").write("main.py", program)
    project.run_cli("record", "--", sys.executable, "main.py")
    project.build()
    checked = json.loads(project.run_cli("verify", "--json").stdout)
    assert len(checked) >= 12
    assert {payload["checks"]["memory"]["status"] for payload in checked} == {"passed"}
