"""Arguments and options that several commands share, and the functions that resolve their values."""

from collections.abc import Iterable
from pathlib import Path

import click

from pallas_aot.compiler import DEFAULT_TIMEOUT
from pallas_aot.payloads.errors import TargetError, UsageError
from pallas_aot.payloads.targets import Target, find_matching_targets
from pallas_aot.registry.pointers import read_lockfile
from pallas_aot.registry.redaction import is_url_like
from pallas_aot.registry.revisions import Revision, open_revision
from pallas_aot.registry.stores import open_store


def _validate_manifest_path(ctx: click.Context, parameter: click.Parameter, path: Path) -> Path:
    if is_url_like(str(path)):
        raise UsageError("Invalid value for MANIFEST: got a URL, expected a local file. Download the project first.")
    return path


manifest_argument = click.argument(
    "manifest",
    type=click.Path(dir_okay=False, path_type=Path),
    default="kernels.yaml",
    callback=_validate_manifest_path,
)
registry_argument = click.argument("registry", type=click.Path(readable=False), default="payloads")
lock_option = click.option(
    "--lock",
    type=click.Path(),
    help="Use the revision that this lockfile pins, instead of the registry's current revision.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON instead of text.")
jobs_option = click.option(
    "--jobs",
    "-j",
    type=click.IntRange(min=1),
    metavar="N",
    help="The maximum number of worker processes. [default: one per core, within "
    " the container's limits and the available memory]",
)
timeout_option = click.option(
    "--timeout",
    type=click.IntRange(1, 10**8),
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="The time limit for tracing or running one signature.",
)
python_option = click.option(
    "--python",
    type=click.Path(),
    help="The Python interpreter that has JAX. [default: the first available of the manifest's `builder`, "
    "$PALLAS_AOT_PYTHON, the running interpreter, and an environment installed in the cache]",
)


def open_registry(location: str, lock: str | None) -> Revision:
    """Open the revision that the lockfile `lock` pins in the registry at `location`, or else the current one."""
    revision = open_revision(open_store(location), read_lockfile(lock).revision if lock else None)
    if lock:
        revision.drop_missing_targets()
    return revision


def select_targets(revision: Revision, names: Iterable[str]) -> list[Target]:
    """Return the targets of `revision` that match `names`, or all of its targets if `names` is empty."""
    try:
        matches = {target for name in names for target in find_matching_targets(name, revision.targets)}
    except TargetError as error:
        raise UsageError(str(error)) from None
    return sorted(matches) or revision.targets
