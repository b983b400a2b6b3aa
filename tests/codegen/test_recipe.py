import pytest

from autotune.codegen import recipe
from autotune.codegen.render import template_digest
from autotune.errors import UserError
from autotune.spaces.space import load_space
from tests.samples import HEADER, LAUNCH, OP, TEMPLATE, shape, write_space


def tiny_recipe(folder, arch=90, **changes):
    space = load_space(OP, [write_space(folder, **changes)])
    return recipe.recipe_for(space, space.candidate("tiny", {"tile": 8}), shape(8), arch)


def test_the_cache_key_follows_all_that_a_kernel_is_made_from(tmp_path, monkeypatch):
    changes = [{}, {"arch": 80}, {"template": TEMPLATE + ";"}, {"header": HEADER + ";"}]
    changes.append({"launches": [LAUNCH | {"threads": 64}]})
    keys = [tiny_recipe(tmp_path / str(i), **change).key() for i, change in enumerate(changes)]
    assert tiny_recipe(tmp_path / "moved").key() == keys[0]
    monkeypatch.setattr(recipe, "compiler_identity", lambda _: "a newer one")
    assert len({*keys, tiny_recipe(tmp_path / "moved").key()}) == len(changes) + 1


def test_a_templates_digest_covers_its_includes(tmp_path):
    headers = {"a": HEADER, "b": HEADER, "c": HEADER + ";"}
    spaces = (load_space(OP, [write_space(tmp_path / name, header=header)]) for name, header in headers.items())
    a, b, c = (template_digest(space.variants["tiny"]) for space in spaces)
    assert a == b != c


def test_a_template_sees_knobs_derived_values_dtype_and_arch(tmp_path):
    template = "{{ tile }} {{ twice }} {{ dtype }} {{ arch }}"
    assert tiny_recipe(tmp_path, template=template, derived={"twice": "2 * tile"}).source == "8 16 bf16 90"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "{{ m }}"}, "tiny.cu.j2: .*'m' is undefined"),
        ({"template": "\n{% if %}"}, "tiny.cu.j2:2: "),
        ({"template": "{{ tile.__class__.__name__ }}"}, "unsafe"),
        ({"template": '{% include "gone.j2" %}'}, "there is no template gone.j2"),
        ({"launches": [LAUNCH | {"when": "tile > 8"}]}, "tiny.tile8 must launch something"),
    ],
)
def test_a_fault_in_a_template_or_its_launches_is_the_users_to_fix(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        tiny_recipe(tmp_path, **changes)


def test_a_triton_that_is_too_old_is_refused_with_no_advice_to_upgrade_it_beside_torch(monkeypatch):
    monkeypatch.setattr(recipe.importlib.metadata, "version", lambda _: "3.5.1")
    with pytest.raises(UserError, match=r"needs triton 3\.6 or later.* has 3\.5\.1.* environment of its own"):
        recipe.compiler_version.__wrapped__("triton")
