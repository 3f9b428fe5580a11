"""Reading index settings from `uv.toml` and `pyproject.toml`. Their other settings are for the project itself."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name
from tomlkit.exceptions import ParseError, TOMLKitError

from pallas_aot.compiler.environment.indexes.model import IndexConfig, PackageSource, UvTable, make_index_config
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import escape_control_characters

_Toml = dict[str, Any]
_CONNECTION_OPTIONS = (
    "index-strategy",
    "keyring-provider",
    "allow-insecure-host",
    "native-tls",
    "system-certs",
    "http-proxy",
    "https-proxy",
    "no-proxy",
)


def read_project_config(directory: Path) -> IndexConfig:
    """Return the merged index settings of `directory` and its ancestors.

    Above the first directory that configures a package location, only uv workspace roots are merged.
    """
    config = IndexConfig()
    for parent in directory, *directory.parents:
        pyproject = parent / "pyproject.toml"
        with _report_invalid_settings(pyproject):
            tools = _load_toml(pyproject).get("tool", {})
            if not config.has_package_location or "workspace" in tools.get("uv", {}):
                config = config.merge(read_uv_toml(parent / "uv.toml")).merge(_parse_tools(tools, pyproject))
    return config


def read_uv_toml(path: Path) -> IndexConfig:
    """Return the index settings of a `uv.toml`. They are empty if the file does not exist."""
    with _report_invalid_settings(path):
        return _parse_uv_table(_load_toml(path), path)


def _load_toml(path: Path) -> _Toml:
    return tomlkit.parse(path.read_text(encoding="utf-8-sig")).unwrap() if os.path.isfile(path) else {}


@contextlib.contextmanager
def _report_invalid_settings(path: Path) -> Iterator[None]:
    """Convert an error in reading `path` to a MissingDependencyError that quotes no content, such as credentials."""
    try:
        yield
        return
    except ParseError as error:
        reason = f"invalid TOML at line {error.line}"
    except OSError as error:
        reason = str(error.strerror)
    except (TOMLKitError, AttributeError, KeyError, TypeError, ValueError):
        reason = "an index or a source has a missing key or a value of the wrong type"
    raise MissingDependencyError(
        f"Cannot read the package index settings in {escape_control_characters(str(path))}: {reason}. Correct the file."
    ) from None


def _parse_tools(tools: _Toml, path: Path) -> IndexConfig:
    """Return the merged settings of the `tool` table of a `pyproject.toml`: uv's, then Poetry's, then PDM's."""
    uv_config = _parse_uv_table(tools.get("uv", {}), path)
    poetry_config = _parse_poetry_table(tools.get("poetry", {}), path)
    pdm_config = _parse_pdm_table(tools.get("pdm", {}))
    return uv_config.merge(poetry_config).merge(pdm_config)


def _parse_uv_table(table: _Toml, path: Path) -> IndexConfig:
    def resolve_location(location: str) -> str:
        return location if "://" in location else str(path.parent / location)

    config = IndexConfig(sources=_parse_sources(table.get("sources", {}), path))
    for section in table.get("pip", {}), table:
        section_config = IndexConfig(
            tuple({**index, "url": resolve_location(index["url"])} for index in section.get("index", [])),
            tuple(map(resolve_location, section.get("find-links", []))),
            bool(section.get("no-index")),
            {name: section[name] for name in _CONNECTION_OPTIONS if name in section},
        )
        default_url = resolve_location(section["index-url"]) if "index-url" in section else None
        extra_urls = list(map(resolve_location, section.get("extra-index-url", [])))
        config = config.merge(section_config).merge(make_index_config(default_url, extra_urls))
    return config


def _parse_sources(sources: _Toml, path: Path) -> dict[str, PackageSource]:
    parsed: dict[str, PackageSource] = {}
    for name, value in sources.items():
        entries = value if isinstance(value, list) else [value]
        # Ignore the `tool.uv.sources` entries for an extra or a dependency group. If no other is left, use the first.
        entries = [entry for entry in entries if not entry.keys() & {"extra", "group"}] or entries[:1]
        index_entries = [{key: entry[key] for key in ("index", "marker") if key in entry} for entry in entries]
        is_from_index = all("index" in entry for entry in entries)
        parsed[canonicalize_name(name)] = PackageSource(path, tuple(index_entries) if is_from_index else ())
    return parsed


def _parse_poetry_table(table: _Toml, path: Path) -> IndexConfig:
    """Convert Poetry's sources. A primary source disables PyPI, unless PyPI is listed too."""
    sources = [source for source in table.get("source", []) if source["name"].lower() != "pypi"]
    primary_sources = [source for source in sources if source.get("priority", "primary") in ("primary", "default")]
    lists_pypi = len(sources) < len(table.get("source", []))
    default_source = primary_sources[-1] if primary_sources and not lists_pypi else None
    indexes: list[UvTable] = [
        {
            "name": source["name"],
            "url": source["url"],
            "default": source is default_source,
            "explicit": source.get("priority") == "explicit",
        }
        for source in sources
    ]
    index_names = [source["name"] for source in sources]
    bindings = {
        name: {"index": dependency["source"]}
        for name, dependency in table.get("dependencies", {}).items()
        if isinstance(dependency, dict) and dependency.get("source") in index_names
    }
    return IndexConfig(tuple(indexes), sources=_parse_sources(bindings, path))


def _parse_pdm_table(table: _Toml) -> IndexConfig:
    """Convert PDM's sources. The source named `pypi` replaces PyPI."""
    urls = {source["name"]: os.path.expandvars(source["url"]) for source in table.get("source", [])}
    return make_index_config(urls.pop("pypi", None), list(urls.values()))
