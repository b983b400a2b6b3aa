"""Everything that a compile depends on, as plain data. Its hash is the cache key."""

import functools
import importlib.metadata
import json
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from packaging.version import Version

from ..errors import UserError
from ..files import digest
from ..paths import PACKAGE
from ..runtime.signature import Shape
from ..spaces.space import Candidate, Space
from .plan import Resolved


class Compiler(NamedTuple):
    name: str
    distribution: str
    oldest: str  # checked here: as a requirement, it would make pip replace a torch that pins an older one


COMPILERS = {"cuda": Compiler("nvrtc", "nvidia-cuda-nvrtc", "13.0"), "triton": Compiler("triton", "triton", "3.6")}


class CompileError(Exception):
    """One candidate did not compile."""


@dataclass(frozen=True)
class Entry:
    """One kernel function. The rest of its fields are for Triton."""

    name: str
    pointers: dict[int, str] = field(default_factory=dict)  # argument position -> dtype
    divisors: dict[int, int] = field(default_factory=dict)  # argument position -> what always divides it
    warps: int = 4
    stages: int = 3
    floats: list[int] = field(default_factory=list)  # argument positions
    registers: int = 0


@dataclass(frozen=True)
class Compiled:
    """What a compiler gives for one entry. The last three fields are what Triton decides about its launch."""

    cubin: bytes
    registers: int
    spills: int  # bytes
    threads: int = 0
    shared: int = 0
    chainable: bool = True


@dataclass(frozen=True)
class Recipe:
    backend: str
    arch: int
    source: str
    headers: dict[str, str]
    entries: list[Entry]
    plan: str = ""  # with a $placeholder for each value that Triton decides
    arch_specific: bool = False

    def key(self) -> str:
        return digest(json.dumps(asdict(self)), compiler_identity(self.backend))

    def cubin_key(self) -> str:
        """The same for CUDA configs that differ only in their launches. A Triton plan needs its compiler's choices."""
        return (replace(self, plan="") if self.backend == "cuda" else self).key()


@functools.cache
def compiler_version(backend: str) -> str:
    """A vendor's kernel is not compiled here, and has none."""
    if backend == "vendor":
        return ""
    name, distribution, oldest = COMPILERS[backend]
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"{name} is not installed. Run `pip install {distribution}`.") from None
    if Version(version).release < Version(oldest).release:
        raise UserError(
            f"tilefit needs {name} {oldest} or later, and this environment has {version}. "
            "Give tilefit an environment of its own: `make install` in its folder builds one."
        )
    return f"{name} {version}"


@functools.cache
def compiler_identity(backend: str) -> str:
    """The version, and the files that hold the compilers' flags and the layout of a kernel's folder."""
    return digest(
        compiler_version(backend),
        *((PACKAGE / "codegen" / name).read_bytes() for name in ("nvrtc.py", "triton_aot.py", "kernel.py")),
    )


def recipe_for(space: Space, candidate: Candidate, shape: Shape, arch: int) -> Recipe:
    """Of `shape`, only the compiled keys count."""
    variant, form = space.variants[candidate.variant], space.op.form(shape)
    resolved = Resolved(variant, candidate, form, arch)
    if variant.backend == "vendor":
        return Recipe("vendor", arch, "", {}, [], resolved.plan())
    dtypes = {name: resolved.dtype(dtype) for name, dtype in variant.signature.tensors.items()}
    dtypes |= {name: resolved.dtype(scratch.dtype) for name, scratch in variant.entry.scratch.items()}
    dtypes |= dict.fromkeys(variant.signature.reports, "int32")
    entries = []
    for launch in resolved.launches:
        arguments = list(enumerate(map(str, resolved.arguments[launch.entry])))
        pointers = {i: dtypes[name] for i, name in arguments if name in dtypes}
        divisors = {i: variant.entry.divisible[name] for i, name in arguments if name in variant.entry.divisible}
        warps, stages = resolved.value(launch.warps), resolved.value(launch.stages)
        floats = [i for i, name in arguments if name in variant.signature.scalars]
        entries.append(Entry(launch.entry, pointers, divisors, warps, stages, floats, resolved.value(launch.registers)))
    plan, specific = resolved.plan(), variant.entry.arch_specific
    return Recipe(variant.backend, arch, resolved.source, resolved.headers, entries, plan, specific)
