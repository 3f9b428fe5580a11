"""Tests of the index maps and the roofline of `pallas-aot inspect`, against counts that are derived by hand."""

import itertools
import json

import pytest
from support import JAX_VERSION, NEWEST_JAX, Project, format_tpu_target, get_builder_python, make_slow_case, run_command

from pallas_aot.compiler.inspect.messages import CallWork, CountRange, Counts
from pallas_aot.compiler.inspect.roofline import PEAK_RATES, Roofline
from pallas_aot.payloads.mosaic_calls import MosaicCall
from pallas_aot.payloads.targets import CHIPS

TILE_BYTES = 8 * 128 * 4
TILE_FLOPS = 2 * 8 * 128 * 128
GRID_STEPS = list(itertools.product(range(3), range(4), range(5)))
STATIC_INDEX_MAPS = [
    "0",
    "i",
    "k",
    "i * 4 + j",
    "j // 2",
    "(k - 2) // 2 + 1",
    "(j - k) % 3",
    "min(k, j)",
    "max(i - (j - k), 0)",
    "k << 1 & 6",
]
# The number of calls of `multiply_tile` that each form of control flow makes at the steps 0 to 5.
PRODUCT_COUNTS = {
    "triangular": [1, 2, 3, 4, 5, 6],
    "strided": [3, 2, 2, 2, 1, 1],
    "nested": [0, 3, 6, 9, 12, 12],
    "while": [4, 3, 2, 2, 1, 1],
    "carried": [2] * 6,  # The totals are 0, 0, 1, 3 and 6.
    "switch": [0, 1, 2, 0, 1, 2],
}
CASES = {
    "matmul": {"case": "matmul", "sizes": [1024, 2048, 512], "block": 256},
    "single_k_matmul": {"case": "matmul", "sizes": [1024, 256, 512], "block": 256},
    "ragged_matmul": {"case": "matmul", "sizes": [300, 256, 256], "block": 256},
    "int8_matmul": {"case": "matmul", "sizes": [2048, 2048, 2048], "block": 2048, "dtype": "int8"},
    "large_matmul": {"case": "matmul", "sizes": [2**17] * 3, "block": 128},
    "flash": {"case": "causal_flash", "length": 4 * 128},
    "large_flash": {"case": "causal_flash", "length": 1500 * 128},
    "paged": {"case": "paged", "is_ragged": False},
    "ragged_paged": {"case": "paged", "is_ragged": True},
    "static_maps": {"case": "index_maps", "expressions": STATIC_INDEX_MAPS},
    "conditional_map": {"case": "index_maps", "expressions": ["where((k < j) | (i == 1), div(k, 2), 7)"]},
    "table_map": {"case": "index_maps", "expressions": ["operand0[j // 2]"]},
    **{
        form: {"case": "control_flow", "form": form} for form in (*PRODUCT_COUNTS, "data_branch", "guarded_data_branch")
    },
    "nested_pipeline": {"case": "nested_pipeline"},
    "sized_copy": {"case": "sized_copy", "is_ragged": False},
    "ragged_copy": {"case": "sized_copy", "is_ragged": True},
    **{name: {"case": name} for name in ("halo", "remote_copy", "pinned_to_vmem", "dynamic_grid", "entangled_grid")},
}


@pytest.fixture(scope="module", params=[JAX_VERSION, make_slow_case(NEWEST_JAX)], ids=["default", "newest"])
def roofline_project(request, tmp_path_factory):
    """A project whose kernel `k` has a signature for each of `CASES`."""
    signatures = [{"static": {"name": f"<{name}>", **options}} for name, options in CASES.items()]
    target = '{libtpu: "0.0.53", tpu: v6e}' if request.param == NEWEST_JAX else format_tpu_target("v6e")
    project = Project(tmp_path_factory.mktemp("roofline")).use_fixture("roofline", target)
    project.write(
        "kernels.yaml", (project.path / "kernels.yaml").read_text() + f"    signatures: {json.dumps(signatures)}\n"
    )
    project.build("--python", get_builder_python(request.param))
    return project


