"""The `in_place` transform, which writes outputs back into a call's arguments so that their buffers can be donated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import CallError, UsageError
from pallas_aot.payloads.formatting import format_suggestion, pluralize, quote_name
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature

if TYPE_CHECKING:
    from pallas_aot.runtime.dispatch.executable import Executable, FlatFunction
    from pallas_aot.runtime.dispatch.executable_table import ExecutableTable


class InPlaceTransform:
    """A view of an `ExecutableTable` whose executables may donate the tensors that `wrap_function` overwrites."""

    is_sharded = False
    device_count = 1

    def __init__(self, table: ExecutableTable, outputs: Mapping[str, int]) -> None:
        """`outputs` maps the path of each updated tensor to the index of the output that it receives."""
        if not isinstance(outputs, Mapping) or not outputs or any(type(index) is not int for index in outputs.values()):
            raise UsageError(
                f"Invalid `outputs` {outputs!r} for `in_place`. "
                'Expected a non-empty dict from tensor name to output index, as in {"cache": 0}.'
            )
        if len(set(outputs.values())) < len(outputs):
            raise UsageError(f"`outputs` assigns one output to two tensors: {outputs!r}. Use each index only once.")
        self._table = table
        self._output_indices = dict(outputs)
        self._donating_executables: dict[Executable, Executable] = {}
        self.name = table.name
        self.backend = table.backend
        self.build_client = table.build_client
        self.identity = BlobRef.from_content(encode_json([table.identity, self._output_indices])).digest

    def to_local_signature(self, signature: Signature) -> Signature:
        """Return `signature` unchanged, because this view is not sharded."""
        return signature

    def get_size_variants(self, signature: Signature) -> list[Signature]:
        """Return the built signatures that differ from `signature` only in sizes."""
        return self._table.get_size_variants(signature)

    def get_updated_indices(self, signature: Signature) -> tuple[int, ...]:
        """Return the indices of the updated tensors among the tensors of `signature`."""
        return tuple(index for index, path in enumerate(signature.get_tensor_specs()) if path in self._output_indices)

    def get_executable(self, signature: Signature) -> Executable:
        """Return a copy of the table's executable for `signature` that may donate the updated tensors."""
        executable = self._table.get_executable(signature)
        if executable not in self._donating_executables:
            for path in self._output_indices:
                self._check_update(path, signature, executable)
            paths = list(signature.get_tensor_specs())
            donated_indices = [paths.index(path) for path in self._output_indices]
            self._donating_executables[executable] = executable.copy_with_donation(donated_indices)
        return self._donating_executables[executable]

    def _check_update(self, path: str, signature: Signature, executable: Executable) -> None:
        """Raise CallError unless the tensor at `path` exists, and has the shape and dtype of its output."""
        input_specs = signature.get_tensor_specs()
        output_index = self._output_indices[path]
        if path not in input_specs:
            raise CallError(
                f"{quote_name(self.name)} got no tensor {quote_name(str(path))} to update. "
                f"{format_suggestion(str(path), input_specs)}"
            )
        if not 0 <= output_index < len(executable.outputs):
            raise CallError(
                f"`in_place` assigns output {output_index} to {path}, which is out of range: "
                f"{quote_name(self.name)} has {pluralize(len(executable.outputs), 'output')}, numbered from 0."
            )
        if executable.outputs[output_index] != input_specs[path]:
            raise CallError(
                f"{quote_name(self.name)} cannot write output {output_index}: {executable.outputs[output_index]} "
                f"into {path}: {input_specs[path]}. Choose an output that has the same shape and dtype."
            )

    def wrap_function(self, function: FlatFunction, signature: Signature) -> FlatFunction:
        """Return a function that runs `function`, overwrites each updated input, and returns it as that output."""
        overwrite_tensor = self.backend.overwrite_tensor
        paths = list(signature.get_tensor_specs())
        updates = sorted((output_index, paths.index(path)) for path, output_index in self._output_indices.items())

        def call_in_place(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            outputs = list(function(tensors))
            for output_index, input_index in updates:
                outputs[output_index] = overwrite_tensor(tensors[input_index], outputs[output_index])
            return outputs

        return call_in_place
