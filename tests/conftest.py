import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from support import DEVICE, HISTORY_TARGETS, JAX_VERSION, LIBTPU, ROOT, Project, get_builder_python

os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
# Disable LLVM's optimizations and torch's threads: each test program runs once on small tensors, so they cost more than
# they save. The tests of the docs and the examples run without this XLA flag.
os.environ |= {"XLA_FLAGS": "--xla_backend_optimization_level=0", "OMP_NUM_THREADS": "1"}
if DEVICE == "tpu":  # From here on, `import torch` starts torch_tpu on the CPU, in this process and in its children.
    os.environ["PYTHONPATH"] = str(ROOT / "tests" / "cpu_plugin")
    sys.path.insert(0, os.environ["PYTHONPATH"])
settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")

# These tests import JAX or enable SPMD mode, so run_suites.py gives each entry a pytest run of its own.
collect_ignore = ["compiler/mosaic", "runtime/spmd", "stock/test_differential.py"]

# The slowest test modules start first, in this order, so that both xdist workers finish at about the same time.
LONGEST_MODULES = ["native_equivalence", "stock", "docs", "doctor", "incremental", "invalidation"]
LONGEST_MODULES += [
    "record",
    "build_server",
    "crashes",
    "examples",
    "calls",
    "training",
    "packaging",
    "build",
    "verify",
    "toolchains",
]


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(LONGEST_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(scope="session")
def _shared_directory(tmp_path_factory):
    """One directory for the whole run, shared by both xdist workers and by the suites of run_suites.py."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    return Path(os.environ.setdefault("PALLAS_AOT_TEST_DIRECTORY", str(directory)))


@pytest.fixture(scope="session", autouse=True)
def _environment(_shared_directory):
    os.environ["PALLAS_AOT_CACHE"] = str(_shared_directory / "cache")
    # Use a new Inductor cache, or torch_tpu would run the compiled graphs of an earlier test run.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(_shared_directory / "graphs")
    os.environ["PALLAS_AOT_PYTHON"] = get_builder_python(JAX_VERSION)
    # Keep the jaxlib environments that `verify` installs between test runs, like the builder environments.
    proxy_directory = ROOT / ".venvs" / f"py{sys.version_info.minor}-readers"
    for directory in proxy_directory, _shared_directory / "cache":
        directory.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (_shared_directory / "cache" / "readers").symlink_to(proxy_directory)


@pytest.fixture(autouse=True)
def _no_pending_graphs():
    """Discard pending graphs, since a TPU graph that outlives its test would fail the next test's sync."""
    yield
    torch_xla = sys.modules.get("torch_xla")
    if torch_xla and torch_xla._XLAC._xla_runtime_is_initialized():
        torch_xla._XLAC._clear_pending_irs(str(torch_xla.device()))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def build_fixture(_shared_directory):
    """A function that builds a manifest of tests/kernels once per run. Tests must not modify that project."""

    def build_fixture(name, *targets, jax=JAX_VERSION):
        project = Project(_shared_directory / "-".join(re.findall(r"[\w.]+", " ".join([name, *targets, jax]))))
        output = project.path / "build.log"
        with FileLock(project.path / ".building"):
            if not output.exists():
                output.write_text(project.use_fixture(name, *targets).build("--python", get_builder_python(jax)).stdout)
        project.output = output.read_text()
        return project

    return build_fixture


@pytest.fixture(scope="session")
def _two_revisions(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original"))
    project.write_default_project(1, targets=HISTORY_TARGETS).build()
    shutil.copy(project.lock, project.path / "old.lock")
    project.write_default_project(2, targets=HISTORY_TARGETS).build()
    return project


@pytest.fixture
def two_revision_project(_two_revisions, tmp_path):
    """A project with two revisions: old.lock adds 1, and the current one adds 2."""
    return Project(shutil.copytree(_two_revisions.path, tmp_path / "history"))


@pytest.fixture
def fake_host(monkeypatch, tmp_path):
    """A function that fakes the host's identity: a chip on the PCI bus, and the metadata of a libtpu package."""

    def fake_host(pci_device="0x006f", libtpu=LIBTPU, library=None):
        files = {"pci/0/vendor": "0x1ae0\n", "pci/0/device": f"{pci_device}\n"}
        files[f"site/libtpu-{libtpu}.dist-info/METADATA"] = f"Name: libtpu\nVersion: {libtpu}\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setenv("TPU_LIBRARY_PATH", library or str(tmp_path / "site/libtpu/libtpu.so"))
        monkeypatch.setattr("pallas_aot.runtime.host.PCI_DEVICES", tmp_path / "pci")

    return fake_host


@pytest.fixture(params=["eager", "compiled"])
def maybe_compile(request):
    """A decorator that is torch.compile for the parameter "compiled", and the identity for "eager"."""
    from support.models import compile_fullgraph

    return compile_fullgraph if request.param == "compiled" else lambda function: function
