"""Reads the names of a kernel's parameters from its source, and gives each its argument."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping

from ..errors import UserError, choices
from ..spaces.schema import Launch, Source

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.S)  # or a string, which may hold a //
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?(.*)", re.M)
_USE = re.compile(r"(\w+)(?:\s*\(([^()]*)\))?")

Macros = Mapping[str, tuple[str, str]]  # the parameters and the body of each


def triton_parameters(entry: str, source: str) -> list[str] | None:
    lists = re.findall(rf"\ndef {entry}\s*\(([^()]*)\)", re.sub("#.*", "", source))
    return re.findall(r"(?:^|,)\s*(\w+)", lists[0]) if len(lists) == 1 else None


def cuda_parameters(entry: str, files: Iterable[str]) -> list[str] | None:
    """Follows macros. Gives None where an #if might decide."""
    texts, definitions = zip(*map(_code, files), strict=True)
    macros: dict[str, tuple[str, str]] = {}
    for name, names, body in set().union(*definitions):
        macros[name] = names, "#" if name in macros else body
    lists = re.findall(rf"__global__[^{{}};]*?\b{entry}\s*\(([^{{}};]*)\)\s*\{{", "\n".join(texts))
    if len(lists) != 1 or "#" in (declared := _expand(lists[0], macros)):
        return None
    words = (re.findall(r"\w+", one) for one in re.sub(r"<[^<>]*>|\[[^]]*]", " ", declared).split(","))
    return [one[-1] for one in words if one and one != ["void"]]


@functools.lru_cache(256)  # a header comes again with every config
def _code(text: str) -> tuple[str, list[tuple[str, str, str]]]:
    code = _COMMENT.sub(r"\1 ", text.replace("\r", "").replace("\\\n", ""))
    return _DEFINE.sub("#", code), _DEFINE.findall(code)


def _expand(text: str, macros: Macros) -> str:
    def replace(use: re.Match[str]) -> str:
        if use[1] not in macros:
            return use[0]
        names, body = macros[use[1]]
        given = dict(zip(re.findall(r"\w+", names), (use[2] or "").split(","), strict=False))
        body = re.sub(r"\w+", lambda word: given.get(word[0], word[0]), body)
        return _expand(body, {name: macro for name, macro in macros.items() if name != use[1]})

    return _USE.sub(replace, text)


def arguments(launch: Launch, parameters: list[str] | None, names: Collection[str], place: str) -> list[Source]:
    """In the kernel's order. `names` are what a parameter may be called to get its argument unasked."""
    place = f"{place}: {launch.entry}"
    if isinstance(launch.args, list):
        if parameters and len(parameters) == len(launch.args):
            _refuse_swaps(dict(zip(parameters, launch.args, strict=True)), place)
        return launch.args
    if parameters is None:
        raise UserError(
            f"{place}: cannot find its parameters. The template must define it once, with no #if that could change "
            "them. Correct `entry` or the template, or give `args` as a list in the kernel's order."
        )
    if stray := [name for name in launch.args if name not in parameters]:
        raise UserError(f"{place} has no parameter {stray[0]}, which `args` names. {choices(stray[0], parameters)}")
    if unknown := [name for name in parameters if name not in launch.args and name not in names]:
        raise UserError(
            f"{place}: nothing is called {unknown[0]}, as its parameter is. Give it a value with "
            f"`args: {{{unknown[0]}: ...}}`, or rename it. {choices(unknown[0], names)}"
        )
    return [launch.args.get(name, name) for name in parameters]


def _refuse_swaps(given: dict[str, Source], place: str) -> None:
    """A kernel may have names of its own, so only parameters that get each other's are wrong."""
    wrong = {name: source for name, source in given.items() if source != name}
    for _ in given:
        wrong = {name: source for name, source in wrong.items() if name in wrong.values()}
    if wrong:
        raise UserError(
            f"{place}: `args` is out of order: {', '.join(f'{name} gets {source}' for name, source in wrong.items())}. "
            "Correct the order, or pass them by name: `args: {parameter: value}` needs only those whose names differ."
        )
