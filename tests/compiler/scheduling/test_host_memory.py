"""Tests of `get_available_memory`, on copies of the files that Linux provides."""

import pytest

from pallas_aot.compiler.scheduling.host_memory import get_available_memory
from pallas_aot.payloads.errors import UsageError

GIB = 2**30
IN_CONTAINER = "within the container's limit"
HOSTS = {
    "no_limit": ({"cgroup/memory.max": "max"}, (8 * GIB, "on this machine")),
    "limit_above_machine": ({"cgroup/memory.max": 64 * GIB}, (8 * GIB, "on this machine")),
    "v2_with_page_cache": (
        {
            "cgroup/memory.max": 4 * GIB,
            "cgroup/memory.current": 3 * GIB,
            "cgroup/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        },
        (3 * GIB, IN_CONTAINER),
    ),
    "v2_ancestor": (
        {"proc/self/cgroup": "0::/a/b", "cgroup/a/memory.max": 2 * GIB, "cgroup/a/b/memory.max": "max"},
        (2 * GIB, IN_CONTAINER),
    ),
    "v1_nested": (
        {
            "proc/self/cgroup": "4:memory:/job\n1:cpu:/other",
            "cgroup/memory/job/memory.limit_in_bytes": 5 * GIB,
            "cgroup/memory/job/memory.usage_in_bytes": 2 * GIB,
            "cgroup/memory/job/memory.stat": f"total_inactive_file {GIB}",
            "cgroup/memory/other/memory.limit_in_bytes": GIB,
        },
        (4 * GIB, IN_CONTAINER),
    ),
}


@pytest.mark.parametrize(("files", "expected"), HOSTS.values(), ids=HOSTS)
def test_available_memory_is_smallest_of_machine_and_cgroups(project, files, expected):
    project.write("proc/meminfo", f"MemTotal: {16 * 2**20} kB\nMemAvailable: {8 * 2**20} kB\n")
    for name, contents in files.items():
        project.write(name, f"{contents}\n")
    assert get_available_memory(project.path / "cgroup", project.path / "proc") == expected


@pytest.mark.parametrize("text", ["16G", "0", "-1", "nan", "inf"])
def test_available_memory_with_invalid_override_is_usage_error(monkeypatch, text):
    monkeypatch.setenv("PALLAS_AOT_MEMORY_GIB", text)
    with pytest.raises(UsageError, match="Expected a positive number of GiB"):
        get_available_memory()
