"""One object of config.json, read a key at a time. Each error names the key and the fix."""

import math
from collections.abc import Collection, Mapping
from typing import Any


class Settings:
    """A key that is null counts as absent, except in `given`."""

    def __init__(self, values: object, name: str) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"{name} must be a dict, not {type(values).__name__}. Pass what config.json holds.")
        self.name, self.given = name, values
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, fix: str) -> ValueError:
        found = f"is {self.values[key]!r}" if key in self else "is missing"
        return ValueError(f"{self.name}.{key} {found}. {fix}")

    def section(self, key: str) -> "Settings":
        return Settings(self.values.get(key, {}), f"{self.name}.{key}")

    def size(self, key: str, step: int = 1) -> int:
        value = self.values.get(key)
        if type(value) is not int or value < 1 or value % step:
            raise self.error(key, "Give a positive " + (f"multiple of {step}." if step > 1 else "whole number."))
        return value

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not above < value < math.inf:
            raise self.error(key, f"Give a number above {above}.")
        return float(value)

    def choice(self, key: str, allowed: Collection[Any], fix: str, default: Any = None) -> Any:
        """With no default, the key must be there."""
        if (value := self.values.get(key, default)) not in allowed:
            raise self.error(key, fix)
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (True, False), "Give true or false.", default))