@pytest.fixture(scope="module")
def calls(roofline_project):
    """The JSON of the only Mosaic call of each case, by the case's name."""
    python = get_builder_python(NEWEST_JAX)
    reports = json.loads(roofline_project.run_cli("inspect", "k", "--json", "--python", python).stdout)
    return {name: report["calls"][0] for report in reports for name in CASES if f"<{name}>" in report["signature"]}


def get_ranges(counts):
    """Return the (minimum, maximum) of the FLOPs, the bytes read and the bytes written."""
    return [tuple(counts[key].values()) for key in ("matrix_flops", "hbm_read_bytes", "hbm_written_bytes")]


def get_exact_counts(call):
    assert call["roofline"]["depends_on_data"] == []
    minimums, maximums = zip(*get_ranges(call["roofline"]))
    assert minimums == maximums
    return minimums


def get_dependencies(call):
    return {entry["construct"]: entry["sources"] for entry in call["roofline"]["depends_on_data"]}


def list_index_maps(call):
    return [buffer["index_map"] for buffer in call["buffers"] if buffer["role"] == "input"]


def evaluate_at_steps(expression):
    return [eval(expression, dict(zip("ijk", step))) for step in GRID_STEPS]


def test_roofline_of_matmul_fetches_both_blocks_at_every_step(calls):
    step_count = 4 * 2 * 8
    expected = 2 * 1024 * 2048 * 512, step_count * 2 * (256 * 256 * 2), 1024 * 512 * 4
    assert get_exact_counts(calls["matmul"]) == expected


def test_roofline_of_matmul_does_not_fetch_unchanged_block(calls):
    """The block of x changes only with i, and that of y at each of the 4 * 2 steps."""
    assert get_exact_counts(calls["single_k_matmul"])[1] == (4 + 4 * 2) * (256 * 256 * 2)


def test_roofline_with_partial_block_counts_padded_flops_and_unpadded_bytes(calls):
    assert get_exact_counts(calls["ragged_matmul"]) == (2 * 512 * 256 * 256, (300 + 256) * 256 * 2, 300 * 256 * 4)


def test_roofline_of_grid_with_billion_steps_is_exact(calls):
    assert get_exact_counts(calls["large_matmul"]) == (2 * 2**51, 2**30 * 2 * (128 * 128 * 2), 2**34 * 4)


@pytest.mark.parametrize(("name", "block_count"), [("flash", 4), ("large_flash", 1500)])
def test_roofline_of_causal_flash_skips_blocks_above_diagonal(calls, name, block_count):
    """A skipped step selects block 0 of k and v. So row 0 fetches it once, and row 1 starts with it."""
    head_count = 2
    block_bytes = 128 * 128 * 2
    computed_count = block_count * (block_count + 1) // 2
    # Each row from 1 on fetches its blocks from 1 on. All but the last of those rows then return to block 0.
    kv_fetch_count = 1 + sum(range(1, block_count)) + (block_count - 2)
    assert get_exact_counts(calls[name]) == (
        head_count * computed_count * 2 * (2 * 128**3),
        head_count * (block_count + 2 * kv_fetch_count) * block_bytes,
        head_count * block_count * block_bytes,
    )


PAGE_BYTES = 128 * 128 * 4
PAGED_FIXED_BYTES = 4 * 4 + 4 * 6 * 4 + 4 * TILE_BYTES  # The lengths, the page table and the queries.


def test_roofline_of_paged_kernel_counts_dma_of_each_page(calls):
    expected = 4 * 6 * TILE_FLOPS, PAGED_FIXED_BYTES + 4 * 6 * PAGE_BYTES, 4 * TILE_BYTES
    assert get_exact_counts(calls["paged"]) == expected


