"""Detection of stored programs that an earlier release built with a known defect, for `verify` and `doctor`."""

from collections.abc import Collection

from pallas_aot.compiler.toolchain.defects import DEFECTS, BuiltProgram, Defect, find_defects
from pallas_aot.compiler.toolchain.selection import list_lowering_options
from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.revisions import Revision, read_artifact
from pallas_aot.registry.stores import Store
from pallas_aot.registry.traversal import iter_signature_rows


def find_program_defects(store: Store, program: Program, target: Target, jax_version: str) -> list[Defect]:
    """Return the known defects of a program that the JAX release `jax_version` built for the TPU `target`."""
    for options in list_lowering_options(target):
        if options.jax == jax_version:
            return find_defects(BuiltProgram(program, store.read_blob(program.hlo), options))
    return []  # A later pallas-aot built the program, with a JAX that this release does not support.


def find_revision_defects(revision: Revision) -> dict[tuple[str, Target], set[Defect]]:
    """Return the known defects of each kernel and target in `revision` that has any."""
    defects: dict[tuple[str, Target], set[Defect]] = {}
    for row in iter_signature_rows(revision, [target for target in revision.targets if target != CPU]):
        jax_version = revision.read_table(row.target, row.kernel).header.jax
        for program in read_artifact(revision.store, row.entry.artifact).get_programs().values():
            for defect in find_program_defects(revision.store, program, row.target, jax_version):
                defects.setdefault((row.kernel, row.target), set()).add(defect)
    return defects


def format_defects(defects: Collection[Defect]) -> str:
    """Return the message that describes `defects` and tells the user to rebuild."""
    descriptions = "; ".join(defect.description for defect in DEFECTS if defect in defects)
    return f"pallas-aot 0.2.0 or earlier built this program: {descriptions}. Run `pallas-aot build`."
