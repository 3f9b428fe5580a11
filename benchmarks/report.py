"""The Markdown output of the benchmarks."""

import os
import platform


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, in s, ms or µs."""
    if seconds >= 1:
        return f"{seconds:.3g} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def print_environment(seed: int) -> None:
    """Print the line that identifies a run: its seed, its machine and its Python version."""
    print(f"Seed {seed}, {os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")


def print_row(*cells: object) -> None:
    """Print one row of a table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, *columns: str) -> None:
    """Print the heading and the column names of a table."""
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_comparison_header(title: str) -> None:
    """Start a table for `print_speedup_row` and `print_cost_row`."""
    print_header(title, "against", "kernel", "pallas-aot", "baseline", "ratio")


def print_speedup_row(label: str, kernel: str, seconds: float, baseline_seconds: float) -> None:
    """Print a comparison whose ratio is `baseline_seconds / seconds`."""
    ratio = f"{baseline_seconds / seconds:,.1f}x faster"
    print_row(label, kernel, format_duration(seconds), format_duration(baseline_seconds), ratio)


def print_cost_row(label: str, kernel: str, seconds: float, baseline_seconds: float) -> None:
    """Print a comparison whose ratio is `seconds / baseline_seconds`, for a baseline that does less work."""
    ratio = f"{seconds / baseline_seconds:.2f}x its cost"
    print_row(label, kernel, format_duration(seconds), format_duration(baseline_seconds), ratio)
