"""Patches torch_tpu's compiler, so that a graph donates the inputs that `Kernel.in_place` overwrites."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch_tpu._internal.compile.compiler import StaticCompiler
from torch_tpu._internal.compile.split_compiler import SplitCompiler
from torch_tpu._internal.compile.torch_tpu_compiled_executable import CompiledArtifact

from pallas_aot.runtime.backends.tpu.buffers import covers_storage, unshare_buffer
from pallas_aot.runtime.torch_ops.donation import find_donated_inputs, mark_donation_candidates
from pallas_aot.runtime.torch_ops.internals import get_storage_id


@functools.cache
def patch_compiler() -> None:
    """Patch torch_tpu's graph and partition compilers to donate the inputs that `Kernel.in_place` overwrites."""
    compile_graph = SplitCompiler.__call__
    compile_partition = StaticCompiler.__call__

    def compile_marked_graph(compiler: SplitCompiler, module: GraphModule, *args: object, **kwargs: object) -> object:
        mark_donation_candidates(module.graph)
        return compile_graph(compiler, module, *args, **kwargs)

    def compile_donating_partition(
        compiler: StaticCompiler, module: GraphModule, example_inputs: Sequence[object], *args: object, **kwargs: object
    ) -> CompiledArtifact:
        tensors = {index: value for index, value in enumerate(example_inputs) if isinstance(value, torch.Tensor)}
        # With bounded dynamic sizes, torch_tpu pads the inputs before the executable gets them.
        candidates = [] if kwargs.get("bounds") else find_donated_inputs(module.graph)
        donated_indices = [index for index in candidates if covers_storage(tensors[index])]
        if not donated_indices:
            return compile_partition(compiler, module, example_inputs, *args, **kwargs)
        # The indices in torch_tpu's `donated_inputs` skip the inputs that are not tensors.
        kwargs["donated_inputs"] = [list(tensors).index(index) for index in donated_indices]
        executable = compile_partition(compiler, module, example_inputs, *args, **kwargs)
        return DonatingExecutable(executable, donated_indices)

    SplitCompiler.__call__ = compile_marked_graph
    StaticCompiler.__call__ = compile_donating_partition


class DonatingExecutable(CompiledArtifact):
    """An executable wrapper that makes each donated buffer exclusive before it runs the partition.

    torch_tpu pickles this object into its compilation cache.
    """

    def __init__(self, executable: CompiledArtifact, donated_indices: Sequence[int]) -> None:
        super().__init__()
        self._executable = executable
        self._donated_indices = donated_indices

    def __call__(self, *args: torch.Tensor) -> object:
        inputs = list(args)
        storage_counts = collections.Counter(
            get_storage_id(value) for value in inputs if isinstance(value, torch.Tensor)
        )
        for index in self._donated_indices:
            tensor = inputs[index]
            if not covers_storage(tensor) or storage_counts[get_storage_id(tensor)] > 1:
                inputs[index] = tensor.detach().clone()
            unshare_buffer(inputs[index])
        return self._executable(*inputs)

    def __reduce__(self) -> tuple[type[DonatingExecutable], tuple[CompiledArtifact, Sequence[int]]]:
        return DonatingExecutable, (self._executable, self._donated_indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)

    # `CompiledArtifact` defines the members below, so `__getattr__` does not forward them.
    @property
    def is_resolved(self) -> bool:
        """Whether the wrapped executable has finished compiling."""
        return self._executable.is_resolved

    @property
    def mlir_texts(self) -> Sequence[str]:
        """The MLIR modules of the wrapped executable, as text."""
        return self._executable.mlir_texts

    @property
    def graph_module_debug_strs(self) -> Sequence[str]:
        """The FX graphs of the wrapped executable, as text."""
        return self._executable.graph_module_debug_strs

    def resolve(self) -> None:
        """Wait until the wrapped executable has finished compiling."""
        self._executable.resolve()

    def fingerprint(self) -> str:
        """Return the fingerprint of the wrapped executable."""
        return self._executable.fingerprint()

    def updates_default_generator_state(self) -> bool:
        """Return whether the wrapped executable advances the default random number generator."""
        return self._executable.updates_default_generator_state()
