"""The optional entry of a shape that says what lengths it is timed on. It is neither a key nor an axis."""

import re

from ..errors import UserError

LENGTHS = "lengths"  # its name
MIXED = "mixed"  # its value for tilefit's own short, typical and long contexts. Others are like "2000+16000".
MOST_LENGTHS, LONGEST = 3, 1 << 20


def checked_lengths(text: str, place: str, separator: str = "+") -> str:
    """The entry for what a user wrote, in its one spelling."""
    if text == MIXED:
        return text
    parts, example = [part.strip() for part in re.split("[,+]", text)], separator.join(["2000", "16000", "100000"])
    for part in parts:
        if not (part.isdecimal() and len(part) < 20 and 0 < int(part) <= LONGEST):
            raise UserError(f"{place}: {part!r} is no length. Give whole numbers from 1 to {LONGEST}, as in {example}.")
    if len(parts) > MOST_LENGTHS:
        raise UserError(
            f"{place}: those are {len(parts)} lengths, and {MOST_LENGTHS} are timed at most. "
            f"Give a short, a typical and a long one, as in {example}."
        )
    return "+".join(map(str, sorted(map(int, parts))))


def typical_lengths(entry: str) -> list[int]:
    """Ascending, and none for MIXED."""
    return [] if entry == MIXED else list(map(int, entry.split("+")))
