"""Every use of pallas-aot's internal modules by the benchmarks. The timed code uses only the public API and the CLI."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pallas_aot.compiler.environment.uv_client import provision_environment
from pallas_aot.payloads.formatting import format_byte_size
from pallas_aot.payloads.targets import find_matching_targets
from pallas_aot.registry.layout import get_blob_name
from pallas_aot.registry.revisions import open_revision, read_artifact
from pallas_aot.registry.stores import open_store
from pallas_aot.registry.traversal import iter_signature_rows

__all__ = ["find_module_path", "format_byte_size", "install_jax_environment"]

_ENVIRONMENTS_DIRECTORY = Path(__file__).resolve().parent.parent / ".venvs"


def install_jax_environment(name: str, requirements: Sequence[str]) -> tuple[str, str]:
    """Install `requirements` in `.venvs/<name>`, and return the paths of its interpreter and its site-packages."""
    python = provision_environment(_ENVIRONMENTS_DIRECTORY / name, sys.executable, requirements, print)
    (site_packages,) = Path(python).parent.parent.glob("lib/*/site-packages")
    return python, str(site_packages)


def find_module_path(registry: str, kernel: str, target: str, *, stablehlo: bool = False) -> str:
    """Return the path of the HLO or StableHLO module of a kernel that has one signature on `target`."""
    revision = open_revision(open_store(registry))
    (row,) = iter_signature_rows(revision, find_matching_targets(target, revision.targets), kernel)
    program = read_artifact(revision.store, row.entry.artifact).call
    module = program.stablehlo if stablehlo else program.hlo
    assert module is not None
    return f"{registry}/{get_blob_name(module)}"
