"""The decompiler from the operations of an index map to a Python expression, such as `(i, j) -> (i // 2, 0)`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pallas_aot.compiler.mosaic.analysis.context import CallContext
from pallas_aot.compiler.mosaic.analysis.scalars import IDENTITY_OPS, Scalar, evaluate_operation
from pallas_aot.compiler.mosaic.ir.nodes import Block, Operation, Value

_GRID_INDEX_NAMES = "ijklmn"
_MAX_EXPRESSION_LENGTH = 300  # Shared subexpressions can make the text exponentially long.
_COMPARISON_SYMBOLS = ("==", "!=", "<", "<=", ">", ">=")  # The signed predicates of `arith.cmpi`, by enum value.
_INFIX_SYMBOLS = {
    "arith.addi": "+",
    "arith.subi": "-",
    "arith.muli": "*",
    "arith.andi": "&",
    "arith.ori": "|",
    "arith.xori": "^",
    "arith.shli": "<<",
    "arith.shrsi": ">>",
}
_BOOLEAN_SYMBOLS = {"arith.andi": "and", "arith.ori": "or", "arith.xori": "!="}
# `div` and `rem` round toward zero, as those of `jax.lax` do.
_FUNCTION_NAMES = {"arith.maxsi": "max", "arith.minsi": "min", "arith.divsi": "div", "arith.remsi": "rem"}
# Python's operators, from the lowest precedence to the highest.
_PRECEDENCE_LEVELS = ("if", "or", "and", "== != < <= > >=", "|", "^", "&", "<< >>", "+ -", "* // %")
_PRECEDENCES = {symbol: level for level, symbols in enumerate(_PRECEDENCE_LEVELS) for symbol in symbols.split()}
_ATOM_PRECEDENCE = len(_PRECEDENCE_LEVELS)
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1, "and": 1, "or": 0}


@dataclass(frozen=True, eq=False)
class _Expression:
    """A node of an expression. `operator` is a symbol or a function name, and is empty for a name or a constant."""

    operator: str
    operands: tuple["_Expression", ...]
    text: str
    constant: int | None = None

    def format_operand(self, minimum_precedence: int) -> str:
        """Return the text, in parentheses if the operator's precedence is below `minimum_precedence`."""
        precedence = _PRECEDENCES.get(self.operator, _ATOM_PRECEDENCE)
        return self.text if precedence >= minimum_precedence else f"({self.text})"


def format_index_map(context: CallContext, argument: Value) -> str:
    """Return the index map of the kernel's `argument`. Grid indices are i, j, k and so on."""
    kernel = context.kernel
    window = kernel.windows[argument]
    grid_rank = len(kernel.grid)
    names = (
        _GRID_INDEX_NAMES[:grid_rank] if grid_rank <= len(_GRID_INDEX_NAMES) else map("i{}".format, range(grid_rank))
    )
    grid_names = list(names)
    results = ["0"] * len(argument.type.shape)
    if window.index_map:
        operand_names = [label.replace(" ", "") for label in context.labels.values()]
        expressions = dict(zip(window.index_map.arguments, map(_make_name, [*grid_names, *operand_names])))
        results = [result.text for result in _decompile_block(window.index_map, expressions)]
    return f"({', '.join(grid_names)}) -> ({', '.join(results)}){' in elements' if window.padding else ''}"


def _decompile_block(block: Block, expressions: dict[Value, _Expression]) -> list[_Expression]:
    """Add the results of the operations of `block` to `expressions`, and return the expressions that it yields."""
    for operation in block.operations:
        operands = [expressions[operand] for operand in operation.operands]
        if operation.name == "scf.if":
            pairs = zip(*(_decompile_block(region, expressions) for region in operation.regions))
            results = [_make_select(operands[0], *pair) for pair in pairs]
        elif len(operation.results) == 1 and not operation.regions:
            results = [_decompile_operation(operation, operands)]
        else:
            results = [_make_name(f"{operation.name}(...)")] * len(operation.results)
        for result, expression in zip(operation.results, results):
            expressions[result] = expression if len(expression.text) <= _MAX_EXPRESSION_LENGTH else _make_name("...")
    return [expressions[value] for value in block.yielded]


def _decompile_operation(operation: Operation, operands: Sequence[_Expression]) -> _Expression:
    name = operation.name
    constants = [Scalar.from_integer(operand.constant) for operand in operands if operand.constant is not None]
    if len(constants) == len(operands) and (folded := evaluate_operation(operation, constants)).is_known:
        return _Expression("", (), str(folded.values), int(folded.values))
    if name == "arith.constant":
        return _make_name(str(operation.attributes["value"]))
    if name in (*IDENTITY_OPS, "arith.extsi"):
        return operands[0]
    if name == "memref.load":
        return _make_name(f"{operands[0].text}[{', '.join(index.text for index in operands[1:])}]")
    if name == "arith.select":
        return _make_select(*operands)
    if name == "arith.cmpi" and (predicate := operation.get_attribute("predicate", int)) < len(_COMPARISON_SYMBOLS):
        return _make_infix(_COMPARISON_SYMBOLS[predicate], *operands)
    if symbol := (_BOOLEAN_SYMBOLS if operation.type.element.kind == "bool" else _INFIX_SYMBOLS).get(name):
        return _make_infix(symbol, *operands)
    function = _FUNCTION_NAMES.get(name, name.rpartition(".")[2])
    return _Expression(function, tuple(operands), f"{function}({', '.join(operand.text for operand in operands)})")


def _make_name(text: str) -> _Expression:
    return _Expression("", (), text)


def _make_infix(symbol: str, left: _Expression, right: _Expression) -> _Expression:
    if symbol in _RIGHT_IDENTITIES and right.constant == _RIGHT_IDENTITIES[symbol]:
        return left
    if symbol in ("+", "*", "and", "or") and left.constant == _RIGHT_IDENTITIES[symbol]:
        return right
    if symbol == "!=" and right.constant == 0 and left.operator in (*_COMPARISON_SYMBOLS, "and", "or"):
        return left
    precedence = _PRECEDENCES[symbol]
    # Python chains comparisons, so one that is the left operand of another needs parentheses too.
    left_text = left.format_operand(precedence + (symbol in _COMPARISON_SYMBOLS))
    return _Expression(symbol, (left, right), f"{left_text} {symbol} {right.format_operand(precedence + 1)}")


def _make_select(condition: _Expression, if_true: _Expression, if_false: _Expression) -> _Expression:
    """Return a conditional expression, or the `//` or `%` that JAX lowered to it."""
    if condition.constant is not None:
        return if_true if condition.constant else if_false
    if if_false.operator in ("div", "rem") and _is_rounding_correction(condition, if_true, if_false):
        return _make_infix("//" if if_false.operator == "div" else "%", *if_false.operands)
    true_text, condition_text = (operand.format_operand(_PRECEDENCES["or"]) for operand in (if_true, condition))
    return _Expression("if", (condition, if_true, if_false), f"{true_text} if {condition_text} else {if_false.text}")


def _is_rounding_correction(condition: _Expression, corrected: _Expression, truncated: _Expression) -> bool:
    """Return whether `corrected if condition else truncated` rounds a `div` or `rem` toward negative infinity.

    JAX corrects the result if the operands' signs differ and the remainder is not zero.
    """
    dividend, divisor = truncated.operands
    if truncated.operator == "div":
        expected_text = f"{truncated.text} - 1"
    else:
        expected_text = _make_infix("+", truncated, divisor).text
    return (
        corrected.text == expected_text
        and condition.operator == "and"
        and condition.operands[1].text == f"rem({dividend.text}, {divisor.text}) != 0"
    )
