"""The text form of the reports of `inspect`, as rows of table cells."""

from collections.abc import Callable, Iterator

from pallas_aot.compiler.inspect.messages import AnalysisFailure, CountRange, Counts
from pallas_aot.compiler.inspect.report import ArtifactReport, CallReport
from pallas_aot.compiler.inspect.roofline import Roofline, TimeBound, add_ranges
from pallas_aot.payloads.formatting import escape_control_characters, format_byte_size, join_with_and, pluralize

_SI_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "u"))


def list_artifact_properties(report: ArtifactReport) -> list[tuple[str, str]]:
    """Return the label and value of each line in the summary of an artifact."""
    artifact = report.artifact
    program = report.program
    properties = [
        ("signature", str(report.signature)),
        ("outputs", ", ".join(map(str, artifact.outputs))),
        ("gradient", join_with_and(report.gradient_inputs) if artifact.gradient else "none built"),
    ]
    if program and program.stablehlo:
        hlo_size = format_byte_size(program.hlo.size)
        stablehlo_size = format_byte_size(program.stablehlo.size)
        properties.append(("modules", f"HLO for torch_xla ({hlo_size}) and StableHLO for torch_tpu ({stablehlo_size})"))
    if artifact.call.devices:
        properties.append(("devices", str(artifact.call.devices)))
    properties.append(("digest", report.row.entry.artifact.digest))
    return properties


def list_call_properties(report: CallReport) -> list[tuple[str, str]]:
    """Return the label and value of each line in the summary of a Mosaic call."""
    call = report.call
    cost = ", ".join(f"{value:,} {name}" for name, value in (call.cost or {}).items())
    aliases = ", ".join(f"operand {operand} -> output {output}" for operand, output in call.aliases)
    properties = [("Mosaic version", str(call.version))]
    if call.sparsecore:
        properties.append(("core", "SparseCore"))
    return [
        *properties,
        *(("rewritten", rule) for rule in call.rules),
        *(("hint dropped", hint) for hint in call.hints),
        ("grid", f"({', '.join('dynamic' if size is None else str(size) for size in call.grid)})"),
        ("semantics", ", ".join(call.semantics) or "none"),
        ("scalar prefetch", str(sum(buffer.role == "prefetch" for buffer in call.buffers))),
        ("aliases", aliases or "none"),
        ("cost estimate", cost or "none"),
        *(("memory", str(usage)) for usage in report.memory_usages),
    ]


def list_buffer_rows(report: CallReport) -> list[tuple[str, ...]]:
    """Return a table of the call's operands, outputs and scratch buffers, starting with the header row."""
    call = report.call
    buffers = report.buffers
    index_map_heading = "INDEX MAP" if any(buffer.index_map for buffer in buffers) else ""
    rows: list[tuple[str, ...]] = [("", "ROLE", "ARRAY", "BLOCK", "SPACE", "SIZE", index_map_heading)]
    rows += [(f"operand {index}", "grid size", "i32[]", "", "", "", "") for index in range(call.grid.count(None))]
    for label, buffer, index_map in buffers:
        size = f"{buffer.copies} x {format_byte_size(buffer.bytes)}" if buffer.space in ("vmem", "smem") else ""
        index_map_text = escape_control_characters(index_map or "")
        rows.append((label, buffer.role, buffer.array or "", buffer.block, buffer.space, size, index_map_text))
    if call.scoped_vmem:
        rows.append(("", "run_scoped", "", "", "vmem", format_byte_size(call.scoped_vmem), ""))
    return rows


def list_roofline_properties(roofline: Roofline | AnalysisFailure) -> list[tuple[str, str]]:
    """Return the label and value of each line of a roofline."""
    if isinstance(roofline, AnalysisFailure):
        return [("roofline", f"not counted: {escape_control_characters(roofline.reason)}.")]
    work = roofline.work
    counts = work.counts
    flops = (f"{_format_range(flops, '{:,}'.format)} in {dtype}" for dtype, flops in counts.matrix_flops.items())
    properties = [
        ("matrix FLOPs", "; ".join(flops) or "0"),
        ("HBM read", _format_range(counts.hbm_read_bytes, format_byte_size)),
        ("HBM written", _format_range(counts.hbm_written_bytes, format_byte_size)),
    ]
    if counts.remote_bytes.maximum != 0:
        properties.append(
            ("sent to devices", f"{_format_range(counts.remote_bytes, format_byte_size)}, not in the bound")
        )
    properties += [
        ("depends on data", f"{construct}: {join_with_and(sources)}") for construct, sources in work.dependencies
    ]
    properties += [
        (f"per step of {loop.name}", _format_iteration(roofline, loop.counts)) for loop in work.dynamic_loops
    ]
    return [*properties, ("peak rates", _format_rates(roofline)), *_iter_bound_properties(roofline)]


def _iter_bound_properties(roofline: Roofline) -> Iterator[tuple[str, str]]:
    counts = roofline.work.counts
    minimum_bound = roofline.compute_minimum_bound(counts)
    maximum_bound = roofline.compute_maximum_bound(counts)
    if minimum_bound == maximum_bound:
        yield "time bound", _format_bound(minimum_bound)
        return
    yield "time bound", f"{_format_bound(minimum_bound)}, for the smallest counts"
    if maximum_bound:
        yield "time bound", f"{_format_bound(maximum_bound)}, for the largest counts"


def _format_bound(bound: TimeBound) -> str:
    compute_time, memory_time = (_format_quantity(seconds, "s") for seconds in bound)
    time = _format_quantity(bound.seconds, "s")
    return f"at least {time}, {bound.limited_by}-bound (compute {compute_time}, memory {memory_time})"


def _format_iteration(roofline: Roofline, counts: Counts) -> str:
    flops = _format_range(add_ranges(counts.matrix_flops.values()), "{:,}".format)
    read, written = (
        _format_range(size, format_byte_size) for size in (counts.hbm_read_bytes, counts.hbm_written_bytes)
    )
    text = f"{flops} FLOPs, {read} read, {written} written"
    if counts.remote_bytes.maximum != 0:
        text += f", {_format_range(counts.remote_bytes, format_byte_size)} sent"
    if bound := roofline.compute_maximum_bound(counts):
        text += f"; the largest counts need {_format_quantity(bound.seconds, 's')}"
    return text


def _format_rates(roofline: Roofline) -> str:
    rates = [f"{_format_quantity(rate, 'FLOP/s')} for {dtype}" for dtype, rate in roofline.flop_rates.items()]
    if rates and roofline.chip.core_count > 1:
        rates[-1] += f" on {pluralize(roofline.core_count, 'core')}"
    return ", ".join([*rates, f"{_format_quantity(roofline.hbm_rate, 'B/s')} for HBM"])


def _format_range(count: CountRange, format_count: Callable[[int], str]) -> str:
    if count.maximum is None:
        return f"{format_count(count.minimum)} or more"
    if count.minimum == count.maximum:
        return format_count(count.minimum)
    return f"{format_count(count.minimum)} to {format_count(count.maximum)}"


def _format_quantity(value: float, unit: str) -> str:
    """Format `value` with four significant digits and an SI prefix."""
    if value == 0:
        return f"0 {unit}"
    scale, prefix = next((entry for entry in _SI_PREFIXES if value >= entry[0]), (1e-9, "n"))
    return f"{value / scale:.4g} {prefix}{unit}"
