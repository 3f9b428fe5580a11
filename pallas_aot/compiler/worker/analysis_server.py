"""The main program of the process that analyzes payloads for `inspect`. It needs jaxlib, but not JAX."""

from pallas_aot.compiler.inspect.messages import AnalysisFailure, AnalysisRequest, CallAnalysis
from pallas_aot.compiler.mosaic.analysis.call_analysis import analyze_call
from pallas_aot.compiler.mosaic.errors import UnsupportedError
from pallas_aot.compiler.mosaic.ir.decoder import decode_kernel
from pallas_aot.ipc.channel import Channel


def main() -> None:
    """Reply to each request with the analysis of its payload, until the parent closes the channel."""
    channel = Channel[CallAnalysis | AnalysisFailure, AnalysisRequest].connect_to_parent()
    while True:
        request = channel.receive()
        try:
            kernel = decode_kernel(request.config)
        except UnsupportedError as error:
            channel.send(AnalysisFailure(f"{error.reason}. Try --python with the JAX release that built it"))
        else:
            channel.send(analyze_call(kernel, request))
