"""The record driver: runs a program, saves the signatures that it called, and reports its imports of JAX."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.environment.discovery import log_to_stderr, resolve_builder
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.model import Manifest, get_recorded_manifest_path
from pallas_aot.compiler.manifest.recorded import (
    RecordedKernels,
    add_uses,
    format_recorded_kernels,
    read_recorded_kernels,
)
from pallas_aot.compiler.record.journals import JournalManager, consume_uses, read_complete_lines
from pallas_aot.ipc.messages import JournalRecord, RecordingConfig, Sources
from pallas_aot.payloads.errors import ManifestError, RegistryError, UsageError
from pallas_aot.payloads.formatting import escape_control_characters, pluralize
from pallas_aot.payloads.serialization import decode_json, encode_json
from pallas_aot.registry.filesystem import lock_file_for_writing, write_atomically

# Python runs the `sitecustomize` module in this directory before the program, so every import is tracked.
_STARTUP_DIRECTORY = Path(__file__).with_name("startup")
_LOAD_FUNCTION = "pallas_aot.runtime.loading.load"
# Functions of torch_xla 2.9 that try to import JAX, but also work without it.
_OPTIONAL_IMPORTERS = {
    "torch_xla.debug.profiler": "the profiler",
    "torch_xla.distributed.spmd.xla_sharding.mark_sharding": "mark_sharding",
}


class JaxImport(NamedTuple):
    """An attempt by the recorded program to import JAX.

    Attributes:
        file: The file of the innermost frame in the user's code, or empty if there is none.
        line: The line number of that frame.
        importer: The library function that imported JAX, or empty for the user's own import statement.
        is_optional: Whether that function also works without JAX.
        is_installed: Whether JAX was installed in the importing process.
    """

    file: str
    line: int
    importer: str
    is_optional: bool
    is_installed: bool


class _ImportLogEntry(NamedTuple):
    """A JSON line that `startup/sitecustomize.py` logs. It has the fields of `JaxImport`, except for `functions`."""

    file: str
    line: int
    functions: tuple[str, ...]  # The library functions between the user's code and the import, outermost first.
    is_installed: bool


def make_import_tracking_env(log_directory: str) -> dict[str, str]:
    """Return the environment variables that make each Python process log its imports of JAX to a directory."""
    path = os.pathsep.join(filter(None, [str(_STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "PALLAS_AOT_JAX_IMPORTS": log_directory}


def disable_import_tracking() -> None:
    """Remove import tracking from the environment of this process's future children.

    The build server calls this, because its workers import JAX and their traces depend on the import path.
    """
    os.environ.pop("PALLAS_AOT_JAX_IMPORTS", None)
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in paths if path != str(_STARTUP_DIRECTORY))


def parse_jax_imports(lines: list[str]) -> list[JaxImport]:
    """Return the distinct imports in the JSON lines that `startup/sitecustomize.py` logged, sorted."""
    return sorted({_classify_import(decode_json(_ImportLogEntry, line)) for line in lines})


def _classify_import(entry: _ImportLogEntry) -> JaxImport:
    """Determine which function is responsible for a logged import, and whether that function works without JAX."""
    jax_import = JaxImport(entry.file, entry.line, importer="", is_optional=False, is_installed=entry.is_installed)
    if not entry.functions:
        return jax_import
    outermost = entry.functions[0]
    innermost = entry.functions[-1]
    # Only the innermost function decides whether JAX is optional: `call_jax` needs JAX even if `mark_sharding` or a
    # profiled function calls it.
    for prefix, display_name in _OPTIONAL_IMPORTERS.items():
        if innermost.startswith(prefix):
            return jax_import._replace(importer=display_name, is_optional=True)
    if innermost != _LOAD_FUNCTION:
        return jax_import._replace(importer=outermost)
    importer = 'pallas_aot.load(on_miss="build")'
    if outermost != _LOAD_FUNCTION:
        importer += f" in {outermost}"
    return jax_import._replace(importer=importer)


_FORWARDED_SIGNALS = signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
# Not forwarded, because the terminal also sends these signals to the recorded program.
_KEYBOARD_SIGNALS = signal.SIGINT, signal.SIGQUIT


class RecordingSummary(NamedTuple):
    """The result of recording a program.

    Attributes:
        exit_status: The program's exit status, as a shell reports it.
        used_count: The number of signatures that the program called.
        added_count: The number of signatures added to the recorded file.
        registry: The registry whose kernels were recorded.
        jax_imports: The program's imports of JAX, or None if no process could be tracked.
    """

    exit_status: int
    used_count: int
    added_count: int
    registry: Path
    jax_imports: list[JaxImport] | None


def record_program(path: Path, command: list[str], python: str | None) -> RecordingSummary:
    """Run `command`, and add the signatures that it calls to the recorded file of the manifest at `path`.

    Journals that an earlier run abandoned are saved first. `python` overrides the builder's interpreter.
    """
    manifest = read_manifest(path)
    manifest.raise_diagnostics()
    python = resolve_builder(manifest, python, log_to_stderr).python
    journals = JournalManager(path)
    writer = _RecordingWriter(manifest)
    with journals.claim_abandoned() as abandoned_journals, consume_uses(abandoned_journals) as uses:
        if recovered_count := writer.save_uses(uses):
            log_to_stderr(f"Recovered {pluralize(recovered_count, 'signature')} that an earlier `record` did not save.")
    with journals.create() as journal, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as import_log_directory:
        recording = RecordingConfig(
            str(manifest.registry.resolve()), Sources(str(path.absolute()), python, str(journal))
        )
        variables = {
            "PALLAS_AOT_RECORDING": encode_json(recording).decode(),
            **make_import_tracking_env(import_log_directory),
        }
        with _run_program(command, variables) as status, consume_uses([journal]) as uses:
            added_count = writer.save_uses(uses)
        jax_imports = None
        if os.listdir(import_log_directory):
            jax_imports = parse_jax_imports(read_complete_lines([Path(import_log_directory)]))
    return RecordingSummary(
        status, sum(use.key is not None for use in uses), added_count, manifest.registry, jax_imports
    )


@contextlib.contextmanager
def _run_program(command: list[str], variables: dict[str, str]) -> Iterator[int]:
    """Run `command`, and yield its exit status as a shell reports it.

    Until the context exits, a signal that would terminate this process reaches only the program.
    """
    try:
        program = subprocess.Popen(command, env=os.environ | variables)
    except OSError as error:
        raise UsageError(f"Cannot run {escape_control_characters(command[0])}: {error.strerror}.") from None
    with contextlib.ExitStack() as handlers:
        for signal_number in _FORWARDED_SIGNALS:
            previous_handler = signal.signal(
                signal_number, lambda received_signal, _: program.send_signal(received_signal)
            )
            handlers.callback(signal.signal, signal_number, previous_handler)
        for signal_number in _KEYBOARD_SIGNALS:
            handlers.callback(signal.signal, signal_number, signal.signal(signal_number, signal.SIG_IGN))
        status = program.wait()
        yield status if status >= 0 else 128 - status


class _RecordingWriter:
    """The writer of `<manifest name>.recorded.yaml`.

    If that file or the manifest becomes invalid while the program runs, its last valid content is used.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._path = get_recorded_manifest_path(manifest.path)
        self._kernels = read_recorded_kernels(self._path)

    def save_uses(self, uses: list[JournalRecord]) -> int:
        """Rewrite the recorded file with `uses`, and return the number of new signatures."""
        if not uses:
            return 0
        try:
            with lock_file_for_writing(self._path):
                self._reload_manifest()
                backup_path = self._reload_recorded_kernels()
                previous_count = _count_signatures(self._kernels)
                self._kernels = add_uses(self._kernels, self._manifest, uses)
                if self._kernels:
                    write_atomically(self._path, format_recorded_kernels(self._kernels).encode())
        except OSError as error:
            raise RegistryError(
                f"Cannot write {escape_control_characters(str(self._path))}: {error.strerror}. "
                "The recording is kept in the cache. "
                "Fix the cause, and run `pallas-aot record -- true` with the same manifest to save it."
            ) from None
        if backup_path:
            log_to_stderr(
                escape_control_characters(
                    f"{self._path} became invalid during the run. The invalid file was backed up to {backup_path}."
                )
            )
        return _count_signatures(self._kernels) - previous_count

    def _reload_manifest(self) -> None:
        with contextlib.suppress(ManifestError):
            manifest = read_manifest(self._manifest.path)
            manifest.raise_diagnostics()
            self._manifest = manifest

    def _reload_recorded_kernels(self) -> Path | None:
        """Read the recorded file, which another `record` may have extended. Return its backup if it is invalid."""
        try:
            self._kernels = read_recorded_kernels(self._path)
        except ManifestError:
            backup_path = self._path.with_name(f"{self._path.name}.invalid-{os.urandom(4).hex()}")
            write_atomically(backup_path, self._path.read_bytes())
            return backup_path
        return None


def _count_signatures(kernels: RecordedKernels) -> int:
    return sum(len(kernel.signatures) for kernel in kernels.values())
