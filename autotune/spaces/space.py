"""An operation's search space: the built-in file, a user's additions, and the candidates that fit a shape."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, choices
from ..files import read_text, read_yaml
from ..ops import OWN, Operation, Use, adopt, operation
from ..ops.definition import OwnFile
from ..paths import SEARCH_SPACES
from ..records import parse, require_format
from ..runtime.selection import Gpu
from ..runtime.signature import Shape, describe
from .expressions import Expression, Values
from .schema import FORMAT, Listed, Series, Source, SpaceFile
from .variant import GPU_NAMES, Config, Variant


class Candidate(NamedTuple):
    variant: str
    settings: tuple[tuple[str, int], ...]

    @property
    def config(self) -> dict[str, int]:
        return dict(self.settings)

    def __str__(self) -> str:
        return ".".join([self.variant, *(f"{knob}{value}" for knob, value in self.settings)])


class Limited(NamedTuple):
    up_to: Mapping[str, int]  # the most that it is chosen for, of any numbers of the call
    candidate: Candidate


class InvariantSeries(NamedTuple):
    when: Expression  # of gpu.arch and of what follows from the compiled keys
    kernels: Sequence[Limited]


@dataclass(frozen=True)
class Space:
    op: Operation
    variants: Mapping[str, Variant]
    searched: Sequence[Variant]
    listed_fallbacks: Sequence[tuple[Expression, Limited]] = ()  # each after its `when`
    invariant: Sequence[InvariantSeries] = ()

    @property
    def fallbacks(self) -> list[Candidate]:
        """Of any card and size."""
        return list(dict.fromkeys(one.candidate for _, one in self.listed_fallbacks))

    def candidate(self, variant: str, config: Config) -> Candidate:
        """Raises LookupError, with the reason, if this space cannot build it."""
        if variant not in self.variants:
            raise LookupError(f"the search space has no variant {variant!r}; if it is your own, pass its --space")
        knobs = self.variants[variant].entry.knobs
        if config.keys() != knobs.keys():
            raise LookupError(f"the knobs of {variant} are {list(knobs)}, not {list(config)}")
        return Candidate(variant, tuple((knob, config[knob]) for knob in knobs))

    def searchable(self, variant: str, config: Config) -> Candidate | None:
        """A stored kernel as a candidate, if its variant is being searched and still has those knobs."""
        try:
            return self.candidate(variant, config) if self.variants.get(variant) in self.searched else None
        except LookupError:
            return None

    def heirs(self, candidate: Candidate, shape: Shape) -> list[Shape]:
        """The first of the operation's. Nothing says that a user's template has any form of another family."""
        return self.op.heirs(shape, beyond_its_family=self.variants[candidate.variant].file == _built_in(self.op))

    def vendors(self) -> list[Candidate]:
        return [Candidate(variant.name, ()) for variant in self.searched if variant.backend == "vendor"]

    def broken_constraint(self, candidate: Candidate, shape: Shape, gpu: Gpu) -> str | None:
        variant, values = self.variants[candidate.variant], {**self._facts(shape, gpu), **candidate.config}
        return _first_broken(variant.constraints, values, is_listed=variant.lists(candidate.config))

    def first_fitting(self, candidates: Iterable[Candidate], shape: Shape, gpu: Gpu) -> Candidate | None:
        return next((c for c in candidates if not self.broken_constraint(c, shape, gpu)), None)

    def limited_fallbacks_for(self, form: Shape, arch: int) -> list[Limited]:
        """Those that a package holds for this form and architecture."""
        return [one for when, one in self.listed_fallbacks if when({**self.op.facts(form), "gpu.arch": arch})]

    def fallbacks_for(self, form: Shape, arch: int) -> list[Candidate]:
        """The same, for any size."""
        return list(dict.fromkeys(one.candidate for one in self.limited_fallbacks_for(form, arch)))

    def invariant_for(self, form: Shape, arch: int) -> list[InvariantSeries]:
        return [series for series in self.invariant if series.when({**self.op.facts(form), "gpu.arch": arch})]

    def feasible(self, shape: Shape, gpu: Gpu) -> list[Candidate]:
        """The generated kernels that are valid for `shape` and worth a trial. Raises if not even a vendor's is left."""
        kept, report = self._sift(self.searched, shape, gpu)
        if not kept:
            raise _nothing_fits(self.searched[-1].file, f"{describe(shape)} on {gpu.name}", report)
        return [candidate for candidate in kept if self.variants[candidate.variant].backend != "vendor"]

    def offered(self, shape: Shape, gpu: Gpu) -> list[Candidate]:
        """As `feasible`, for an operation that the layer can do without, so there may be none."""
        return self._sift(self.searched, shape, gpu)[0]

    def fitting(self, variant: Variant, form: Shape, gpu: Gpu) -> list[Candidate]:
        """Those that pass the rules which need no size."""
        configs, *_ = _fitting_the_card(variant, gpu, tuple(self.op.facts(form).items()))
        return [Candidate(variant.name, tuple(config.items())) for config in configs]

    def traits(self, candidate: Candidate, shape: Shape, gpu: Gpu) -> dict[str, int]:
        """Its knobs and derived values, for a model of its speed. One that a guard keeps unused may be undefined."""
        traits = candidate.config
        values = {**self._facts(shape, gpu), **traits}
        for name, derived in self.variants[candidate.variant].derived.items():
            with contextlib.suppress(UserError):
                traits[name] = derived(values)
        return traits

    def require_candidates(self, shapes: Sequence[Shape], gpu: Gpu) -> None:
        """Raises if a shape has none, or if a user's file adds none at any, which the built-in variants would hide."""
        for file in dict.fromkeys(v.file for v in self.searched if v.file != _built_in(self.op)):
            own = [variant for variant in self.searched if variant.file == file]
            if shapes and not any(self._sift(own, shape, gpu)[0] for shape in shapes):
                subject = f"any shape to tune on {gpu.name}. At {describe(shapes[0])}"
                raise _nothing_fits(file, subject, self._sift(own, shapes[0], gpu)[1])
        small_first = sorted(self.searched, key=lambda variant: math.prod(map(len, variant.entry.knobs.values())))
        for shape in shapes if self.searched else ():  # the layer has none of its own
            if not any(self._sift([variant], shape, gpu)[0] for variant in small_first):
                self.feasible(shape, gpu)

    def _sift(self, variants: Sequence[Variant], shape: Shape, gpu: Gpu) -> tuple[list[Candidate], list[str]]:
        """The candidates that pass every rule, and a line for each rule that removed some."""
        facts, kept, report = self._facts(shape, gpu), list[Candidate](), []
        for variant in variants:
            fitting, removed, rules = _fitting_the_card(variant, gpu, tuple(self.op.facts(shape).items()))
            removed = removed.copy()
            for config in fitting:
                if broken := _first_broken(rules, {**facts, **config}):
                    removed[broken] += 1
                else:
                    kept.append(Candidate(variant.name, tuple(config.items())))
            report += [f"{variant.name}: {name} removed {n}: {variant.rules[name].text}" for name, n in removed.items()]
        return kept, report

    def _facts(self, shape: Shape, gpu: Gpu) -> Values:
        return {**self.op.signature.dense_call(**shape)._asdict(), **self.op.facts(shape), **_gpu_values(gpu)}


