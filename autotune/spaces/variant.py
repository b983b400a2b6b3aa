"""One variant of a search space, checked, with its expressions ready to use."""

import itertools
import keyword
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..errors import UserError, choices
from ..runtime.signature import Signature
from .expressions import FUNCTIONS, Expression
from .schema import SCRATCH_BYTES, Source, VariantEntry

Config = Mapping[str, int]

MAX_CONFIGS = 1_000_000
MAX_GRID = 65535  # blocks along a grid's second or third axis
MAX_CLUSTER = 16
GPU_NAMES = ("gpu.arch", "gpu.sms", "gpu.shared_bytes_per_block")
BACKENDS = {".cu.j2": "cuda", ".py.j2": "triton"}
_RESERVED = {"call", "gpu", "device", "run", "bind", "arch", *FUNCTIONS}  # what plans and templates define


class Variant:
    def __init__(
        self, name: str, entry: VariantEntry, signature: Signature, file: Path, facts: Collection[str] = ()
    ) -> None:
        """`facts` are the names of the numbers that follow from the compiled keys."""
        self.name, self.entry, self.signature, self.file, self.facts = name, entry, signature, file, facts
        self.place = f"{file}: variants.{name}"
        self.numbers = set(signature.variables) - {*signature.tensors.values(), *signature.compiled}  # of a call
        self.backend = self._backend()
        self._check_names()
        self._check_knobs()
        self._expressions: dict[tuple[type, Source], Expression] = {}
        self.derived: dict[str, Expression] = {}
        for key, source in entry.derived.items():
            self.derived[key] = self.expression(source, f"derived.{key}")
        self.constraints = {key: self.expression(rule, f"constraints.{key}") for key, rule in entry.constraints.items()}
        self.heuristics = {key: self.expression(rule, f"heuristics.{key}") for key, rule in entry.heuristics.items()}
        buffers = *signature.tensors, *signature.reports, *entry.scratch, *entry.tensor_maps
        self.arguments = {*buffers, *signature.scalars, *self.numbers, *facts, *entry.knobs, *self.derived}  # by name
        self._check_buffers()
        self._check_launches()
        self.constraints |= self._grid_limits() | self._cluster_limits() | self._some_launch()
        self.rules = self.constraints | {f"the heuristic {name}": rule for name, rule in self.heuristics.items()}

    def expression(self, source: Source, where: str = "launches", *, fixed: bool = False) -> Expression:
        """A `fixed` one is needed at compile time, so it may use only knobs, `facts` and gpu.arch."""
        found = self._expressions.get((type(source), source)) or Expression(
            source, f"{self.place}.{where}", self.derived
        )
        known = {*self.entry.knobs, *self.facts, "gpu.arch"} | (set() if fixed else {*GPU_NAMES, *self.numbers})
        if unknown := sorted(found.names - known):
            problem = "is not known when the kernel is compiled" if fixed else "is not defined here"
            raise UserError(f"{self.place}.{where}: {unknown[0]} {problem}. {choices(unknown[0], known)}")
        self._expressions[type(source), source] = found
        return found

    def configs(self) -> Iterator[Config]:
        knobs = self.entry.knobs
        return (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))

    def lists(self, config: Config) -> bool:
        """If not, arithmetic that fails is the config's fault: a stored row may hold any number."""
        return all(config[knob] in values for knob, values in self.entry.knobs.items())

    def _backend(self) -> str:
        template = self.entry.template or ""
        backend = next((backend for suffix, backend in BACKENDS.items() if template.endswith(suffix)), None)
        if self.entry.vendor and not (template or self.entry.launches or self.entry.knobs):
            return "vendor"
        if self.entry.vendor or not backend or not self.entry.launches:
            raise UserError(
                f"{self.place}: give either `vendor: true` alone, or `launches` and a `template` whose name ends in "
                f"{' or '.join(BACKENDS)}."
            )
        return backend

    def _check_names(self) -> None:
        """These names reach generated code and file names."""
        entry = self.entry
        entries = dict.fromkeys(launch.entry for launch in entry.launches)
        defined = [*entry.knobs, *entry.derived, *entry.scratch, *entry.tensor_maps, *entries]
        for name in (self.name, *defined, *entry.constraints, *entry.heuristics):
            if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or keyword.iskeyword(name):
                raise UserError(f"{self.place}: {name!r} is not a usable name. Use up to 40 of a-z, 0-9 and _.")
        taken = {*_RESERVED, *self.signature.variables, *self.signature.tensors, *self.signature.scalars}
        taken |= set(self.signature.reports)
        for name in defined:
            if name in taken:
                raise UserError(f"{self.place}: the name {name!r} is already taken. Choose another.")
            taken.add(name)

    def _check_knobs(self) -> None:
        for knob, values in self.entry.knobs.items():
            if not values:
                raise UserError(f"{self.place}.knobs.{knob}: the list is empty, so nothing can be tried. Add a value.")
            if len(set(values)) < len(values):
                raise UserError(f"{self.place}.knobs.{knob}: a value appears twice. Remove one.")
        if math.prod(map(len, self.entry.knobs.values())) > MAX_CONFIGS:
            raise UserError(f"{self.place}.knobs: they give over {MAX_CONFIGS:,} configs. List fewer values.")

    def _check_buffers(self) -> None:
        dtypes = {*SCRATCH_BYTES, *self.signature.tensors.values()}
        for name, scratch in self.entry.scratch.items():
            if scratch.dtype not in dtypes:
                raise UserError(f"{self.place}.scratch.{name}: unknown dtype. {choices(scratch.dtype, dtypes)}")
            self.expression(scratch.when, f"scratch.{name}.when", fixed=True)
            for size in scratch.shape:
                self.expression(size, f"scratch.{name}.shape")
        for name, box in self.entry.tensor_maps.items():
            where = f"tensor_maps.{name}"
            if box.of not in (tensors := {*self.signature.tensors, *self.entry.scratch}):
                raise UserError(f"{self.place}.{where}: unknown tensor. {choices(box.of, tensors)}")
            if not len(box.shape) == len(box.box) == len(box.strides) + 1 or box.swizzle not in (0, 32, 64, 128):
                raise UserError(
                    f"{self.place}.{where}: give a shape and a box of one length, a stride for every axis but the "
                    "last, and a swizzle of 0, 32, 64 or 128."
                )
            for size in (*box.shape, *box.strides, *box.box):
                self.expression(size, where)

    def _check_launches(self) -> None:
        known = {*self.arguments, *self.signature.variables}
        for i, launch in enumerate(self.entry.launches):
            if not 1 <= len(launch.grid) <= 3:
                raise UserError(f"{self.place}.launches[{i}].grid: give one to three sizes.")
            for source in (launch.chained, launch.cooperative, launch.warps, launch.stages, launch.registers):
                self.expression(source, f"launches[{i}]", fixed=True)
            if launch.cluster != 1 and self.backend != "cuda":
                raise UserError(f"{self.place}.launches[{i}].cluster: only a CUDA kernel has clusters. Remove it.")
            given = launch.args if isinstance(launch.args, list) else launch.args.values()
            known |= set(map(str, given))
            numbers = [source for source in given if source not in self.arguments]
            for source in (launch.when, *launch.grid, launch.threads, launch.shared, launch.cluster, *numbers):
                self.expression(source, f"launches[{i}]")
        for name, divisor in self.entry.divisible.items():
            if name not in known:
                raise UserError(f"{self.place}.divisible: {name!r} is not an argument. {choices(name, known)}")
            if divisor < 1:
                raise UserError(f"{self.place}.divisible.{name}: {divisor} divides nothing. Give a positive number.")

    def _grid_limits(self) -> dict[str, Expression]:
        """Constraints that every variant has. A table's top row also gets calls far larger than it was tuned for."""
        return {
            f"a smaller launches[{i}].grid[{axis}]": self.expression(f"not ({launch.when}) or ({size}) <= {MAX_GRID}")
            for i, launch in enumerate(self.entry.launches)
            for axis, size in enumerate(launch.grid[1:], 1)
        }

    def _some_launch(self) -> dict[str, Expression]:
        """A call that launched nothing would give junk. One `when` and its negation leave no such call."""
        whens = [str(launch.when) for launch in self.entry.launches]
        follows_the_call = any(self.expression(when).names & {*self.numbers, *GPU_NAMES[1:]} for when in whens)
        if not follows_the_call or any(when.isidentifier() and f"not {when}" in whens for when in whens):
            return {}
        return {"a launch whose `when` holds": self.expression(" or ".join(f"({when})" for when in whens))}

    def _cluster_limits(self) -> dict[str, Expression]:
        limits: dict[str, Expression] = {}
        for i, launch in enumerate(self.entry.launches):
            if launch.cluster != 1:
                skipped, size = f"not ({launch.when})", f"({launch.cluster})"
                rules = {
                    f"a smaller launches[{i}].cluster": f"1 <= {size} <= ({MAX_CLUSTER} if gpu.arch >= 90 else 1)",
                    f"whole clusters in launches[{i}].grid[0]": f"({launch.grid[0]}) % {size} == 0",
                }
                limits |= {name: self.expression(f"{skipped} or {rule}") for name, rule in rules.items()}
        return limits
