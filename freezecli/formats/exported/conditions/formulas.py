"""Arithmetic and comparisons on named integers, with Python's meaning: read from text, evaluated and printed.

Guards come as Python text and sizes as sympy expressions that print as such. sympy itself is too slow to try a guard
at hundreds of sizes.
"""

import ast
import builtins
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import sympy


class Operation(NamedTuple):
    name: str
    operands: tuple["Formula", ...]


# A string is a variable.
Formula: TypeAlias = Operation | str | bool | int | float
Point: TypeAlias = Mapping[str, int]

MOST_TERMS = 60
ARITHMETIC: dict[str, type[ast.operator]] = {
    **{"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "pow": ast.Pow},
    **{"truediv": ast.Div, "floordiv": ast.FloorDiv, "mod": ast.Mod},
}
COMPARISONS: dict[str, type[ast.cmpop]] = {
    **{"eq": ast.Eq, "ne": ast.NotEq, "lt": ast.Lt, "le": ast.LtE, "gt": ast.Gt, "ge": ast.GtE},
}
CONNECTIVES: dict[str, type[ast.boolop]] = {"and": ast.And, "or": ast.Or}
NAMES = {syntax: name for name, syntax in {**ARITHMETIC, **COMPARISONS, **CONNECTIVES}.items()}
OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
# sympy is quick on these, and means by them what Python does.
PROVABLE = {"add", "sub", "mul", "min", "max"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in ("min", "max", "abs", "round", "float", "int")},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "sqrt", "log2")},
}
SYNONYMS = {
    **{"math.trunc": "int", "math.pow": "pow", "sym_sqrt": "math.sqrt"},
    **{f"sym_{name}": name for name in ("int", "float", "min", "max", "not")},
}
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*ARITHMETIC, *COMPARISONS)},
    **FUNCTIONS,
    "and": lambda left, right: left and right,
    "or": lambda left, right: left or right,
    "not": operator.not_,
    "if": lambda test, if_true, if_false: if_true if test else if_false,
}
ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    **ON_NUMBERS,
    **{"eq": sympy.Eq, "ne": sympy.Ne, "and": sympy.And, "or": sympy.Or, "not": sympy.Not},
    **{"math.floor": sympy.floor, "math.ceil": sympy.ceiling, "math.sqrt": sympy.sqrt},
    "min": functools.partial(sympy.Min, evaluate=False),
    "max": functools.partial(sympy.Max, evaluate=False),
    "mod": functools.partial(sympy.Mod, evaluate=False),
    "math.log2": lambda number: sympy.log(number, 2),
    "float": lambda number: number,
    "int": lambda number: sympy.sign(number) * sympy.floor(abs(number)),
    "round": lambda number: sympy.floor(number + sympy.S.Half),
    "if": lambda test, if_true, if_false: sympy.Piecewise((if_true, test), (if_false, True)),
}


class Inexpressible(Exception):
    """The text holds something other than arithmetic on the known variables."""


def apply(name: str, *operands: Formula) -> Formula:
    """An operation, worked out if it is on constants, and else in the form that reads best."""
    if all(isinstance(each, int | float) for each in operands):
        result: Formula = ON_NUMBERS[name](*operands)
        return result
    first, last = operands[0], operands[-1]
    if name == "not" and isinstance(first, Operation) and first.name in OPPOSITES:
        return Operation(OPPOSITES[first.name], first.operands)
    if name in COMPARISONS and first == last:
        return name in ("eq", "le", "ge")
    if name == "add" and isinstance(first, int):
        return apply("add", last, first)
    if name == "add" and isinstance(last, int) and last < 0:
        return Operation("sub", (first, -last))
    return Operation(name, operands)


