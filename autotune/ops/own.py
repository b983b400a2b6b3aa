"""A user's own operation: runs the file that declares it, and derives what tuning needs. See docs/own-operation.md."""

import ast
import contextlib
import functools
import itertools
import sys
from types import ModuleType

from ..files import digest
from ..runtime.arguments import In
from ..runtime.declare import Op
from ..runtime.scalars import require_between
from ..runtime.signature import Shape
from .definition import MAX_SIZE, Operation, OwnFile, Scope, Use
from .own_mistakes import RUNTIME, blamed, import_mistakes, mistakes, refuse

USUAL_SIZES = (1, 8, 64, 512, 4096)


@functools.cache
def own_operation(file: OwnFile) -> Operation:
    name = f"declaration_{digest(str(file.path), file.text)}"
    sys.modules[name] = module = ModuleType(name)  # a dataclass looks its module up
    with blamed(file), contextlib.redirect_stdout(sys.stderr):
        refuse(file, import_mistakes(ast.parse(file.text, file.path)))
        exec(compile(file.text, file.path, "exec"), vars(module))
        op, given = vars(module).get("OP"), vars(module).get("TUNING", {})
        refuse(file, mistakes(op, given))
    assert isinstance(op, Op)
    # Such a reference tends to read lengths or indices on the host, which a graph cannot time.
    tuning = {"baseline": None if "int32" in op.tensors.values() else op.reference, "grid": {}, **given}
    sizes = {axis: {_within(op, axis, n) for n in tuning["grid"].get(axis, USUAL_SIZES)} for axis in op.axes}

    def grid(fixed: Shape, scope: Scope) -> list[Shape]:
        from_the_top = (sorted(values)[:: -2 if scope.quick else -1] for values in sizes.values())
        return [dict(zip(sizes, point, strict=True)) for point in itertools.product(*from_the_top)]

    def flaw(shape: Shape) -> str | None:
        with blamed(file):
            try:
                c = op.example({**grid(shape, Scope())[0], **shape})
                for size, limits in op.limits.items():
                    require_between(size, c[size], *limits)
                c.check_inputs()
            except ValueError as error:
                return f"{op.name} refuses that call: {error}. Give other sizes."
        return None

    def traffic(shape: Shape) -> int:
        c = op.example(shape)
        return sum(c[name].memory.nbytes for name, one in op.arguments.items() if isinstance(one, In) and c[name])

    def flops(shape: Shape) -> int:
        from .own_problem import counted_flops  # which imports torch

        return counted_flops(op, tuple(shape.items()))

    return Operation(
        op,
        flops=blamed(file)(tuning.get("flops", flops)),
        traffic=blamed(file)(tuning.get("traffic", traffic)),
        baseline={op.reference: "reference", None: "fallback"}.get(tuning["baseline"], "baseline"),
        has_library=tuning["baseline"] is not None,
        grid=grid,
        at_axes=lambda shape, values: {**shape, **{axis: _within(op, axis, n) for axis, n in values.items()}},
        family=lambda form: tuple("bf16" if value == "fp16" else value for value in form.values()),
        use=Use.OWN,
        flaw=flaw,
        file=file,
        tuning=tuning,
    )


def _within(op: Op, axis: str, size: int) -> int:
    low, high = op.limits.get(axis, (1, None))
    return min(max(size, low), high or MAX_SIZE)


def packaged(file: OwnFile) -> str:
    """The file as a module of a package's runtime/ops, where it imports that package's runtime and not tilefit's."""
    tree = ast.parse(file.text)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith(RUNTIME):
            node.module, node.level = str(node.module)[len(RUNTIME) :], 2
    return ast.unparse(tree) + "\n"
