"""The `pallas-aot record` command, which runs a program and reports its signatures and its imports of JAX."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pallas_aot.cli.options import (
    manifest_argument,
    python_option,
)
from pallas_aot.cli.output import print_to_stderr
from pallas_aot.payloads.formatting import escape_control_characters, pluralize

if TYPE_CHECKING:
    from pallas_aot.compiler.record.driver import JaxImport


class _CommandWithProgram(click.Command):
    """A command that treats the arguments after `--` as the program to run, so MANIFEST can be omitted."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Store the arguments after `--` in `ctx.meta["program"]`, and parse those before it."""
        separator_index = args.index("--") if "--" in args else len(args)
        ctx.meta["program"] = args[separator_index + 1 :]
        return super().parse_args(ctx, args[:separator_index])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        """Return the parts of the usage line, followed by `-- COMMAND...`."""
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command("record", cls=_CommandWithProgram)
@manifest_argument
@python_option
@click.pass_context
def record_program(ctx: click.Context, manifest: Path, python: str | None) -> None:
    """Run a program and record the signatures that it calls.

    Runs COMMAND, and builds each kernel call on demand. Signatures that MANIFEST (by default kernels.yaml) does not
    declare are added to the recorded file next to it, such as kernels.recorded.yaml, which `build` reads. Each line
    of the program that imports JAX is reported. The exit status is that of COMMAND.
    """
    from pallas_aot.compiler.manifest.model import get_recorded_manifest_path
    from pallas_aot.compiler.record.driver import record_program

    if not ctx.meta["program"]:
        raise click.UsageError(
            "Missing COMMAND. Specify the program after `--`, as in: pallas-aot record -- python train.py"
        )
    summary = record_program(manifest, ctx.meta["program"], python)
    if summary.jax_imports is not None:
        _report_jax_imports(summary.jax_imports, is_complete=summary.exit_status == 0)
    if summary.used_count:
        recorded_path = escape_control_characters(str(get_recorded_manifest_path(manifest)))
        print_to_stderr(
            f"The program used {pluralize(summary.used_count, 'signature')}, "
            f"{summary.added_count:,} of them new to {recorded_path}. Next: pallas-aot build"
        )
    else:
        print_to_stderr(
            "Nothing was recorded: the program called no kernel that it loaded from "
            f"{escape_control_characters(str(summary.registry))}."
        )
    ctx.exit(summary.exit_status)


def _report_jax_imports(imports: list["JaxImport"], is_complete: bool) -> None:
    """Print where the program imported JAX. `is_complete` means that it exited with status 0."""
    required_imports = [jax_import for jax_import in imports if not jax_import.is_optional]
    if required_imports and is_complete and not any(jax_import.is_installed for jax_import in required_imports):
        print_to_stderr("The program finished with no JAX installed, but still tries to import it:")
    elif required_imports:
        print_to_stderr("The program still imports JAX:")
    elif is_complete and imports:
        print_to_stderr("Nothing in this run needed JAX. These calls import JAX only if it is installed:")
    elif is_complete:
        print_to_stderr("Nothing in this run needed JAX.")
    else:
        print_to_stderr("Nothing needed JAX before the program stopped.")
    for jax_import in imports:
        print_to_stderr(escape_control_characters(f"  {_format_jax_import(jax_import)}"))


def _format_jax_import(jax_import: "JaxImport") -> str:
    location = "outside your code"
    if jax_import.file:
        location = f"{jax_import.file.removeprefix(os.path.join(os.getcwd(), ''))}:{jax_import.line}"
    text = f"{location}: {jax_import.importer or 'import'}"
    return f"{text}, which works without it" if jax_import.is_optional else text
