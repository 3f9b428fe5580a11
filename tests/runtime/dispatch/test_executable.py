"""`Executable.ensure_built` is the only way in which the metadata of a partial artifact starts a build."""

from unittest import mock

import pytest
from support import ROOT, skip_without_backend

skip_without_backend()

from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.revisions import open_revision, read_artifact
from pallas_aot.registry.stores import open_store
from pallas_aot.runtime.backends import get_current_backend
from pallas_aot.runtime.dispatch.executable import Executable, get_output_specs

STORE = open_store(ROOT / "tests" / "format-2" / "payloads")


@pytest.fixture(scope="module")
def artifact():
    entry, *_ = open_revision(STORE).read_table(CPU, "rms_norm").parse_entries().values()
    return read_artifact(STORE, entry.artifact)


@pytest.fixture
def build_remainder(artifact):
    return mock.Mock(return_value=artifact)


@pytest.fixture
def partial_executable(artifact, build_remainder):
    """An executable that has only the call program."""
    return Executable("rms_norm", get_current_backend(), STORE, artifact._replace(gradient=None), build_remainder)


def test_reading_gradient_starts_no_build(partial_executable, build_remainder):
    assert partial_executable.gradient is None
    assert get_output_specs(partial_executable, "forward") == partial_executable.outputs
    build_remainder.assert_not_called()


def test_ensure_built_skips_existing_program(partial_executable, build_remainder):
    partial_executable.ensure_built("call")

    build_remainder.assert_not_called()


def test_ensure_built_builds_missing_gradient_once(partial_executable, build_remainder, artifact):
    partial_executable.ensure_built("forward")
    partial_executable.ensure_built("backward")

    assert partial_executable.gradient is not None
    assert partial_executable.gradient == artifact.gradient
    build_remainder.assert_called_once()
