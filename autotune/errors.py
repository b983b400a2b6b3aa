"""The error that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input or an unfit machine. The message names the cause and the fix; the command exits with status 2."""


def choices(wrong: object, known: Iterable[str]) -> str:
    """The fix for a name that is not among `known`."""
    names = sorted(known)
    close = difflib.get_close_matches(str(wrong).lower(), names, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Choose from: {', '.join(names) or '(none)'}."
