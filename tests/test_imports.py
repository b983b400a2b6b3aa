"""Which folders of `autotune` may lean on which."""

import ast
from importlib.util import resolve_name

import pytest

from autotune.paths import PACKAGE


def imported_by(folder):
    """The other folders and top-level modules that its code names, in functions too."""
    found = set()
    for path in [*(PACKAGE / folder).rglob("*.py"), *PACKAGE.glob(f"{folder}.py")]:
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                found |= {f"{module}.{alias.name}".split(".")[1] for alias in node.names}
    return found - {folder}


def reached_from(folder):
    reached, waiting = set(), {folder}
    while waiting:
        reached |= waiting
        waiting = {name for one in waiting for name in imported_by(one)} - reached
    return reached


@pytest.mark.parametrize("folder", ["measure", "tables"])
def test_what_the_commands_share_imports_none_of_them(folder):
    reached = reached_from(folder)
    assert {"codegen", "runtime"} <= reached
    assert not reached & {"emit", "check", "search", "bench", "report", "cli"}
