"""Patches torch_xla's Dynamo bridge for graphs that call a kernel. Other graphs are compiled as before."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
import torch_xla
import torch_xla.runtime
from torch.fx import GraphModule
from torch_xla._dynamo import dynamo_bridge

from pallas_aot.runtime.backends.xla.buffers import create_handle_owner, is_buffer_exclusive, is_pending, materialize
from pallas_aot.runtime.torch_ops.donation import find_donated_inputs, mark_donation_candidates
from pallas_aot.runtime.torch_ops.range_checks import check_int32_range, find_checked_inputs

_C = torch_xla._XLAC
GraphInput: TypeAlias = "torch.Tensor | int"
CompiledGraph: TypeAlias = Callable[..., object]


@functools.cache
def patch_dynamo_bridge(namespace: str) -> None:
    """Patch how torch_xla's Dynamo bridge traces and compiles the graphs that call an operator in `namespace`."""
    extract_graph = dynamo_bridge.extract_compiled_graph_helper
    extract_partition = dynamo_bridge.extract_internal
    trace_partition = dynamo_bridge.extract_graph_helper

    def calls_kernel(module: GraphModule) -> bool:
        return any(getattr(node.target, "namespace", None) == namespace for node in module.graph.nodes)

    def extract_marked_graph(module: GraphModule, inputs: Sequence[GraphInput]) -> CompiledGraph:
        if calls_kernel(module):
            _clone_copy_destinations(module)
            mark_donation_candidates(module.graph)
        return extract_graph(module, inputs)

    def extract_guarded_partition(module: GraphModule) -> CompiledGraph:
        compiled_graph = extract_partition(module)
        if donated_indices := find_donated_inputs(module.graph):
            compiled_graph = _copy_shared_inputs_before(compiled_graph, donated_indices)
        if tensor_labels := find_checked_inputs(module.graph):
            compiled_graph = _check_ranges_before(compiled_graph, tensor_labels)
        return compiled_graph

    def trace_with_separate_buffers(module: GraphModule, *other_arguments: object) -> object:
        if not calls_kernel(module):
            return trace_partition(module, *other_arguments)
        torch_xla.sync(reset_scope=False)
        inputs = vars(module)["xla_args"] = _separate_buffers(vars(module)["xla_args"])
        # Compute the input copies before marking any buffer for donation. Otherwise the bridge's own sync would donate
        # a buffer that a pending copy reads.
        torch_xla.sync(reset_scope=False)
        donors = [inputs[index] for index in find_donated_inputs(module.graph)]
        for donor in donors:
            _C._set_buffer_donation(donor, True)
        try:
            return trace_partition(module, *other_arguments)
        finally:
            for donor in donors:
                _C._set_buffer_donation(donor, False)

    dynamo_bridge.extract_compiled_graph_helper = extract_marked_graph
    dynamo_bridge.extract_internal = extract_guarded_partition
    dynamo_bridge.extract_graph_helper = trace_with_separate_buffers


def _clone_copy_destinations(module: GraphModule) -> None:
    """Rewrite each `aten.copy(input, source)` to `aten.copy(clone(input), source)`.

    torch_xla's functional `copy` modifies its destination. The bridge undoes that after its trial run with a `copy_`,
    and then discards all pending operations. If the input is a view, that leaves its base with no data.
    """
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        destination = node.args[0]
        if destination.op == "placeholder":
            with module.graph.inserting_before(node):
                clone = module.graph.call_function(torch.ops.aten.clone.default, (destination,))
            clone.meta["val"] = destination.meta.get("val")
            node.update_arg(0, clone)
    module.recompile()


def _separate_buffers(inputs: Sequence[GraphInput]) -> tuple[GraphInput, ...]:
    """Return the inputs for a trace, with a copy of each tensor that the bridge could confuse with another.

    The bridge identifies an input by the one tensor id that its buffer stores. If two inputs, or an input and a
    constant, share a buffer at the first call, they would be one value in every later call.
    """
    tensors = [value for value in inputs if isinstance(value, torch.Tensor) and value.is_xla]
    is_spmd = torch_xla.runtime.is_spmd()
    # Under SPMD, reading the tensor id that each buffer stores would overwrite that id.
    stored_ids = None if is_spmd else set(_C._get_tensors_xla_device_data_node(tensors)[0])

    def separate_buffer(value: GraphInput) -> GraphInput:
        if not isinstance(value, torch.Tensor) or not value.is_xla:
            return value
        if value.ndim:
            is_identified = stored_ids is None or _C._xla_get_tensor_id(value) in stored_ids
            return value if is_identified else value.detach().clone()
        # Equal scalars share one buffer, except under SPMD if they have no sharding. A copy would have a sharding,
        # and the bridge would trace again at every call to match it.
        if is_spmd and not _C._get_xla_sharding_spec(value):
            return value
        return torch.view_copy(torch.view_copy(value.detach(), [1]), [])

    return tuple(map(separate_buffer, inputs))


def _copy_shared_inputs_before(compiled_graph: CompiledGraph, donated_indices: Sequence[int]) -> CompiledGraph:
    """Wrap `compiled_graph`, so that it donates a copy of each input at `donated_indices` whose buffer is shared."""

    def run_with_exclusive_buffers(*inputs: torch.Tensor) -> object:
        donors = [inputs[index] for index in donated_indices]
        # Sync all tensors. Computing only `donors` would donate old buffers that other tensors still read.
        if is_pending(donors):
            torch_xla.sync(reset_scope=False)
        materialize(donors)
        # A tensor and its `detach()` share a tensor id without raising the buffer's reference count, so count ids too.
        id_counts = Counter(_C._xla_get_tensor_id(value) for value in inputs if isinstance(value, torch.Tensor))
        copies = {
            index: donor.detach().clone()
            for index, donor in zip(donated_indices, donors)
            if id_counts[_C._xla_get_tensor_id(donor)] > 1 or not is_buffer_exclusive(donor)
        }
        if not copies:
            return compiled_graph(*inputs)
        materialize(list(copies.values()))
        # Give each shared buffer a new tensor id. With the input's id, a later update of the input would donate it.
        for index in copies:
            create_handle_owner(inputs[index])
        return compiled_graph(*[copies.get(index, value) for index, value in enumerate(inputs)])

    return run_with_exclusive_buffers


def _check_ranges_before(compiled_graph: CompiledGraph, tensor_labels: Mapping[int, str]) -> CompiledGraph:
    """Wrap `compiled_graph`, so that it raises CallError if an input in `tensor_labels` overflows int32."""

    def run_with_checked_inputs(*inputs: torch.Tensor) -> object:
        # Computing the inputs for the range check adds no work: the Dynamo bridge would compute them next.
        materialize([inputs[index] for index in tensor_labels])
        for index, tensor_label in tensor_labels.items():
            check_int32_range(inputs[index], tensor_label)
        return compiled_graph(*inputs)

    return run_with_checked_inputs
