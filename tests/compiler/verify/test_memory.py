"""Tests of the memory check's buffer totals and limits."""

import pytest

from pallas_aot.compiler.verify.memory_check import check_memory, compute_memory_usage
from pallas_aot.payloads.mosaic_calls import BufferInfo, MosaicCall
from pallas_aot.payloads.targets import CHIPS, MIB

V6E = CHIPS["v6e"]
ROW_BYTES = 1024 * 4  # A row is f32[1024].


def make_buffer(role, mib, block_count=1):
    """Return a VMEM buffer of `mib` MiB a block. An array of several blocks is double-buffered."""
    rows = mib * MIB // ROW_BYTES
    return BufferInfo(
        role, f"f32[{rows * block_count}, 1024]", f"f32[{rows}, 1024]", "vmem", mib * MIB, min(block_count, 2)
    )


def make_call(*buffers, aliases=()):
    return MosaicCall("k", 0, 0, 7, False, (), (), buffers, aliases, None, None, 0)


@pytest.mark.parametrize(
    ("block_count", "aliases", "mib", "status"),
    [(1, (), 41, "failed"), (1, ((0, 1),), 21, "passed"), (4, ((0, 1),), 81, "failed")],
    ids=["no alias", "alias of one block", "alias of several blocks"],
)
def test_memory_check_excludes_output_only_if_it_aliases_entire_input(block_count, aliases, mib, status):
    call = make_call(
        make_buffer("input", 20, block_count),
        make_buffer("output", 1),
        make_buffer("output", 20, block_count),
        aliases=aliases,
    )
    vmem_usage, _ = compute_memory_usage(call, V6E)
    assert vmem_usage.used_bytes == mib * MIB
    assert check_memory(call, V6E, None).status == status


@pytest.mark.parametrize(("mib", "status"), [(30, "passed"), (100, "undecided"), (130, "failed")])
def test_memory_check_without_known_default_limit_fails_only_above_vmem_size(mib, status):
    assert check_memory(make_call(make_buffer("input", mib)), CHIPS["v8t"], None).status == status
