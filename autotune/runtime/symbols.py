"""Turns Python that computes with sizes into straight-line code for other sizes.

A Symbol acts as the number that it has in the traced call, and writes down what is done with it. Where Python needs its
value, as in `if` or `range`, the code gets a guard, and gives None for numbers that would have gone another way.
"""

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Number = Any  # an int, or a Symbol that stands for one
# A `run`, the facts that its trace gives, and what the run needs of the numbers. Call it as bound[0](bound, ...).
# It is no closure, because a server binds at every step, and their cells would keep the garbage collector busy.
Bound = tuple[Any, ...]
Code = Callable[..., Bound | None]

_serials = itertools.count()


class Line(NamedTuple):
    text: str
    target: str = ""  # a line with one is left out unless something uses it
    is_guard: bool = False


class Trace:
    """Writes `bind(numbers)`, which gives a Bound, and `run(bound, parameters)`. What needs a parameter is *late*."""

    def __init__(self) -> None:
        self._numbers: list[str] = []
        self._parameters: list[str] = []
        self._early: list[Line] = []
        self._late: list[Line] = []
        self._known: dict[str, Symbol] = {}
        self._constants: dict[str, Any] = {}
        self.wrapper: Callable[[Any], Any] = lambda run: run
        self.serial = next(_serials)

    def number(self, value: int) -> "Symbol":
        self._numbers.append(f"n{len(self._numbers)}")
        return Symbol(self, self._numbers[-1], value)

    def parameter(self, example: Any = 0) -> "Symbol":
        self._parameters.append(f"p{len(self._parameters)}")
        return Symbol(self, self._parameters[-1], example, is_late=True)

    def derive(self, form: str, operands: Sequence[Any], value: Any = None, *, is_late: bool = False) -> "Symbol":
        """The expression `form`, with an operand in each {}. It is worked out once, however often it is asked for."""
        text = form.format(*map(self._source, operands))
        if text not in self._known:
            self._known[text] = self._assign(text, value, is_late or _is_late(operands))
        return self._known[text]

    def early(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it now, and again for each new set of numbers."""
        value = function(*map(value_of, arguments))
        return self.derive(_call(arguments), [function, *arguments], value) if _symbols(arguments) else value

    def late(self, function: Any, *arguments: Any) -> "Symbol":
        """Calls it in each run that needs the result."""
        return self._assign(_call(arguments).format(*map(self._source, [function, *arguments])), None, True)

    def do(self, function: Any, *arguments: Any) -> None:
        """Calls it in each run."""
        self.write(_call(arguments), function, *arguments)

    def write(self, form: str, *operands: Any) -> None:
        """A statement of the run."""
        self._late.append(Line(form.format(*map(self._source, operands))))

    def guard(self, form: str, *operands: Any) -> None:
        if _is_late(operands):
            raise TypeError("a trace cannot look at an address or a scale, which differ from run to run")
        line = Line(f"if {form.format(*map(self._source, operands))}: return None", is_guard=True)
        if line not in self._early:
            self._early.append(line)

    def compile(self, label: str, *facts: Any) -> Code:
        """Guards come as early as they can, so that code which does not fit says so quickly."""
        given = [Line(self._source(fact)) for fact in facts]
        kept = _needed([*self._early, *self._late, *given], lambda line: not line.target)
        guarding = _needed(self._early, lambda line: line.is_guard)
        early = sorted((line for line in self._early if id(line) in kept), key=lambda line: id(line) not in guarding)
        late = [line.text for line in self._late if id(line) in kept]
        used = set(re.findall(r"\b[nv]\d+", "\n".join(late)))
        held = [name for name in (*self._numbers, *(line.target for line in early)) if name in used]
        lines = [
            f"def bind({', '.join(self._numbers)}):",
            *(f" {line.text}" for line in early),
            f" return {', '.join(['run', *(line.text for line in given), *held])},",
            f"def run({', '.join(['bound', *self._parameters])}):",
            f" {', '.join(['_'] * (1 + len(facts)) + held)}, = bound" if held else " pass",
            *(f" {text}" for text in late),
        ]
        exec(compile("\n".join(lines), f"<{label}>", "exec"), self._constants)
        self._constants["run"] = self.wrapper(self._constants["run"])
        bind: Code = self._constants["bind"]
        return bind

    def _assign(self, text: str, value: Any, is_late: bool) -> "Symbol":
        name = f"v{len(self._early) + len(self._late)}"
        (self._late if is_late else self._early).append(Line(f"{name} = {text}", name))
        return Symbol(self, name, value, is_late)

    def _source(self, operand: Any) -> str:
        """Only numbers are written out. Anything else, a user's text included, is a global of the code."""
        if isinstance(operand, Symbol):  # a cache may have kept that of an earlier trace, for equal numbers
            return operand.name if operand.trace is self else self._source(operand.value)
        if operand is None or type(operand) in (int, bool) or (type(operand) is float and math.isfinite(operand)):
            return f"({operand!r})"
        if type(operand) is tuple:
            return f"({''.join(f'{self._source(part)}, ' for part in operand)})"
        self._constants[f"c{id(operand)}"] = operand
        return f"c{id(operand)}"


def _call(arguments: Sequence[Any]) -> str:
    return f"{{}}({', '.join(['{}'] * len(arguments))})"


def _needed(lines: Sequence[Line], is_wanted: Callable[[Line], bool]) -> set[int]:
    """The ids of the wanted lines, and of those that they depend on."""
    used, found = set[str](), set[int]()
    for line in reversed(lines):
        if is_wanted(line) or line.target in used:
            found.add(id(line))
            used.update(re.findall(r"\bv\d+", line.text))
    return found


def _symbols(operands: Sequence[Any]) -> list["Symbol"]:
    nested = (_symbols(operand) if type(operand) is tuple else [operand] for operand in operands)
    return [one for parts in nested for one in parts if isinstance(one, Symbol)]


def _is_late(operands: Sequence[Any]) -> bool:
    return any(symbol.is_late for symbol in _symbols(operands))


def value_of(number: Number) -> Any:
    """In the traced call, with no guard. It may decide only what is right either way."""
    if type(number) is tuple:
        return tuple(map(value_of, number))
    return number.value if isinstance(number, Symbol) else number


def keep_between(number: Number, low: Any, high: Any) -> None:
    """A guard, for a choice that was made from its value and holds throughout that range."""
    if isinstance(number, Symbol):
        number.trace.guard("not {} <= {} <= {}", low, number, high)


def _apply(form: str, function: Callable[..., Any], *operands: Any) -> Any:
    if not (symbols := _symbols(operands)):
        return function(*operands)
    trace = max((symbol.trace for symbol in symbols), key=lambda trace: trace.serial)
    return trace.derive(form, operands, None if _is_late(operands) else function(*map(value_of, operands)))


def _binary(sign: str, function: Callable[[Any, Any], Any], neutral: int | None = None, flipped: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        if type(other) is int and other == neutral and not isinstance(self.value, float):
            return self
        if other is self and sign in ("==", "!=") and not self.is_late:
            return sign == "=="
        return _apply(f"{{}} {sign} {{}}", function, *((other, self) if flipped else (self, other)))

    return method


def _pinned(function: Callable[..., Any]) -> Any:
    """A method that takes the value, so the code holds for that value alone."""

    def method(self: "Symbol", *others: Any) -> Any:
        self.trace.guard("{} != {}", self, self.value)
        return function(self.value, *others)

    return method


class Symbol:
    def __init__(self, trace: Trace, name: str, value: Any, is_late: bool = False) -> None:
        self.trace, self.name, self.value, self.is_late = trace, name, value, is_late

    __add__ = __radd__ = _binary("+", operator.add, 0)
    __mul__ = __rmul__ = _binary("*", operator.mul, 1)
    __or__ = __ror__ = _binary("|", operator.or_)
    __and__ = __rand__ = _binary("&", operator.and_)
    __xor__ = __rxor__ = _binary("^", operator.xor)
    __lshift__, __rlshift__ = _binary("<<", operator.lshift), _binary("<<", operator.lshift, flipped=True)
    __rshift__, __rrshift__ = _binary(">>", operator.rshift), _binary(">>", operator.rshift, flipped=True)
    __pow__, __rpow__ = _binary("**", operator.pow), _binary("**", operator.pow, flipped=True)
    __sub__, __rsub__ = _binary("-", operator.sub, 0), _binary("-", operator.sub, flipped=True)
    __mod__, __rmod__ = _binary("%", operator.mod), _binary("%", operator.mod, flipped=True)
    __floordiv__, __rfloordiv__ = _binary("//", operator.floordiv, 1), _binary("//", operator.floordiv, flipped=True)
    __truediv__, __rtruediv__ = _binary("/", operator.truediv), _binary("/", operator.truediv, flipped=True)
    __eq__, __ne__ = _binary("==", operator.eq), _binary("!=", operator.ne)
    __lt__, __le__ = _binary("<", operator.lt), _binary("<=", operator.le)
    __gt__, __ge__ = _binary(">", operator.gt), _binary(">=", operator.ge)
    __index__, __int__, __float__ = _pinned(operator.index), _pinned(int), _pinned(float)
    __round__, __divmod__, __invert__ = _pinned(round), _pinned(divmod), _pinned(operator.invert)
    __hash__, __format__, __str__ = _pinned(hash), _pinned(format), _pinned(str)
    bit_length, bit_count = _pinned(int.bit_length), _pinned(int.bit_count)

    def __neg__(self) -> Number:
        return _apply("-{}", operator.neg, self)

    def __abs__(self) -> Number:
        return _apply("abs({})", abs, self)

    def __getitem__(self, index: int) -> Any:
        return _apply("{}[{}]", operator.getitem, self, index)

    def __bool__(self) -> bool:
        self.trace.guard("not {}" if self.value else "{}", self)
        return bool(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


def least(first: Number, second: Number) -> Number:
    """`min` with no guard, like `most` and `either`. The built-in is right too, but needs a trace for each outcome."""
    return first if first is second else _apply("{0} if {0} < {1} else {1}", min, first, second)


def most(first: Number, second: Number) -> Number:
    return first if first is second else _apply("{0} if {0} > {1} else {1}", max, first, second)


def either(condition: Number, then: Number, otherwise: Number) -> Number:
    if then is otherwise or (type(then) is type(otherwise) is int and then == otherwise):
        return then
    if not isinstance(condition, Symbol):
        return then if condition else otherwise
    return _apply("{1} if {0} else {2}", lambda test, a, b: a if test else b, condition, then, otherwise)


def each_run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, for arguments of which some may be late."""
    return _symbols(arguments)[0].trace.late(function, *arguments) if _is_late(arguments) else function(*arguments)


def cdiv(total: Number, part: Number) -> Number:
    return -(-total // part)


def cuts(size: Number, step: Number) -> list[slice]:
    """Pieces of up to `step`. Only their number gets a guard."""
    count = int(cdiv(size, step))
    return [slice(i and i * step, size if i == count - 1 else (i + 1) * step) for i in range(count)]
