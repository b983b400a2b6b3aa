"""A built kernel: one folder of the cache, which `emit` copies as it is."""

import json
import re
import string
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..files import digest, writing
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


def read_kernel(folder: Path) -> Kernel | None:
    """None unless the folder is whole."""
    try:
        kernel = Kernel(folder, **json.loads((folder / FACTS).read_bytes()))
        return kernel if kernel.fingerprint == _fingerprint(folder) else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def build_kernel(recipe: Recipe, folder: Path, twin: Kernel | None = None) -> Kernel | CompileError:
    """A `twin` has the same `cubin_key`, and gives its cubins if its folder is still whole."""
    if twin and read_kernel(twin.folder):
        cubins = {file.stem: file.read_bytes() for file in twin.folder.glob("*.cubin")}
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
    folder.mkdir(parents=True, exist_ok=True)
    with writing(folder), tempfile.TemporaryDirectory(dir=folder.parent) as name:
        draft = Path(name)
        (draft / "plan.py").write_text(string.Template(recipe.plan).substitute(chosen), encoding="utf-8")
        if recipe.source:
            (draft / SOURCES[recipe.backend]).write_text(recipe.source, encoding="utf-8")
        for entry, cubin in cubins.items():
            (draft / f"{entry}.cubin").write_bytes(cubin)
        kernel = Kernel(folder, _fingerprint(draft), compiler_version(recipe.backend), registers, spills)
        files = list(draft.iterdir())
        (draft / FACTS).write_text(json.dumps({key: value for key, value in vars(kernel).items() if key != "folder"}))
        for file in (*files, draft / FACTS):
            file.replace(folder / file.name)
    return kernel


def _compile(recipe: Recipe) -> dict[str, Compiled]:
    from .nvrtc import compile_cuda  # only a compile process loads the compilers
    from .triton_aot import compile_triton

    if recipe.backend == "vendor":
        return {}
    return {"cuda": compile_cuda, "triton": compile_triton}[recipe.backend](recipe)


def _fingerprint(folder: Path) -> str:
    plan = re.sub(r"(?m)^#.*\n", "", (folder / "plan.py").read_text(encoding="utf-8"))
    return digest(plan, *(cubin.read_bytes() for cubin in sorted(folder.glob("*.cubin"))))
