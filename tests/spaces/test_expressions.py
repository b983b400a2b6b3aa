from types import SimpleNamespace

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from autotune.errors import UserError
from autotune.spaces.expressions import FUNCTIONS, Expression

FORMS = [
    *(f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "//", "%", "<", "<=", "==", "!=", "and", "or")),
    "(-{})", "(not {})", "({} < {} <= {})", "({} if {} else {})", "({} or {} or {})", "min({}, {})", "cdiv({}, {})",
]  # fmt: skip
SOURCES = st.recursive(
    st.sampled_from(["m", "tile", "0", "1", "7"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner, inner),
    max_leaves=12,
)


@settings(deadline=None, max_examples=300)
@given(SOURCES, st.integers(-3, 9), st.integers(1, 9))
def test_the_interpreter_and_the_plan_agree_with_python(source, m, tile):
    expression, values = Expression(source, "here"), {"m": m, "tile": tile}
    try:
        expected = eval(source, FUNCTIONS | values)
        planned = expression.python({"tile": tile})
    except (ZeroDivisionError, UserError):
        reject()
    assert expression(values) == expected
    assert eval(planned, FUNCTIONS | {"call": SimpleNamespace(m=m)}) == expected


@pytest.mark.parametrize(
    ("source", "planned"),
    [
        ("cdiv(m, 2 * tile) + gpu.sms", "cdiv(call.m, 16) + gpu.sms"),
        ("m if tile > 4 else n", "call.m"),
        ("split == 0 or m <= 64 // split", "True"),
        ("tile == 1 or m <= 64 // tile", "call.m <= 8"),
    ],
)
def test_a_plan_holds_only_what_the_knobs_leave_open(source, planned):
    assert Expression(source, "here").python({"tile": 8, "split": 0}) == planned


def test_derived_values_keep_their_brackets():
    expression = Expression("2 * rows", "here", {"rows": Expression("m + 1", "here")})
    assert (expression({"m": 4}), expression.names, expression.python({})) == (10, {"m"}, "2 * (call.m + 1)")


@pytest.mark.parametrize(
    "source",
    ["abs(m)", "m.real", "gpu.sms.real", "[m][0]", "2 ** m", "1 << m", "m / 2", "1.5", "'a'", "lambda: 1", "m; n", ""],
)
def test_anything_but_arithmetic_is_refused(source):
    with pytest.raises(UserError, match="here: cannot use"):
        Expression(source, "here")


def test_derived_values_cannot_grow_without_bound():
    derived = {"a": Expression("m", "here")}
    with pytest.raises(UserError, match="too large"):
        for _ in range(20):
            derived["a"] = Expression("a * a", "here", derived)


def test_a_division_by_zero_names_its_place():
    with pytest.raises(UserError, match=r"here: 'm // tile' fails: .*zero"):
        Expression("m // tile", "here")({"m": 1, "tile": 0})
