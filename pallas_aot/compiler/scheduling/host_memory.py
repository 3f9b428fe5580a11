"""The memory that the machine and the enclosing cgroups (v1 or v2) let this process use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.formatting import quote_name

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMORY_VARIABLE = "PALLAS_AOT_MEMORY_GIB"
_PROC_ROOT = Path("/proc")


class AvailableMemory(NamedTuple):
    """A number of bytes that new processes may use, and the `source` of that figure, for messages."""

    byte_count: int
    source: str


class _CgroupFiles(NamedTuple):
    """The names that one cgroup version uses. `controller` is also the hierarchy's directory."""

    controller: str
    limit: str
    usage: str
    page_cache_keys: tuple[str, ...]


_CGROUP_VERSIONS = (
    _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    _CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
)


def get_available_memory(cgroup_root: Path = CGROUP_ROOT, proc_root: Path = _PROC_ROOT) -> AvailableMemory:
    """Return the memory that is free or reclaimable now, unless `MEMORY_VARIABLE` overrides it. Swap is excluded."""
    if text := os.environ.get(MEMORY_VARIABLE):
        return AvailableMemory(_parse_gibibytes(text), f"according to {MEMORY_VARIABLE}")
    available_kib = _read_counters(proc_root / "meminfo").get("MemAvailable:")  # macOS has no /proc.
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    candidates = [AvailableMemory(physical_bytes if available_kib is None else available_kib * 1024, "on this machine")]
    for files in _CGROUP_VERSIONS:
        for directory in _iter_cgroup_directories(cgroup_root, proc_root, files.controller):
            if limits := read_integers(directory / files.limit):
                counters = _read_counters(directory / "memory.stat")
                page_cache_bytes = sum(counters.get(key, 0) for key in files.page_cache_keys)
                used_bytes = max(sum(read_integers(directory / files.usage)) - page_cache_bytes, 0)
                candidates.append(AvailableMemory(max(limits[0] - used_bytes, 0), "within the container's limit"))
    return min(candidates)


def read_integers(*paths: Path) -> list[int]:
    """Return the integers in the cgroup files `paths`, or an empty list if one is missing or contains "max"."""
    try:
        return [int(token) for path in paths for token in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _parse_gibibytes(text: str) -> int:
    try:
        gibibytes = float(text)
    except ValueError:
        gibibytes = math.nan
    if not 0 < gibibytes * 2**30 < math.inf:
        raise UsageError(f"{MEMORY_VARIABLE} is {quote_name(text)}. Expected a positive number of GiB, such as 16.")
    return int(gibibytes * 2**30)


def _iter_cgroup_directories(cgroup_root: Path, proc_root: Path, controller: str) -> Iterator[Path]:
    """Yield the directory of this process's cgroup and of each ancestor, since the limit of any of them applies."""
    yield cgroup_root / controller  # A container usually has its own cgroup mounted here.
    for line in _read_lines(proc_root / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            parts = Path(path).parts[1:]
            yield from (cgroup_root.joinpath(controller, *parts[: depth + 1]) for depth in range(len(parts)))


def _read_counters(path: Path) -> dict[str, int]:
    """Return the entries of a file whose lines each have a name, an integer and possibly a unit."""
    return {name: int(value) for name, value, *_ in map(str.split, _read_lines(path))}


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
