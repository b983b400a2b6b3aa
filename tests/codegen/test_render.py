"""A user's template cannot hang the command or take its memory."""

import pytest

from autotune.codegen import render
from autotune.errors import UserError
from autotune.spaces.space import load_space
from tests.samples import OP, write_space


def rendered(folder, template):
    return render.render(load_space(OP, [write_space(folder, template)]).variants["tiny"], {"tile": 8})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "no answer within 1 s"),
        ("{{ 'x' * 2 ** 30 }}", "needs over 512 MiB to render"),
        ("{{ 'x' * 2 ** 23 }}", "renders to over 4 MiB"),
        ("{{ tile.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'tiny.cu.j2' %}", "RecursionError"),
    ],
    ids=["time", "memory", "output", "sandbox", "recursion"],
)
def test_it_is_refused_and_the_next_one_renders(tmp_path, monkeypatch, template, message):
    assert rendered(tmp_path / "before", "{{ tile }}") == "8"
    with monkeypatch.context() as patch, pytest.raises(UserError, match=rf"tiny\.cu\.j2.*{message}"):
        patch.setattr(render, "RENDER_LIMIT_S", 1 if "answer" in message else render.RENDER_LIMIT_S)
        rendered(tmp_path / "bad", template)
    assert rendered(tmp_path / "after", "{{ 2 * tile }}") == "16"
