from pathlib import Path

import pytest

from autotune.emit.folder import MANIFEST, write_package
from autotune.errors import UserError
from tests.samples import contents

OLD, NEW = {"__init__.py": b"old", "kernels/a/plan.py": b"a"}, {"__init__.py": b"new", "kernels/b/plan.py": b"b"}


def write(folder, name, text="mine"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


@pytest.mark.parametrize("name", ["kernels", "renamed"])
def test_a_new_package_replaces_all_of_the_old_and_nothing_else(tmp_path, name):
    write_package(tmp_path / "out", "kernels", OLD, "1")
    write(tmp_path / "out", "kernels/__pycache__/table.pyc")
    write(tmp_path / "out", "notes.txt")
    write_package(tmp_path / "out", name, NEW, "2")
    write_package(tmp_path / "clean", name, NEW, "2")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("theirs", ["pyproject.toml", "kernels/__init__.py", ".git/HEAD", MANIFEST])
def test_a_folder_that_emit_did_not_write_is_left_alone(tmp_path, theirs):
    write(tmp_path, theirs)
    with pytest.raises(UserError):
        write_package(tmp_path, "kernels", NEW, "2")
    assert contents(tmp_path) == {theirs: b"mine"}


@pytest.mark.parametrize("theirs", ["pyproject.toml", "kernels/__init__.py", "kernels/extra.py"])
def test_a_users_edit_is_never_lost(tmp_path, theirs):
    write_package(tmp_path, "kernels", OLD, "1")
    write(tmp_path, theirs)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{theirs} is not as `tilefit emit` wrote it"):
        write_package(tmp_path, "kernels", NEW, "2")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", range(4))
def test_an_interrupted_emit_can_be_run_again(tmp_path, monkeypatch, moves):
    def rename(source, target, real=Path.rename):
        if next(calls) == moves:
            raise KeyboardInterrupt
        return real(source, target)

    calls = iter(range(4))
    write_package(tmp_path / "out", "kernels", OLD, "1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        write_package(tmp_path / "out", "kernels", NEW, "2")
    write_package(tmp_path / "out", "kernels", NEW, "2")
    write_package(tmp_path / "clean", "kernels", NEW, "2")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")
