"""Writes the IR of each lowering stage to text files, for `build --dump-ir`.

Each program gets a directory. A file's name has the stage's position and name:

call/00-trace.jaxpr                                 the traced function
call/01-lower.mlir                                  the module as JAX lowered it
call/01-lower.payload-0.mlir                        its first Mosaic payload
call/03-downgrade-payloads.mlir                     the module after a pass
call/03-downgrade-payloads.payload-0.before.mlir    a payload before a pass that rewrites payloads, and `.after.mlir`
call/06-hlo.txt                                     the stored HLO
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.decoder import TPU_CUSTOM_CALL
from pallas_aot.compiler.mosaic.ir.mlir_utils import collect_operations, make_mosaic_context
from pallas_aot.compiler.toolchain.backend_config import CUSTOM_CALL_CONFIG_KEY
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode

_DUMP_FILE_NAME = re.compile(r"\d\d-[\w.-]+\.(jaxpr|mlir|txt)")


@dataclass(frozen=True)
class DumpDirectory:
    """The destination of IR dumps. The default value disables dumping.

    Attributes:
        path: The directory, or None to write nothing.
        pause_tracking: Returns a context in which file accesses are not recorded as dependencies of the trace.
    """

    path: Path | None = None
    pause_tracking: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def get_subdirectory(self, name: str) -> "DumpDirectory":
        """Return the destination `name` inside this one."""
        return DumpDirectory(self.path and self.path / name, self.pause_tracking)


NO_DUMP = DumpDirectory()


class IrDumper:
    """The writer of one program's dumps. Each file is written at once, so a failing stage leaves the earlier files.

    Constructing it deletes the dumps of an earlier run from the directory. If dumping is disabled, no IR is printed.
    """

    def __init__(self, directory: DumpDirectory) -> None:
        self._directory = directory
        self._stage_count = 0
        self._file_prefix = ""
        if directory.path is None:
            return
        with self._access_files():
            directory.path.mkdir(parents=True, exist_ok=True)
            for path in list(directory.path.iterdir()):
                if _DUMP_FILE_NAME.fullmatch(path.name):
                    path.unlink()

    def begin_stage(self, name: str) -> None:
        """Give the following files the next position and the stage name `name`."""
        self._file_prefix = f"{self._stage_count:02}-{name}"
        self._stage_count += 1

    def write_text(self, suffix: str, format_ir: Callable[[], str]) -> None:
        """Write the result of `format_ir` to the current stage's file that ends with `suffix`."""
        if self._directory.path is None:
            return
        with self._access_files():
            try:
                text = format_ir()
            except Exception as error:  # A failure of a printer must not change the result of the build.
                text = f"// Cannot print the IR: {type(error).__name__}: {error}"
            path = self._directory.path / f"{self._file_prefix}{suffix}"
            path.write_text(text.rstrip("\n") + "\n", encoding="utf-8", errors="backslashreplace")

    def write_module(self, module: ir.Module) -> None:
        """Write `module` as MLIR text."""
        self.write_text(".mlir", lambda: str(module))

    def write_payloads(self, module: ir.Module, suffix: str = ".mlir") -> None:
        """Write the payload of each Mosaic call in `module` as MLIR text, numbered in the order of the calls."""
        if self._directory.path is None:
            return
        calls = collect_operations(module, "stablehlo.custom_call")
        mosaic_calls = [call for call in calls if call.attributes["call_target_name"].value == TPU_CUSTOM_CALL]
        for index, call in enumerate(mosaic_calls):
            self.write_text(f".payload-{index}{suffix}", functools.partial(_format_payload, call))

    @contextlib.contextmanager
    def _access_files(self) -> Iterator[None]:
        """Pause dependency tracking, and convert an OSError to a RegistryError.

        Any other error would count as a failed trace, and a failed trace of a reference only omits that reference.
        """
        try:
            with self._directory.pause_tracking():
                yield
        except OSError as error:
            raise RegistryError(
                f"Cannot write the IR dump to {self._directory.path}: {error.strerror}. "
                "Pass a writable directory to --dump-ir."
            ) from None


def _format_payload(call: ir.Operation) -> str:
    """Return the Mosaic module of `call` as text, after a comment with the other keys of its `backend_config`.

    The module stays in its serialized form. Deserializing would convert it to this jaxlib's Mosaic version, which
    would hide a part of the downgrade.
    """
    config = call.attributes["backend_config"].value
    parsed_config = json.loads(config)
    del parsed_config[CUSTOM_CALL_CONFIG_KEY]["body"]
    with make_mosaic_context():
        return f"// backend_config: {json.dumps(parsed_config)}\n{ir.Module.parse(extract_mosaic_bytecode(config))}"
