"""The wheels and project directories in a manifest's `builder`. Each becomes a wheel in the cache, with a digest."""

import contextlib
import email
import hashlib
import io
import os
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from pallas_aot.compiler.cache.storage import compute_cache_key, load_checksummed, save_checksummed
from pallas_aot.compiler.environment.indexes.settings import IndexSettings
from pallas_aot.compiler.environment.uv_client import LogFunction
from pallas_aot.compiler.environment.uv_commands import describe_failure, run_uv
from pallas_aot.compiler.manifest.loader import is_local_requirement, split_extras
from pallas_aot.compiler.manifest.model import Manifest, get_lockfile_path
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.registry.filesystem import get_cache_directory, write_atomically
from pallas_aot.registry.lockfile import BuilderRequirement, LocalPin
from pallas_aot.registry.stores import CacheStore


class _CachedWheel(NamedTuple):
    """A wheel in the cache, in a directory that is named after the digest that the lockfile pins."""

    digest: str
    filename: str

    @property
    def path(self) -> Path:
        """The path of the wheel file."""
        return get_cache_directory() / "wheels" / self.digest / self.filename


@dataclass(frozen=True)
class LocalPackage:
    """One local item of `builder`, ready to be resolved and installed."""

    pin: LocalPin
    name: str
    requirement: str  # `name[extras] @ URL`, for the wheel in the cache.
    no_deps: bool
    dependencies: tuple[str, ...]  # The wheel's own requirements.


def prepare_local_packages(manifest: Manifest, settings: IndexSettings, log: LogFunction) -> list[LocalPackage]:
    """Return the manifest's local packages, and build the wheel of each directory that has changed."""
    packages: list[LocalPackage] = []
    for builder_requirement in manifest.builder:
        if is_local_requirement(builder_requirement.requirement):
            package = _prepare_package(builder_requirement, manifest, settings, log)
            for other in packages:
                if other.name == package.name:
                    paths = escape_control_characters(f"{other.pin.path} and {package.pin.path}")
                    raise MissingDependencyError(f"In `builder`, {paths} both provide {package.name}. Remove one.")
            packages.append(package)
    return packages


def _prepare_package(
    builder_requirement: BuilderRequirement, manifest: Manifest, settings: IndexSettings, log: LogFunction
) -> LocalPackage:
    relative_path, extras = split_extras(builder_requirement.requirement)
    path = manifest.path.parent / relative_path
    try:
        _check_package_path(path, relative_path)
        if path.is_dir():
            outputs = [get_lockfile_path(manifest.path).resolve(), manifest.registry.resolve()]
            wheel = _build_if_changed(path.resolve(), outputs, settings, log)
        else:
            data = path.read_bytes()
            wheel = _store_wheel(_CachedWheel(hashlib.sha256(data).hexdigest(), path.name), data)
        name = parse_wheel_filename(wheel.filename)[0]
        with zipfile.ZipFile(wheel.path) as archive:
            dependencies = _read_dependencies(archive)
    except (subprocess.CalledProcessError, OSError) as error:
        reason = describe_failure(error)
    except (zipfile.BadZipFile, zlib.error, ValueError) as error:
        reason = f"the file is not a valid wheel ({escape_control_characters(str(error))})."
    else:
        requirement = f"{name}{extras} @ {wheel.path.as_uri()}"
        return LocalPackage(
            LocalPin(relative_path, wheel.digest), name, requirement, builder_requirement.no_deps, dependencies
        )
    raise MissingDependencyError(f"Cannot install {escape_control_characters(relative_path)}: {reason}")


def _check_package_path(path: Path, relative_path: str) -> None:
    if not path.exists():
        reason = "does not exist. Paths are relative to the manifest"
    elif path.is_dir() and not any((path / name).exists() for name in ("pyproject.toml", "setup.py")):
        reason = "has no pyproject.toml or setup.py. Specify the project's root directory"
    elif not path.is_dir() and path.suffix != ".whl":
        reason = "has an unsupported file type. Expected a wheel or a project directory"
    else:
        return
    raise MissingDependencyError(f"In `builder`, {escape_control_characters(relative_path)} {reason}.")


def _store_wheel(wheel: _CachedWheel, data: bytes) -> _CachedWheel:
    """Copy a wheel into the cache, so that what is installed is what was hashed."""
    if not wheel.path.exists():
        wheel.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(wheel.path, data)
    return wheel


