"""Configuration for the tests that run in torch_xla's SPMD mode, on four CPU devices.

SPMD mode lasts for the life of a process, so `tests/run_suites.py` gives this directory a pytest run of its own.
"""

import os
import tempfile
from pathlib import Path

import pytest

_DUMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="xla-dumps-")

# XLA reads these variables once, when torch_xla creates its client.
os.environ["CPU_NUM_DEVICES"] = "4"
os.environ["XLA_FLAGS"] += f" --xla_dump_to={_DUMP_DIRECTORY.name} --xla_dump_hlo_as_text"

import torch_xla

torch_xla.runtime.use_spmd()
torch_xla.device()


def pytest_unconfigure():
    _DUMP_DIRECTORY.cleanup()


@pytest.fixture
def xla_dump_directory():
    """The directory to which XLA writes each graph after partitioning it."""
    return Path(_DUMP_DIRECTORY.name)
