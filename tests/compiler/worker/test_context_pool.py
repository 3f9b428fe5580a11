"""The MLIR contexts that a worker reuses between traces do not affect the output."""

import json
from pathlib import Path

import pytest
from support import ROOT, TESTED_JAX_RELEASES, get_builder_python, run_command

from pallas_aot.compiler.toolchain.selection import get_lowering_options
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.targets import Target


@pytest.fixture(scope="module", params=TESTED_JAX_RELEASES)
def digests(request, tmp_path_factory):
    options_json = encode_json(get_lowering_options(request.param, Target("v6e", "0.0.53"))).decode()
    script = Path(__file__).with_name("context_pool_script.py")
    env = {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    process = run_command(
        get_builder_python(request.param), script, tmp_path_factory.mktemp("store"), options_json, env=env
    )
    return json.loads(process.stdout)


@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_context_pool_does_not_change_output_in_any_order(digests, order):
    assert digests[order] == digests["unpooled"]


def test_lowering_gives_each_shape_a_different_digest(digests):
    assert len(set(digests["unpooled"].values())) == len(digests["unpooled"])
