"""Tests that the error of a paged attention kernel names the violated constraint, the actual value and the remedy."""

import json

import pytest
from support import NEWEST_JAX, OLDEST_JAX, Project, get_builder_python, make_slow_case


def make_ragged_entry(heads=8, combined_heads=4, head_size=128, dtype="bf16", kv_dtype=None, **static):
    args = {
        "q": f"{dtype}[32, {heads}, {head_size}]",
        "kv_pages": f"{kv_dtype or dtype}[32, 16, {combined_heads}, {head_size}]",
    }
    args |= {"kv_lens": "i32[4]", "page_indices": "i32[4, 8]", "cu_q_lens": "i32[5]", "num_seqs": "i32[1]"}
    return {"function": "pallas_aot.stock:ragged_paged_attention", "signatures": {"args": args, "static": static}}


def make_paged_entry(head_size=128, pages_per_block=4):
    args = {"q": f"bf16[2, 8, {head_size}]", "lengths": "i32[2]", "page_indices": "i32[2, 8]"}
    args |= dict.fromkeys(["k_pages", "v_pages"], f"bf16[2, 32, 16, {head_size}]")
    static = {"pages_per_compute_block": pages_per_block}
    return {"function": "pallas_aot.stock:paged_attention", "signatures": {"args": args, "static": static}}


def make_multi_query_entry(heads=8, queries_per_block=16):
    args = {"q": f"bf16[2, 16, {heads}, 128]", "lengths": "i32[2]", "page_indices": "i32[2, 8]"}
    args |= dict.fromkeys(["k_pages", "v_pages"], "bf16[2, 32, 16, 128]") | {"effective_q_lens": "i32[2]"}
    static = {"num_kv_pages_per_compute_block": 8, "num_queries_per_compute_block": queries_per_block}
    function = "pallas_aot.stock:multi_queries_paged_attention"
    return {"function": function, "signatures": {"args": args, "static": static}}


INVALID_ENTRIES = {
    "head_size": (make_ragged_entry(head_size=64), ["head size 64", "multiple of 128", "zeros to 128"]),
    "large_head_size": (make_ragged_entry(head_size=192), ["head size 192", "zeros to 256"]),
    "key_heads": (make_ragged_entry(6, 6), ["3 key heads", "1, 2, 4, 8 or a multiple of 8", "4 key heads and q to 8"]),
    "f32_key_heads": (make_ragged_entry(5, 10, dtype="f32"), ["5 key heads", "1, 2, 4 or a multiple of 4", "8 key"]),
    "f32_ungrouped": (make_ragged_entry(8, 16, dtype="f32"), ["both have 8 heads", "at most 4", "Cast both"]),
    "fp8_key_heads": (make_ragged_entry(8, 2, kv_dtype="f8e4m3fn"), ["1 key head", "2, 4, 8, 16 or a multiple of 16"]),
    "odd_combined_heads": (make_ragged_entry(combined_heads=3), ["kv_pages.shape[2] is 3", "even"]),
    "dtype": (make_ragged_entry(dtype="f16"), ["q has dtype float16", "bfloat16 or float32", "Cast"]),
    "paged_head_size": (make_paged_entry(head_size=64), ["head size 64", "multiple of 128"]),
    "paged_block": (make_paged_entry(pages_per_block=0), ["pages_per_compute_block is 0", "at least 1"]),
    "multi_query_heads": (make_multi_query_entry(heads=7), ["q has 7 heads", "multiple of the 2 key heads"]),
    "multi_query_block": (make_multi_query_entry(queries_per_block=0), ["num_queries_per_compute_block is 0"]),
}


def write_manifest(project, entries):
    manifest = {"targets": {"libtpu": "0.0.53", "tpu": "v6e"}, "kernels": entries}
    return project.write("kernels.yaml", json.dumps(manifest))


@pytest.fixture(scope="module", params=[OLDEST_JAX, make_slow_case(NEWEST_JAX)])
def build_output(request, tmp_path_factory):
    entries = {name: entry for name, (entry, _) in INVALID_ENTRIES.items()}
    project = write_manifest(Project(tmp_path_factory.mktemp("constraints")), entries)
    return project.build("--python", get_builder_python(request.param), status=1).stderr


@pytest.mark.parametrize("name", INVALID_ENTRIES)
def test_error_names_constraint_value_and_remedy(build_output, name):
    report = build_output.partition(f"\n{name} failed for")[2].partition("\n\n")[0]

    assert [phrase for phrase in INVALID_ENTRIES[name][1] if phrase not in report] == [], report


@pytest.mark.slow
@pytest.mark.parametrize("jax", [OLDEST_JAX, NEWEST_JAX])
def test_ragged_attention_builds_after_each_remedy(project, jax):
    entries = {
        "head_size": make_ragged_entry(head_size=256),
        "key_heads": make_ragged_entry(8, 8),
        "f32_key_heads": make_ragged_entry(16, 16, dtype="f32"),
        "ungrouped": make_ragged_entry(8, 16),
        "fp8_key_heads": make_ragged_entry(16, 4, kv_dtype="f8e4m3fn", k_scale=2, v_scale=3),
        "no_kernel": make_ragged_entry(6, 6, 64, use_kernel=False),
    }

    write_manifest(project, entries).build("--python", get_builder_python(jax))
