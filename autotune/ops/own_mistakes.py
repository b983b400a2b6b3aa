"""What can be wrong with the file that declares a user's operation. Each is told by its cause and its fix."""

import ast
import contextlib
import inspect
import keyword
import math
import re
import sys
import traceback
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..errors import UserError, choices
from ..runtime.arguments import REQUIRED, In, InOut, Out
from ..runtime.declare import Described, Op
from ..runtime.symbols import Symbol, Trace
from ..runtime.views import ITEMSIZES
from .definition import OwnFile

RUNTIME = "autotune.runtime."
FUNCTIONS = ("inputs", "timing_inputs", "outputs", "expected", "tolerance", "baseline", "flops", "traffic")
TRIAL_SIZE = 128  # of each dimension, in the call that a declaration is tried on
# What generated code calls things, around a function and within it or its plans.
_IN_ANY_CODE = {"bool", "float", "int", "isinstance", "type"}
_IN_A_PACKAGE = {"check_promises", "layer", "name", "preload", "runtime", "scratch_bytes", "table", "torch", "tuple"}
_IN_A_CALL = {"arch", "call", "cdiv", "device", "gpu", "max", "min", "self", *dir(Described(Op(""), {}))}
_IN_A_CALL |= {"ctx", "mode"}  # torch.compile passes these beside an operator's arguments


@contextlib.contextmanager
def blamed(file: OwnFile, but: tuple[type[Exception], ...] = (UserError,)) -> Iterator[None]:
    """Reports what the user's code raises, at its last line in that file."""
    try:
        yield
    except but:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file.path]
        line, cause = (error.lineno, error.msg) if isinstance(error, SyntaxError) else ([None, *lines][-1], error)
        place = f"{file.path}:{line}" if line else file.path
        raise UserError(f"{place}: {type(error).__name__}: {str(cause).rstrip('.')}. Correct the file.") from None


def refuse(file: OwnFile, found: Iterable[str]) -> None:
    """Stops at the first, so each check may rely on those before it."""
    for mistake in found:
        raise UserError(f"{file.path}: {mistake}")


def unknown(subject: str, names: Iterable[Any], known: Collection[str]) -> Iterator[str]:
    return (f"{subject} {name!r}, which is unknown. {choices(name, known)}" for name in names if name not in known)


