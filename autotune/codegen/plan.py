"""Writes a variant's declared launches out as the Python that both the tuner and the package run."""

from collections.abc import Iterable
from typing import Any

from ..errors import UserError
from ..runtime.signature import Shape
from ..spaces.schema import SCRATCH_BYTES, Launch, Source
from ..spaces.space import Candidate
from ..spaces.variant import Variant
from .parameters import arguments, cuda_parameters, triton_parameters
from .render import environment, referenced_files, render

TRITON_HIDDEN_ARGUMENTS = ["0", "0"]  # two scratch pointers that our kernels never use
LONG_EXPRESSION = 40  # characters. A longer one is worked out when a layout is bound, and not at each call.


class Resolved:
    """A variant with its knobs set: its source, its launches, and the arguments of each in order."""

    def __init__(self, variant: Variant, candidate: Candidate, form: Shape, arch: int) -> None:
        self.variant, self.candidate, self.form = variant, candidate, form
        known = {**variant.signature.form_facts(form), **candidate.config}
        self.constants = {**known, "gpu.arch": arch}
        self.launches = [one for one in variant.entry.launches if variant.expression(one.when).may_hold(self.constants)]
        self.scratch = {name: scratch for name, scratch in variant.entry.scratch.items() if self.value(scratch.when)}
        self._bound: dict[str, str] = {}  # the name of each long expression
        self.source = render(variant, {**form, **known, **self._derived(), "arch": arch}) if self.launches else ""
        self.headers = referenced_files(self.source, variant.file.parent)
        self.arguments = {launch.entry: self._arguments(launch) for launch in self.launches}
        unmade = (variant.entry.scratch.keys() - self.scratch) & set().union(*self.arguments.values())
        if len(self.arguments) < len(self.launches) or unmade or (variant.entry.launches and not self.launches):
            raise UserError(
                f"{variant.place}: {candidate} must launch something, each entry once, and use only scratch that "
                "exists. Correct the `when` conditions."
            )

    def value(self, source: Source) -> Any:
        return self.variant.expression(source)(self.constants)

    def dtype(self, name: str) -> str:
        """`name` is a dtype, or the compiled key that holds one."""
        return str(self.form.get(name, name))

    def _derived(self) -> dict[str, Any]:
        """The derived values that are the same for every call."""
        derived = self.variant.derived.items()
        return {name: value(self.constants) for name, value in derived if value.names <= self.constants.keys()}

    def _arguments(self, launch: Launch) -> list[Source]:
        if self.variant.backend == "triton":
            parameters = triton_parameters(launch.entry, self.source)
        else:
            parameters = cuda_parameters(launch.entry, {self.source, *self.headers.values()})
        return arguments(launch, parameters, self.variant.arguments, self.variant.place)

    def plan(self) -> str:
        rules = [(f"{name} == {value!r}", f"call.{name} == {value!r}") for name, value in self.form.items()]
        rules += [(name, rule.python(self.constants)) for name, rule in self.variant.constraints.items()]
        sizes = (
            [str(SCRATCH_BYTES[self.dtype(s.dtype)]), *(f"({self._python(size)})" for size in s.shape)]
            for s in self.scratch.values()
        )
        return (
            environment()
            .get_template("dispatch/plan.py.j2")
            .render(
                name=str(self.candidate),
                vendor=self.variant.backend == "vendor",
                rules=[(repr(name), test) for name, test in rules if test != "True"],
                parameters=", ".join([*self.variant.signature.tensors, *self.variant.signature.scalars]),
                scratch={
                    name: f"{self._once(self._list(s.shape), f'{name}_shape')}, {self.dtype(s.dtype)!r}"
                    for name, s in self.scratch.items()
                },
                scratch_bytes=" + ".join(map(" * ".join, sizes)) or "0",
                tensor_maps={
                    name: f"shape={self._list(m.shape)}, strides={self._list(m.strides)}, box={self._list(m.box)}, "
                    f"swizzle={m.swizzle}"
                    for name, m in self.variant.entry.tensor_maps.items()
                },
                launches={launch.entry: self._launch(launch) for launch in self.launches},
                bound=self._bound,
            )
        )

    def _launch(self, launch: Launch) -> dict[str, object]:
        triton, chained = self.variant.backend == "triton", bool(self.value(launch.chained))
        given = map(self._argument, self.arguments[launch.entry])
        is_always = self.variant.expression(launch.when).names <= self.constants.keys()
        return {
            "when": "" if is_always else self._once(self._python(launch.when), "when"),
            "grid": self._list(launch.grid),
            "threads": f"${launch.entry}_threads" if triton else self._python(launch.threads),
            "shared": f"${launch.entry}_shared" if triton else self._python(launch.shared),
            "chained": f"${launch.entry}_chainable" if triton and chained else str(chained),
            "cluster": self._python(launch.cluster),
            "cooperative": self.value(launch.cooperative),
            "arguments": ", ".join([*given, *(TRITON_HIDDEN_ARGUMENTS if triton else [])]),
        }

    def _argument(self, source: Source) -> str:
        if tensor_map := self.variant.entry.tensor_maps.get(str(source)):
            return f"{source}({tensor_map.of})"
        if source in self.variant.signature.reports:
            return self._bound.setdefault(f"device.reports[{source!r}]", str(source))
        if source in self.variant.signature.scalars:
            return f"float({source})"
        if source in self.variant.signature.optional:
            return f"0 if {source} is None else {source}.data_ptr()"
        if source in self.scratch or source in self.variant.signature.tensors:
            return f"{source}.data_ptr()"
        return self._once(self._python(source), str(source))

    def _once(self, python: str, label: str) -> str:
        if len(python) <= LONG_EXPRESSION:
            return python
        return self._bound.setdefault(python, f"_{label if label.isidentifier() else 'size'}_{len(self._bound)}")

    def _python(self, source: Source) -> str:
        return self.variant.expression(source).python(self.constants)

    def _list(self, sources: Iterable[Source]) -> str:
        return f"[{', '.join(map(self._python, sources))}]"
