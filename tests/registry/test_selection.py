"""Tests of the selection of signatures by number or text."""

import pytest

from pallas_aot import UsageError
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.selection import select_signatures
from pallas_aot.registry.traversal import SignatureRow

ROWS = [
    SignatureRow(kernel, CPU, Signature({"x": f"f32[{row_count}, 128]"}, {}).key, None, ())
    for kernel, row_count in [("a", 8), ("a", 16), ("b", 16), ("b", 32), ("b", 2)]
]


@pytest.mark.parametrize(
    ("selector", "expected_indices"),
    [(None, [0, 1, 2, 3, 4]), ("2", [1, 3]), ("3", [4]), ("16,128", [1, 2]), ("x: f32[8, 128]", [0])],
)
def test_select_signatures_matches_within_each_kernel(selector, expected_indices):
    assert select_signatures(ROWS, selector) == [ROWS[index] for index in expected_indices]


def test_select_signatures_without_match_lists_choices():
    with pytest.raises(UsageError, match=r"(?s)No signature matches bf16:.*\n  b  2  x: f32\[32, 128\]"):
        select_signatures(ROWS, "bf16")
