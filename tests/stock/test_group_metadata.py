"""Tests that compare the grid steps of a grouped matrix product with a Python loop over the groups."""

import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import DEVICE, Project, make_manifest, skip_without_backend

skip_without_backend()

import torch

import pallas_aot

GROUP_COUNT = 6
LOCAL_GROUP_COUNT = 4
TILE_ROWS = 8
SOURCE = f"""
    from pallas_aot.stock.megablox import make_group_metadata

    def f(sizes, start, tiles, empty):
        local_groups = dict(start_group=start, num_nonzero_groups={LOCAL_GROUP_COUNT})
        return make_group_metadata(
            group_sizes=sizes, m=tiles * {TILE_ROWS}, tm={TILE_ROWS}, visit_empty_groups=empty, **local_groups
        )
"""
SIGNATURES = f"""{{matrix: {{tiles: [1, 7, 5000], empty: [true, false]}},
    args: {{sizes: "i32[{GROUP_COUNT}]", start: "i32[]"}}, static: {{tiles: $tiles, empty: $empty}}}}"""


@pytest.fixture(scope="module")
def metadata_kernel(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("group_metadata")).write("kernel.py", SOURCE)
    project.write("kernels.yaml", make_manifest(signatures=SIGNATURES)).build()
    return pallas_aot.load(project.registry)["k"]


def compute_steps(kernel, group_sizes, start_group, tile_count, visit_empty_groups):
    """Return the (group, tile) pair of each grid step, after checking the group offsets and the step count."""
    tensors = (torch.tensor(value, dtype=torch.int32).to(DEVICE) for value in (group_sizes, start_group))
    (offsets, groups, tile_indices), step_count = kernel(*tensors, tile_count, visit_empty_groups)
    assert offsets.tolist() == [0, *itertools.accumulate(group_sizes)]
    assert step_count.item() <= len(groups)
    return list(zip(groups.tolist(), tile_indices.tolist()))[: step_count.item()]


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 7 * TILE_ROWS), min_size=GROUP_COUNT, max_size=GROUP_COUNT),
    st.integers(0, GROUP_COUNT - LOCAL_GROUP_COUNT),
    st.sampled_from([1, 7]),
    st.booleans(),
)
# In jax 0.7.1, JAX's own `make_group_metadata` miscounts the tiles of this example.
@example([4997 * TILE_ROWS + 1, *[4999 * TILE_ROWS + 1] * 4, 5000 * TILE_ROWS], 0, 5000, False)
def test_group_metadata_lists_tiles_of_each_local_group_in_order(
    metadata_kernel, group_ends, start_group, tile_count, visit_empty_groups
):
    group_ends = sorted(min(end, tile_count * TILE_ROWS) for end in group_ends)
    spans = list(zip([0, *group_ends], group_ends))
    expected = []
    for group, (begin, end) in list(enumerate(spans))[start_group : start_group + LOCAL_GROUP_COUNT]:
        group_tiles = sorted({row // TILE_ROWS for row in range(begin, end)})
        if not group_tiles and visit_empty_groups:
            group_tiles = [min(begin // TILE_ROWS, tile_count - 1)]
        expected += [(group, tile) for tile in group_tiles]
    assert (
        compute_steps(
            metadata_kernel, [end - begin for begin, end in spans], start_group, tile_count, visit_empty_groups
        )
        == expected
    )


def test_group_metadata_clamps_tiles_if_sizes_exceed_row_count(metadata_kernel):
    assert {tile for _, tile in compute_steps(metadata_kernel, [40, 100, 3, 900, 0, 5], 0, 7, True)} == set(range(7))
