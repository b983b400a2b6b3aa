"""Turns parsed JSON or YAML into dataclasses, with errors that name the place."""

import dataclasses
import functools
import reprlib
import sys
import types
import typing
from typing import Any, TypeVar

from .errors import UserError, choices

T = TypeVar("T")

_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}
_field_types = functools.cache(typing.get_type_hints)


def parse(kind: type[T], value: Any, place: str) -> T:
    """Unknown keys are refused, unless the dataclass has a field named `extra` to keep them in."""
    return typing.cast(T, _convert(kind, value, place))


def require_format(value: Any, supported: int, place: str) -> None:
    """Comes before `parse`, because another format's keys would give misleading errors."""
    if (
        isinstance(value, dict)
        and (found := parse(int, value.get("format", supported), f"{place} format")) != supported
    ):
        raise UserError(f"{place} this tilefit reads format {supported}, not {found}. Upgrade tilefit.")


@functools.cache
def _options(kind: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each type of a union, with its parameters."""
    options = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    return [(typing.get_origin(option) or option, typing.get_args(option)) for option in options]


@functools.cache
def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    """But for `extra`."""
    return {field.name: field for field in dataclasses.fields(kind) if field.name != "extra"}


def _convert(kind: Any, value: Any, place: str) -> Any:
    if kind is type(value) and kind in (int, str, bool):  # most of a table
        return value
    for outer, inner in _options(kind):
        if isinstance(value, dict) and dataclasses.is_dataclass(outer):
            return _record(outer, value, place)
        if outer is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return value
        if outer is int and type(value) is float and value.is_integer():
            return int(value)
        if outer is type(value) and outer is not float:
            if outer is list:
                return [_convert(inner[0], item, f"{place}[{i}]") for i, item in enumerate(value)]
            if outer is dict:
                return {_convert(str, key, place): _convert(inner[1], value[key], f"{place}.{key}") for key in value}
            return value
    wanted = (_WORDS.get(outer, "keys with values") for outer, _ in _options(kind) if outer is not types.NoneType)
    found = "nothing" if value is None else reprlib.repr(value)
    raise UserError(f"{place.rstrip(':')}: expected {' or '.join(wanted)}, but found {found}. Correct that value.")


def _record(kind: Any, value: dict[Any, Any], place: str) -> Any:
    fields, keeps_extra = _fields(kind), "extra" in _field_types(kind)
    unknown = {key: item for key, item in value.items() if key not in fields}
    if unknown and not keeps_extra:
        key = next(iter(unknown))
        raise UserError(f"{place.rstrip(':')}: unknown key {key!r}. {choices(key, fields)}")
    arguments = {"extra": unknown} if keeps_extra else {}
    for name, field in fields.items():
        emptied = value.get(name) is None and field.default_factory is not dataclasses.MISSING  # all commented out
        if name in value and not emptied:
            inside = f"{place} {name}" if place.endswith(":") else f"{place}.{name}"
            arguments[name] = _convert(_field_types(kind)[name], value[name], inside)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise UserError(f"{place.rstrip(':')}: the key {name!r} is missing. Add it.")
    return kind(**arguments)
