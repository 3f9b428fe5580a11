"""The worker session that decodes and verifies stored modules with the interpreter's jaxlib, without JAX."""

import importlib.util
import re
from urllib.parse import unquote

from jaxlib import xla_client
from jaxlib.mlir import _mlir_libs, ir
from jaxlib.mlir.dialects import sdy, stablehlo
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from pallas_aot.compiler.diagnostics import SourceLocation, find_user_frame
from pallas_aot.compiler.protocol import (
    Handshake,
    MalformedPayload,
    PassesUnavailable,
    ReadConfig,
    ReadFailure,
    ReadReply,
    ReadRequest,
    ReadSuccess,
    RequestEnvelope,
)
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode

_MAX_MESSAGE_LENGTH = 500
# jaxlib 0.7 renamed the extension module that registers the dialects.
_DIALECT_MODULE_NAME = (
    "_jax_mlir_ext" if importlib.util.find_spec(f"{_mlir_libs.__name__}._jax_mlir_ext") else "register_jax_dialects"
)
_register_dialects = importlib.import_module(f"{_mlir_libs.__name__}.{_DIALECT_MODULE_NAME}").register_dialects


def start_worker() -> Handshake:
    """Return the handshake. This worker needs no initialization."""
    return Handshake()


def create_session(config: ReadConfig) -> "JaxlibSession":
    """Return the request handler for a process that `server.py` has just forked."""
    return JaxlibSession()


class JaxlibSession:
    """The `WorkerSession` that serves `ReadRequest` messages."""

    def __init__(self) -> None:
        self._dialects = ir.DialectRegistry()
        _register_dialects(self._dialects)

    def handle_request(self, envelope: RequestEnvelope) -> ReadReply:
        """Decode the HLO, StableHLO or Mosaic payload that the request names."""
        request = envelope.request
        assert isinstance(request, ReadRequest)
        with open(request.path, "rb") as file:
            module_bytes = file.read()
        if request.step == "hlo":
            return ReadSuccess(xla_client.XlaComputation(module_bytes).as_hlo_text())
        if request.step == "stablehlo":
            with ir.Context() as context:
                sdy.register_dialect(context)
                return ReadSuccess(str(stablehlo.deserialize_portable_artifact(context, module_bytes)))
        start, end = request.span
        bytecode = extract_mosaic_bytecode(module_bytes[start:end])
        with ir.Context() as context:
            context.enable_multithreading(False)
            context.append_dialect_registry(self._dialects)
            context.load_all_available_dialects()
            tpu.register_dialect(context)
            context.allow_unregistered_dialects = True
            try:
                return _check_payload(bytecode, request)
            except ir.MLIRError as error:
                message, frame = _parse_first_diagnostic(error)
                return ReadFailure(message, frame, _identify_unreadable_feature(str(error), bytecode))


def _identify_unreadable_feature(error_message: str, bytecode: bytes) -> str | None:
    """Return the user's term for the feature that an old jaxlib failed to parse, or None if it is unknown."""
    if re.search(r"dot_dimension_numbers<.*\[\]", error_message):
        return "a matrix-vector product"
    return "argmax or argmin" if b"arg_max" in bytecode or b"arg_min" in bytecode else None


def _has_entry_function(module: ir.Module) -> bool:
    """Return whether Mosaic can find the kernel: by the attribute `tpu.core_type`, or else by the name `main`."""
    return any(
        "tpu.core_type" in function.attributes or function.attributes["sym_name"].value == "main"
        for function in module.body.operations
    )


def _check_payload(bytecode: bytes, request: ReadRequest) -> ReadReply:
    """Deserialize and verify a Mosaic module. For the step "compile", also run the frontend passes."""
    module = ir.Module.parse(bytecode)
    PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
    module.operation.verify()
    if request.step == "mlir":
        return ReadSuccess(str(module))
    if not _has_entry_function(module):
        return MalformedPayload("The payload has no entry function: no function is named main or has tpu.core_type.")
    if request.step == "compile":
        try:
            passes = PassManager.parse(_format_frontend_pipeline(request.generation))
        except ValueError:
            return PassesUnavailable()
        passes.run(module.operation)
    return ReadSuccess()


def _format_frontend_pipeline(generation: int) -> str:
    """Return the pipeline of the passes that jaxlib shares with libtpu's Mosaic frontend, for a TPU generation."""
    chip_option = f"hardware-generation={generation}"
    layout = f"{chip_option} sublane-count=8 lane-count=128"
    mxu_size = 256 if generation >= 6 else 128
    passes = [
        f"func.func(tpu-infer-memref-layout{{{layout}}})",
        "canonicalize,cse",
        f"func.func(tpu-canonicalize-mosaic{{{chip_option} compatibility-mode=true}})",
        "canonicalize,cse",
        f"func.func(tpu-infer-vector-layout{{{layout}}})",
        f"func.func(tpu-relayout-insertion{{{layout}}})",
        f"func.func(tpu-apply-vector-layout{{{layout} mxu-contracting-size={mxu_size} "
        f"mxu-noncontracting-size={mxu_size} max-sublanes-in-scratch=72}})",
    ]
    return f"builtin.module({','.join(passes)})"


def _parse_first_diagnostic(error: ir.MLIRError) -> tuple[str, SourceLocation | None]:
    """Return the message of the first diagnostic in `error`, and its location in the user's code."""
    diagnostics = error.error_diagnostics
    if not diagnostics:
        return str(error), None
    locations = re.findall(r'"((?:[^"\\]|\\.)+)":(\d+):\d+', str(diagnostics[0].location))
    # MLIR writes each byte outside ASCII as \XX.
    frames = [
        (unquote(re.sub(r"\\([0-9A-F]{2})", r"%\1", path.replace("%", "%25"))), int(line_number))
        for path, line_number in locations
    ]
    return diagnostics[0].message[:_MAX_MESSAGE_LENGTH], find_user_frame(frames)
