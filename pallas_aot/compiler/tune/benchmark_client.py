"""The client of the benchmark server, which is the subprocess that owns the device during `pallas-aot tune`."""

import contextlib
import signal

from pallas_aot.ipc.child_process import ChildExitError, ChildProcess
from pallas_aot.ipc.messages import (
    BaselineRequest,
    BenchmarkRequest,
    BenchmarkSetup,
    DeviceInfo,
    Measurement,
    Rejection,
)
from pallas_aot.payloads.errors import DeviceError, PallasAotError
from pallas_aot.payloads.formatting import escape_control_characters

_MAX_REPORTED_CHARACTERS = 2000
_BenchmarkServerProcess = ChildProcess[
    BenchmarkSetup | BaselineRequest | BenchmarkRequest, DeviceInfo | Measurement | Rejection | PallasAotError
]


class BenchmarkClient(contextlib.AbstractContextManager["BenchmarkClient"]):
    """A connection to the benchmark server, which is restarted if a candidate crashes it."""

    def __init__(self, setup: BenchmarkSetup) -> None:
        self._setup = setup
        self._current_baseline: BaselineRequest | None = None
        self._server = _BenchmarkServerProcess("pallas_aot.runtime.device.benchmark_server", capture_output=True)
        self.device_info = self._open_device()

    def set_baseline(self, baseline: BaselineRequest) -> Measurement | Rejection:
        """Run `baseline` on the device, and make its outputs the expected values for later candidates."""
        self._current_baseline = None
        response = self._send_request(baseline)
        if isinstance(response, Measurement):
            self._current_baseline = baseline
        return response

    def benchmark_candidate(self, baseline: BaselineRequest, request: BenchmarkRequest) -> Measurement | Rejection:
        """Compare a candidate with `baseline` and time it. The baseline is run again if the server has restarted."""
        if self._current_baseline != baseline or not self._server.is_running():
            response = self.set_baseline(baseline)
            if isinstance(response, Rejection):
                raise DeviceError(
                    "The program that candidates are compared with ran before the benchmark process restarted, "
                    f"but is now rejected ({response.reason}). "
                    "Check the device with `pallas-aot doctor --run`."
                )
        return self._send_request(request)

    def _send_request(self, request: BaselineRequest | BenchmarkRequest) -> Measurement | Rejection:
        """Return the response to `request`, or a `Rejection` if the server exits. Restart the server if necessary."""
        if not self._server.is_running():
            self._current_baseline = None
            self._server.restart()
            self._open_device()
        try:
            response = self._server.send_request(request)
        except ChildExitError as error:
            return Rejection(self._describe_exit(error))
        assert isinstance(response, Measurement | Rejection)
        return response

    def _open_device(self) -> DeviceInfo:
        """Send the setup to a new server, and return the device that it opened. If that fails, stop the server."""
        try:
            response = self._server.send_request(self._setup)
        except ChildExitError as error:
            raise DeviceError(
                f"`tune` needs torch_xla or torch_tpu, and a device. Opening the device {self._describe_exit(error)}"
            ) from None
        if isinstance(response, PallasAotError):
            self._server.close()
            raise response
        assert isinstance(response, DeviceInfo)
        return response

    def _describe_exit(self, error: ChildExitError) -> str:
        """Return the cause of the server's exit as a verb phrase: a timeout, a signal or its last line of output."""
        if error.status == -signal.SIGALRM:
            return f"took longer than the limit of {self._setup.timeout} s"
        if error.status < 0:
            return f"crashed the process: {signal.strsignal(-error.status)}"
        output_lines = error.output[-_MAX_REPORTED_CHARACTERS:].strip().splitlines()
        if output_lines:
            return f"crashed the process: {escape_control_characters(output_lines[-1])}"
        return f"crashed the process: exit status {error.status}"

    def __exit__(self, *error: object) -> None:
        self._server.close()
