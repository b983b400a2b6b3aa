"""The rows to tune for a workload of very many calls: few, and each serving a range of them."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..ops import Operation, Scope, operation
from ..runtime.selection import Row, round_up
from ..runtime.signature import Shape, describe
from ..workloads.layer import LayerCall
from .schedule import planned_shapes

ROWS, CALLS_PER_ROW = 80, 16  # the layer's calls get this many rows, or one for so many of them if that is more
MOST_EXACT = 256  # shapes of decode or prefill that get a row each

Sizes = tuple[int, ...]  # one for each axis
OperationCall = tuple[Operation, Shape, Shape]  # with what is fixed of its grid, and the other sizes of one call

_operation = functools.cache(operation)


def steps(call: LayerCall) -> Iterator[OperationCall]:
    """Each tuned operation that the layer calls."""
    from ..runtime.layer import schedule  # imports torch, which no other way of choosing shapes needs

    own, model, tokens = call.deployment, call.deployment.model, call.batch * call.q_len
    sizes = schedule.Shape(own.heads, model.qk_nope_head_dim, model.v_head_dim, True, False, 1, 1, 1)
    options = schedule.Options(call.q_len, call.kv_len)
    plan = schedule.schedule_for(sizes, options, tokens, call.batch, call.kv_len)
    expanded = {plan.rows(number, tokens) for number in (0, 1, plan.passes - 1) if 0 <= number < plan.passes}
    gemm = _operation("fp8_block_gemm" if own.fp8_weights else "qkv_a_gemm")
    for name, (n, k) in own.projections.items():
        for m in expanded if name == "kv_b" else [tokens]:
            yield gemm, {**gemm.keys_for(own)[0], "n": n, "k": k}, {"m": m}
    if not plan.passes:
        for op in map(_operation, ("mla_gen_pre", "mla_gen_post")):
            yield from ((op, fixed, {"tokens": tokens}) for fixed in op.keys_for(own))
    op = _operation("mla_prefill" if plan.passes else "mla_decode")
    sequences = {"batch": call.batch, "q_len": call.q_len, "kv_len": call.kv_len}
    yield from (_attention_step(op, {**fixed, **sequences}) for fixed in op.keys_for(own))


def _attention_step(op: Operation, shape: Shape) -> OperationCall:
    """Prefill's rows count heads and sequences together, so the usual heads do for all."""
    kept = ("heads", "q_len") if op.name == "mla_decode" else ()
    return op, {**op.key(shape), **{name: shape[name] for name in kept}}, shape


def _sizes(op: Operation, shape: Shape) -> Sizes:
    return tuple(op.sizes(shape).values())


def _serving(op: Operation, call: Sizes, rows: Iterable[Sizes]) -> Sizes:
    axes = op.signature.axes
    named = [Row(dict(zip(axes, row, strict=True)), "") for row in rows]
    return tuple(round_up(named, dict(zip(axes, call, strict=True)), axes).up_to.values())


class _Group:
    """The rows of one key. Where there are several axes, they also agree in the first, such as their heads."""

    def __init__(self, op: Operation) -> None:
        self.op, self.shapes, self.calls = op, dict[Sizes, Shape](), Counter[Sizes]()

    def merges(self) -> Iterator[tuple[float, Sizes, Sizes]]:
        """Each row that a larger one could stand in for: the loss, the row, and that one.

        The loss follows the number of its calls and how much they grow. Growth counts for less in large rows, which
        fill the card with any tile.
        """
        for row in self.shapes if len(self.shapes) > 1 else ():
            heir = _serving(self.op, row, self.shapes.keys() - {row})
            if all(new >= old for new, old in zip(heir, row, strict=True)):
                growth = math.log(math.prod(heir) / math.prod(row)) / math.log(2 * math.prod(row))
                yield self.calls[row] * growth, row, heir


def _rounded(calls: Iterable[OperationCall], scope: Scope) -> list[_Group]:
    """The rows of the usual grid that these calls round up to, and its tops."""
    asked: dict[tuple[str, str], tuple[Operation, Shape, Counter[Sizes]]] = {}
    for op, fixed, sizes in calls:
        _, _, counts = asked.setdefault((op.name, describe(fixed)), (op, fixed, Counter()))
        counts[_sizes(op, {**fixed, **sizes})] += 1
    groups: dict[tuple[object, ...], _Group] = {}
    for op, fixed, counts in asked.values():
        grid, used = {_sizes(op, shape): shape for shape in op.usual_shapes(fixed, scope)}, Counter[Sizes]()
        for call, count in counts.items():
            used[_serving(op, call, grid)] += count
        for shape in planned_shapes(op, [grid[row] for row in used], scope):
            row = _sizes(op, shape)
            group = groups.setdefault((op.name, describe(op.key(shape)), row[:-1][:1]), _Group(op))
            group.shapes.setdefault(row, shape)
            group.calls[row] += used[row]
    return list(groups.values())


def _thin(groups: Sequence[_Group], allowed: int) -> None:
    """Drops the least missed row, while there are too many and one has a larger row to take its calls."""
    best = {group: min(group.merges(), default=None) for group in groups}
    for _ in range(sum(len(group.shapes) for group in groups) - allowed):
        if not (possible := {group: merge for group, merge in best.items() if merge}):
            break
        group = min(possible, key=possible.__getitem__)
        _, row, heir = possible[group]
        del group.shapes[row]
        group.calls[heir] += group.calls[row]
        best[group] = min(group.merges(), default=None)


def layer_rows(calls: Sequence[LayerCall], scope: Scope) -> dict[str, list[Shape]]:
    """By operation. Over a cached context decode is most of the time, so it then keeps all its rows, as extras."""
    groups = _rounded((step for call in calls for step in steps(call)), scope)
    spared = "mla_decode" if any(call.kv_len > call.q_len for call in calls) else None
    _thin([group for group in groups if group.op.name != spared], max(ROWS, len(calls) // CALLS_PER_ROW))
    rows: dict[str, list[Shape]] = {}
    for group in groups:
        rows.setdefault(group.op.name, []).extend(group.shapes.values())
    return rows


def are_too_many(op: Operation, shapes: Sequence[Shape]) -> bool:
    """Whether these should go through `attention_rows`."""
    is_whole = all(map(op.is_whole, shapes))
    return op.name in ("mla_decode", "mla_prefill") and is_whole and len(set(map(describe, shapes))) > MOST_EXACT


def attention_rows(op: Operation, shapes: Sequence[Shape], scope: Scope) -> list[Shape]:
    groups = _rounded((_attention_step(op, shape) for shape in shapes), scope)
    return [shape for group in groups for shape in group.shapes.values()]
