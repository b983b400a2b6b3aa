"""The parent's handle on the GPU process. A kernel that faults or hangs ends that process, and costs one answer."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from ..codegen.builder import Builder
from ..codegen.recipe import Entry, Recipe
from ..codegen.render import referenced_files
from ..errors import UserError
from ..ops import OWN, adopt, operation
from ..ops.definition import OwnFile
from ..paths import TEMPLATES
from ..process import Child, ChildFailed
from ..runtime.signature import Shape, describe
from ..spaces.space import load_space
from .reports import Crowded, Failure, Host, LayerRace, Probe, Race, TooLarge
from .turns import sharing

START_LIMIT_S = 180
TRIAL_LIMIT_S = 20.0
LAYER_LIMITS = 9  # in those limits. Its first call also makes the weights.


def _forward(own: Sequence[OwnFile], module: str, function: str, *arguments: Any) -> Any:
    """Lets the parent name a function without importing its module, and torch with it."""
    adopt(own)
    answer = getattr(importlib.import_module(module), function)
    with sharing():
        return answer(*arguments)


def reader_recipe(arch: int) -> Recipe:
    source = (TEMPLATES / "common" / "read.cu").read_text()
    return Recipe("cuda", arch, source, referenced_files(source), [Entry("read")])


class Worker:
    def __init__(
        self,
        builder: Builder,
        limit_s: float = TRIAL_LIMIT_S,
        module: str = f"{__package__}.on_gpu",
        *,
        layer_module: str = f"{__package__}.layer_on_gpu",
        admit: Callable[[str], None] | None = None,
        takes_turns: bool = False,
    ) -> None:
        """`limit_s` is what one kernel may take. `module` and `layer_module` name the modules that answer.

        `admit` gets the GPU's UUID before anything is put on it, and raises to refuse it. One that `takes_turns`
        shares its GPU with others, so it blames no kernel or shape for a mishap, and raises Crowded.
        """
        self._builder, self._child, self._limit_s, self._module = builder, Child(), limit_s, module
        self._layer_module, self._own = layer_module, [op.file for op in OWN.values()]
        self._prepared: tuple[str, Shape] | None = None
        self._has_staged, self._takes_turns = False, takes_turns
        try:
            if admit and (identity := self._set_up("identify_gpu")):
                admit(identity)
            self.host = self._start()
        except BaseException:
            self._child.stop()
            raise
        self._reader = builder.follow(reader_recipe(self.host.gpu.arch))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.stop()

    @property
    def crashed(self) -> bool:
        """Whether the last call ended the process."""
        return not self._child.started

    @property
    def reader(self) -> Path:
        """The kernel that only reads."""
        return self._reader.result().folder

    def baseline(self, op: str, shape: Shape) -> Path | None:
        """The fallback that stands in for a library. None where the operation has one."""
        if operation(op).has_library:
            return None
        space, gpu = load_space(operation(op)), self.host.gpu
        fallbacks = [one.candidate for one in space.limited_fallbacks_for(shape, gpu.arch) if not one.up_to]
        if space.op.baseline == "portable":
            fallbacks.sort(key=lambda one: space.variants[one.variant].backend != "triton")
        if not (fallback := space.first_fitting(fallbacks, shape, gpu)):
            raise UserError(f"no fallback of {op} fits {describe(shape)} on {gpu.name}. Give a smaller shape.")
        return self._builder.build(space, fallback, shape, gpu.arch).result().folder

    def trial(
        self, op: str, shape: Shape, kernel: Path, best_us: float, *, meanwhile: Callable[[], None] | None = None
    ) -> float | Failure:
        """Passes a kernel through the gate, and gives a quick time."""
        arguments = op, shape, kernel, best_us
        answer: float | Failure = self.ask(op, shape, 1, self._module, "trial", *arguments, meanwhile=meanwhile)
        return answer

    def verify(self, op: str, probes: Sequence[Probe]) -> float | Failure:
        """The relative error on the first probe, if the gate passes them all."""
        answer: float | Failure = self._judged(op, probes[0].shape, len(probes), "verify", op, probes)
        return answer

    def verify_apart(self, op: str, probes: Sequence[Probe]) -> float | Failure:
        """As `verify`, on several probes of an operation that is not being timed by itself."""
        answer: float | Failure = self._call(len(probes), self._module, "verify", op, probes)
        return answer

    def race_layer(self, shape: Shape, *arguments: Any) -> LayerRace | Failure | None:
        """None if the shape does not fit."""
        self._has_staged = True
        answer: LayerRace | Failure | None = self._call(
            LAYER_LIMITS, self._layer_module, "race", shape, self.reader, *arguments
        )
        if answer is None:
            self._require_lone(TooLarge("the layer", shape))
        return answer

    def heat(self, op: str, shape: Shape, kernels: Sequence[Path]) -> list[float | Failure]:
        """Passes kernels through the gate, and gives a quick time for each. One that crashes fails alone."""
        answer: list[float | Failure] | Failure = self._judged(op, shape, len(kernels), "heat", op, shape, kernels)
        if not isinstance(answer, Failure):
            return answer
        return [answer] if len(kernels) == 1 else [self.heat(op, shape, [kernel])[0] for kernel in kernels]

    def race(self, op: str, shape: Shape, kernels: Sequence[Path]) -> Race | Failure:
        """Times kernels, the baseline and the floor, interleaved."""
        arguments = op, shape, kernels, self.reader, self.baseline(op, shape)
        answer: Race | Failure = self._judged(op, shape, len(kernels) + 1, "race", *arguments)
        return answer

    def ask(
        self,
        op: str,
        shape: Shape,
        kernels: int,
        module: str,
        function: str,
        *arguments: Any,
        meanwhile: Callable[[], None] | None = None,
    ) -> Any:
        """Calls a function that runs `kernels` kernels at `shape`. Raises TooLarge if the shape does not fit."""
        if self.crashed:
            self._start()
        if self._prepared != (op, shape):
            self._prepared, self._has_staged = None, True
            if not self._set_up("prepare", op, shape):
                self._require_lone(error := TooLarge(op, shape))
                raise error
            self._prepared = op, shape
        return self._call(kernels, module, function, *arguments, meanwhile=meanwhile)

    def ask_unstaged(self, kernels: int, module: str, function: str, *arguments: Any) -> Any:
        """Calls a function that makes its own tensors, in a process that holds none of an operation's."""
        if self._has_staged:
            self._child.stop()
        return self._call(kernels, module, function, *arguments)

    def _judged(self, op: str, shape: Shape, kernels: int, function: str, *arguments: Any) -> Any:
        """The gate takes several times the memory of a call, so running out of it says nothing about a kernel."""
        answer = self.ask(op, shape, kernels, self._module, function, *arguments)
        if isinstance(answer, Failure) and answer.is_lack_of_memory:
            raise TooLarge(op, shape)
        return answer

    def _call(
        self, kernels: int, module: str, function: str, *arguments: Any, meanwhile: Callable[[], None] | None = None
    ) -> Any:
        if self.crashed:
            self._start()
        try:
            return self._child.call(
                kernels * self._limit_s, _forward, self._own, module, function, *arguments, meanwhile=meanwhile
            )
        except ChildFailed as failure:
            self._require_lone(failure)
            return Failure(str(failure))

    def _require_lone(self, mishap: Exception) -> None:
        """Before a mishap is blamed on a kernel, a shape or the GPU: another worker may have caused it."""
        if self._takes_turns:
            raise Crowded(str(mishap))

    def _start(self) -> Host:
        self._prepared, self._has_staged = None, False
        if self._takes_turns:
            self._set_up("take_turns")
        host: Host = self._set_up("describe_host")
        return host

    def _set_up(self, function: str, *arguments: Any) -> Any:
        try:
            return self._child.call(START_LIMIT_S, _forward, self._own, self._module, function, *arguments)
        except ChildFailed as failure:
            self._require_lone(failure)
            raise UserError(f"cannot use the GPU: {failure}. Check it with nvidia-smi, then run this again.") from None
