"""Keeps the code that traces have written, and finds that which fits a call's numbers."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .symbols import Bound, Code, Number, Trace

MAX_REMEMBERED, MAX_CODES = 1024, 256

Write = Callable[[Trace, list[Number]], Sequence[Any]]  # traces one call, and gives what is bound besides its run


class Memo(OrderedDict[Any, Any]):
    """Ever new keys take bounded memory, and no call has to free much of it."""

    def remember(self, key: Hashable, value: Any) -> Any:
        if len(self) >= MAX_REMEMBERED:
            self.popitem(last=False)
        self[key] = value
        return value


class Binder:
    """For calls that differ only in their numbers. A number is a constant of the code until it is seen to change."""

    def __init__(self, label: str, first: Sequence[int | None] | None = None) -> None:
        """With no `first` numbers, all are taken to change."""
        self._label, self._codes = label, list[Code]()
        self._steady = dict(enumerate(first or ()))

    def bind(self, write: Write, *numbers: Any) -> Bound:
        """The code that last fitted is tried first. If none does, `write` traces the call."""
        for i, code in enumerate(self._codes):
            if bound := code(*numbers):
                if i:
                    self._codes.insert(0, self._codes.pop(i))
                return bound
        return self._trace(numbers, write)

    def _trace(self, numbers: Sequence[Any], write: Write) -> Bound:
        steady, trace = {i: value for i, value in self._steady.items() if numbers[i] == value}, Trace()
        symbols: list[Number] = [trace.number(value) for value in numbers]
        for i, value in steady.items():
            trace.guard("{} != {}", symbols[i], value)
            symbols[i] = value
        code = trace.compile(self._label, *write(trace, symbols))
        self._codes = [code, *self._codes[: MAX_CODES - 1]] if steady == self._steady else [code]
        self._steady, bound = steady, code(*numbers)
        assert bound, "code fits the numbers that it was traced with"
        return bound
