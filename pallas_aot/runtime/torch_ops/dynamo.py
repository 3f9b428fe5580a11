"""Insertion of kernel calls into Dynamo's graph.

The decorators import Dynamo, which is slow, so this module is imported only while Dynamo is tracing.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

import torch

from pallas_aot.payloads.artifacts import ResultTree, ReturnValue, unflatten_result
from pallas_aot.runtime.dispatch.binding import Argument, AxisNames, DeviceIdArray, check_mesh, get_mesh_axes
from pallas_aot.runtime.kernel_impl import IMPLS_BY_HANDLE

# A Dynamo graph node cannot return a dict, so `_call_operator` returns flat outputs and stores their structure here.
_last_call = threading.local()


def call_in_graph(handle: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> ReturnValue[torch.Tensor]:
    """Add a call of the kernel with this `handle` to the graph being traced, and return its structured result."""
    outputs = _call_operator(
        handle,
        [_convert_to_graph_argument(value) for value in args],
        {key: _convert_to_graph_argument(value) for key, value in kwargs.items()},
    )
    return unflatten_result(_get_last_result_structure(), outputs)


def _convert_to_graph_argument(value: Argument) -> Argument:
    """Replace a mesh, which a graph cannot contain, with its manifest form. Return other values unchanged."""
    axes = None if isinstance(value, torch.Tensor) else get_mesh_axes(value, _check_mesh)
    return {"mesh": axes} if axes else value


@torch.compiler.assume_constant_result
def _check_mesh(names: AxisNames, devices: DeviceIdArray) -> None:
    """Run `check_mesh` untraced, because Dynamo in torch 2.8 drops the message of an error in traced code."""
    check_mesh(names, devices)


@torch.compiler.allow_in_graph
def _call_operator(handle: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> list[torch.Tensor]:
    """Call the kernel's operator. Dynamo records this as one node, and AOTAutograd traces through it."""
    _last_call.result, outputs = IMPLS_BY_HANDLE[handle].call_through_operator(args, kwargs)
    return outputs


@torch.compiler.assume_constant_result
def _get_last_result_structure() -> ResultTree:
    return _last_call.result
