"""Shape expressions: `dtype[dims]` with arithmetic over matrix names. They are never passed to Python's `eval`."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Mapping

from pallas_aot.payloads.dtypes import parse_dtype
from pallas_aot.payloads.formatting import format_suggestion, quote_yaml_string
from pallas_aot.payloads.signatures import StaticValue, TensorSpec, format_static_value

MAX_SHAPE_LENGTH = 400
MAX_DIMENSION = 2**31 - 1

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., int]] = {"min": min, "max": max, "cdiv": lambda a, b: -(-a // b)}


class ShapeExpression:
    """A tensor type that is parsed once and resolved for each matrix combination. Both steps can raise ValueError."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_SHAPE_LENGTH:
            raise ValueError(f"This shape is longer than the limit of {MAX_SHAPE_LENGTH} characters.")
        match = re.fullmatch(r"([\w.]+) ?\[([^#]*)\]", " ".join(text.replace("$", "").split()))
        if not match:
            raise ValueError(
                f"Invalid tensor type {quote_yaml_string(text)}. "
                "Expected a type such as `f32[8, 128]`. Put other values under `static`."
            )
        self.dtype = match[1]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(f"[{match[2]}]", mode="eval").body
        except (SyntaxError, ValueError, MemoryError):
            tree = None
        if not isinstance(tree, ast.List):
            raise ValueError(f"Cannot read the dimensions of {quote_yaml_string(text)}. Separate them with commas.")
        self._dims = tree.elts
        self.names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {self.dtype}

    def resolve(self, values: Mapping[str, StaticValue]) -> TensorSpec:
        """Return the dtype and shape for the matrix combination `values`."""
        shape = tuple(_evaluate_dimension(dim, values) for dim in self._dims)
        for size, dim in zip(shape, self._dims):
            if not 0 <= size <= MAX_DIMENSION:
                violation = "negative" if size < 0 else f"over the limit of {MAX_DIMENSION:,}"
                value = f" (it is {size})" if ast.unparse(dim) != str(size) else ""
                raise ValueError(
                    f"The dimension {ast.unparse(dim)} is {violation}{value}. "
                    "Declare each size that the kernel is called with."
                )
        return TensorSpec(resolve_dtype(values.get(self.dtype, self.dtype)), shape)


def resolve_dtype(value: StaticValue) -> str:
    """Return the canonical name of a dtype that is written as a string or as `{dtype: ...}`."""
    return parse_dtype(str(value.get("dtype") if isinstance(value, dict) else value)).name


def make_unknown_name_error(name: str, values: Mapping[str, StaticValue]) -> ValueError:
    """Return the error for a reference to `name`, which is not an axis of the matrix."""
    hint = format_suggestion(name, values) if values else "Add it under `matrix`."
    return ValueError(f"{quote_yaml_string(name)} is not in the matrix. {hint}")


def _evaluate_dimension(node: ast.expr, values: Mapping[str, StaticValue]) -> int:
    match node:
        case ast.Constant(value) if type(value) is int:
            return value
        case ast.Name(name):
            if name not in values:
                raise make_unknown_name_error(name, values)
            if type(size := values[name]) is not int:
                raise ValueError(f"{name} is {format_static_value(size)}, and a dimension must be an integer.")
            return size
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_dimension(operand, values)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            function = _OPERATORS[type(op)]
            operands = [left, right]
        case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS and len(operands) >= 2:
            function = _FUNCTIONS[name]
            if name == "cdiv" and len(operands) > 2:
                raise ValueError(f"cdiv takes 2 arguments, got {len(operands)}.")
        case _:
            raise ValueError(
                f"Invalid dimension {quote_yaml_string(ast.unparse(node))}. Expected integers, matrix names, "
                "+ - * // %, and min, max or cdiv of two numbers."
            )
    try:
        return function(*[_evaluate_dimension(operand, values) for operand in operands])
    except ZeroDivisionError:
        raise ValueError(f"{ast.unparse(node)} divides by zero.") from None
