"""Functions and samples that JAX can trace, but that the build must reject."""

import pytest
from support import Project

SOURCE = """
    import jax, jax.numpy as jnp, numpy as np

    STATE = (getattr(jax, "new_ref", None) or jax.array_ref)(jnp.zeros(8))

    def update_state(x):
        STATE[...] += x
        return STATE[...]

    def return_input(x): return x
    def get_first(x): return x[0]
    def solve(x): return jnp.linalg.solve(jnp.outer(x, x), x)
    def sample_wrong_shape(x): return {"x": np.zeros(7)}
"""
VECTOR_SIGNATURE = 'signatures: {args: {x: "f32[8]"}}'
TOO_MANY_TENSORS = ", ".join(['"f32[8]"'] * 2001)
# Each kernel's name maps to its manifest entry and a fragment of the expected error.
REJECTED_KERNELS = {
    "effects": (f"function: k:update_state, {VECTOR_SIGNATURE}", "has effects or captures mutable state"),
    "custom_call": (f"function: k:solve, {VECTOR_SIGNATURE}", "LuDecomposition cannot run on a CPU"),
    "many": (
        f"function: k:get_first, signatures: {{args: {{x: [{TOO_MANY_TENSORS}]}}}}",
        "2,001 tensors, over the limit of 2,000",
    ),
    "sample": (
        f"function: k:return_input, sample: k:sample_wrong_shape, {VECTOR_SIGNATURE}",
        "`sample` returns the shape (7,) for x, expected the shape of f32[8]",
    ),
}


@pytest.fixture(scope="module")
def build_stderr(tmp_path_factory):
    entries = "".join(f"  {name}: {{{entry}}}\n" for name, (entry, _) in REJECTED_KERNELS.items())
    project = Project(tmp_path_factory.mktemp("lowering_errors")).write("k.py", SOURCE)
    return project.write("kernels.yaml", f"targets: cpu\nkernels:\n{entries}").build(status=1).stderr


@pytest.mark.parametrize("name", REJECTED_KERNELS)
def test_build_reports_cause_of_lowering_error(build_stderr, name):
    _, expected_message = REJECTED_KERNELS[name]
    assert expected_message in build_stderr.partition(f"{name} failed for cpu\n")[2].partition("\n\n")[0]
