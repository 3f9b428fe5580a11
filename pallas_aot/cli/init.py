"""The `pallas-aot init` command, which copies the starter project into a directory."""

import re
from pathlib import Path

import click

from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and, quote_yaml_string


@click.command("init")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path), default=".")
def write_starter_project(directory: Path) -> None:
    """Create a starter manifest and kernel.

    Writes kernels.yaml and my_kernels.py to DIRECTORY, by default the current directory, and never overwrites a file.
    The manifest targets torch_xla, or torch_tpu if only that is installed.
    """
    starter_directory = Path(__file__).parent / "starter"
    files = {directory / file.name.removesuffix(".txt"): file for file in sorted(starter_directory.iterdir())}
    existing_paths = [escape_control_characters(str(path)) for path in files if path.exists() or path.is_symlink()]
    if existing_paths:
        raise UsageError(
            f"Nothing was written, because that would overwrite {join_with_and(existing_paths)}. "
            "Specify another directory."
        )
    directory.mkdir(parents=True, exist_ok=True)
    for path, source in files.items():
        path.write_bytes(_adapt_to_installed_runtime(source.read_text()).encode())
    click.echo(f"Wrote {join_with_and(escape_control_characters(str(path)) for path in files)}. Next: pallas-aot build")


def _adapt_to_installed_runtime(text: str) -> str:
    """Rewrite the torch_xla target in `text` for torch_tpu, if torch_tpu is installed and torch_xla is not."""
    from importlib import metadata

    from pallas_aot.compiler.toolchain.selection import NEWEST_TORCH_TPU, SUGGESTED_LIBTPU

    package_names = "torch_tpu", "torch_xla", "libtpu"
    installed_versions = {
        name: package.version for name in package_names for package in metadata.distributions(name=name)
    }
    if "torch_tpu" not in installed_versions or "torch_xla" in installed_versions:
        return text
    libtpu = quote_yaml_string(installed_versions.get("libtpu", SUGGESTED_LIBTPU))
    return re.sub(
        "torch_xla: .*",
        f'torch_tpu: "{NEWEST_TORCH_TPU}"\n    libtpu: {libtpu}     # as `pip show libtpu` prints it',
        text,
    )
