"""Arithmetic in n from text, such as `4 * n ** (1/3)`. The text is never run as code."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from dare.core.checks import InputError

LONGEST = 200
"""Characters in a formula. The limit also bounds the depth and the size of what it computes."""
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    # A power of floats overflows at once, where 9 ** 9 ** 9 in integers would run for hours.
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": math.sqrt,
    "log": math.log,
    "log2": math.log2,
    "log10": math.log10,
    "exp": math.exp,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": lambda value: round(value),
    "int": int,
    "min": min,
    "max": max,
}


def parse(setting: str, text: str) -> Callable[[int], Any]:
    """The function of n that `text` describes. `^` is a power, as `**` is.

    >>> parse("width", "ceil(4 * n ^ (1/3))")(1001)
    41
    """
    try:
        if len(text) > LONGEST:
            raise SyntaxError
        return _function_of_n(ast.parse(text.strip().replace("^", "**"), mode="eval").body)
    except (SyntaxError, ValueError):
        raise InputError(
            f"{setting} is {text[:LONGEST]!r}; give a number, or a formula of up to {LONGEST} "
            f"characters in n, numbers, + - * / // ** and {', '.join(FUNCTIONS)}"
        ) from None


def _function_of_n(node: ast.expr) -> Callable[[int], Any]:
    match node:
        case ast.Name("n"):
            return lambda n: n
        case ast.Constant(int() | float() as number):
            return lambda n: number
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            function, operands = OPERATORS[type(sign)], [operand]
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            function, operands = OPERATORS[type(sign)], [left, right]
        case ast.Call(ast.Name(name), operands, []) if name in FUNCTIONS:
            function = FUNCTIONS[name]
        case _:
            raise SyntaxError
    parts = [_function_of_n(each) for each in operands]
    return lambda n: function(*(part(n) for part in parts))
