"""Lazy registration of the operators that a saved `torch.export` program refers to.

Registering an operator for each signature would slow down every load. A load is therefore only recorded, and an
operator is registered when torch looks up its name.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping

import torch

from pallas_aot.payloads.errors import UnknownKernelError
from pallas_aot.payloads.signatures import Signature
from pallas_aot.runtime.dispatch.executable import NAMESPACE, ExecutableResolver, to_operator_identifier
from pallas_aot.runtime.kernel import Kernel, get_kernel_impl, list_transformed_kernels
from pallas_aot.runtime.torch_ops.internals import OpOverloadPacket
from pallas_aot.runtime.torch_ops.operators import restore_operator_group

# Matches an operator name. Capture 1 is the name of its `OperatorGroup`, and capture 2 is the kernel's identifier.
_OPERATOR_NAME_PATTERN = r"((\w+)_[0-9a-f]{20})(?:_forward|_backward)?"


def _iterate_candidates(
    loads: Mapping[tuple[str, str], Mapping[str, Kernel]], identifier: str
) -> Iterator[tuple[ExecutableResolver, Signature]]:
    """Yield each resolver and signature that could have an operator whose name starts with the kernel `identifier`.

    The in-place and sharded forms of a kernel have separate resolvers, and therefore separate operators.
    """
    for kernels in list(loads.values()):
        for name in kernels:
            if to_operator_identifier(name) != identifier:
                continue
            for impl in map(get_kernel_impl, list_transformed_kernels(kernels[name])):
                for signature in impl.table.get_signatures():
                    yield impl.resolver, signature


def resolve_operator(loads: Mapping[tuple[str, str], Mapping[str, Kernel]], name: str) -> OpOverloadPacket:
    """Register and return the operator `name`, which is not yet an attribute of `torch.ops.pallas_aot`.

    `loads` maps `(revision, target)` to the kernels that were loaded for that pair.
    """
    if match := re.fullmatch(_OPERATOR_NAME_PATTERN, name):
        group_name, identifier = match.groups()
        if not restore_operator_group(group_name, _iterate_candidates(loads, identifier)):
            loaded = ", ".join(f"revision {revision[:12]} for {target}" for revision, target in loads)
            message = (
                f"The operator {NAMESPACE}::{name} belongs to no build of {identifier} in this process, which has "
                f"loaded {loaded}. Load the revision and target that the program was saved with, and repeat any call "
                "of `sharded` or `in_place`, before `torch.export.load`."
            )
            # Log the message too: `export.load` in torch 2.8 discards the exception and reports a corrupt file.
            if torch.__version__.startswith("2.8."):
                logging.getLogger("pallas_aot").warning(message)
            raise UnknownKernelError(message)
    namespace = getattr(torch.ops, NAMESPACE)
    return type(namespace).__getattr__(namespace, name)
