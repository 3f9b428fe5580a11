"""The `pallas-aot inspect` command, which prints a stored artifact's metadata, modules or payloads."""

from typing import TYPE_CHECKING

import click

from pallas_aot.cli.options import (
    json_option,
    lock_option,
    open_registry,
    python_option,
    registry_argument,
    select_targets,
)
from pallas_aot.cli.output import format_table, print_json
from pallas_aot.payloads.artifacts import ProgramKind
from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.formatting import join_with_and, quote_name
from pallas_aot.registry.revisions import read_artifact, read_payloads
from pallas_aot.registry.selection import format_numbered_signatures, select_signatures
from pallas_aot.registry.traversal import SignatureRow, iter_signature_rows

if TYPE_CHECKING:
    from pallas_aot.compiler.inspect.report import ArtifactReport


@click.command("inspect")
@click.argument("kernel")
@registry_argument
@lock_option
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="TARGET",
    help="Show only this target, specified as a chip (v6e) or a full name (v6e/libtpu-0.0.21). Repeatable. "
    "[default: all TPU targets, or cpu if there are none]",
)
@click.option(
    "--signature",
    metavar="N|TEXT",
    help="Show only the Nth signature, counting from 1, or the signatures whose text contains TEXT.",
)
@click.option(
    "--program",
    type=click.Choice(["call", "forward", "backward"]),
    default="call",
    show_default=True,
    help="The program to show: the call without gradients, or the forward or backward pass of a gradient.",
)
@click.option(
    "--roofline/--no-roofline",
    default=None,
    help="Show the index maps and the roofline, which need jaxlib. --roofline installs it if necessary, and fails if a "
    "call cannot be counted. [default: show them if jaxlib is installed]",
)
@json_option
@click.option("--mlir", "output_format", flag_value="mlir", help="Print each Mosaic payload as MLIR. Requires JAX.")
@click.option("--hlo", "output_format", flag_value="hlo", help="Print the HLO module for torch_xla. Requires JAX.")
@click.option(
    "--stablehlo",
    "output_format",
    flag_value="stablehlo",
    help="Print the StableHLO module for torch_tpu. Requires JAX.",
)
@click.option(
    "--payload",
    "output_format",
    flag_value="payload",
    help="Print the backend_config JSON of each Mosaic call, as stored.",
)
@python_option
def inspect_kernel(
    kernel: str,
    registry: str,
    lock: str | None,
    targets: tuple[str, ...],
    signature: str | None,
    program: ProgramKind,
    roofline: bool | None,
    as_json: bool,
    output_format: str | None,
    python: str | None,
) -> None:
    """Show a kernel's calling convention, memory use, roofline or code.

    For each signature of KERNEL, prints its outputs and gradients, and the grid, buffers, index maps, memory use and
    roofline of each Mosaic call. --mlir, --hlo, --stablehlo and --payload print the code of one signature instead.
    REGISTRY is a directory, a zip file or a URL, by default `payloads`.
    """
    if output_format and (as_json or roofline):
        option = "--json" if as_json else "--roofline"
        raise UsageError(f"{option} applies to the report, and --{output_format} prints code. Pass only one of them.")
    revision = open_registry(registry, lock)
    selected_targets = select_targets(revision, targets)
    if not targets:
        selected_targets = [target for target in selected_targets if target.libtpu] or selected_targets
    kernel_rows = list(iter_signature_rows(revision, selected_targets, kernel))
    if not kernel_rows:
        raise UsageError("This kernel has no signatures. Declare some in the manifest, and build again.")
    rows = select_signatures(kernel_rows, signature)
    if not output_format:
        from pallas_aot.compiler.inspect.json_format import convert_artifact
        from pallas_aot.compiler.inspect.report import check_rooflines, make_reports

        reports = make_reports(revision, rows, program, python, roofline)
        if as_json:
            print_json([convert_artifact(report) for report in reports])
        else:
            click.echo("\n\n".join(map(_format_report, reports)))
        if roofline:
            check_rooflines(reports)
        return
    _check_single_program(kernel_rows, rows)
    stored_program = read_artifact(revision.store, rows[0].entry.artifact).get_programs().get(program)
    is_full_module = output_format in ("hlo", "stablehlo")
    if stored_program is None or not (is_full_module or stored_program.calls):
        missing_part = "payload" if stored_program else f"{program} pass"
        raise UsageError(f"This build has no {missing_part}. Run inspect without --{output_format} to see the reason.")
    if output_format == "stablehlo" and not stored_program.stablehlo:
        raise UsageError("This build has no StableHLO. Add a `torch_tpu` target to the manifest, and build again.")
    if output_format == "payload":
        click.echo("\n".join(read_payloads(revision.store, stored_program)))
        return
    from pallas_aot.compiler.disassembly import ModuleSlice, disassemble

    calls = [None] if is_full_module else stored_program.calls
    module_slices = [
        ModuleSlice(revision.store, stored_program, call, stablehlo=output_format == "stablehlo") for call in calls
    ]
    click.echo("\n".join(disassemble(module_slices, revision.read_table(rows[0].target, kernel).header.jax, python)))


def _check_single_program(rows: list[SignatureRow], selected_rows: list[SignatureRow]) -> None:
    """Raise UsageError if `selected_rows`, a subset of the kernel's `rows`, have several signatures or artifacts."""
    if len({row.key for row in selected_rows}) > 1:
        raise UsageError(f"Choose one signature with --signature:\n{format_numbered_signatures(rows, selected_rows)}")
    if len({row.entry.artifact for row in selected_rows}) > 1:
        raise UsageError(
            "Choose one target with --target: "
            f"{join_with_and(str(row.target) for row in selected_rows)} have different programs for this signature."
        )


def _format_report(report: "ArtifactReport") -> str:
    """Return the text of one artifact's report, with a section for each Mosaic call."""
    from pallas_aot.compiler.inspect import text_format

    lines = [
        f"{quote_name(report.row.kernel)} on {report.row.target}",
        format_table(text_format.list_artifact_properties(report), "  "),
    ]
    if report.no_payload_reason:
        lines.append(f"  No payload: {report.no_payload_reason}.")
    for ordinal, call_report in enumerate(report.calls, 1):
        lines += [
            "",
            f"  Mosaic call {ordinal} of {len(report.calls)}: {quote_name(call_report.call.name)}",
            format_table(text_format.list_call_properties(call_report), "    "),
            "",
            format_table(text_format.list_buffer_rows(call_report), "    "),
        ]
        if roofline := call_report.roofline:
            lines += ["", format_table(text_format.list_roofline_properties(roofline), "    ")]
    return "\n".join(lines)
