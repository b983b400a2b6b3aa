"""One object of config.json, read a key at a time. Each error names the key and the fix. No torch here."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

MAX_SIZE = 1 << 20


class Settings:
    """A key that is null counts as absent, except in `given` and as a flag."""

    def __init__(self, values: object, name: str) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(values).__name__}. Pass what config.json holds.")
        self.name, self.given = name, values
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _found(self, key: str) -> str:
        value = reprlib.repr(self.values[key]) if key in self else "null" if key in self.given else "missing"
        return f"{self.name}.{key} is {value}"

    def error(self, key: str, fix: str) -> ValueError:
        """For a value that no model could have."""
        return ValueError(f"{self._found(key)}. {fix}")

    def unsupported(self, key: str, fix: str) -> ValueError:
        """For a model that may be sound, but that we would get wrong."""
        return ValueError(f"{self._found(key)}, which is not supported. {fix}")

    def section(self, key: str) -> "Settings":
        return Settings(self.values.get(key, {}), f"{self.name}.{key}")

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not least <= value <= MAX_SIZE:
            raise self.error(key, f"Give a whole number from {least} to {MAX_SIZE}.")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not above < value < math.inf:
            raise self.error(key, f"Give a number above {above}.")
        return float(value)

    def choice(self, key: str, supported: Sequence[Any], fix: str, default: Any = None) -> Any:
        """With no default, the key must be there."""
        if (value := self.values.get(key, default)) not in supported:
            raise self.unsupported(key, fix)
        return value

    def flag(self, key: str, default: bool) -> bool:
        """A null is false, as in transformers."""
        if (value := self.given.get(key, default)) not in (True, False, None):
            raise self.error(key, "Give true or false.")
        return bool(value)

    def names(self, key: str) -> list[str]:
        names = self.values.get(key, [])
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise self.error(key, "Give a list of names.")
        return list(names)
