"""Cached virtual environments, resolved and installed by uv."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pallas_aot.compiler.environment.indexes.settings import IndexSettings, read_index_settings
from pallas_aot.compiler.environment.inventory import is_intact, write_inventory
from pallas_aot.compiler.environment.uv_commands import REQUIREMENTS_FILE, describe_failure, run_uv
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and, pluralize

LogFunction = Callable[[str], None]
READY_FILE = "ready"  # The marker file that is written when an installation is complete.


class PythonVersionError(MissingDependencyError):
    """Resolution failed with a reason in which uv mentions Python, so it may succeed for a newer Python version."""


def get_python_request(minor_versions: range) -> str:
    """Return uv's `--python` argument for one of these minor versions. uv downloads an interpreter if it finds none."""
    return (
        sys.executable
        if sys.version_info.minor in minor_versions
        else f">=3.{minor_versions.start},<3.{minor_versions.stop}"
    )


def is_provisioned(directory: Path, requirements: Sequence[str]) -> bool:
    """Return whether `directory` has a complete and undamaged environment with these requirements."""
    ready_file = directory / READY_FILE
    if not (
        (directory / "bin" / "python").exists()
        and ready_file.exists()
        and ready_file.read_text() == " ".join(requirements)
    ):
        return False
    return is_intact(directory) and not _find_mismatched_installs(directory, requirements)


def provision_environment(
    directory: Path,
    python: str,
    requirements: Sequence[str],
    log: LogFunction,
    *options: str,
    settings: IndexSettings | None = None,
) -> str:
    """Create an environment with `requirements` unless it already exists, and return the path of its interpreter.

    `options` are passed to `uv pip install`. `settings` defaults to those of the project in the working directory.
    """
    directory = directory.absolute()
    interpreter = directory / "bin" / "python"
    ready_file = directory / READY_FILE
    requirements_text = " ".join(requirements)
    display_name = requirements_text if len(requirements) < 4 else pluralize(len(requirements), "package")
    try:
        with FileLock(directory.with_name(directory.name + ".lock")):
            if is_provisioned(directory, requirements):
                return str(interpreter)
            settings = settings or read_index_settings(Path.cwd())
            log(
                f"Installing {escape_control_characters(display_name)} into {escape_control_characters(str(directory))}"
            )
            shutil.rmtree(directory, ignore_errors=True)
            run_uv(settings, ["venv", "--no-project", "--python", python, str(directory)])
            arguments = ["pip", "install", "--python", str(interpreter), "-r", REQUIREMENTS_FILE, *options]
            run_uv(settings, arguments, requirements)
            if not (mismatches := _find_mismatched_installs(directory, requirements)):
                write_inventory(directory)
                ready_file.write_text(requirements_text)
                return str(interpreter)
            reason = _describe_override(mismatches)
    except (subprocess.CalledProcessError, OSError) as error:
        reason = describe_failure(error)
    raise MissingDependencyError(f"Cannot install {escape_control_characters(display_name)}: {reason}")


def resolve_requirements(
    requirements: Sequence[str],
    python: int,
    preferred: Sequence[str],
    settings: IndexSettings,
    *options: str,
    local_names: Collection[str] = (),
) -> list[str]:
    """Return one pinned version of each package, for every platform and every Python from the minor version `python`.

    The packages in `local_names` are never requested from an index, and are omitted from the result.
    """
    # uv applies `tool.uv.sources` only to direct requirements, and would look for an indirect one on the default index.
    # So resolve with an empty placeholder package for each other name in `tool.uv.sources`, and make those that the
    # resolution uses direct requirements.
    direct_names = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    placeholders = sorted({*settings.project.sources, *local_names} - direct_names)
    try:
        pins = _compile_requirements(requirements, python, preferred, settings, placeholders, options)
    except (subprocess.CalledProcessError, OSError) as error:
        reason = describe_failure(error)
        error_class = PythonVersionError if "Python" in reason else MissingDependencyError
        raise error_class(
            f"Cannot resolve {escape_control_characters(join_with_and(requirements))}: {reason}"
        ) from None
    pins = [pin for pin in pins if Requirement(pin).name not in local_names]
    parsed_pins = list(map(Requirement, pins))
    if indirect_pins := [pin for pin in parsed_pins if pin.name in placeholders]:
        additions = [f"{pin.name} ; {pin.marker}" if pin.marker else pin.name for pin in indirect_pins]
        return resolve_requirements(
            [*requirements, *additions], python, preferred, settings, *options, local_names=local_names
        )
    versions = [(pin.name, str(pin.specifier).lstrip("=")) for pin in parsed_pins]
    mismatches = [f"{name} from a URL" for name, version in versions if not version]
    if not mismatches:
        mismatches = _find_mismatched_versions(versions, requirements)
    if mismatches:
        raise MissingDependencyError(
            f"Cannot resolve {escape_control_characters(join_with_and(requirements))}: {_describe_override(mismatches)}"
        )
    return pins


def _compile_requirements(
    requirements: Sequence[str],
    python: int,
    preferred: Sequence[str],
    settings: IndexSettings,
    placeholders: Sequence[str],
    options: Sequence[str],
) -> list[str]:
    """Run `uv pip compile`, with an empty local package in place of each name in `placeholders`."""
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "requirements.txt")
        overrides = Path(directory, "overrides.txt")
        output.write_text("\n".join(preferred))  # uv prefers the versions that are already in its output file.
        arguments = ["pip", "compile", REQUIREMENTS_FILE, "-o", str(output), "--no-annotate", *options]
        arguments += ["--universal", "--fork-strategy=fewest", f"--python-version=3.{python}"]
        arguments += ["--python", sys.executable]
        if placeholders:
            overrides.write_text("\n".join(_write_placeholder(Path(directory), name) for name in placeholders))
            arguments += ["--overrides", overrides.as_uri()]
        run_uv(settings, arguments, requirements)
        # Keep only the pinned requirements, since uv's comment and option lines may contain an index URL.
        return [line for line in output.read_text().splitlines() if line[:1].isalnum()]


def _write_placeholder(parent: Path, name: str) -> str:
    """Write a project that has only a name, and return the requirement for it."""
    directory = Path(tempfile.mkdtemp(dir=parent))
    (directory / "pyproject.toml").write_text(f'[project]\nname = "{name}"\nversion = "0"\n')
    return f"{name} @ {directory.as_uri()}"


def _describe_override(mismatches: Iterable[str]) -> str:
    return (
        f"uv selected {escape_control_characters(join_with_and(mismatches))}, which violates the requirements. "
        "Remove the override from the user's or the system's uv.toml."
    )


def _find_mismatched_installs(directory: Path, requirements: Sequence[str]) -> list[str]:
    installed = metadata.distributions(path=[str(packages) for packages in directory.glob("lib/*/site-packages")])
    return _find_mismatched_versions(
        [
            (package_metadata["Name"], package_metadata["Version"])
            for package_metadata in (distribution.metadata for distribution in installed)
        ],
        requirements,
    )


def _find_mismatched_versions(versions: Iterable[tuple[str, str]], requirements: Sequence[str]) -> list[str]:
    """Return the packages that satisfy no requirement with their name. A name can have one requirement per platform."""
    requirements_by_name: dict[str, list[Requirement]] = {}
    for requirement in map(Requirement, requirements):
        requirements_by_name.setdefault(canonicalize_name(requirement.name), []).append(requirement)
    return [
        f"{name} {version}"
        for name, version in versions
        if (alternatives := requirements_by_name.get(canonicalize_name(name)))
        and not any(alternative.specifier.contains(version, prereleases=True) for alternative in alternatives)
    ]
