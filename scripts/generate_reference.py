"""Regenerate the marked sections of docs/reference/ from docstrings, `--help` texts and the manifest's schema.

With --check, print a diff instead of writing, and exit with status 1 if any page is out of date.
"""

import ast
import difflib
import functools
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import griffe
from click.testing import CliRunner

import pallas_aot
from pallas_aot.cli import main as command_group
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS, parse_version
from pallas_aot.compiler.toolchain.selection import OLDEST_LIBTPU_BY_TORCH_TPU, TORCH_XLA_PINS
from pallas_aot.stock import KERNELS

ROOT = Path(__file__).resolve().parent.parent
GENERATED_SECTION = re.compile(r"(<!-- generated: (?P<name>.*?) -->\n).*?(<!-- end generated -->)", re.DOTALL)
LINE_LENGTH = 110
API_ORDER = ["load", "Kernels", "Kernel", "attention", "register_transformers", "replace_torch_xla_kernels"]
# Each mapping of the manifest is identified by a key that no other mapping has.
IDENTIFYING_KEYS = {"top level": "targets", "target": "tpu", "kernel": "function", "signature": "args", "range": "from"}


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table. Line breaks in a cell become spaces."""

    def format_row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([format_row(headings), "|" + "---|" * len(headings), *map(format_row, rows)])


def render_command(name: str) -> str:
    """Return the usage line, the description and the options of a command."""
    context = click.Context(command_group, info_name="pallas-aot")
    command = command_group.get_command(context, name)
    context = click.Context(command, parent=context, info_name=name)
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    parts = [f"```\n{usage}\n```", inspect.cleandoc(command.help).replace("\b\n", "")]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    if help_records := [record for option in options if (record := option.get_help_record(context))]:
        parts.append(format_table(["option", "meaning"], [(f"`{option}`", text) for option, text in help_records]))
    return "\n\n".join(parts)


def iter_object_schemas(schema: object) -> Iterator[Mapping[str, Any]]:
    """Yield every subschema that describes a mapping with fixed keys."""
    if isinstance(schema, dict):
        if "properties" in schema:
            yield schema
        schema = list(schema.values())
    if isinstance(schema, list):
        for subschema in schema:
            yield from iter_object_schemas(subschema)


def render_manifest_keys(mapping_name: str) -> str:
    """Return the table of the keys of one mapping in the manifest."""
    schema = json.loads(CliRunner().invoke(command_group, ["schema"]).stdout)
    mapping = next(item for item in iter_object_schemas(schema) if IDENTIFYING_KEYS[mapping_name] in item["properties"])
    rows = []
    for key, key_schema in mapping["properties"].items():
        if key in mapping.get("required", ()):
            default = "required"
        elif key_schema.get("default") in (None, [], {}):
            default = "none"
        else:
            default = f"`{key_schema['default']}`"
        description = key_schema["description"]
        values = [f"`{value}`" for member in key_schema.get("anyOf", ()) for value in member.get("enum", ())]
        if values and not any(value in description for value in values):
            description += f" It is one of {', '.join(values)}."
        rows.append((f"`{key}`", default, description))
    return format_table(["key", "default", "meaning"], rows)


def render_toolchains() -> str:
    """Return the table of libtpu releases."""
    rows = []
    for toolchain in TOOLCHAINS:
        frameworks = [
            f"torch_xla {release}" for release, libtpu in TORCH_XLA_PINS.items() if libtpu == toolchain.libtpu
        ]
        frameworks += [
            f"torch_tpu {release}"
            for release, oldest_libtpu in OLDEST_LIBTPU_BY_TORCH_TPU.items()
            if parse_version(toolchain.libtpu) >= parse_version(oldest_libtpu)
        ]
        native_jax = ", ".join(toolchain.jax) or f"{toolchain.proxy_jaxlib} (not supported)"
        row = (
            toolchain.libtpu,
            ", ".join(frameworks) or "none",
            native_jax,
            str(toolchain.mosaic),
            toolchain.proxy_jaxlib,
        )
        rows.append(row)
    return format_table(["libtpu", "framework", "native JAX", "Mosaic version", "proxy jaxlib"], rows)


@functools.cache
def load_package() -> griffe.Module:
    """Parse the package without importing it, since its modules need torch or JAX."""
    return griffe.load("pallas_aot", search_paths=[ROOT], docstring_parser="google", allow_inspection=False)


def format_signature(name: str, function: griffe.Function) -> str:
    """Return the signature of `function` without annotations, wrapped to LINE_LENGTH."""
    arguments = ast.parse(function.source).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    parameters = ast.unparse(arguments).removeprefix("self").removeprefix(", /").removeprefix(", ")
    return textwrap.fill(f"{name}({parameters})", LINE_LENGTH, subsequent_indent="    ", break_on_hyphens=False)


def render_stock_signatures() -> str:
    """Return the signatures of the stock kernels."""
    stock = load_package()["stock"]
    signatures = [format_signature(name, stock[module][name]) for name, module in KERNELS.items()]
    return "```\n" + "\n".join(signatures) + "\n```"


def render_docstring(definition: griffe.Object) -> str:
    """Return a Google-style docstring as Markdown."""
    parts = []
    for section in definition.docstring.parse(warnings=False, returns_multiple_items=False):
        match section:
            case griffe.DocstringSectionText():
                parts.append(section.value)
            case griffe.DocstringSectionParameters() | griffe.DocstringSectionAttributes():
                heading = "parameter" if isinstance(section, griffe.DocstringSectionParameters) else "attribute"
                rows = [(f"`{item.name}`", item.description) for item in section.value]
                parts.append(format_table([heading, "meaning"], rows))
            case griffe.DocstringSectionReturns():
                parts.append(f"**Returns:** {section.value[0].description}")
            case griffe.DocstringSectionRaises():
                rows = [(f"`{item.annotation}`", item.description) for item in section.value]
                parts.append(format_table(["raises", "condition"], rows))
            case _:
                raise ValueError(
                    f"The docstring of {definition.path} has the unsupported section {section.kind.value}."
                )
    return "\n\n".join(parts)


def render_definition(name: str, definition: griffe.Object, level: int) -> str:
    """Return the section of a public function, or of a class with its public members."""
    parts = [f"{'#' * level} `{name}`"]
    if isinstance(definition, griffe.Function):
        call_name = name.replace("Kernel", "kernel").removesuffix(".__call__")
        parts.append(f"```\n{format_signature(call_name, definition)}\n```")
    parts.append(render_docstring(definition))
    if isinstance(definition, griffe.Class):
        for member_name, member in definition.members.items():
            if member.docstring and (member_name == "__call__" or not member_name.startswith("_")):
                parts.append(render_definition(f"{name}.{member_name}", member, level + 1))
    return "\n\n".join(parts)


def render_python_api() -> str:
    """Return the sections of every public function and class, and the table of errors."""
    definitions = {name: load_package()[name].final_target for name in pallas_aot.__all__ if name != "__version__"}
    errors = {name: getattr(pallas_aot, name) for name in definitions if name.endswith("Error")}
    names = sorted(definitions.keys() - errors.keys(), key=API_ORDER.index)
    error_rows = [
        (f"`{name}`", ", ".join(f"`{base.__name__}`" for base in error.__bases__), inspect.getdoc(error))
        for name, error in errors.items()
    ]
    sections = [render_definition(name, definitions[name], 2) for name in names]
    return "\n\n".join([*sections, "## Errors", format_table(["error", "base classes", "meaning"], error_rows)])


def render_section(name: str) -> str:
    """Return the content of the section that is marked `<!-- generated: name -->`."""
    match name.split(" ", 1):
        case ["command", command_name]:
            return render_command(command_name)
        case ["manifest", mapping_name]:
            return render_manifest_keys(mapping_name)
        case ["toolchains"]:
            return render_toolchains()
        case ["stock", "signatures"]:
            return render_stock_signatures()
        case ["python", "api"]:
            return render_python_api()
    raise ValueError(f"Unknown generated section {name!r}.")


def main() -> None:
    """Rewrite the pages, or with --check compare them."""
    is_check = sys.argv[1:] == ["--check"]
    diff_lines: list[str] = []
    for page in sorted((ROOT / "docs" / "reference").glob("*.md")):
        old_text = page.read_text(encoding="utf-8")
        new_text = GENERATED_SECTION.sub(
            lambda match: f"{match[1]}{render_section(match['name'])}\n{match[3]}", old_text
        )
        if is_check:
            diff_lines += difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), page.name, lineterm="")
        else:
            page.write_text(new_text, encoding="utf-8")
    if diff_lines:
        sys.exit("\n".join([*diff_lines, "The reference is out of date. Run `python scripts/dev.py docs`."]))


if __name__ == "__main__":
    main()
