"""Installs cached environments: builders, the jaxlibs with which `verify` parses payloads, and torch_xla's sources."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pallas_aot.compiler.cache.storage import load_checksummed, save_checksummed
from pallas_aot.compiler.environment.indexes.settings import IndexSettings
from pallas_aot.compiler.environment.inventory import is_intact
from pallas_aot.compiler.environment.local_packages import LocalPackage
from pallas_aot.compiler.environment.uv_client import (
    READY_FILE,
    LogFunction,
    PythonVersionError,
    get_python_request,
    is_provisioned,
    provision_environment,
    resolve_requirements,
)
from pallas_aot.compiler.manifest.loader import is_local_requirement
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES, get_python_minor_versions, get_undeclared_requirements
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.registry.filesystem import get_cache_directory
from pallas_aot.registry.lockfile import BuilderRequirement, LockedEnvironment
from pallas_aot.registry.stores import CacheStore


def resolve_environment(
    requirements: tuple[BuilderRequirement, ...],
    local_packages: Sequence[LocalPackage],
    newest_jax: str,
    previous_pins: LockedEnvironment | None,
    settings: IndexSettings,
) -> LockedEnvironment:
    """Resolve the manifest's `builder` to exact versions, and keep the previously locked versions where possible.

    If resolution fails, for example offline, return this machine's last result for the same inputs.
    """
    local_dependencies = [(package.name, package.dependencies) for package in local_packages]
    store = CacheStore()
    name = f"resolutions/{_compute_short_digest([requirements, local_dependencies, newest_jax, settings.identity])}"
    preferred = [pin for pin in previous_pins.versions if _get_package_name(pin) != "jaxlib"] if previous_pins else []
    try:
        pins = _resolve_versions(requirements, local_packages, newest_jax, preferred, settings)
        save_checksummed(store, name, pins)
    except MissingDependencyError:
        if not (last_pins := load_checksummed(store, name, LockedEnvironment)):
            raise
        pins = last_pins
    return pins._replace(local_pins=tuple(package.pin for package in local_packages))


def _resolve_versions(
    requirements: tuple[BuilderRequirement, ...],
    local_packages: Sequence[LocalPackage],
    newest_jax: str,
    preferred: list[str],
    settings: IndexSettings,
) -> LockedEnvironment:
    """Resolve `requirements` to exact versions, for the oldest Python that the newest allowed JAX supports.

    The result therefore does not depend on this machine's Python.
    """
    from_index = [item for item in requirements if not is_local_requirement(item.requirement)]
    local_names = [package.name for package in local_packages]
    no_deps_requirements = [item.requirement for item in from_index if item.no_deps]
    full_requirements = [item.requirement for item in from_index if not item.no_deps]
    jax = _find_newest_allowed_jax(from_index) or newest_jax
    full_requirements += [f"jax>={JAX_RELEASES[0]},<={jax}", *get_undeclared_requirements(jax)]
    full_requirements += [package.requirement for package in local_packages if not package.no_deps]
    failures = []
    for python in get_python_minor_versions(jax):
        try:
            no_deps_pins = []
            if no_deps_requirements:
                no_deps_pins = resolve_requirements(no_deps_requirements, python, preferred, settings, "--no-deps")
            resolved = resolve_requirements(full_requirements, python, preferred, settings, local_names=local_names)
            other_pins = [
                pin for pin in resolved if _get_package_name(pin) not in set(map(_get_package_name, no_deps_pins))
            ]
            return LockedEnvironment(requirements, python, tuple(sorted(no_deps_pins + other_pins)))
        except MissingDependencyError as error:
            failures.append(error)
            if not isinstance(error, PythonVersionError):
                break
    raise failures[0]


def _find_newest_allowed_jax(requirements: Sequence[BuilderRequirement]) -> str | None:
    """Return the newest supported JAX release that `requirements` allow, or None if none of them is for jax."""
    specifiers = [
        Requirement(item.requirement).specifier for item in requirements if _get_package_name(item.requirement) == "jax"
    ]
    if not specifiers:
        return None
    allowed_releases = [jax for jax in JAX_RELEASES if all(jax in specifier for specifier in specifiers)]
    if not allowed_releases:
        raise MissingDependencyError(
            f"No supported JAX release satisfies all jax requirements in `builder`: {', '.join(map(str, specifiers))}. "
            "Remove or relax one."
        )
    return allowed_releases[-1]


def install_environment(
    pins: LockedEnvironment, local_packages: Sequence[LocalPackage], log: LogFunction, settings: IndexSettings
) -> str:
    """Install `pins`, and return the path of the interpreter.

    The running Python is used if the packages have builds for it, and otherwise the Python they were resolved for.
    """
    requirements = [*pins.versions, *(package.requirement for package in local_packages)]
    directory = _get_builder_directory(
        _compute_short_digest([pins.min_python_minor, requirements]), requirements, settings
    )
    jax = next(
        (str(Requirement(pin).specifier) for pin in pins.versions if _get_package_name(pin) == "jax"), JAX_RELEASES[-1]
    )
    compatible_python = get_python_request(range(pins.min_python_minor, get_python_minor_versions(jax).stop))
    locked_python = get_python_request(range(pins.min_python_minor, pins.min_python_minor + 1))
    failures = []
    for python in dict.fromkeys([compatible_python, locked_python]):
        try:
            return provision_environment(directory, python, requirements, log, "--no-deps", settings=settings)
        except MissingDependencyError as error:
            failures.append(error)
    raise failures[0]


def install_jax(version: str, log: LogFunction, settings: IndexSettings) -> str:
    """Install an environment with only this version of jax and jaxlib, and return the path of its interpreter."""
    requirements = [f"jax=={version}", f"jaxlib=={version}", *get_undeclared_requirements(version)]
    directory = _get_builder_directory(f"jax-{version}", requirements, settings)
    return provision_environment(
        directory, get_python_request(get_python_minor_versions(version)), requirements, log, settings=settings
    )


def _get_builder_directory(name: str, requirements: Sequence[str], settings: IndexSettings) -> Path:
    """Return the directory for a builder. Two indexes can have different packages with one name and version.

    If no index is specified, an installation from any index is accepted: a container image may have been built with an
    index variable that is not set when it runs.
    """
    builders = get_cache_directory() / "builders"
    directory = builders / f"{name}-{_compute_short_digest(settings.identity)}"
    if settings.is_machine_default and not (directory / READY_FILE).exists():
        candidates = sorted(builders.glob(f"{name}-*"))
        return next((candidate for candidate in candidates if is_provisioned(candidate, requirements)), directory)
    return directory


def provision_jaxlib(version: str, log: LogFunction) -> str:
    """Return an interpreter that has this version of jaxlib. An installed builder is reused if it has that version."""
    for metadata_directory in sorted(
        (get_cache_directory() / "builders").glob(f"*/lib/*/site-packages/jaxlib-{version}.dist-info")
    ):
        environment = metadata_directory.parents[3]
        python = environment / "bin" / "python"
        if (environment / READY_FILE).exists() and python.exists() and is_intact(environment):
            return str(python)
    directory = get_cache_directory() / "readers" / f"jaxlib-{version}"
    return provision_environment(
        directory, get_python_request(get_python_minor_versions(version)), [f"jaxlib=={version}"], log
    )


def download_torch_xla_sources(directory: Path, log: LogFunction) -> None:
    """Install torch_xla's Linux wheel into a directory, on any platform. Only its Python files are used."""
    install_options = (
        "--no-deps",
        "--python-platform=x86_64-manylinux_2_28",
        "--python-version=3.11",
        f"--target={directory}",
    )
    # Ignore a failed download here. A stock kernel that needs torch_xla's source files later reports that they are
    # missing, and what to do instead.
    with contextlib.suppress(MissingDependencyError):
        provision_environment(directory, sys.executable, ["torch_xla==2.9.0"], log, *install_options)


def _get_package_name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _compute_short_digest(identity: object) -> str:
    return BlobRef.from_content(encode_json(identity)).digest[:16]
