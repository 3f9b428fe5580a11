"""Tests of the selection of a source line for an error message."""

import pytest
from support import ROOT

from pallas_aot.compiler.diagnostics import find_user_frame

USER_FRAME = ("/project/kernel.py", 3)


@pytest.mark.parametrize("package", ["compiler", "ipc", "numerics", "payloads", "registry"])
def test_find_user_frame_skips_internal_package(package):
    internal_frame = (str(ROOT / "pallas_aot" / package / "module.py"), 1)

    assert find_user_frame([internal_frame, USER_FRAME]) == USER_FRAME


def test_find_user_frame_accepts_stock_kernel():
    stock_frame = (str(ROOT / "pallas_aot" / "stock" / "flash.py"), 1)

    assert find_user_frame([stock_frame]) == stock_frame
