from dataclasses import dataclass, field

import pytest

from autotune.errors import UserError
from autotune.records import parse, require_format


@dataclass
class Sample:
    size: int
    time: float = 1.0
    knobs: dict[str, list[int]] = field(default_factory=dict)


def test_whole_numbers_may_have_a_point_and_a_section_may_be_empty():
    parsed = parse(Sample, {"size": 7168.0, "knobs": None}, "file:")
    assert parsed == Sample(7168, 1.0, {})
    assert type(parsed.size) is int


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], r"file: expected keys with values, but found \[\]"),
        ({}, "file: the key 'size' is missing"),
        ({"size": 1, "knbos": {}}, "unknown key 'knbos'. Did you mean knobs"),
        ({"size": True}, "file: size: expected a whole number, but found True"),
        ({"size": 1.5}, "expected a whole number, but found 1.5"),
        ({"size": None}, "expected a whole number, but found nothing"),
        ({"size": 1, "time": float("nan")}, "time: expected a number"),
        ({"size": 1, "time": 10**400}, "time: expected a number"),
        ({"size": 1, "knobs": {"tile": [8, "x"]}}, r"knobs.tile\[1\]: expected a whole number, but found 'x'"),
    ],
)
def test_an_error_names_the_place_and_the_value(value, message):
    with pytest.raises(UserError, match=message):
        parse(Sample, value, "file:")


@pytest.mark.parametrize(("found", "message"), [(2, "reads format 1, not 2. Upgrade"), ("1", "expected a whole")])
def test_only_another_format_asks_for_an_upgrade(found, message):
    with pytest.raises(UserError, match=message):
        require_format({"format": found}, 1, "file:")
