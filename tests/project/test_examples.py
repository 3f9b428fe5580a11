"""Tests that build and run each directory of examples/."""

import shutil
import sys

import pytest
from support import ROOT, Project, requires_backend, requires_pinned_jax, run_command

pytestmark = [requires_backend, requires_pinned_jax]


def run_example(name, script, tmp_path, *args):
    directory = shutil.copytree(ROOT / "examples" / name, tmp_path / name, ignore=shutil.ignore_patterns("payloads"))
    Project(directory).build()
    Project(directory).run_cli("verify")
    return run_command(sys.executable, directory / script, *args, env={"XLA_FLAGS": ""}).stdout.splitlines()


def test_attention_example_checks_flash_attention_and_gmm(tmp_path):
    assert [line.split(":")[0] for line in run_example("attention", "call.py", tmp_path)] == ["flash", "gmm"]


@pytest.mark.slow
def test_moe_example_loss_matches_plain_torch(tmp_path):
    _, losses, torch_losses = zip(*(map(float, line.split()) for line in run_example("moe", "train.py", tmp_path)[1:]))
    assert losses == pytest.approx(torch_losses, rel=1e-3)
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_finetune_example_loss_matches_eager_attention(tmp_path):
    lines = run_example("finetune", "train.py", tmp_path, "--tiny")
    _, losses, eager_losses = zip(*(map(float, line.split()) for line in lines[1:]))
    assert losses == pytest.approx(eager_losses, rel=1e-4)
    assert losses[-2] < losses[0] - 0.1


@pytest.mark.slow
def test_serving_example_selects_token_buckets(tmp_path):
    assert [line.split(":")[0][-2:] for line in run_example("serving", "serve.py", tmp_path)] == [
        "64",
        "32",
        "16",
        "16",
    ]


@pytest.mark.slow
def test_tokamax_example_builds_in_declared_builder(tmp_path):
    assert [line.split(":")[0] for line in run_example("tokamax", "call.py", tmp_path)] == ["attention", "ragged_dot"]
    # A second build traces nothing, although tokamax imports native extension modules.
    assert "0 traced" in Project(tmp_path / "tokamax").build().stdout