def _build_if_changed(directory: Path, outputs: list[Path], settings: IndexSettings, log: LogFunction) -> _CachedWheel:
    """Return the project's wheel. `outputs` are the lockfile and the registry, which may be inside the project."""
    fingerprint = list(_fingerprint_tree(directory, {*outputs, get_cache_directory().resolve()}, set()))
    store = CacheStore()
    record_name = compute_cache_key("local-packages", str(directory), fingerprint)
    if (wheel := load_checksummed(store, record_name, _CachedWheel)) and wheel.path.exists():
        return wheel
    log(f"Building a wheel of {escape_control_characters(str(directory))}")
    with tempfile.TemporaryDirectory() as output_directory:
        # uv builds the wheel from a source distribution, so that no file of an earlier build can get into it.
        run_uv(settings, ["build", "--python", sys.executable, "--out-dir", output_directory, str(directory)])
        (built_path,) = Path(output_directory).glob("*.whl")
        data = built_path.read_bytes()
    relative_outputs = [output.relative_to(directory) for output in outputs if directory in output.parents]
    wheel = _store_wheel(_CachedWheel(_digest_wheel_contents(data, relative_outputs), built_path.name), data)
    save_checksummed(store, record_name, wheel)
    return wheel


class _FileFingerprint(NamedTuple):
    """The state of one file of a project directory. Both values are None if the file cannot be accessed."""

    path: str
    content_digest: str | None = None
    change_time_ns: int | None = None


def _fingerprint_file(path: Path) -> _FileFingerprint:
    try:
        # A module is compared by content, since a build backend may rewrite a version module at each build.
        if path.suffix == ".py" and path.is_file():
            return _FileFingerprint(str(path), content_digest=hashlib.sha256(path.read_bytes()).hexdigest())
        return _FileFingerprint(str(path), change_time_ns=path.stat().st_ctime_ns)
    except OSError:
        return _FileFingerprint(str(path))


def _fingerprint_tree(
    directory: Path, excluded_paths: Collection[Path], visited: set[Path]
) -> Iterator[_FileFingerprint]:
    """Yield the fingerprint of each file under `directory` that can affect the project's wheel."""
    visited.add(directory.resolve())
    for path in sorted(directory.iterdir()):
        if path in excluded_paths:
            continue
        if not path.is_dir():
            yield _fingerprint_file(path)
        elif not _is_tool_directory(path) and path.resolve() not in visited:
            # Skip an unreadable directory, since the build backend cannot put it in the wheel either.
            with contextlib.suppress(PermissionError):
                yield from _fingerprint_tree(path, excluded_paths, visited)


def _is_tool_directory(path: Path) -> bool:
    is_generated = path.name == "__pycache__" or path.suffix == ".egg-info"
    return is_generated or path.name.startswith(".") or os.path.exists(path / "pyvenv.cfg")


def _digest_wheel_contents(data: bytes, relative_outputs: list[Path]) -> str:
    """Return a digest of a wheel's files and requirements that is the same wherever the wheel is built.

    It omits the other metadata, which names the build backend's version. It also omits the lockfile and the registry
    if they are package data, since they depend on this digest.
    """
    # Match every suffix of each output path, since a wheel stores `src/package/payloads` as `package/payloads`.
    prefixes = [f"{Path(*output.parts[start:])}/" for output in relative_outputs for start in range(len(output.parts))]
    file_digests = []
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in sorted(archive.namelist()):
            is_metadata = name.partition("/")[0].endswith(".dist-info")
            if not (is_metadata or name.endswith(("/", ".pyc")) or f"{name}/".startswith(tuple(prefixes))):
                file_digests.append((name, hashlib.sha256(archive.read(name)).hexdigest()))
        return hashlib.sha256(encode_json([file_digests, _read_dependencies(archive)])).hexdigest()


def _read_dependencies(archive: zipfile.ZipFile) -> tuple[str, ...]:
    """Return a wheel's requirements, normalized and sorted."""
    for name in archive.namelist():
        if name.endswith(".dist-info/METADATA") and name.count("/") == 1:
            lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
            return tuple(sorted(str(Requirement(str(line))) for line in lines))
    raise ValueError("the archive has no METADATA file")
