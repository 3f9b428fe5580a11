"""Deferred builds for `pallas-aot record` on the CPU device: the cpu target is built only for a call that runs.

A call on meta tensors needs only output shapes. Those come from the TPU trace, so such a call is recorded even if the
kernel cannot be translated for the CPU.
"""

import functools
from collections.abc import Callable

from pallas_aot.payloads.artifacts import Artifact, Program, ProgramKind
from pallas_aot.registry.revisions import read_artifact
from pallas_aot.runtime.dispatch.executable import Executable
from pallas_aot.runtime.dispatch.executable_table import ExecutableTable


class DeferredExecutableTable(ExecutableTable):
    """An executable table that builds TPU artifacts on a miss, and translates each for the CPU when it first runs."""

    def _add_executable(
        self, key: str, artifact: Artifact, build_remainder: Callable[[], Artifact] | None = None
    ) -> None:
        translate = functools.partial(self._translate_artifact, key)
        self._executables[key] = _DeferredExecutable(self.name, self.backend, self.store, artifact, translate)

    def _translate_artifact(self, key: str) -> Artifact:
        assert self.build_client
        response = self.build_client.build_signatures(self.name, self.target, [key], translate=True)
        (entry,) = response.table.parse_entries().values()
        return read_artifact(self.store, entry.artifact)


class _DeferredExecutable(Executable):
    """An executable that replaces its TPU programs with those of the cpu target when it first loads a program."""

    def ensure_built(self, kind: ProgramKind) -> None:
        """Do nothing: the TPU artifact has the gradient metadata, and the cpu build changes no shape or residual."""

    def _resolve_program(self, kind: ProgramKind) -> Program:
        if translate := self._build_remainder:
            self._programs = translate().get_programs()
            self._build_remainder = None
        return self._programs[kind]

    def preload_modules(self) -> None:
        """Load nothing, since the program may call the kernel only on meta tensors."""
