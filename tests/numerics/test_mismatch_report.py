"""Tests of the lines that show where a comparison failed."""

import pytest

np = pytest.importorskip("numpy")

from pallas_aot.numerics.mismatch_report import format_mismatches


def test_report_has_count_ranges_and_map():
    is_mismatch = np.zeros((20, 128), bool)
    is_mismatch[16:, :64] = True
    is_mismatch[1, 127] = True

    assert format_mismatches(is_mismatch) == [
        "257 of 2,560 elements differ, within [1 16:20, 0:64 127] of shape [20, 128].",
        "Map of the array, 4 columns per cell (# all differ, + some differ, . none differ):",
        "  rows 0:4    ...............................+",
        "  rows 4:8    ................................",
        "  rows 8:12   ................................",
        "  rows 12:16  ................................",
        "  rows 16:20  ################................",
    ]


def test_report_names_leading_index_and_merges_many_ranges():
    is_mismatch = np.zeros((2, 16, 4), bool)
    is_mismatch[1, 2::2] = True

    assert format_mismatches(is_mismatch)[0] == "28 of 128 elements differ, within [1, 2:15, :] of shape [2, 16, 4]."


def test_report_omits_map_if_every_element_differs():
    assert format_mismatches(np.ones(3, bool)) == ["3 of 3 elements differ, within [:] of shape [3]."]


def test_report_is_empty_for_scalar():
    assert format_mismatches(np.array(True)) == []
