"""Puts a package into the user's folder, and never destroys what `emit` did not write."""

import hashlib
import json
from pathlib import Path

from ..errors import UserError
from ..files import DRAFT, drafting, locked, read_json, require_writable, write_atomically
from .package import PLUGIN, Files, render

MANIFEST = ".tilefit.json"  # the path of each file that emit wrote, with the hashes that it may have


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _manifest(out: Path) -> dict[str, list[str]]:
    if not (out / MANIFEST).exists():
        if out.exists() and any(not path.name.startswith(DRAFT) for path in out.iterdir()):
            raise UserError(f"{out} holds files that `tilefit emit` did not write. Give --out a new or empty folder.")
        return {}
    manifest = read_json(out / MANIFEST)
    if not isinstance(manifest, dict) or not all(isinstance(hashes, list) for hashes in manifest.values()):
        raise UserError(f"{out / MANIFEST} is damaged. Give --out a new or empty folder.")
    return manifest


def _replaced(out: Path, name: str, manifest: dict[str, list[str]]) -> list[Path]:
    """What a new package displaces: the files of its own names, and a package written under another --name."""
    tops = {name, "pyproject.toml", *(path.partition("/")[0] for path in manifest)}
    return [path for path in out.iterdir() if path.name in tops] if out.exists() else []


def check_destination(out: Path, name: str) -> dict[str, list[str]]:
    """Gives the manifest of the package that is there now."""
    require_writable(out, "Give --out a folder that you can write to.")
    manifest = _manifest(out)
    for top in _replaced(out, name, manifest):
        for file in (top, *top.rglob("*")):
            path = file.relative_to(out)
            ours = (
                file.is_dir() or "__pycache__" in path.parts or _hash(file.read_bytes()) in manifest.get(str(path), ())
            )
            if not ours:
                raise UserError(f"{file} is not as `tilefit emit` wrote it. Move it away, or give --out a new folder.")
    return manifest


def write_package(out: Path, name: str, files: Files, version: str) -> None:
    """The new package is complete on disk before the old one moves aside."""
    contents = {f"{name}/{path}": data for path, data in sorted(files.items())}
    contents["pyproject.toml"] = render("pyproject.toml", name=name, version=version, has_layer=PLUGIN in files)
    new = {path: [_hash(data)] for path, data in contents.items()}
    out.mkdir(parents=True, exist_ok=True)
    with locked(out), drafting(out) as draft:
        old = check_destination(out, name)
        if old == new and all((out / path).exists() for path in new):
            return  # another process may be serving from it
        for path, data in contents.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(data)
        either = {path: [*old.get(path, ()), *new.get(path, ())] for path in old | new}  # true after a kill too
        write_atomically(out / MANIFEST, json.dumps(either))
        for top in _replaced(out, name, old):
            top.rename(draft / f"old-{top.name}")
        for top_name in (name, "pyproject.toml"):
            (draft / top_name).rename(out / top_name)
        write_atomically(out / MANIFEST, json.dumps(new, indent=0) + "\n")
