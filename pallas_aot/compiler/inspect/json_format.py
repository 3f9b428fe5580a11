"""The JSON form of the reports of `inspect`. docs/reference/commands.md documents each key."""

from collections.abc import Mapping

from pallas_aot.compiler.inspect.messages import AnalysisFailure, Counts
from pallas_aot.compiler.inspect.report import ArtifactReport, BufferReport, CallReport
from pallas_aot.compiler.inspect.roofline import PEAK_RATE_SOURCE, Roofline, TimeBound, add_ranges
from pallas_aot.payloads.serialization import Json, to_json


def convert_artifact(report: ArtifactReport) -> Json:
    """Return the JSON object of one signature on one target."""
    program = report.program
    return {
        "kernel": report.row.kernel,
        "target": str(report.row.target),
        "signature": str(report.signature),
        "digest": report.row.entry.artifact.digest,
        "outputs": [str(output) for output in report.artifact.outputs],
        "gradient": report.gradient_inputs,
        "devices": report.artifact.call.devices,
        "program": report.program_kind if program else None,
        "hlo_bytes": program.hlo.size if program else None,
        "stablehlo_bytes": program.stablehlo.size if program and program.stablehlo else None,
        "no_payload_reason": report.no_payload_reason,
        "calls": [_convert_call(call) for call in report.calls],
    }


def _convert_call(report: CallReport) -> Json:
    call = report.call
    roofline = report.roofline
    return {
        "name": call.name,
        "mosaic_version": call.version,
        "sparsecore": call.sparsecore,
        "rewritten": call.rules,
        "hints_dropped": call.hints,
        "grid": call.grid,
        "semantics": call.semantics,
        "aliases": [{"operand": operand, "output": output} for operand, output in call.aliases],
        "cost_estimate": call.cost,
        "memory": [
            {
                "space": usage.space.lower(),
                "used_bytes": usage.used_bytes,
                "limit_bytes": usage.limit_bytes,
                "limit_source": usage.limit_source,
            }
            for usage in report.memory_usages
        ],
        "buffers": [_convert_buffer(buffer) for buffer in report.buffers],
        "scoped_vmem_bytes": call.scoped_vmem,
        "roofline": _convert_roofline(roofline) if isinstance(roofline, Roofline) else None,
        "no_roofline_reason": roofline.reason if isinstance(roofline, AnalysisFailure) else None,
    }


def _convert_buffer(buffer: BufferReport) -> Json:
    return {"label": buffer.label, **buffer.info._asdict(), "index_map": buffer.index_map}


def _convert_roofline(roofline: Roofline) -> Json:
    work = roofline.work
    return {
        **_convert_counts(roofline, work.counts),
        "depends_on_data": to_json(work.dependencies),
        "dynamic_loops": [{"name": loop.name, **_convert_counts(roofline, loop.counts)} for loop in work.dynamic_loops],
        "peak_rates": {
            "flops_per_second": roofline.flop_rates,
            "hbm_bytes_per_second": roofline.hbm_rate,
            "cores": roofline.core_count,
            "source": PEAK_RATE_SOURCE,
        },
    }


def _convert_counts(roofline: Roofline, counts: Counts) -> Mapping[str, Json]:
    return {
        "matrix_flops": to_json(add_ranges(counts.matrix_flops.values())),
        "matrix_flops_by_dtype": to_json(counts.matrix_flops),
        "hbm_read_bytes": to_json(counts.hbm_read_bytes),
        "hbm_written_bytes": to_json(counts.hbm_written_bytes),
        "remote_bytes": to_json(counts.remote_bytes),
        "time_bound": _convert_bound(roofline.compute_minimum_bound(counts)),
        "time_bound_for_maximum": _convert_bound(roofline.compute_maximum_bound(counts)),
    }


def _convert_bound(bound: TimeBound | None) -> Json:
    return None if bound is None else {"seconds": bound.seconds, "limited_by": bound.limited_by, **bound._asdict()}
