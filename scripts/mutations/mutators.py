"""The mutation operators, which list the faults that can be injected into a kernel's source text."""

import ast
import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

DROPPED_WAIT = "dropped wait"

_WAIT_FUNCTIONS = {"wait", "wait_send", "wait_recv", "semaphore_wait"}
_REF_NAME = re.compile(r"at|\w+_ref")  # A subscript of `x.at` or of `x_ref` indexes a Ref.
_SLICE_FUNCTIONS = {"ds", "dslice"}
_OFF_BY_ONE_COMPARISONS: Mapping[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
}
_OPPOSITE_SIGNS: Mapping[type[ast.operator], type[ast.operator]] = {ast.Add: ast.Sub, ast.Sub: ast.Add}


class Replacement(NamedTuple):
    """The new source `text` of `node`."""

    node: ast.expr | ast.stmt
    text: str


class Mutation(NamedTuple):
    """One fault of the kind `kind` at `line_number`, with the `source` of the entire mutated file."""

    kind: str
    line_number: int
    source: str


def _get_called_name(node: ast.AST) -> str | None:
    """Return `wait` for a call such as `wait()` or `copy.wait()`, and None if `node` is not a call."""
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name
    return None


def _add_constant(node: ast.expr, constant: int) -> Replacement:
    operator = ast.Add() if constant > 0 else ast.Sub()
    return Replacement(node, f"({ast.unparse(ast.BinOp(node, operator, ast.Constant(abs(constant))))})")


def _drop_wait(node: ast.AST) -> Iterator[Replacement]:
    if isinstance(node, ast.Expr) and _get_called_name(node.value) in _WAIT_FUNCTIONS:
        yield Replacement(node, "pass")


def _list_indices(node: ast.AST) -> list[ast.expr]:
    """Return the indices in `node`: a program id, a slice's start, a Ref's subscripts or an index map's results."""
    match node:
        case ast.Call() if _get_called_name(node) == "program_id":
            return [node]
        case ast.Call(args=[start, _, *_]) if _get_called_name(node) in _SLICE_FUNCTIONS:
            return [start]
        case ast.Subscript(value=ast.Attribute(attr="at" as name) | ast.Name(id=name)) if _REF_NAME.fullmatch(name):
            subscripts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            return [
                item
                for item in subscripts
                if isinstance(item, ast.Name | ast.BinOp) and "slice" not in ast.unparse(item)
            ]
        case ast.Lambda(body=ast.Tuple(elts=results)):
            return results
        case ast.FunctionDef(body=[*_, ast.Return(value=ast.Tuple(elts=results))]) if "index" in node.name:
            return results
    return []


def _shift_index(node: ast.AST) -> Iterator[Replacement]:
    for index in _list_indices(node):
        if not isinstance(index, ast.Constant | ast.Starred):
            yield _add_constant(index, 1)
            yield _add_constant(index, -1)


def _skip_block(node: ast.AST) -> Iterator[Replacement]:
    """Disable a conditional block, or remove the first or the last iteration of a loop."""
    match _get_called_name(node), node:
        case "when", ast.Call(args=[condition]):
            yield Replacement(condition, "False")
        case "fori_loop" | "loop", ast.Call(args=[lower, upper, *_]):
            yield _add_constant(lower, 1)
            yield _add_constant(upper, -1)
        case None, ast.For(iter=ast.Call(func=ast.Name(id="range"), args=[upper] | [_, upper])):
            yield _add_constant(upper, -1)


def _shrink_grid(node: ast.AST) -> Iterator[Replacement]:
    match node:
        case ast.keyword("grid", ast.Tuple(elts=sizes)) | ast.Assign([ast.Name(id="grid")], ast.Tuple(elts=sizes)):
            yield from (_add_constant(size, -1) for size in sizes if not isinstance(size, ast.Starred))


def _change_mask(node: ast.AST) -> Iterator[Replacement]:
    """Move the boundary of a comparison by one, turn a conjunction into a disjunction, or remove a `where`."""
    match node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _OFF_BY_ONE_COMPARISONS:
            comparison = ast.Compare(left, [_OFF_BY_ONE_COMPARISONS[type(operator)]()], [right])
            yield Replacement(node, f"({ast.unparse(comparison)})")
        case ast.BinOp(left, ast.BitAnd(), right):
            yield Replacement(node, f"({ast.unparse(ast.BinOp(left, ast.BitOr(), right))})")
        case ast.Call(func=ast.Attribute(value=module, attr="logical_and")):
            yield Replacement(node.func, f"{ast.unparse(module)}.logical_or")
        case ast.Call(args=[mask, _, _]) if _get_called_name(node) in ("where", "select"):
            yield Replacement(mask, f"(({ast.unparse(mask)}) | True)")


def _flip_sign(node: ast.AST) -> Iterator[Replacement]:
    match node:
        case ast.BinOp(left, operator, right) if type(operator) in _OPPOSITE_SIGNS:
            yield Replacement(node, f"({ast.unparse(ast.BinOp(left, _OPPOSITE_SIGNS[type(operator)](), right))})")
        case ast.AugAssign(target, operator, value) if type(operator) in _OPPOSITE_SIGNS:
            yield Replacement(node, ast.unparse(ast.AugAssign(target, _OPPOSITE_SIGNS[type(operator)](), value)))
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.Constant):
            yield Replacement(node, f"({ast.unparse(operand)})")


_Mutator = Callable[[ast.AST], Iterator[Replacement]]
# The mutator of each kind of fault, for the lines that run while Pallas traces a kernel body or an index map.
_KERNEL_MUTATORS: Mapping[str, _Mutator] = {
    DROPPED_WAIT: _drop_wait,
    "index off by one": _shift_index,
    "skipped block": _skip_block,
    "wrong mask": _change_mask,
    "wrong sign": _flip_sign,
}
# The mutators for the other lines that a trace runs. Most of those lines validate arguments or compute shapes.
_WRAPPER_MUTATORS: Mapping[str, _Mutator] = {"skipped block": _shrink_grid}
KINDS = tuple(_KERNEL_MUTATORS)


def _walk_without_checks(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants, except for assertions and for `if` statements that only raise an error."""
    match node:
        case ast.Assert() | ast.Raise() | ast.If(body=[ast.Raise()], orelse=[]):
            return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _walk_without_checks(child)


def _apply_replacement(source: str, replacement: Replacement) -> str:
    node = replacement.node
    assert node.end_lineno is not None
    lines = source.encode().splitlines(keepends=True)  # The columns of a node count UTF-8 bytes.
    prefix = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    suffix = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return prefix.decode() + replacement.text + suffix.decode()


def list_mutations(source: str, kernel_lines: Collection[int], wrapper_lines: Collection[int]) -> list[Mutation]:
    """Return the distinct mutations of `source` in the line numbers `kernel_lines` and `wrapper_lines`."""
    mutations = {}
    for node in _walk_without_checks(ast.parse(source)):
        for mutators, line_numbers in (_KERNEL_MUTATORS, kernel_lines), (_WRAPPER_MUTATORS, wrapper_lines):
            for kind, mutator in mutators.items():
                for replacement in mutator(node):
                    if replacement.node.lineno in line_numbers:
                        mutated_source = _apply_replacement(source, replacement)
                        mutations[mutated_source] = Mutation(kind, replacement.node.lineno, mutated_source)
    return list(mutations.values())


def format_diff(source: str, mutated_source: str) -> str:
    """Return the unified diff between the two texts, with no file header."""
    return "\n".join([*difflib.unified_diff(source.splitlines(), mutated_source.splitlines(), n=2, lineterm="")][2:])
