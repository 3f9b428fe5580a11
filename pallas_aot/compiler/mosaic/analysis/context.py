"""The state that the parts of one call's analysis share."""

import collections
import json
from collections.abc import Iterable

from pallas_aot.compiler.inspect.messages import AnalysisRequest, Construct, DataDependency, list_buffer_labels
from pallas_aot.compiler.mosaic.analysis.budget import Budget
from pallas_aot.compiler.mosaic.analysis.dataflow import DataflowGraph
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel, Value

_HBM_COLORS = (-1, 0)  # The colors of an array whose memory space is unconstrained, or is HBM.


class CallContext:
    """A decoded kernel with the stored record of its call, and the data dependencies that have been found.

    Attributes:
        kernel: The decoded payload.
        buffers: The stored record of each memref argument.
        labels: The label of each memref argument, such as "operand 2".
        graph: The kernel's use-def graph.
        budget: The limits of the analysis.
        pinned_arguments: The arguments whose arrays are constrained to a memory space other than HBM.
    """

    def __init__(self, kernel: MosaicKernel, request: AnalysisRequest) -> None:
        self.kernel = kernel
        self.buffers = dict(zip(kernel.memref_arguments, request.call.buffers))
        self.labels = dict(zip(kernel.memref_arguments, list_buffer_labels(request.call)))
        self.graph = DataflowGraph(kernel, self.labels)
        self.budget = Budget()
        pinned_labels = _find_pinned_labels(request.config)
        self.pinned_arguments = {argument for argument, label in self.labels.items() if label in pinned_labels}
        self._sources: dict[Construct, set[str]] = collections.defaultdict(set)

    def add_dependency(self, construct: Construct, sources: Iterable[str]) -> None:
        """Record that the counts of a `construct` depend on the data in `sources`."""
        self._sources[construct].update(sources)

    def list_dependencies(self) -> tuple[DataDependency, ...]:
        """Return the recorded dependencies, with one entry for each kind of construct."""
        return tuple(DataDependency(construct, tuple(sorted(sources))) for construct, sources in self._sources.items())

    def is_in_hbm(self, view: Value) -> bool:
        """Return whether the memref `view` refers to HBM. An operand in `pl.ANY` is assumed to, unless it is pinned."""
        return view.type.memory_space in ("any", "hbm") and self.graph.find_base(view) not in self.pinned_arguments


def _find_pinned_labels(backend_config: str) -> set[str]:
    """Return the label of each operand and output that `backend_config` constrains to a space other than HBM."""
    options = json.loads(backend_config)["custom_call_config"]
    colors = {f"output {index}": color for index, color in enumerate(options.get("output_memory_colors", ()))}
    for entry in options.get("output_memory_space_colors", ()):
        colors[f"output {entry.get('shape_index', [0])[0]}"] = entry["color"]
    for entry in options.get("input_memory_space_colors", ()):
        colors[f"operand {entry['operand_index']}"] = entry["color"]
    return {label for label, color in colors.items() if color not in _HBM_COLORS}
