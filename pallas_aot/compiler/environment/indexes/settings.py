"""Combining all index settings, and passing them to uv.

The default index comes from the first of these that sets one: uv's environment variables, the project's files, pip's
environment variables, the user's or the system's `uv.toml`, and pip's configuration files.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tomlkit
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pallas_aot.compiler.environment.indexes import pip_config
from pallas_aot.compiler.environment.indexes.model import IndexConfig, is_enabled
from pallas_aot.compiler.environment.indexes.toml_files import read_project_config, read_uv_toml
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import escape_control_characters

_UV_DEFAULT_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_UV_EXTRA_INDEX_VARIABLES = ("UV_INDEX", "UV_EXTRA_INDEX_URL")
_UV_INDEX_VARIABLES = (*_UV_DEFAULT_INDEX_VARIABLES, *_UV_EXTRA_INDEX_VARIABLES, "UV_FIND_LINKS")
_PIP_URL_OPTIONS = ("index-url", "extra-index-url")
_PIP_INDEX_OPTIONS = (*_PIP_URL_OPTIONS, "find-links", "no-index")
# pip's options that take a list, each with uv's variable and its separator.
_PIP_LIST_OPTIONS = {
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
}
_PIP_FILE_OPTIONS = {"cert": "SSL_CERT_FILE", "client-cert": "SSL_CLIENT_CERT"}
# How extra indexes combine with the default one:
#   uv        uv's own configuration applies. By default, a package on an extra index is requested from no other index.
#   fallback  The `uv` policy is tried first. If that finds no solution, all indexes are searched, as in pip.
#   merge     The best version of all indexes wins, as in pip. This is for local directories, which are like find-links.
ExtraIndexPolicy = Literal["uv", "fallback", "merge"]


@dataclass(frozen=True, repr=False)  # `repr` is disabled, because index URLs may contain credentials.
class IndexSettings:
    """The package index configuration that uv runs with for one project.

    Attributes:
        project: The settings from the project's `uv.toml` and `pyproject.toml` files.
        pip_options: The pip options that apply, by their name on pip's command line.
        identity: A string that differs between settings that can give different packages. It may contain credentials.
        is_machine_default: Whether neither the project nor an environment variable specifies an index.
        extra_index_policy: How extra indexes are combined with the default index.
    """

    project: IndexConfig
    pip_options: Mapping[str, str]
    identity: str
    is_machine_default: bool
    extra_index_policy: ExtraIndexPolicy

    def get_arguments(self) -> list[str]:
        """Return uv's command-line options for the settings that uv cannot read from an environment variable."""
        return ["--no-index"] if is_enabled(self.pip_options.get("no-index")) else []

    def get_variables(self) -> dict[str, str]:
        """Return the environment variables for uv, including pip's options. Arguments would expose credentials."""
        variables = _read_uv_variables()
        if self.extra_index_policy == "merge":
            variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        if url := self.pip_options.get("index-url"):
            variables["UV_DEFAULT_INDEX"] = _resolve_location(url)
        for option, (name, separator) in _PIP_LIST_OPTIONS.items():
            values = self.pip_options.get(option, "").split()
            if option != "trusted-host":  # pip skips a directory that does not exist, and uv would fail.
                values = [location for location in map(_resolve_location, values) if _is_available(location)]
            if values:
                variables[name] = separator.join(filter(None, [variables.get(name, os.environ.get(name)), *values]))
        for option, name in _PIP_FILE_OPTIONS.items():
            if option in self.pip_options and name not in os.environ:
                variables[name] = _resolve_location(self.pip_options[option])
        return variables

    def write_project(self, directory: Path, requirements: Sequence[str]) -> None:
        """Write a project for uv to run in, which has these requirements and only the index settings.

        The settings are in `uv.toml`, since uv would skip an invalid `pyproject.toml` and use the public index.
        """
        config = self.project
        settings = {**config.options, "index": list(config.indexes), "find-links": list(config.find_links)}
        if config.no_index:
            settings["no-index"] = True
        (directory / "uv.toml").write_text(tomlkit.dumps(settings), encoding="utf-8")

        names = [canonicalize_name(parsed.name) for parsed in map(Requirement, requirements) if not parsed.url]
        sources = {name: self._get_index_entries(name) for name in names if name in config.sources}
        indexes = [{**index, "explicit": True, "default": False} for index in config.indexes if "name" in index]
        pyproject = {
            "project": {"name": "pallas-aot-builder", "version": "0", "dependencies": list(requirements)},
            "tool": {"uv": {"workspace": {}, "sources": sources} | ({"index": indexes} if sources else {})},
        }
        (directory / "pyproject.toml").write_text(tomlkit.dumps(pyproject), encoding="utf-8")

    def _get_index_entries(self, name: str) -> list[Mapping[str, object]]:
        source = self.project.sources[name]
        if not source.index_entries:
            raise MissingDependencyError(
                f"The builder needs {name}, which does not come from an index according to `tool.uv.sources` in "
                f"{escape_control_characters(str(source.file))}. Add the path of its directory or wheel to `builder`."
            )
        return list(source.index_entries)