def parse(text: str, variable: Callable[[str], Formula | None]) -> Formula:
    """Read Python text without running it. `variable` gives the meaning of a part such as `s0` or `x.size()[1]`."""

    def read(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in NAMES:
                return apply(NAMES[type(op)], read(left), read(right))
            case ast.Compare(left, [_, _, *_] as signs, others):
                links = zip([left, *others], signs, others, strict=False)
                return chain("and", [ast.Compare(low, [sign], [high]) for low, sign, high in links])
            case ast.BoolOp(connective, values):
                return chain(NAMES[type(connective)], values)
            case ast.UnaryOp(ast.Not(), operand):
                return apply("not", read(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return apply("mul", -1, read(operand))
            case ast.IfExp(test, if_true, if_false):
                return apply("if", read(test), read(if_true), read(if_false))
            case ast.Call(function, arguments):
                spelling = ast.unparse(function).removeprefix("torch.").lstrip("_")
                name = SYNONYMS.get(spelling, spelling)
                if name in ("min", "max"):
                    return chain(name, arguments)
                if name in ON_NUMBERS and len(arguments) == (2 if name in ARITHMETIC else 1):
                    return apply(name, *map(read, arguments))
        if (meaning := variable(ast.unparse(node))) is None:
            raise Inexpressible(ast.unparse(node))
        return meaning

    def chain(name: str, nodes: list[ast.expr]) -> Formula:
        return functools.reduce(functools.partial(apply, name), map(read, nodes))

    try:
        return read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ArithmeticError) as error:
        raise Inexpressible(text) from error


def value_at(formula: Formula, point: Point) -> Any:
    if isinstance(formula, Operation):
        return ON_NUMBERS[formula.name](*[value_at(each, point) for each in formula.operands])
    return point[formula] if isinstance(formula, str) else formula


def holds(formula: Formula, point: Point) -> bool:
    try:
        return bool(value_at(formula, point))
    except (ArithmeticError, ValueError):
        return False


def parts(formula: Formula) -> Iterator[Formula]:
    yield formula
    for operand in formula.operands if isinstance(formula, Operation) else ():
        yield from parts(operand)


def variables(formula: Formula) -> list[str]:
    return sorted({part for part in parts(formula) if isinstance(part, str)})


def substituted(formula: Formula, meanings: Mapping[str, Formula]) -> Formula:
    """With some of its variables replaced."""
    if isinstance(formula, str):
        return meanings.get(formula, formula)
    if isinstance(formula, Operation) and meanings.keys() & variables(formula):
        return apply(formula.name, *(substituted(each, meanings) for each in formula.operands))
    return formula


def operations(formula: Formula) -> set[str]:
    return {part.name for part in parts(formula) if isinstance(part, Operation)}


def is_long(expression: sympy.Expr) -> bool:
    """torch's work on a size that is built from such a one grows without bound."""
    return any(count == MOST_TERMS for count, _ in enumerate(sympy.preorder_traversal(expression)))


def as_sympy(formula: Formula, symbols: Mapping[str, sympy.Expr]) -> sympy.Basic:
    if isinstance(formula, Operation):
        return ON_SYMBOLS[formula.name](*(as_sympy(each, symbols) for each in formula.operands))
    return symbols[formula] if isinstance(formula, str) else sympy.sympify(formula)


def is_provable(comparison: Operation, positive: Collection[str]) -> bool:
    """Whether it holds for all integers, given that these variables are positive. False also where that is unknown."""
    inner = {name for side in comparison.operands for name in operations(side)}
    has_floats = any(isinstance(part, float) for part in parts(comparison))
    if comparison.name not in COMPARISONS or inner - PROVABLE or has_floats:
        return False
    symbols = {name: sympy.Dummy(integer=True, positive=name in positive or None) for name in variables(comparison)}
    left, right = (as_sympy(side, symbols).doit() for side in comparison.operands)
    return ON_SYMBOLS[comparison.name](sympy.factor_terms(sympy.expand(left - right)), 0) is sympy.true


def as_text(formula: Formula, names: Mapping[str, str] | None = None) -> str:
    """As Python, with each variable spelt as `names` says."""

    def tree(part: Formula) -> ast.expr:
        if not isinstance(part, Operation):
            return ast.Name((names or {}).get(part, part)) if isinstance(part, str) else ast.Constant(part)
        operands = [tree(each) for each in part.operands]
        if part.name in ARITHMETIC:
            return ast.BinOp(operands[0], ARITHMETIC[part.name](), operands[1])
        if part.name in COMPARISONS:
            return ast.Compare(operands[0], [COMPARISONS[part.name]()], operands[1:])
        if part.name in CONNECTIVES:
            return ast.BoolOp(CONNECTIVES[part.name](), operands)
        if part.name == "not":
            return ast.UnaryOp(ast.Not(), operands[0])
        if part.name == "if":
            return ast.IfExp(operands[0], operands[1], operands[2])
        return ast.Call(ast.Name(part.name), operands, [])

    return ast.unparse(tree(formula))