def _built_in(op: Operation) -> Path:
    return SEARCH_SPACES / f"{op.name}.yaml"


def _nothing_fits(file: Path, subject: str, report: Sequence[str]) -> UserError:
    fix = "Relax those rules, or leave out --space to search any built-in variants."
    return UserError("\n  ".join([f"{file}: no candidate fits {subject}:", *report, fix]))


def _gpu_values(gpu: Gpu) -> Values:
    return {name: getattr(gpu, name.removeprefix("gpu.")) for name in GPU_NAMES}


def _first_broken(rules: Mapping[str, Expression], values: Values, *, is_listed: bool = True) -> str | None:
    """Knob values that the space does not list also break a rule by making its arithmetic fail."""
    for name, rule in rules.items():
        try:
            if not rule(values):
                return name
        except UserError:
            if is_listed:
                raise
            return name
    return None


@functools.cache
def _fitting_the_card(
    variant: Variant, gpu: Gpu, facts: tuple[tuple[str, int], ...]
) -> tuple[list[Config], Counter[str], dict[str, Expression]]:
    """Applies the rules that need no size, once. Gives the configs left, the removals and the other rules."""
    card, rules = {**_gpu_values(gpu), **dict(facts)}, variant.rules
    early = {name: rule for name, rule in rules.items() if rule.names <= {*card, *variant.entry.knobs}}
    fitting, removed = [], Counter[str]()
    for config in variant.configs():
        if broken := _first_broken(early, {**card, **config}):
            removed[broken] += 1
        else:
            fitting.append(config)
    return fitting, removed, {name: rule for name, rule in rules.items() if name not in early}


def _extended(base: SpaceFile, file: SpaceFile) -> SpaceFile:
    """A series is inherited only with the fallbacks, and only while its variants are those that it vouches for."""
    kept = [series for series in base.invariant if all(one.variant not in file.variants for one in series.kernels)]
    invariant = file.invariant or ([] if file.fallbacks else kept)
    fallbacks = file.fallbacks or base.fallbacks
    return replace(file, variants=base.variants | file.variants, fallbacks=fallbacks, invariant=invariant)