def read_index_settings(project_directory: Path) -> IndexSettings:
    """Return the index settings for a project. Raises MissingDependencyError for a file that cannot be read."""
    project, machine = _read_uv_configs(project_directory)
    uv_variables = _read_uv_variables()
    pip_variables: dict[str, str] = {}
    pip_files: dict[str, str] = {}
    if not (project.replaces_public_index or uv_variables.keys() & _UV_DEFAULT_INDEX_VARIABLES):
        pip_variables = pip_config.read_pip_variables()
        if "index-url" in pip_variables or not machine.replaces_public_index:
            pip_files = pip_config.read_pip_files()
    # If a package is on one of uv's extra indexes, uv requests it from no other index, which prevents dependency
    # confusion. pip's settings must not disable that protection.
    has_uv_extra_index = project.has_extra_index or machine.has_extra_index
    has_uv_extra_index |= bool(uv_variables.keys() & _UV_EXTRA_INDEX_VARIABLES)
    if has_uv_extra_index:
        pip_files.pop("extra-index-url", None)
    pip_options = pip_files | pip_variables
    has_strategy = "index-strategy" in project.merge(machine).options or "UV_INDEX_STRATEGY" in os.environ
    policy = (
        "uv"
        if has_uv_extra_index or has_strategy
        else _select_extra_index_policy(pip_options.get("extra-index-url", "").split())
    )

    pip_locations = [pip_options.get(name) for name in _PIP_INDEX_OPTIONS]
    sources = {name: source.index_entries for name, source in project.sources.items()}
    locations = [(config.indexes, config.find_links, config.no_index) for config in (project, machine)]
    is_machine_default = not (project.has_package_location or uv_variables or pip_variables.keys() & _PIP_URL_OPTIONS)
    identity = repr([uv_variables, locations, sources, pip_locations])
    return IndexSettings(project, pip_options, identity, is_machine_default, policy)


def _read_uv_variables() -> dict[str, str]:
    """Return uv's index variables with absolute paths, since uv runs in another directory."""
    variables = {}
    for name in filter(os.environ.get, _UV_INDEX_VARIABLES):
        separator = "," if name == "UV_FIND_LINKS" else " "
        variables[name] = separator.join(map(_resolve_uv_location, os.environ[name].split(separator)))
    return variables


def _resolve_uv_location(value: str) -> str:
    """Make the path in `path` or `name=path` absolute, and return any other value unchanged."""
    index_name, separator, path = value.rpartition("=")
    is_local = "://" not in value and os.path.exists(path)
    return f"{index_name}{separator}{os.path.abspath(path)}" if is_local else value


def _select_extra_index_policy(pip_extra_urls: list[str]) -> ExtraIndexPolicy:
    if not pip_extra_urls:
        return "uv"
    return "fallback" if any(url.lower().startswith(("http:", "https:")) for url in pip_extra_urls) else "merge"


def _read_uv_configs(project_directory: Path) -> tuple[IndexConfig, IndexConfig]:
    """Return the project's settings, and those of the files that uv reads by itself."""
    if requested_file := os.environ.get("UV_CONFIG_FILE"):
        return read_uv_toml(Path(requested_file).absolute()), IndexConfig()
    if is_enabled(os.environ.get("UV_NO_CONFIG")):
        return IndexConfig(), IndexConfig()
    machine = IndexConfig()
    for directory in pip_config.get_user_config_directory(), *pip_config.get_system_config_directories():
        machine = machine.merge(read_uv_toml(directory / "uv" / "uv.toml"))
    return read_project_config(project_directory.resolve()), machine


def _resolve_location(location: str) -> str:
    return location if "://" in location else os.path.abspath(os.path.expanduser(location))


def _is_available(location: str) -> bool:
    return "://" in location or os.path.exists(location)