def test_roofline_of_paged_kernel_with_lengths_gives_counts_per_page(calls):
    roofline = calls["ragged_paged"]["roofline"]
    assert get_ranges(roofline) == [(0, None), (PAGED_FIXED_BYTES, None), (4 * TILE_BYTES,) * 2]
    assert get_dependencies(calls["ragged_paged"]) == {"loop": ["operand 0"]}
    assert list(map(get_ranges, roofline["dynamic_loops"])) == [[(TILE_FLOPS,) * 2, (PAGE_BYTES,) * 2, (0, 0)]]
    assert roofline["time_bound_for_maximum"] is None


def test_roofline_fetches_block_once_for_each_run_of_equal_indices(calls):
    run_count = sum(len(list(itertools.groupby(evaluate_at_steps(text)))) for text in STATIC_INDEX_MAPS)
    assert get_exact_counts(calls["static_maps"])[1] == 8 * 4 + run_count * TILE_BYTES


def test_roofline_with_table_in_index_map_fetches_at_most_once_for_each_lookup(calls):
    assert get_ranges(calls["table_map"]["roofline"])[1] == (8 * 4 + TILE_BYTES, 8 * 4 + 3 * 2 * TILE_BYTES)
    assert get_dependencies(calls["table_map"]) == {"index map": ["operand 0"]}


@pytest.mark.parametrize("form", PRODUCT_COUNTS)
def test_roofline_follows_control_flow_on_grid_indices(calls, form):
    assert get_exact_counts(calls[form])[0] == sum(PRODUCT_COUNTS[form]) * TILE_FLOPS


@pytest.mark.parametrize(("form", "minimum", "maximum"), [("data_branch", 6, 12), ("guarded_data_branch", 0, 2)])
def test_roofline_with_branch_on_data_gives_range(calls, form, minimum, maximum):
    assert get_ranges(calls[form]["roofline"])[0] == (minimum * TILE_FLOPS, maximum * TILE_FLOPS)
    assert get_dependencies(calls[form]) == {"branch": ["operand 0"]}


def test_roofline_of_emit_pipeline_counts_its_dmas(calls):
    assert get_exact_counts(calls["nested_pipeline"]) == (0, 4 * TILE_BYTES, 12 * TILE_BYTES)


def test_roofline_with_dma_size_from_grid_index_is_exact(calls):
    assert get_exact_counts(calls["sized_copy"]) == (0, 4 + (1 + 2 + 3) * TILE_BYTES, 0)


def test_roofline_with_dma_size_from_data_is_limited_by_destination(calls):
    assert get_ranges(calls["ragged_copy"]["roofline"])[1] == (4, 4 + 3 * 4 * TILE_BYTES)
    assert get_dependencies(calls["ragged_copy"]) == {"DMA size": ["operand 0"]}


def test_roofline_with_element_offsets_omits_padding(calls):
    assert get_exact_counts(calls["halo"])[1] == (1 + 2 + 2) * TILE_BYTES
    assert list_index_maps(calls["halo"]) == ["(i) -> (8 * i, 0) in elements"]


def test_roofline_with_remote_dma_counts_local_read_and_bytes_sent(calls):
    assert get_exact_counts(calls["remote_copy"]) == (0, TILE_BYTES, 0)
    assert calls["remote_copy"]["roofline"]["remote_bytes"] == {"minimum": TILE_BYTES, "maximum": TILE_BYTES}


def test_roofline_omits_arrays_constrained_to_vmem(calls):
    assert get_exact_counts(calls["pinned_to_vmem"]) == (0, TILE_BYTES, TILE_BYTES)


def test_roofline_with_dynamic_grid_gives_counts_per_index(calls):
    [loop] = calls["dynamic_grid"]["roofline"]["dynamic_loops"]
    assert loop["name"] == "grid axis 0"
    assert get_ranges(loop) == [(4 * TILE_FLOPS,) * 2, (3 * TILE_BYTES, 4 * TILE_BYTES), (0, TILE_BYTES)]
    assert get_dependencies(calls["dynamic_grid"]) == {"grid size": ["operand 0"]}


