"""The root command group. It loads subcommands lazily, and converts errors to messages and exit statuses."""

import atexit
import gc
import importlib

import click

from pallas_aot.payloads import VERSION
from pallas_aot.payloads.errors import PallasAotError, UsageError
from pallas_aot.registry.redaction import redact_location

_COMMAND_NAMES = (
    "build",
    "copy",
    "diff",
    "doctor",
    "gc",
    "init",
    "inspect",
    "list",
    "record",
    "schema",
    "tune",
    "verify",
)


class _LazyCommandGroup(click.Group):
    """A group that imports a subcommand's module only to run or list it.

    That module in turn imports the compiler only when its command runs.
    """

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import the module `cmd_name` and return its command, or None for an unknown name."""
        if cmd_name not in self.commands:
            return None
        module = importlib.import_module(f"pallas_aot.cli.{cmd_name}")
        return next(value for value in vars(module).values() if isinstance(value, click.Command))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Save the raw arguments for `_redact_credentials`, then parse them."""
        ctx.meta["raw_arguments"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        """Run the subcommand. Exit with status 2 for a usage error, 1 for another error and 130 for an interrupt."""
        try:
            super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on a broken pipe, as in `pallas-aot list | head`.
        except (PallasAotError, OSError) as error:
            click.echo(_redact_credentials(str(error), ctx), err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except click.UsageError as error:  # click quotes unexpected arguments, which may contain credentials.
            raise click.UsageError(_redact_credentials(error.format_message(), ctx), error.ctx) from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


def _redact_credentials(message: str, ctx: click.Context) -> str:
    """Return `message` without the credentials of any URL on the command line.

    A user can pass a URL as any argument, and errors that do not expect a URL quote the argument verbatim.
    """
    for argument in ctx.meta["raw_arguments"]:
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        message = message.replace(value, redact_location(value))
    return message


@click.group(
    cls=_LazyCommandGroup,
    # These commands are placeholders with only a name. `_LazyCommandGroup.get_command` imports the real ones.
    commands=[click.Command(name) for name in _COMMAND_NAMES],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="pallas-aot")
def main() -> None:
    """Build JAX Pallas TPU kernels ahead of time, to call them from PyTorch without JAX."""
    # A command creates few reference cycles. Garbage collection, mostly at exit, would take a fifth of the time of a
    # fully cached build.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
