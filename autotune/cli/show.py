"""tilefit show."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import UserError
from ..ops import Use
from ..runtime.selection import Gpu, NotTunedError
from ..runtime.signature import Shape, describe
from ..spaces.space import Candidate, Space, load_space
from ..tables.catalog import Listing
from ..tables.format import Table, as_json
from ..tables.store import Results
from . import options
from .output import print_columns, print_json
from .shapes import Settings, asked_shapes


def show(
    name: Annotated[str | None, Argument(metavar="[OP]", help="An operation. Default: all.")] = None,
    slugs: options.Slugs = None,
    shape: Annotated[str | None, Option(help="Explain the choice for one call, such as m=8,n=2112,k=7168.")] = None,
    source: Annotated[bool, Option("--source", help="With --shape, print that kernel's code.")] = False,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
) -> None:
    """Print the tables, or which kernel a shape gets and why. Needs no GPU."""
    if source and shape is None:
        raise UserError("--source prints one kernel. Say which, as in --shape m=8,n=2112,k=7168.")
    ops = options.tuned_operations(None if name is None else [name], with_shape=shape is not None)
    results = options.readable(folder)
    asked = asked_shapes(ops, [] if shape is None else [shape], None, Settings())
    ops = [op for op in ops if asked[op.name]] or ops
    subject = f" of {' or '.join(op.name for op in ops)}" if name or shape else ""
    subject += f" for {' or '.join(slugs)}" if slugs else ""
    no_table = UserError(f"{results.folder} holds no table{subject}. Run `tilefit tune`, or give --results.")
    if shape is None:
        if not (tables := [(op, slug, table) for op in ops for slug, table in results.tables(op, slugs).items()]):
            raise no_table
        if json:
            return print_json([{**as_json(row), "gpu": slug, "op": t.op} for _, slug, t in tables for row in t.rows])
        for op, slug, table in tables:
            _print_table(slug, table, op.baseline)
        return None

    if ops[0].use is Use.LAYER:
        raise UserError(
            f"a row of {ops[0].name} names several kernels. Run `tilefit show {ops[0].name} --json` for them."
        )
    answers = [
        answer
        for op in ops
        for answer in _explain_on_cards(load_space(op, spaces or ()), results, slugs, asked[op.name][0], source)
    ]
    if not answers:
        raise no_table
    if json:
        return print_json(answers)
    for answer in answers:
        print(f"{answer['op']} at {describe(answer['shape'])} on {answer['gpu']}: {answer['kernel']}")
        print(*(f"  {step}" for step in answer["why"]), sep="\n")
        if source:
            print(f"\n{answer['source'] or 'The vendor library serves this call, so there is no source.'}")
    return None


def _print_table(slug: str, table: Table, baseline: str) -> None:
    print(f"{slug}/{table.op}: {table.gpu.name}, serial microseconds on a cold cache")
    lines = [
        [
            describe(row.shape), *map(float, (row.time_us, row.baseline_us)), row.baseline_us / row.time_us,
            float(row.floor_us), f"{Candidate(row.variant, tuple(row.config.items()))}{' (edge)' if row.edge else ''}",
        ]
        for row in table.rows
    ]  # fmt: skip
    print_columns(["up to", "us", baseline, "speed-up", "floor", "kernel"], lines)


def _explain_on_cards(
    space: Space, results: Results, slugs: list[str] | None, shape: Shape, with_source: bool
) -> Iterator[dict[str, Any]]:
    """For the named cards, or those with a table. Each may borrow from the tables of cards with the same chip."""
    tables = results.tables(space.op)
    for slug in dict.fromkeys(slugs or tables):
        if gpu := tables[slug].gpu.as_gpu() if slug in tables else _card_named(results, slug):
            lenders = {other: t for other, t in tables.items() if other == slug or _lends(t.gpu.as_gpu(), gpu)}
            if lenders:
                yield _explain(Listing(space, lenders), slug, gpu, shape, with_source)


def _card_named(results: Results, slug: str) -> Gpu | None:
    """Any of its tables describes it."""
    tables = (table for op in options.tuned_operations(None) for table in results.tables(op, [slug]).values())
    return next((table.gpu.as_gpu() for table in tables), None)


def _lends(other: Gpu, gpu: Gpu) -> bool:
    return other != gpu and other.chip == gpu.chip


def _explain(listing: Listing, slug: str, gpu: Gpu, shape: Shape, with_source: bool) -> dict[str, Any]:
    space = listing.space
    try:
        choice = listing.choose(shape, gpu)
    except NotTunedError as error:
        raise UserError(str(error)) from None
    order, why = listing.orders[choice.kernel], choice.steps
    answer: dict[str, Any] = {"gpu": slug, "op": space.op.name, "shape": shape, "kernel": str(order.candidate)}
    answer |= {"variant": order.candidate.variant, "config": order.candidate.config, "why": why, "row": None}
    if choice.row and choice.card:
        result = listing.result(choice.card, space.op.key(shape), choice.row)
        answer["row"] = as_json(result)
        why.append(
            f"at {describe(result.shape)} it took {result.time_us} us, and {space.op.baseline} {result.baseline_us}"
        )
    if choice.warning:
        why.append(f"the warning: {choice.warning}")
    if with_source:
        from ..codegen.recipe import recipe_for

        answer["source"] = recipe_for(space, *order).source
    return answer
