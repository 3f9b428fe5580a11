"""The frozen pickles of 0.2.0 and 0.3.0 load, and the pickle format is stable.

Both sets name the registry in tests/pickles-0.2.0, by paths that start at /proc/self/cwd.
"""

import pickle
import shutil
import sys

import pytest
from support import OLDEST_JAX, ROOT, Project, get_builder_python, requires_backend, requires_torch_xla

import pallas_aot

pytestmark = [requires_backend, requires_torch_xla]
PICKLE_DIRECTORIES = {"0.2.0": ROOT / "tests/pickles-0.2.0/pickles", "0.3.0": ROOT / "tests/pickles-0.3.0"}
if sys.version_info < (3, 13):  # The pickles of 0.2.0 name a pathlib module of Python 3.13.
    del PICKLE_DIRECTORIES["0.2.0"]
SOURCES = "directory", "zip", "url", "zip_url", "building"
TRANSFORMS = "kernels", "plain", "padded", "in_place", "sharded", "all", "attention"
CASES = [(source, transform) for source in SOURCES for transform in TRANSFORMS]
CASES.remove(("building", "attention"))
# This runs in a subprocess because SPMD mode, which a sharded kernel needs, lasts for the life of a process.
PROGRAM = """
    import pickle, sys, fsspec, torch, torch_xla
    torch_xla.runtime.use_spmd()
    for name in "payloads", "payloads.zip":
        fsspec.filesystem("memory").put(name, f"/frozen/{name}", recursive=True)

    def check_kernel(transform, kernel):
        if transform == "attention":
            inputs = torch.randn(3, 1, 1, 8, 16).unbind()
            expected = torch.nn.functional.scaled_dot_product_attention(*inputs)
            return torch.allclose(kernel(*(x.to("xla") for x in inputs)).cpu(), expected, atol=1e-5)
        kernel = kernel["add"] if transform == "kernels" else kernel
        x = torch.ones(5 if transform in ("padded", "all") else 8, 128, device="xla")
        output = kernel(x, x * 2)
        expected_input = 3 if transform in ("in_place", "all") else 1
        return output.shape == x.shape and output.cpu().eq(3).all() and x.cpu().eq(expected_input).all()

    for version, directory in %r.items():
        for source in %r:
            with open(f"{directory}/{source}.pickle", "rb") as file:
                kernels = pickle.load(file)
            with open(f"repickled-{version}-{source}.pickle", "wb") as file:
                pickle.dump(kernels, file)
            for transform, kernel in kernels.items():
                print(version, source, transform, "passed" if check_kernel(transform, kernel) else "failed")
"""


class StateUnpickler(pickle.Unpickler):
    """An unpickler that returns the arguments of `restore_object`, and rejects every other global."""

    def find_class(self, module, name):
        assert (module, name) == ("pallas_aot.runtime.pickling", "restore_object")
        return lambda *arguments: arguments


def read_pickled_state(path):
    with path.open("rb") as file:
        return StateUnpickler(file).load()


@pytest.fixture(scope="module")
def pickle_project(tmp_path_factory):
    return Project(shutil.copytree(ROOT / "tests" / "pickles-0.2.0", tmp_path_factory.mktemp("pickles") / "project"))


@pytest.fixture(scope="module")
def output_lines(pickle_project):
    directories = {version: str(directory) for version, directory in PICKLE_DIRECTORIES.items()}
    environment = {"PALLAS_AOT_PYTHON": get_builder_python(OLDEST_JAX)}
    return pickle_project.run_python(PROGRAM % (directories, SOURCES), env=environment).stdout.splitlines()


@pytest.mark.parametrize("version", PICKLE_DIRECTORIES)
@pytest.mark.parametrize(("source", "transform"), CASES)
def test_frozen_pickle_loads_and_computes(output_lines, version, source, transform):
    assert f"{version} {source} {transform} passed" in output_lines


@pytest.mark.usefixtures("output_lines")
@pytest.mark.parametrize("version", PICKLE_DIRECTORIES)
@pytest.mark.parametrize("source", SOURCES)
def test_repickled_kernels_have_same_state_as_checked_in_pickle(pickle_project, version, source):
    """The checked-in 0.3.0 pickles are known to load and run, so a new pickle with an equal state does too."""
    actual_state = read_pickled_state(pickle_project.path / f"repickled-{version}-{source}.pickle")

    assert actual_state == read_pickled_state(PICKLE_DIRECTORIES["0.3.0"] / f"{source}.pickle")


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(("future", {}), id="object"),
        pytest.param(("kernels", {"store": {"type": "future"}, "revision": None, "build": None}), id="store"),
    ],
)
def test_restore_object_rejects_unknown_type(arguments):
    from pallas_aot.runtime.pickling import restore_object

    with pytest.raises(pallas_aot.FormatError, match=r"type 'future'.*Upgrade pallas-aot"):
        restore_object(*arguments)