def _parsed(path: Path) -> SpaceFile:
    data = read_yaml(path)
    require_format(data, FORMAT, f"{path}:")
    file = parse(SpaceFile, data, f"{path}:") if data else None
    if not file or not (file.variants or file.like or file.invariant):
        raise UserError(f"{path}: the search space is empty. Add an `op` and at least one entry under `variants`.")
    return file


def adopt_declared(additions: Sequence[Path]) -> None:
    """Runs the declarations that a user's files name, so that their operations exist in this process."""
    declared = {}
    for path in map(Path.absolute, additions):
        if (file := _parsed(path)).declaration is not None:
            source = path.parent / file.declaration
            declared[OwnFile(path, str(source), read_text(source))] = file.op
    adopt(declared)
    for (own, name), op in zip(declared.items(), OWN.values(), strict=True):
        if name != op.name:
            raise UserError(f"{own.space}: op is {name!r}, but {own.path} declares {op.name}. Give both one name.")
        if not load_space(op).fallbacks:
            raise UserError(f"{own.space}: nothing would serve an untuned call. List a kernel under `fallbacks`.")


def _read(path: Path) -> tuple[SpaceFile, dict[str, Variant]]:
    file = _parsed(path)
    try:
        op, model = operation(file.op), file.like and operation(file.like)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if Use.LAYER in (op.use, model and model.use):
        raise UserError(f"{path}: the layer has no kernels of its own. Give the operation of one of its steps.")
    if model:
        base, _ = _read_built_in(_built_in(model))
        file = _extended(base, file)
    facts = op.facts(op.forms[0]).keys()
    return file, {name: Variant(name, entry, op.signature, path, facts) for name, entry in file.variants.items()}


_read_built_in = functools.cache(_read)


def _listed(space: Space, entry: Listed, place: str, noun: str) -> Limited:
    try:
        candidate = space.candidate(entry.variant, entry.config)
    except LookupError as error:
        raise UserError(f"{place}: {noun} is unusable: {error}. {choices(entry.variant, space.variants)}") from None
    numbers = space.variants[entry.variant].numbers
    if unknown := sorted(entry.up_to.keys() - numbers):
        raise UserError(f"{place}: a call has no number {unknown[0]}. {choices(unknown[0], numbers)}")
    return Limited(entry.up_to, candidate)


def _series(space: Space, series: Series, place: str) -> InvariantSeries:
    kernels = [_listed(space, member, place, "a kernel") for member in series.kernels]
    if not kernels or kernels[-1].up_to:
        raise UserError(f"{place}: the last kernel serves every size that is left. End with one that has no `up_to`.")
    for _, candidate in kernels:
        variant = space.variants[candidate.variant]
        if variant.backend == "vendor":
            raise UserError(f"{place}: {variant.name} picks its order of summing by size. List a generated kernel.")
    return InvariantSeries(_condition(space, series.when, place), kernels)


def _condition(space: Space, source: Source, place: str) -> Expression:
    when, known = Expression(source, f"{place}.when"), {"gpu.arch", *space.op.facts(space.op.forms[0])}
    if unknown := sorted(when.names - known):
        raise UserError(f"{when.place}: {unknown[0]} is not known when kernels are built. {choices(unknown[0], known)}")
    return when


def load_space(op: Operation, additions: Sequence[Path] = ()) -> Space:
    """A user's variants join the built-in ones, and replace those of the same name. Other operations' are skipped."""
    if op.use is Use.LAYER:  # it has no kernels of its own
        return Space(op, {}, ())
    path = _built_in(op)
    if op.file:
        additions = [op.file.space, *(other for other in additions if other.absolute() != op.file.space)]
    whole, variants = (SpaceFile(op.name), {}) if op.file else _read_built_in(path)
    searched = dict(variants)
    for addition in additions:
        file, added = _read(addition.absolute())
        if file.op == op.name:
            path, variants, whole = addition, variants | added, _extended(whole, file)
            searched = added if file.only else searched | added
    if whole.fallbacks and whole.fallbacks[-1].up_to:
        raise UserError(f"{path}: the last fallback serves every size that is left. End with one that has no `up_to`.")
    space = Space(op, variants, list(searched.values()))
    return replace(
        space,
        listed_fallbacks=[
            (_condition(space, one.when, f"{path}: fallbacks[{i}]"), _listed(space, one, str(path), "a fallback"))
            for i, one in enumerate(whole.fallbacks)
        ],
        invariant=[_series(space, series, f"{path}: invariant[{i}]") for i, series in enumerate(whole.invariant)],
    )


def own_variants(additions: Sequence[Path]) -> list[tuple[Space, Variant]]:
    """Those that a user's files bring, each with its operation's space."""
    names = dict.fromkeys(_read(addition.absolute())[0].op for addition in additions)
    spaces = (load_space(operation(name), additions) for name in names)
    return [(space, one) for space in spaces for one in space.variants.values() if one.file != _built_in(space.op)]
