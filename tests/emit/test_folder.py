import errno
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from autotune.emit.folder import MANIFEST, write_package
from autotune.errors import UserError
from autotune.paths import PACKAGE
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


def test_the_next_run_clears_what_a_killed_one_left(tmp_path):
    script = "import os, sys, pathlib; from autotune.emit.folder import write_package; "
    script += "pathlib.Path.rename = lambda *_: os.kill(os.getpid(), 9); "
    script += "write_package(pathlib.Path(sys.argv[1]), 'kernels', {'__init__.py': b'lost'}, '0')"
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=PACKAGE.parent).returncode == -9
    assert any(tmp_path.glob(".tilefit-draft-*/kernels"))

    write_package(tmp_path, "kernels", NEW, "2")

    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST, "kernels", "pyproject.toml"}


def test_a_full_disk_is_named_and_leaves_the_old_package(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_package(tmp_path, "kernels", OLD, "1")
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError) as failure:
        write_package(tmp_path, "kernels", NEW, "2")
    assert (failure.value.filename, contents(tmp_path)) == (str(tmp_path), before)


@pytest.mark.parametrize("name", ["kernels", "renamed"])
def test_pip_packs_only_the_second_of_two_packages_in_one_folder(tmp_path, name):
    def wheel(into):
        """By the hook that pip calls."""
        build = f"from setuptools import build_meta; build_meta.build_wheel('../{into}')"
        subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "out", check=True, capture_output=True)
        [path] = (tmp_path / into).iterdir()
        return {file for file in zipfile.ZipFile(path).namelist() if ".dist-info" not in file}

    write_package(tmp_path / "out", "kernels", OLD, "1")
    assert wheel("first") == {f"kernels/{path}" for path in OLD}
    write_package(tmp_path / "out", name, NEW, "2")
    assert not any((tmp_path / "out").glob("*/lib"))
    assert wheel("second") == {f"{name}/{path}" for path in NEW}
