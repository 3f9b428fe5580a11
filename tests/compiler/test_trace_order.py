"""The bytes of a signature do not depend on the signatures traced before it, or on the number of workers."""

import json
import shutil

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import KERNELS_DIRECTORY, NEWEST_JAX, OLDEST_JAX, Project, get_builder_python, make_slow_case

TARGETS = [{"libtpu": "0.0.53", "tpu": "v6e"}]
SCALES = [2, 3]
PURE_FUNCTIONS = ["select_twice", "sinc_and_nan_to_num", "clip_twice", "divide_integers", "shard_alike"]
PURE_FUNCTIONS += ["select_in_gradient", "select_in_kernel", "evaluate_while_tracing", "attend_in_window"]
FUNCTIONS_THAT_MODIFY_JAX = ["edit_tuning_table", "patch_jax_function", "leave_context_open"]
CALLS = [(name, scale) for name in PURE_FUNCTIONS + FUNCTIONS_THAT_MODIFY_JAX for scale in SCALES]


def build_calls(directory, jax, calls_by_kernel, *options):
    """Build each (function name, scale) in the order of `calls_by_kernel`, and return the digests by call."""
    kernels = {
        kernel: {
            "function": "trace_order:call_by_name",
            # Give each kernel a distinct `tolerance`, because kernels with equal settings would share a process.
            "tolerance": 1 / (index + 2),
            "signatures": [
                {"args": {"x": "f32[128, 128]"}, "static": {"name": name, "scale": scale}} for name, scale in calls
            ],
        }
        for index, (kernel, calls) in enumerate(calls_by_kernel.items())
    }
    project = Project(directory).write("kernels.yaml", json.dumps({"targets": TARGETS, "kernels": kernels}))
    shutil.copy(KERNELS_DIRECTORY / "trace_order.py", directory)
    project.build("--python", get_builder_python(jax), *options)
    calls_by_text = {f'name="{name}", scale={scale}': (name, scale) for name, scale in CALLS}
    return {calls_by_text[row["signature"].partition("], ")[2]]: row["digest"] for row in project.list_rows()}


def build_in_isolation(directory, jax, calls):
    """Build each call as a kernel of its own, which gives it a process that has traced nothing else."""
    return build_calls(directory, jax, {f"{name}-{scale}": [(name, scale)] for name, scale in calls})


@pytest.mark.parametrize("jax", [OLDEST_JAX, make_slow_case(NEWEST_JAX)])
def test_build_output_is_independent_of_previous_signature(jax, tmp_path):
    last_calls = [(name, scale) for name, scale in CALLS if scale == SCALES[-1]]
    expected = build_in_isolation(tmp_path / "isolated", jax, last_calls)

    calls_by_kernel = {name: [(name, scale) for scale in SCALES] for name, _ in last_calls}
    actual = build_calls(tmp_path / "sequential", jax, calls_by_kernel)

    assert [call for call in last_calls if actual[call] != expected[call]] == []


@pytest.mark.slow
@pytest.mark.parametrize("jax", [OLDEST_JAX, NEWEST_JAX])
def test_build_output_is_identical_for_any_order_and_job_count(jax, tmp_path_factory):
    expected = build_in_isolation(tmp_path_factory.mktemp("isolated"), jax, CALLS)

    @settings(max_examples=5, phases=[Phase.generate])
    @given(calls=st.permutations(CALLS), job_count=st.integers(1, 3))
    def check_build(calls, job_count):
        assert build_calls(tmp_path_factory.mktemp("shuffled"), jax, {"k": calls}, "--jobs", job_count) == expected

    check_build()


def test_locked_build_accepts_lockfile_of_incremental_build(tmp_path):
    build_calls(tmp_path, OLDEST_JAX, {"k": [("select_twice", 2)]})
    build_calls(tmp_path, OLDEST_JAX, {"k": [("select_twice", 2), ("select_twice", 3)]})

    assert "matches the lock" in Project(tmp_path).build("--python", get_builder_python(OLDEST_JAX), "--locked").stdout
