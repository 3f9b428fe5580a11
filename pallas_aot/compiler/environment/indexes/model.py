"""Index settings in one form, whichever tool's configuration they come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# A TOML table of uv's configuration. It is untyped, because uv validates it and later uv releases add keys.
UvTable = Mapping[str, object]


@dataclass(frozen=True)
class PackageSource:
    """An entry of `tool.uv.sources`, which binds one package to one origin."""

    file: Path
    # The indexes that provide the package. Empty if it comes from a path, a URL, git or the workspace.
    index_entries: tuple[UvTable, ...]


@dataclass(frozen=True)
class IndexConfig:
    """The index settings of one configuration file or tool."""

    indexes: tuple[UvTable, ...] = ()  # Entries of uv's `index`, in order of priority.
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    options: UvTable = field(default_factory=dict)  # uv's settings for connecting to these indexes.
    # The entries of `tool.uv.sources`, keyed by canonical package name.
    sources: Mapping[str, PackageSource] = field(default_factory=dict)

    @property
    def replaces_public_index(self) -> bool:
        """Whether these settings disable PyPI or replace it as the default index."""
        return self.no_index or any(index.get("default") for index in self.indexes)

    @property
    def has_extra_index(self) -> bool:
        """Whether an index other than the default one is searched for every package."""
        return any(not index.get("default") and not index.get("explicit") for index in self.indexes)

    @property
    def has_package_location(self) -> bool:
        """Whether these settings specify any package location, or disable indexes."""
        return bool(self.indexes or self.find_links or self.no_index)

    def merge(self, fallback: "IndexConfig") -> "IndexConfig":
        """Return these settings, followed by those of `fallback` that do not conflict with them."""
        names = {index["name"] for index in self.indexes if "name" in index}
        additional_indexes = [
            index
            for index in fallback.indexes
            if index.get("name") not in names and not (index.get("default") and self.replaces_public_index)
        ]
        return IndexConfig(
            (*self.indexes, *additional_indexes),
            self.find_links + fallback.find_links,
            self.no_index or fallback.no_index,
            {**fallback.options, **self.options},
            {**fallback.sources, **self.sources},
        )


def make_index_config(default_url: str | None, extra_urls: list[str]) -> IndexConfig:
    """Convert pip's `index-url` and `extra-index-url`, which uv accepts too."""
    indexes: list[UvTable] = [{"url": url} for url in extra_urls]
    if default_url:
        indexes.append({"url": default_url, "default": True})
    return IndexConfig(tuple(indexes))


def is_enabled(value: str | None) -> bool:
    """Return whether pip and uv read this value of a variable or an option as true."""
    return (value or "").lower() in ("1", "y", "yes", "t", "true", "on")