def import_mistakes(node: ast.AST) -> Iterator[str]:
    """A function that only tuning calls may import anything."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for name in [one.name for one in node.names] if isinstance(node, ast.Import) else [node.module or "."]:
            is_runtime = isinstance(node, ast.ImportFrom) and f"{name}.".startswith(RUNTIME)
            if not is_runtime and name.partition(".")[0] not in {*sys.stdlib_module_names, "torch"}:
                fix = f"Keep to torch, the standard library and `from {RUNTIME}declare import ...`."
                yield f"line {node.lineno} imports {name}, which an emitted package would lack. {fix}"
    for child in () if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node):
        yield from import_mistakes(child)


def _naming(names: Iterable[Any], taken: Collection[str], pattern: str = "") -> Iterator[str]:
    for name, count in Counter(names).items():
        if not re.fullmatch(pattern + r"[a-z][a-z0-9_]{0,39}", str(name)) or keyword.iskeyword(name):
            yield f"{name!r} is not a usable name. Use up to 40 of a-z, 0-9 and _, and no keyword."
        if count > 1 or name in taken or name in _IN_ANY_CODE:
            yield f"the name {name!r} {'stands for two things' if count > 1 else 'is taken by tilefit'}. Rename it."


def mistakes(op: Any, tuning: Any) -> Iterator[str]:
    if not (isinstance(op, Op) and callable(op.reference) and op.slots and op.slots[0][1:3] == ("Tensor", False)):
        yield "it needs `OP = Op(...)`, with a function as its `reference` and a required In as its first argument."
    for field in (field for field in ("sizes", "calls", "steps", "scratch", "front") if getattr(op, field)):
        yield f"`{field}` is only for tilefit's operations. Remove it."
    for field in (field for field in ("keys", "axes", "promises") if not isinstance(getattr(op, field), tuple)):
        yield f"`{field}` must be a tuple. For one entry, write `(entry,)`."
    tensors = {name: one for name, one in op.arguments.items() if isinstance(one, In)}
    dims = {name: set(re.findall(r"[^\W\d]\w*", one.dims)) for name, one in tensors.items()}
    strides = [name for one in tensors.values() for name in one.stride_names if name != "_"]
    given = {one.called or name for name, one in op.arguments.items() if one.slots(name)[0].kind == "SymInt"}
    given = given.union(op.compiled, *(dims[name] for name, one in tensors.items() if not isinstance(one, Out)))
    sizes, passed = {*given, *op.derived.keys() - strides}, [slot.name for slot in op.slots if slot.kind != "SymInt"]
    yield from _naming([op.name], _IN_A_PACKAGE)
    yield from _naming([*op.arguments], _IN_A_CALL)
    yield from _naming([*passed, *strides, *op.reports, *op.floats.keys() - passed, *sizes], _IN_A_CALL, "_?")
    for key, value in (entry for form in op.forms for entry in form.items()):
        if not (type(value) is int or re.fullmatch(r"\w+", value, re.ASCII)):
            yield f"a form has {key}={value!r}. Give a whole number or one word."
    for name, one in op.arguments.items():
        default = one.default
        if default not in (REQUIRED, None) and not (type(default) in (bool, int, float) and math.isfinite(default)):
            yield f"the default of {name} is {default!r}. Give a finite number."
        others = " ".join(getattr(one, field, "") for field in ("of", "scales", "may_be"))
        yield from unknown(f"{name} names the tensor", others.split(), tensors)
    for name, one in tensors.items():
        dtypes = [*(form.get(one.dtype, one.dtype) for form in op.forms), *one.also.split()]
        yield from unknown(f"{name} has the dtype", dtypes, {*ITEMSIZES, *op.compiled})
        yield from unknown(f"{name} has the dimension", sorted(n for n in dims[name] if n[0] != "_"), sizes)
    yield from unknown("`keys` or `axes` has", op.names, given & {*op.variables})
    yield from unknown("`positional` has", op.positional.split(), op.arguments)
    c = op.example({**dict.fromkeys(given - op.derived.keys(), TRIAL_SIZE), **op.defaults, **op.forms[0]})
    known = {*c.known, *op.derived, *op.scalars} - {"_"}
    yield from unknown("`needs`, `limits` or `defaults` has", [*op.needs.split(), *op.limits, *op.defaults], known)
    c.call()
    yield from _float_mistakes(op, c.known)
    yield from unknown("TUNING has the key", tuning, {"grid", *FUNCTIONS})
    for key in (key for key in FUNCTIONS if not callable(tuning.get(key, id))):
        yield from () if (key, tuning[key]) == ("baseline", None) else [f"TUNING's {key} is no function. Give one."]
    for label, function in ("reference", op.reference), ("baseline", tuning.get("baseline")):
        if function and (taken := list(inspect.signature(function).parameters)) != ["call"]:
            yield from unknown(f"the {label} takes", taken, known)
            for name in (name for name in op.results if name not in taken):
                yield f"the {label} does not take {name}. Add that parameter, and write the result into it."
    if op.tuned:
        yield from _tuning_mistakes(op, tuning, given - op.derived.keys())


def _float_mistakes(op: Op, values: Mapping[str, Any]) -> Iterator[str]:
    """A call is checked and planned before its floats are known."""
    trace, kept = Trace(), {name: value for name, value in values.items() if name not in op.derived}
    c = Described(op, kept | {slot.name: trace.parameter() for slot in op.slots if slot.kind == "float"})
    with contextlib.suppress(ValueError):  # it may refuse these sizes
        if op.check:
            op.check(c)
    for name in (name for name in op.variables if isinstance(c[name], Symbol)):
        yield f"{name} is derived from a float, which may change at any call. Work it out in the kernel."


def _tuning_mistakes(op: Op, tuning: Any, sizes: Collection[str]) -> Iterator[str]:
    if not (op.axes and op.results) or any(isinstance(one, InOut) for one in op.arguments.values()):
        yield "a tuned operation needs `axes` and an Out, and can have no InOut. Change that, or set `tuned=False`."
    shape = {**dict.fromkeys(op.names, TRIAL_SIZE), **op.defaults, **op.forms[0]}
    optional = (one.called or name for name, one in op.arguments.items() if one.default is not REQUIRED)
    named = {*op.names, *op.dense(shape), *op.defaults, *optional}
    for name in sorted(name for name in sizes if name not in named and name[0] != "_"):
        yield f"no shape gives {name}. Add it to `keys` or `axes`, or let `dense` work it out."
    for name, one in op.arguments.items():
        if type(one) is In and one.dtype == "int32" and not one.optional and "inputs" not in tuning:
            yield f"{name} holds integers, which cannot be random. Give TUNING an `inputs` function that makes it."
    yield from unknown("TUNING's grid has the axis", tuning.get("grid", {}), op.axes)
    for axis, values in tuning.get("grid", {}).items():
        if not (values and all(type(size) is int and size > 0 for size in values)):
            yield f"TUNING's grid has {values!r} for {axis}. List whole numbers above 0."
