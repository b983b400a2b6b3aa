"""Writes operations' functions from their declarations. The tuner runs the same text as a package."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any

from .. import runtime
from ..runtime.arguments import REQUIRED
from ..runtime.declare import Op
from ..runtime.dispatch import Dispatcher
from .render import environment

if TYPE_CHECKING:
    from ..runtime.replay import OpenCard


def functions_source(ops: Iterable[Op], *, is_public: bool) -> str:
    template = environment().get_template("dispatch/function.py.j2")
    values = {"runtime": ".runtime" if is_public else runtime.__name__, "REQUIRED": REQUIRED, "docstring": _docstring}
    return template.render(values, ops=[op.front or op for op in ops], is_public=is_public)


def _docstring(text: str) -> str:
    escaped = "".join(c if c == "\n" else repr(c)[1:-1] for c in inspect.cleandoc(text)).replace('"', '\\"')
    return textwrap.indent(f'"""{escaped}\n"""' if "\n" in escaped else f'"""{escaped}"""', "    ").lstrip()


@functools.cache
def _code(op: Op) -> CodeType:
    return compile(functions_source([op], is_public=False), f"<{op.name}>", "exec")


def function_of(name: str, dispatchers: Mapping[str, Dispatcher], cards: "OpenCard") -> Callable[..., Any]:
    names: dict[str, Any] = {"_DISPATCHERS": dispatchers, "_cards": cards}
    exec(_code(dispatchers[name].op), names)
    function: Callable[..., Any] = names[name]
    return function
