"""Checks that an int64 tensor fits in int32, eagerly or for the inputs of a compiled graph."""

import torch
from torch.fx import Graph

from pallas_aot.payloads.errors import CallError
from pallas_aot.runtime.dispatch.executable import NAMESPACE

INT32 = torch.iinfo(torch.int32)


def check_int32_range(tensor: torch.Tensor, tensor_label: str) -> None:
    """Read `tensor` from the device. If a value overflows int32, raise a CallError that starts with `tensor_label`."""
    values = tensor.cpu()
    overflows = values[(values < INT32.min) | (values > INT32.max)]
    if overflows.numel():
        raise CallError(
            f"{tensor_label} has the value {overflows[0].item()}, which overflows int32. A kernel takes lengths, "
            f"sizes and indices from {INT32.min} to {INT32.max}. Check how the tensor was computed."
        )


@torch.library.custom_op(f"{NAMESPACE}::request_int32_check", mutates_args=())
def request_int32_check(tensor: torch.Tensor, tensor_label: str) -> torch.Tensor:
    """Return a copy of `tensor`. If it is an input of a compiled graph, the backend checks it before each run."""
    return tensor.clone()


request_int32_check.register_fake(lambda tensor, tensor_label: torch.empty_like(tensor))


def find_checked_inputs(graph: Graph) -> dict[int, str]:
    """Return the label of each input that `request_int32_check` takes, by the input's index."""
    inputs = graph.find_nodes(op="placeholder")
    nodes = graph.find_nodes(op="call_function", target=getattr(torch.ops, NAMESPACE).request_int32_check.default)
    return {inputs.index(node.args[0]): node.args[1] for node in nodes if node.args[0] in inputs}
