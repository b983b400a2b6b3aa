"""The arithmetic of a search space. Expressions are checked against a whitelist and interpreted, with no eval."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UserError

Values = Mapping[str, Any]
Evaluator = Callable[[Values], Any]

MAX_LENGTH = 500
MAX_NODES = 2000  # once derived values are written out; also bounds how large a number can grow
FUNCTIONS: dict[str, Callable[..., int]] = {"cdiv": lambda total, part: -(-total // part), "min": min, "max": max}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


class Expression:
    _tree: ast.expr

    def __init__(self, source: str | int | bool, place: str, derived: Mapping[str, "Expression"] | None = None) -> None:
        """`place` leads its errors. Names in `derived` are replaced by their own expressions."""
        self.text, self.place = " ".join(str(source).split()), place
        if len(self.text) > MAX_LENGTH:
            raise UserError(f"{place}: the expression is over {MAX_LENGTH} characters long. Use derived values.")
        if self.text.count("(") != self.text.count(")"):
            raise UserError(
                f"{place}: the brackets of {self.text!r} do not match. Inside [ ] or {{ }}, YAML splits an expression "
                "at its commas unless it is in quotes."
            )
        try:
            written = ast.parse(self.text, mode="eval").body
            self._tree = _substitute(written, {name: value._tree for name, value in (derived or {}).items()})
            if sum(1 for _ in ast.walk(self._tree)) > MAX_NODES:
                raise ValueError("it is too large with its derived values written out")
            self._evaluate = _compile(self._tree)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UserError(
                f"{place}: cannot use {self.text!r}: {getattr(error, 'msg', error)}. "
                "Use whole numbers, names, + - * // %, comparisons, and, or, not, if-else, cdiv, min and max."
            ) from None
        self.names = _names(self._tree)
        self._sources: dict[tuple[tuple[str, int], ...], str] = {}  # by the constants that it names

    def __call__(self, values: Values) -> Any:
        try:
            return self._evaluate(values)
        except (ArithmeticError, TypeError) as error:
            raise UserError(f"{self.place}: {self.text!r} fails: {error}. Correct it, or its values.") from None

    def may_hold(self, constants: Values) -> bool:
        """For some values of the names that `constants` leaves open."""
        return self.python(constants) not in ("False", "0")

    def python(self, constants: Values) -> str:
        """Source for a launch plan, with what `constants` decide worked out. Other names are fields of `call`."""
        named = tuple((name, constants[name]) for name in self.names if name in constants)
        try:
            return self._sources.get(named) or self._sources.setdefault(
                named, ast.unparse(_fold(self._tree, constants))
            )
        except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{self.place}: {self.text!r} fails: {error}. Correct it, or its values.") from None


def _name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("gpu"), field):
            return f"gpu.{field}"
    return None


def _operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return node.args
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


@functools.lru_cache(1 << 16)  # folding asks about every subtree, for every config
def _names(node: ast.expr) -> frozenset[str]:
    name = _name(node)
    return frozenset([name]) if name else frozenset().union(*map(_names, _operands(node)))


def _rebuild(node: ast.expr, change: Callable[[ast.expr], ast.expr]) -> ast.expr:
    """A copy of `node` with each operand changed."""
    operands = _operands(node)

    def visit(value: Any) -> Any:
        return list(map(visit, value)) if isinstance(value, list) else change(value) if value in operands else value

    return type(node)(**{field: visit(value) for field, value in ast.iter_fields(node)})


def _substitute(node: ast.expr, trees: Mapping[str, ast.expr]) -> ast.expr:
    name = _name(node)
    return trees.get(name, node) if name else _rebuild(node, lambda operand: _substitute(operand, trees))


def _fold(node: ast.expr, constants: Values) -> ast.expr:
    if _names(node) <= constants.keys():
        return ast.Constant(_compile(node)(constants))
    if isinstance(node, ast.Name):
        return ast.Attribute(ast.Name("call"), node.id)
    if isinstance(node, ast.IfExp) and _names(node.test) <= constants.keys():
        return _fold(node.body if _compile(node.test)(constants) else node.orelse, constants)
    if isinstance(node, ast.BoolOp):
        return _fold_logic(node, constants)
    return node if _name(node) else _rebuild(node, lambda operand: _fold(operand, constants))


def _fold_logic(node: ast.BoolOp, constants: Values) -> ast.expr:
    """Stops at an operand that decides, as evaluation does: what follows it may divide by zero."""
    kept = []
    for operand in node.values:
        folded = _fold(operand, constants)
        decides = isinstance(folded, ast.Constant) and bool(folded.value) == isinstance(node.op, ast.Or)
        if decides or not isinstance(folded, ast.Constant) or operand is node.values[-1]:
            kept.append(folded)
        if decides:
            break
    return ast.BoolOp(node.op, kept) if len(kept) > 1 else kept[0]


def _compile(node: ast.expr) -> Evaluator:
    """The whitelist: what has no case here is refused."""
    if name := _name(node):
        return operator.itemgetter(name)
    parts = [_compile(operand) for operand in _operands(node)]
    match node:
        case ast.Constant(int(constant)):
            return lambda _: constant
        case ast.UnaryOp(op) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], parts)
        case ast.BinOp(_, op, _) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], parts)
        case ast.Call(ast.Name(function), [_, _], []) if function in FUNCTIONS:
            return _apply(FUNCTIONS[function], parts)
        case ast.Compare(_, ops, _) if all(type(op) in _OPERATORS for op in ops):
            return functools.reduce(_both, (_apply(_OPERATORS[type(op)], parts[i : i + 2]) for i, op in enumerate(ops)))
        case ast.BoolOp(op):
            return functools.reduce(_both if isinstance(op, ast.And) else _either, parts)
        case ast.IfExp():
            test, then, otherwise = parts
            return lambda values: then(values) if test(values) else otherwise(values)
    raise ValueError(f"`{ast.unparse(node)}` is not allowed")


def _apply(function: Callable[..., Any], parts: list[Evaluator]) -> Evaluator:
    first, last = parts[0], parts[-1]
    if len(parts) == 1:
        return lambda values: function(first(values))
    return lambda values: function(first(values), last(values))


def _both(left: Evaluator, right: Evaluator) -> Evaluator:
    return lambda values: left(values) and right(values)


def _either(left: Evaluator, right: Evaluator) -> Evaluator:
    return lambda values: left(values) or right(values)
