"""A built kernel: one folder of the cache, whose files `emit` copies as they are."""

import json
import re
import string
from dataclasses import dataclass
from pathlib import Path

from ..files import digest, drafting, locked
from .recipe import Compiled, CompileError, Recipe, compiler_version

FACTS = "kernel.json"
SOURCES = {"cuda": "source.cu", "triton": "source.py"}
LAUNCH_FACTS = ("threads", "shared", "chainable")  # fields of Compiled that a plan may have placeholders for


@dataclass(frozen=True)
class Kernel:
    folder: Path
    fingerprint: str  # of the cubins and the plan: all that decides what runs
    compiler: str
    registers: int
    spills: int
    files: tuple[str, ...]  # the names of its own. Anything else in the folder is no part of it.


def read_kernel(folder: Path) -> Kernel | None:
    """None unless the folder is whole."""
    try:
        facts = json.loads((folder / FACTS).read_bytes())
        hashes = dict(facts["files"])
        is_whole = all(digest((folder / name).read_bytes()) == found for name, found in hashes.items())
        return Kernel(folder, **facts | {"files": tuple(hashes)}) if is_whole else None
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None


def build_kernel(recipe: Recipe, folder: Path, twin: Kernel | None = None) -> Kernel | CompileError:
    """A `twin` has the same `cubin_key`, and gives its cubins if its folder is still whole."""
    if twin and read_kernel(twin.folder):
        files = (twin.folder / name for name in twin.files)
        cubins = {file.stem: file.read_bytes() for file in files if file.suffix == ".cubin"}
        return _write(recipe, folder, cubins, {}, twin.registers, twin.spills)
    try:
        entries = _compile(recipe)
    except CompileError as error:
        return error
    return _write(
        recipe,
        folder,
        {name: entry.cubin for name, entry in entries.items()},
        {f"{name}_{key}": getattr(entry, key) for name, entry in entries.items() for key in LAUNCH_FACTS},
        registers=max((entry.registers for entry in entries.values()), default=0),
        spills=sum(entry.spills for entry in entries.values()),
    )


def _write(
    recipe: Recipe, folder: Path, cubins: dict[str, bytes], chosen: dict[str, int], registers: int, spills: int
) -> Kernel:
    """Each file appears at once and the facts last, so a kill or a second builder leaves no half-made kernel."""
    plan = string.Template(recipe.plan).substitute(chosen)
    binaries = dict(sorted((f"{entry}.cubin", cubin) for entry, cubin in cubins.items()))
    files = {"plan.py": plan.encode(), **binaries}
    if recipe.source:
        files[SOURCES[recipe.backend]] = recipe.source.encode()
    fingerprint = digest(re.sub(r"(?m)^#.*\n", "", plan), *binaries.values())
    kernel = Kernel(folder, fingerprint, compiler_version(recipe.backend), registers, spills, tuple(files))
    facts = {key: value for key, value in vars(kernel).items() if key != "folder"}
    files[FACTS] = json.dumps(facts | {"files": {name: digest(data) for name, data in files.items()}}).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), drafting(folder) as draft:
        for name, data in files.items():
            (draft / name).write_bytes(data)
            (draft / name).replace(folder / name)
    return kernel


def _compile(recipe: Recipe) -> dict[str, Compiled]:
    from .nvrtc import compile_cuda  # only a compile process loads the compilers
    from .triton_aot import compile_triton

    if recipe.backend == "vendor":
        return {}
    return {"cuda": compile_cuda, "triton": compile_triton}[recipe.backend](recipe)