def test_roofline_of_grid_too_large_to_enumerate_gives_reason(calls):
    assert calls["entangled_grid"]["roofline"] is None
    assert "too many combinations" in calls["entangled_grid"]["no_roofline_reason"]


def test_time_bound_is_larger_of_compute_and_memory_times(calls):
    memory_seconds = (2 * 2048**2 + 4 * 2048**2) / 1.64e12
    assert calls["int8_matmul"]["roofline"]["time_bound"] == {
        "seconds": pytest.approx(memory_seconds),
        "limited_by": "memory",
        "compute_seconds": pytest.approx(2 * 2048**3 / 1.84e15),
        "memory_seconds": pytest.approx(memory_seconds),
    }


@pytest.mark.parametrize(("semantics", "expected_rate"), [("parallel", 4.59e14), ("arbitrary", 4.59e14 / 2)])
def test_flop_rate_of_two_core_device_needs_parallel_axis(semantics, expected_rate):
    call = MosaicCall("k", 0, 0, 7, False, (4,), (semantics,), (), (), None, None, 0)
    counts = Counts({"bf16": CountRange(1, 1)}, *[CountRange(0, 0)] * 3)
    assert Roofline(CallWork(counts, (), ()), call, CHIPS["v5p"]).flop_rates == {"bf16": expected_rate}


def test_index_map_is_printed_as_written(calls):
    assert list_index_maps(calls["static_maps"]) == [f"(i, j, k) -> ({text}, 0)" for text in STATIC_INDEX_MAPS]
    assert list_index_maps(calls["table_map"]) == ["(i, j, k) -> (operand0[j // 2], 0)"]
    assert list_index_maps(calls["conditional_map"]) == ["(i, j, k) -> (div(k, 2) if k < j or i == 1 else 7, 0)"]


def test_inspect_prints_range_dependency_and_bound(roofline_project):
    stdout = roofline_project.run_cli(
        "inspect", "k", "--signature", "<ragged_paged>", "--python", get_builder_python(NEWEST_JAX)
    ).stdout
    lines = [" ".join(line.split()) for line in stdout.splitlines()]
    assert "operand 2 input f32[32, 128] f32[8, 128] vmem 2 x 4.0 KiB (i) -> (i, 0)" in lines
    assert lines[-7:] == [
        "matrix FLOPs 0 or more in f32",
        "HBM read 16.1 KiB or more",
        "HBM written 16.0 KiB",
        "depends on data loop: operand 0",
        "per step of loop 1 262,144 FLOPs, 64.0 KiB read, 0 B written; the largest counts need 39.96 ns",
        "peak rates 920 TFLOP/s for f32, 1.64 TB/s for HBM",
        "time bound at least 20.05 ns, memory-bound (compute 0 s, memory 20.05 ns), for the smallest counts",
    ]


PEAK_RATE_SCRIPT = """
import json, sys
from jax._src import tpu_info
infos = [tpu_info.get_tpu_info_for_chip(tpu_info.chip_version_from_device_kind(kind), 1) for kind in sys.argv[1:]]
names = ["mem_bw_bytes", "bf16_ops", "int8_ops", "fp8_ops", "int4_ops"]
print(json.dumps([[getattr(info, f"{name}_per_second") for name in names] for info in infos]))
"""


@pytest.mark.slow
def test_peak_rates_equal_those_of_newest_jax():
    device_kinds = [chip.device_kinds[0] for chip in CHIPS.values()]
    stdout = run_command(get_builder_python(NEWEST_JAX), "-c", PEAK_RATE_SCRIPT, *device_kinds).stdout
    assert json.loads(stdout) == [pytest.approx(list(PEAK_RATES[name])) for name in CHIPS]
