"""Shape inference for kernel calls whose inputs have symbolic sizes.

A registry stores only concrete shapes. Each output size is therefore fitted, as an affine function of one symbolic
input size, to the built signatures that the compiled graph could be called with. Dynamo guards exclude the signatures
that do not fit, so that they compile another graph.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from pallas_aot.payloads.artifacts import ProgramKind
from pallas_aot.payloads.signatures import Signature
from pallas_aot.runtime.dispatch.binding import Size, get_signature_sizes, get_size_hint
from pallas_aot.runtime.dispatch.executable import ExecutableResolver, Runnable, get_output_specs


class AffineExpr(NamedTuple):
    """An output size as a function of one input size: `(sizes[size_index] * scale + offset) // divisor`."""

    size_index: int
    scale: int
    offset: int
    divisor: int = 1

    def evaluate(self, sizes: Sequence[Size]) -> Size:
        """Return the output size for the flattened input sizes `sizes`."""
        if not self.scale:
            return self.offset
        return (sizes[self.size_index] * self.scale + self.offset) // self.divisor


class ShapeFunction(NamedTuple):
    """A mapping from a program's flattened input sizes to its output shapes, which a compiled graph relies on.

    Attributes:
        program_kind: The program whose outputs are described.
        static_sizes: The index and the value of each input size that is not symbolic.
        output_structure: A description of the outputs' nesting, dtypes and ranks, and of the gradient's indices.
        output_exprs: An expression for each dimension of each output.
        excluded_sizes: The built input sizes that do not fit, and that guards exclude from the graph.
    """

    program_kind: ProgramKind
    static_sizes: tuple[tuple[int, int], ...]
    output_structure: str
    output_exprs: tuple[tuple[AffineExpr, ...], ...]
    excluded_sizes: frozenset[tuple[int, ...]] = frozenset()

    def compute_shapes(self, sizes: Sequence[Size]) -> list[list[Size]]:
        """Return the shape of each output for the flattened input sizes `sizes`."""
        return [[expr.evaluate(sizes) for expr in shape] for shape in self.output_exprs]

    def is_violated_by(self, sizes: list[int], executable: Runnable) -> bool:
        """Return whether the graph accepts the input `sizes`, but mispredicts the outputs of `executable`.

        For the "forward" program, the caller must have called `ensure_built`.
        """
        if not self.accepts_sizes(sizes):
            return False
        if _describe_output_structure(executable, self.program_kind) != self.output_structure:
            return True
        actual_shapes = [list(spec.shape) for spec in get_output_specs(executable, self.program_kind)]
        return self.compute_shapes(sizes) != actual_shapes

    def accepts_sizes(self, sizes: list[int]) -> bool:
        """Return whether the compiled graph can be called with the flattened input sizes `sizes`."""
        return tuple(sizes) not in self.excluded_sizes and all(
            sizes[index] == size for index, size in self.static_sizes
        )


def infer_shape_function(
    resolver: ExecutableResolver, signature: Signature, kind: ProgramKind, sizes: Sequence[Size]
) -> ShapeFunction:
    """Fit a shape function to the built size variants of `signature`, and guard against those that do not fit."""
    symbolic_indices = [index for index, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
    static_sizes = tuple((index, size) for index, size in enumerate(sizes) if index not in symbolic_indices)
    size_hints = [get_size_hint(size) for size in sizes]
    axes = [axis for spec in signature.get_tensor_specs().values() for axis in range(len(spec.shape))]
    executable = resolver.get_executable(signature)
    reachable_executables = _find_reachable_executables(resolver, signature, static_sizes)
    if kind == "forward":  # The outputs of the forward program include the saved tensors.
        for candidate in executable, *reachable_executables.values():
            candidate.ensure_built(kind)
    output_structure = _describe_output_structure(executable, kind)
    output_specs_by_sizes = {
        input_sizes: get_output_specs(candidate, kind)
        for input_sizes, candidate in reachable_executables.items()
        if _describe_output_structure(candidate, kind) == output_structure
    }

    def fit_output_size(output_index: int, axis: int, size: int) -> AffineExpr:
        points = {input_sizes: specs[output_index].shape[axis] for input_sizes, specs in output_specs_by_sizes.items()}
        identity_exprs = [AffineExpr(index, 1, 0) for index in symbolic_indices if size_hints[index] == size]
        is_static_size = size in dict(static_sizes).values()
        # With few built signatures, several expressions fit the output size and `max` picks the first, so list the
        # likeliest first: an equal input size on the same axis, then a constant that is also a static input size.
        exprs = [expr for expr in identity_exprs if axes[expr.size_index] == axis or not is_static_size]
        exprs += [AffineExpr(0, 0, size), *identity_exprs]
        for index in symbolic_indices:
            if interpolated_expr := _interpolate_size(index, size_hints[index], size, points):
                exprs.append(interpolated_expr)

        def count_matching_points(expr: AffineExpr) -> int:
            return sum(expr.evaluate(input_sizes) == output_size for input_sizes, output_size in points.items())

        return max(exprs, key=count_matching_points)

    output_exprs = tuple(
        tuple(fit_output_size(output_index, axis, size) for axis, size in enumerate(spec.shape))
        for output_index, spec in enumerate(get_output_specs(executable, kind))
    )
    shape_function = ShapeFunction(kind, static_sizes, output_structure, output_exprs)
    excluded_sizes = [
        input_sizes
        for input_sizes, candidate in reachable_executables.items()
        if shape_function.is_violated_by(list(input_sizes), candidate)
    ]
    for input_sizes in excluded_sizes:
        inequalities = [sizes[index] != input_sizes[index] for index in symbolic_indices]
        bool(functools.reduce(operator.or_, inequalities))  # Converting a SymBool to bool installs a guard.
    return shape_function._replace(excluded_sizes=frozenset(excluded_sizes))


def _find_reachable_executables(
    resolver: ExecutableResolver, signature: Signature, static_sizes: Sequence[tuple[int, int]]
) -> dict[tuple[int, ...], Runnable]:
    """Return the built size variants of `signature` that have `static_sizes`, by their flattened input sizes."""
    executables = {}
    for size_variant in resolver.get_size_variants(signature):
        input_sizes = tuple(get_signature_sizes(size_variant))
        if all(input_sizes[index] == size for index, size in static_sizes):
            executables[input_sizes] = resolver.get_executable(size_variant)
    return executables


def _interpolate_size(
    size_index: int, input_size: int, output_size: int, points: Mapping[tuple[int, ...], int]
) -> AffineExpr | None:
    """Return the line through `(input_size, output_size)` and the first of `points` that differs at `size_index`."""
    for other_input_sizes, other_output_size in points.items():
        if other_input_sizes[size_index] != input_size:
            slope = Fraction(other_output_size - output_size, other_input_sizes[size_index] - input_size)
            offset = output_size * slope.denominator - input_size * slope.numerator
            return AffineExpr(size_index, slope.numerator, offset, slope.denominator)
    return None


def _describe_output_structure(executable: Runnable, kind: ProgramKind) -> str:
    """Return a comparable description of all that a compiled graph assumes about the outputs, except their sizes."""
    dtypes_and_ranks = [(spec.dtype, len(spec.shape)) for spec in get_output_specs(executable, kind)]
    gradient_indices = None
    if kind == "forward" and (gradient := executable.gradient):
        gradient_indices = gradient.inputs, gradient.outputs, gradient.residuals
    return repr([executable.result, dtypes_and_ranks, gradient_indices])
