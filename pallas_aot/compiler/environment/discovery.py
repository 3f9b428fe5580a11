"""Finds or installs the builder: the Python environment that has JAX and the dependencies of the kernel code."""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from pallas_aot.compiler.manifest.model import Manifest, get_lockfile_path
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES
from pallas_aot.compiler.toolchain.selection import get_toolchain, list_lowering_options
from pallas_aot.payloads.errors import LockError, UsageError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.filesystem import get_cache_directory
from pallas_aot.registry.lockfile import LockedEnvironment, parse_listing, parse_locked_environment
from pallas_aot.registry.pointers import RevisionPointer, read_lockfile
from pallas_aot.stock import BUNDLED_JAX_VERSION, BUNDLED_KERNELS

if TYPE_CHECKING:
    from pallas_aot.compiler.environment.indexes.settings import IndexSettings


class BuilderEnvironment(NamedTuple):
    """The interpreter that traces kernels, and its locked versions if it is the manifest's `builder`."""

    python: str
    locked_environment: LockedEnvironment | None = None


def resolve_builder(
    manifest: Manifest, requested_python: str | None, log: Callable[[str], None], *, locked: bool = False
) -> BuilderEnvironment:
    """Return the Python environment that traces kernels, and install it if necessary.

    The precedence is `requested_python`, the manifest's `builder`, PALLAS_AOT_PYTHON, the running
    interpreter if it has JAX, and a cached JAX release that supports every target.

    Raises:
        LockError: `locked` is set, and the lockfile does not match the manifest's `builder`.
        UsageError: The requested interpreter does not exist, or no JAX release supports every target.
    """
    if requested_python:
        return BuilderEnvironment(find_interpreter(requested_python))
    if not manifest.builder and (ambient_python := find_ambient_python()):
        return BuilderEnvironment(ambient_python)
    # These imports are slow, and a build with an existing JAX does not need them.
    from pallas_aot.compiler.environment import installer
    from pallas_aot.compiler.environment.indexes.settings import read_index_settings

    manifest.raise_diagnostics()
    settings = read_index_settings(manifest.path.parent)
    lockfile: RevisionPointer | None = None
    with contextlib.suppress(LockError):  # `build` reports an invalid lockfile. Other commands ignore it.
        lockfile = read_lockfile(get_lockfile_path(manifest.path))
    compatible_releases = _list_compatible_releases(manifest)
    if manifest.builder:
        return _install_declared_builder(manifest, lockfile, compatible_releases[-1], settings, log, locked=locked)
    jax = _select_jax_release(manifest, lockfile, compatible_releases)
    return BuilderEnvironment(installer.install_jax(jax, lambda text: log(f"JAX was not found. {text}"), settings))


def _list_compatible_releases(manifest: Manifest) -> list[str]:
    """Return the JAX releases that support every target, oldest first. Raise UsageError if there is none."""
    releases = [
        jax
        for jax in JAX_RELEASES
        if all(jax in {options.jax for options in list_lowering_options(target)} for target in manifest.targets)
    ]
    if not releases:
        raise UsageError(
            f"No JAX release builds for all of {join_with_and(map(str, manifest.targets))}: "
            "the oldest libtpu needs an older JAX than the newest chip does. Put those targets in separate manifests."
        )
    return releases


def _install_declared_builder(
    manifest: Manifest,
    lockfile: RevisionPointer | None,
    newest_jax: str,
    settings: "IndexSettings",
    log: Callable[[str], None],
    *,
    locked: bool,
) -> BuilderEnvironment:
    """Install the manifest's `builder` with the versions in `lockfile`, and resolve it again if they are outdated."""
    from pallas_aot.compiler.environment import installer
    from pallas_aot.compiler.environment.local_packages import prepare_local_packages

    locked_environment = parse_locked_environment(lockfile) if lockfile else None
    lockfile_name = escape_control_characters(str(get_lockfile_path(manifest.path)))
    if locked and (locked_environment is None or locked_environment.requirements != manifest.builder):
        raise LockError(
            f"{lockfile_name} has no versions for this `builder`. Run `pallas-aot build` and commit the lockfile."
        )
    local_packages = prepare_local_packages(manifest, settings, log)
    changed_pins = [
        package.pin
        for package in local_packages
        if locked_environment and package.pin not in locked_environment.local_pins
    ]
    if locked and changed_pins:
        raise LockError(
            f"In `builder`, {escape_control_characters(changed_pins[0].path)} has changed: "
            f"{lockfile_name} does not have its digest {changed_pins[0].digest[:12]}. "
            "Run `pallas-aot build` and commit the lockfile."
        )
    if locked_environment is None or locked_environment.requirements != manifest.builder or changed_pins:
        locked_environment = installer.resolve_environment(
            manifest.builder, local_packages, newest_jax, locked_environment, settings
        )
    return BuilderEnvironment(
        installer.install_environment(locked_environment, local_packages, log, settings), locked_environment
    )


def log_to_stderr(text: str) -> None:
    """Print a prefixed message to stderr, for commands whose stdout belongs to the user's program or to a pipe."""
    print(f"pallas-aot: {text}", file=sys.stderr)


def find_ambient_python() -> str | None:
    """Return the interpreter in PALLAS_AOT_PYTHON, else the running interpreter if it has JAX, else None."""
    if python_path := os.environ.get("PALLAS_AOT_PYTHON"):
        return find_interpreter(python_path)
    return sys.executable if importlib.util.find_spec("jax") else None


def find_interpreter(command: str) -> str:
    """Return the absolute path of an interpreter, given a path or command name. Raise UsageError if it is missing."""
    if executable := shutil.which(os.path.expanduser(command)):
        return os.path.abspath(executable)  # Resolving symlinks would escape the virtual environment.
    raise UsageError(
        f"There is no Python interpreter at {escape_control_characters(command)}. "
        "Expected the path of an executable, or a command on PATH."
    )


def _select_jax_release(manifest: Manifest, lockfile: RevisionPointer | None, compatible_releases: list[str]) -> str:
    """Return the JAX release in the lockfile, or else the one that matches the oldest libtpu among the targets.

    With a matching JAX, that target's payloads need no downgrade to an older Mosaic version.
    """
    native_releases = [jax for target in manifest.targets if target != CPU for jax in get_toolchain(target).jax[-1:]]
    locked_releases = [section.jax for section in parse_listing(lockfile).values()] if lockfile else []
    return next(
        jax
        for jax in [*locked_releases, *sorted(native_releases, key=JAX_RELEASES.index), compatible_releases[0]]
        if jax in compatible_releases
    )


def _find_installed_torch_xla() -> str | None:
    spec = importlib.util.find_spec("torch_xla")
    return spec.origin if spec else None


def get_torch_xla_origin() -> str:
    """Return the path of torch_xla's `__init__.py`, in the installed package or else in the cached copy.

    Some stock kernels load their source from that package.
    """
    return _find_installed_torch_xla() or str(get_cache_directory() / "sources/torch_xla/__init__.py")


def fetch_torch_xla(jax: str, stock: str | None, log: Callable[[str], None]) -> None:
    """Download torch_xla to the cache, if it is not installed and the kernel `stock` needs it with this JAX."""
    if jax == BUNDLED_JAX_VERSION and stock in BUNDLED_KERNELS and not _find_installed_torch_xla():
        from pallas_aot.compiler.environment.installer import download_torch_xla_sources

        download_torch_xla_sources(get_cache_directory() / "sources", log)
