"""The `pallas-aot schema` command, which prints the JSON Schema of the manifest."""

import click

from pallas_aot.cli.output import print_json


@click.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of the manifest.

    An editor can use the schema to complete, describe and validate the keys of kernels.yaml.
    """
    from pallas_aot.compiler.manifest.schema import make_json_schema

    print_json(make_json_schema())
