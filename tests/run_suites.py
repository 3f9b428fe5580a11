"""Run the test suites. `scripts/dev.py` starts this script in the environment under test.

usage: run_suites.py quick|slow|all [PATH...] [PYTEST ARGS]

Most tests are in the main suite. The other suites cannot share its processes, so each is a pytest run of its own.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support import HAS_WHEEL, JAX_VERSION, NEWEST_JAX, OLDEST_JAX, ROOT, get_builder_python

from pallas_aot.compiler.environment.uv_client import provision_environment
from pallas_aot.compiler.toolchain.releases import get_python_minor_versions

TESTS = ROOT / "tests"
SPMD_TESTS = TESTS / "runtime" / "spmd"
STOCK_DIFFERENTIAL_TESTS = TESTS / "stock" / "test_differential.py"
MOSAIC_TESTS = TESTS / "compiler" / "mosaic"

WORKER_COUNT = 2
# A module stays with one worker, which builds its fixtures once. tests/conftest.py sets the order of the modules.
XDIST_OPTIONS = ("-n", str(WORKER_COUNT), "--dist", "loadfile", "--no-loadscope-reorder")
MARKER_EXPRESSIONS = {"quick": "not slow", "slow": "slow", "all": ""}
MOSAIC_JAX_VERSIONS = {"quick": [OLDEST_JAX], "slow": [NEWEST_JAX], "all": [OLDEST_JAX, NEWEST_JAX]}
# The tests of the Mosaic version downgrade check that this jaxlib can parse the downgraded payloads.
PROXY_JAXLIB = "0.7.0"


@dataclass(frozen=True)
class Suite:
    """One pytest run.

    Attributes:
        name: The name in the summary.
        python: The interpreter that runs pytest.
        arguments: The paths and options for pytest.
        env: Additional environment variables.
    """

    name: str
    python: str
    arguments: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)

    def run(self, *, capture: bool) -> int:
        """Run pytest and return its exit status. With `capture`, print its output in one piece at the end."""
        process = subprocess.run(
            [self.python, "-m", "pytest", *self.arguments],
            cwd=ROOT,
            env=os.environ | self.env,
            stdout=subprocess.PIPE if capture else None,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if capture:
            print(f"\nSuite {self.name}:\n{process.stdout}", flush=True)
        return process.returncode


def get_path(node_id: str) -> Path:
    """Return the file or directory of a pytest node id."""
    return ROOT / node_id.partition("::")[0]


def select_node_ids(suite_path: Path, node_ids: list[str]) -> list[str]:
    """Return the part of `node_ids` that belongs to the suite at `suite_path`."""
    if any(get_path(node_id) in suite_path.parents for node_id in node_ids):
        return [str(suite_path)]
    return [node_id for node_id in node_ids if get_path(node_id).is_relative_to(suite_path)]


def list_isolated_suites(tier: str, node_ids: list[str], options: list[str]) -> list[Suite]:
    """Return the selected suites that need a process of their own, and install their environments."""
    suites = []
    marker_options = ["-m", MARKER_EXPRESSIONS[tier]]
    if HAS_WHEEL and (selected := select_node_ids(SPMD_TESTS, node_ids)):
        suites.append(Suite("spmd", sys.executable, [*selected, *marker_options, *options]))
    if selected := select_node_ids(MOSAIC_TESTS, node_ids):
        suites += [make_mosaic_suite(jax, [*selected, *options]) for jax in MOSAIC_JAX_VERSIONS[tier]]
    if HAS_WHEEL and JAX_VERSION == OLDEST_JAX and (selected := select_node_ids(STOCK_DIFFERENTIAL_TESTS, node_ids)):
        suites.append(Suite("stock-differential", sys.executable, [*selected, *marker_options, *options]))
    return suites


def make_mosaic_suite(jax: str, arguments: list[str]) -> Suite:
    """Return the executor and downgrade tests, which run in an environment that has JAX version `jax` and no torch."""
    proxy_python = provision_environment(
        ROOT / ".venvs" / f"py{sys.version_info.minor}-readers" / f"jaxlib-{PROXY_JAXLIB}",
        f"3.{get_python_minor_versions(PROXY_JAXLIB)[-1]}",
        [f"jaxlib=={PROXY_JAXLIB}"],
        print,
    )
    return Suite(
        f"mosaic (jax {jax})",
        get_builder_python(jax, "pytest"),
        ["-c", os.devnull, "-p", "no:cacheprovider", "--rootdir", ROOT, "--confcutdir", MOSAIC_TESTS, *arguments],
        {"PYTHONPATH": str(ROOT), "PALLAS_AOT_TEST_PROXY_PYTHON": proxy_python},
    )


def run_suites(tier: str, arguments: list[str]) -> dict[str, int]:
    """Run every suite that `arguments` select, and return the exit status of each."""
    node_ids = [argument for argument in arguments if argument and get_path(argument).is_relative_to(TESTS)]
    options = [argument for argument in arguments if argument not in node_ids]
    node_ids = node_ids or [str(TESTS)]

    statuses = {}
    isolated_paths = SPMD_TESTS, STOCK_DIFFERENTIAL_TESTS, MOSAIC_TESTS
    main_node_ids = [node_id for node_id in node_ids if not any(map(get_path(node_id).is_relative_to, isolated_paths))]
    if main_node_ids:
        main_arguments = [*main_node_ids, *XDIST_OPTIONS, "-m", MARKER_EXPRESSIONS[tier], *options]
        statuses["main"] = Suite("main", sys.executable, main_arguments).run(capture=False)

    suites = list_isolated_suites(tier, node_ids, options)
    with ThreadPoolExecutor(WORKER_COUNT) as executor:
        futures = {suite.name: executor.submit(suite.run, capture=len(suites) > 1) for suite in suites}
    return statuses | {name: future.result() for name, future in futures.items()}


def main() -> None:
    """Run the suites, and exit with status 1 if one failed or if none had a selected test."""
    tier, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory(prefix="pallas-aot-tests-") as shared_directory:
        os.environ["PALLAS_AOT_TEST_DIRECTORY"] = shared_directory  # The suites share their builds and their cache.
        statuses = run_suites(tier, arguments)
    # An option such as -k may select nothing in some of the suites.
    statuses = {name: status for name, status in statuses.items() if status != pytest.ExitCode.NO_TESTS_COLLECTED}
    if not statuses:
        sys.exit("No test was selected.")
    for name, status in statuses.items():
        print(f"Suite {name}: {'FAILED' if status else 'passed'}")
    sys.exit(any(statuses.values()))


if __name__ == "__main__":
    main()
