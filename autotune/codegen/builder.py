"""Builds kernels on all cores, through the cache."""

import math
import os
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from ..errors import UserError
from ..files import require_writable
from ..paths import cache_folder
from ..process import Child, ChildFailed
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space
from .kernel import Kernel, build_kernel, read_kernel
from .recipe import CompileError, Recipe, recipe_for

COMPILE_LIMIT_S = 120
MAX_PROCESSES = 16
NICENESS = 10
# Compilers read settings under many names. None is part of the cache key, so none may shape a cubin.
KEPT_VARIABLES = {"HOME", "LD_LIBRARY_PATH", "PATH", "TEMP", "TMP", "TMPDIR"}


def _build_in_background(recipe: Recipe, folder: Path, twin: Kernel | None) -> Kernel | CompileError:
    """Compilers fill every core, and the process that feeds the GPU must not wait for one."""
    os.nice(max(0, NICENESS - os.nice(0)))
    for name in os.environ.keys() - KEPT_VARIABLES:
        del os.environ[name]
    return build_kernel(recipe, folder, twin)


class Builder:
    """A future's result is a Kernel, or it raises CompileError. A compiler that crashes or hangs fails one kernel."""

    def __init__(self, builders: int = 1) -> None:
        """That many `builders` share the cores."""
        self._cache = cache_folder() / "kernels"
        require_writable(self._cache, "Set TILEFIT_CACHE to a folder that you can write to.")
        self._threads = ThreadPoolExecutor(min(math.ceil(len(os.sched_getaffinity(0)) / builders), MAX_PROCESSES))
        self._children: dict[int, Child] = {}
        self._built: dict[str, Future[Kernel]] = {}
        self._twins: dict[str, Future[Kernel]] = {}  # the first build of each cubin_key
        self._asked: dict[Hashable, Future[Kernel]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self._children.values()):
            child.stop()
        self._threads.shutdown()
        for child in self._children.values():
            child.stop()

    def build(self, space: Space, candidate: Candidate, shape: Shape, arch: int) -> Future[Kernel]:
        """Asking again, at any shape of the same form, renders nothing."""
        variant = space.variants[candidate.variant]
        order = variant, candidate, describe(space.op.form(shape)), arch
        if order not in self._asked:
            try:
                recipe = recipe_for(space, candidate, shape, arch)
            except UserError as error:
                if variant.lists(candidate.config):
                    raise
                self._asked[order] = Future()
                self._asked[order].set_exception(CompileError(f"{candidate} is outside its search space, and {error}"))
            else:
                self._asked[order] = self.follow(recipe)
        return self._asked[order]

    def compile_error(self, space: Space, candidate: Candidate, shape: Shape, arch: int) -> CompileError | None:
        """Waits for the build. A fault of the machine, such as a full disk, is raised."""
        try:
            self.build(space, candidate, shape, arch).result()
        except CompileError as error:
            return error
        return None

    def follow(self, recipe: Recipe) -> Future[Kernel]:
        key = recipe.key()
        if key not in self._built:
            cubin_key = recipe.cubin_key()
            if kernel := read_kernel(self._cache / key):
                self._built[key] = Future()
                self._built[key].set_result(kernel)
            else:
                self._built[key] = self._threads.submit(
                    self._compile, recipe, self._cache / key, self._twins.get(cubin_key)
                )
            self._twins.setdefault(cubin_key, self._built[key])
        return self._built[key]

    def _compile(self, recipe: Recipe, folder: Path, earlier: Future[Kernel] | None) -> Kernel:
        """Builds start in order, so an `earlier` one is already running or done. Its failure may have been chance."""
        twin = earlier.result() if earlier and not earlier.exception() else None
        if kernel := read_kernel(folder):  # another process built it while it waited here
            return kernel
        child = self._children.setdefault(threading.get_ident(), Child())
        try:
            result = child.call(COMPILE_LIMIT_S, _build_in_background, recipe, folder, twin)
        except ChildFailed as failure:
            raise CompileError(f"the compiler failed: {failure}") from None
        if isinstance(result, CompileError):
            raise result
        return result
