"""The `pallas-aot doctor` command, which checks a registry's integrity and its compatibility with this host."""

import collections

import click

from pallas_aot.cli.options import (
    lock_option,
    open_registry,
    registry_argument,
)
from pallas_aot.cli.output import format_table
from pallas_aot.payloads.errors import (
    DamagedRegistryError,
    DeviceError,
    MissingDependencyError,
    TargetError,
)
from pallas_aot.payloads.formatting import join_with_and, pluralize, quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.revisions import Revision
from pallas_aot.registry.traversal import list_revision_blobs


@click.command()
@registry_argument
@lock_option
@click.option("--target", help="The target to use if the host's libtpu version cannot be detected.")
@click.option("--run", is_flag=True, help="Also run each signature on this host, and check its outputs.")
@click.option("--only", metavar="KERNEL", help="With --run, run only this kernel.")
@click.pass_context
def doctor(
    ctx: click.Context, registry: str, lock: str | None, target: str | None, run: bool, only: str | None
) -> None:
    """Check that the registry is intact and fits this host."""
    revision = open_registry(registry, lock)
    is_intact = _check_blobs(revision)
    defective_targets = _report_old_builds(revision) if is_intact else set()
    host_target = _check_host(revision, target)
    if not is_intact or host_target is None or host_target in defective_targets:
        ctx.exit(1)
    ctx.exit(run and not _check_outputs(revision, host_target, only))


def _report_old_builds(revision: Revision) -> set[Target]:
    """Print the known defects of kernels that an earlier release built, and return the targets certain to fail."""
    from pallas_aot.compiler.verify.old_builds import find_revision_defects, format_defects

    defective_targets = set()
    for (kernel, target), defects in find_revision_defects(revision).items():
        click.echo(f"{quote_name(kernel)} on {target}: {format_defects(defects)}")
        if any(defect.is_certain for defect in defects):
            defective_targets.add(target)
    return defective_targets


def _check_blobs(revision: Revision) -> bool:
    """Verify the digest of every blob in `revision`, print the result, and return whether all are intact."""
    error_messages = []
    try:
        refs = list_revision_blobs(revision)
    except DamagedRegistryError as error:
        refs = []
        error_messages.append(str(error))
    for ref in refs:
        try:
            revision.store.read_blob(ref)
        except DamagedRegistryError as error:
            error_messages.append(str(error))
    state = "is damaged:" if error_messages else f"is intact: {pluralize(len(refs), 'blob')} match their digests."
    click.echo("\n  ".join([f"Revision {revision.ref.digest[:12]} in {revision.store.name} {state}", *error_messages]))
    return not error_messages


def _check_host(revision: Revision, requested_target: str | None) -> Target | None:
    """Print how each target matches this host. Return the target that `load` would select, or None if unusable."""
    try:
        from pallas_aot.runtime.backends import get_current_backend
        from pallas_aot.runtime.host import check_framework_modules, detect_pci_chip, select_target

        backend = get_current_backend()
    except MissingDependencyError as error:
        click.echo(f"Built for {join_with_and(map(str, revision.targets))}. No target fits this host. {error}")
        return None
    host = backend.detect_host()
    unused_chip = None if host.is_tpu else detect_pci_chip()
    placeholder = "unknown" if host.is_tpu else "none"
    click.echo(
        f"This host: {host.framework} {host.get_framework_version()}, device {host.device}, "
        f"chip {host.chip or unused_chip or placeholder}, libtpu {host.libtpu or placeholder}"
    )
    match_label = "may fit" if host.is_tpu and not (host.chip and host.libtpu) else "fits"
    rows = [(str(target), host.get_target_mismatch_reason(target) or match_label) for target in revision.targets]
    click.echo(format_table(rows, "  "))
    if unused_chip:
        click.echo(f"This host has a TPU {unused_chip}, which {host.framework} is not using.")
        if not host.is_device_chosen and requested_target != str(CPU):
            click.echo(
                f"{host.framework} fell back to the CPU, as it does when libtpu is missing. "
                "Run: pip install 'torch_xla[tpu]'\n"
                "To check the CPU device on purpose, set PJRT_DEVICE=CPU or pass `--target cpu`."
            )
            return None
    try:
        backend.prepare_runtime()
        if requested_target is None and host.get_native_target() not in revision.targets:
            # Report that no target fits here, since the error of `select_target` would repeat the reasons printed
            # above.
            click.echo(f"No built target fits this host, which is {host}.\n{host.format_build_hint()}")
            return None
        target = select_target(host, revision.targets, requested_target)
        check_framework_modules(
            host, target, {name: revision.read_table(target, name).header for name in revision.tables[target]}
        )
    except (TargetError, DeviceError) as error:
        click.echo(str(error))
        return None
    return None if host.get_target_mismatch_reason(target) else target


def _check_outputs(revision: Revision, target: Target, kernel: str | None) -> bool:
    """Run the numeric checks of `target` on the device, print each result, and return whether none failed."""
    from pallas_aot.runtime.device.numeric_checks import run_numeric_checks

    counts: collections.Counter[str] = collections.Counter()
    for row, status, detail in run_numeric_checks(revision, target, kernel):
        counts[status] += 1
        click.echo(f"{status}: {quote_name(row.kernel)} {Signature.from_key(row.key)}\n  {detail}")
    click.echo(f"On {target}: {', '.join(f'{counts[name]:,} {name}' for name in ('passed', 'failed', 'not checked'))}.")
    return not counts["failed"]
