"""tilefit show."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import UserError
from ..ops import Operation, Scope, operation
from ..runtime.selection import Gpu, NotTunedError
from ..runtime.signature import Shape, describe
from ..tables.catalog import Listing, package_listings
from ..tables.coverage import Coverage, Wanted, coverage
from ..tables.format import as_json
from ..tables.narrowing import narrowed
from ..tables.overlay import Layers, Merged, Overlay, merged
from ..tables.row_kernels import Spaces, load_spaces, timed_shape
from . import options
from .any_length import with_any_length
from .coverage_report import Flags, print_coverage
from .output import print_columns, print_json, tell
from .shapes import Settings, asked_shapes

NO_SOURCE = "The vendor library serves this call, or its row names no kernel, so there is no source."


def show(
    name: Annotated[str | None, Argument(metavar="[OP]", help="An operation. Default: all.")] = None,
    slugs: options.Slugs = None,
    shapes: Annotated[
        list[str] | None, Option("--shape", help="Explain one call's kernel, as of m=8,n=2112,k=7168. Repeatable.")
    ] = None,
    source: Annotated[bool, Option("--source", help="With --shape, print that kernel's code.")] = False,
    models: options.Models = None,
    tps: options.Tp = None,
    dtypes: options.Dtype = None,
    kv_dtypes: options.KvDtype = None,
    page_sizes: options.PageSize = None,
    q_lens: options.QLen = None,
    weights: options.Weights = None,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
) -> None:
    """Print the tables, what they cover of a model, or which kernel a shape gets and why. Needs no GPU."""
    if source and not shapes:
        raise UserError("--source prints one kernel. Say which, as in --shape m=8,n=2112,k=7168.")
    fitting: Flags = {
        "--dtype": dtypes, "--kv-dtype": kv_dtypes, "--page-size": page_sizes, "--q-len": q_lens, "--weights": weights,
    }  # fmt: skip
    if models and shapes:
        raise UserError("--model lists what is tuned for a deployment, and --shape explains one call. Give only one.")
    if not models and (flag := next((flag for flag, given in {"--tp": tps, **fitting}.items() if given), None)):
        raise UserError(f"{flag} fits a model to a deployment. Add one, as in --model deepseek-v3, or leave it out.")
    ops = options.tuned_operations(None if name is None else [name], with_shape=bool(shapes))
    if models:
        wanted = [
            (settings.deploy(model, tp), Scope(q_len=settings.q_len or 1))
            for model, tp, settings in itertools.product(models, tps or [1], Settings.combinations(*fitting.values()))
        ]
        flags = {"--model": models, "--tp": tps, **fitting, "--space": spaces, "--results": [folder] if folder else []}
        return print_coverage(_cover_on_cards(ops, wanted, spaces or (), folder, slugs), flags, json)
    overlay = options.overlaid(folder)
    asked = asked_shapes(ops, shapes, None, Settings())
    ops = [op for op in ops if asked[op.name]] or ops
    subject = f" of {' or '.join(op.name for op in ops)}" if name or shapes else ""
    subject += f" for {' or '.join(slugs)}" if slugs else ""
    no_table = UserError(f"there is no table{subject}. Run `tilefit tune`, or give --results.")
    if not shapes:
        if not (tables := [(op, card) for op in ops for card in merged(op, overlay.layers(op, slugs))]):
            raise no_table
        if json:
            rows = [
                {**as_json(row), "gpu": card.slug, "op": op.name, "origin": _origin(overlay, row in card.own)}
                for op, card in tables
                for row in card.table.rows
            ]
            return print_json(rows)
        for op, card in tables:
            _print_table(overlay, op, card)
        return None

    answers = [
        answer
        for op in ops
        for shape in asked[op.name]
        for answer in _explain_on_cards(load_spaces([op], spaces or ()), overlay, slugs, shape, source)
    ]
    if not answers:
        raise no_table
    if json:
        return print_json(answers)
    for answer in answers:
        tell(f"{answer['op']} at {describe(answer['shape'])} on {answer['gpu']}: {answer['kernel']}")
        row = answer["row"] and answer["row"]["shape"]
        tell(*(f"  {with_any_length(operation(answer['op']), row, step)}" for step in answer["why"]))
        if source:
            tell(f"\n{answer['source'] or NO_SOURCE}")
    return None


def _origin(overlay: Overlay, is_own: bool) -> str:
    return f"{overlay.own.folder}/" if is_own else "shipped"


def _print_table(overlay: Overlay, op: Operation, card: Merged) -> None:
    slug, table, own = card
    tell(f"{slug}/{table.op}: {table.gpu.name}, serial microseconds on a cold cache")
    lines = [
        [
            with_any_length(op, row.shape, describe(row.shape)), *map(float, (row.time_us, row.baseline_us)),
            row.baseline_us / row.time_us, float(row.floor_us), f"{row.winner}{' (edge)' if row.edge else ''}",
            _origin(overlay, row in own),
        ]
        for row in table.rows
    ]  # fmt: skip
    print_columns(["up to", "us", op.baseline, "speed-up", "floor", "kernel", "from"], lines)


def _explain_on_cards(
    spaces: Spaces, overlay: Overlay, slugs: list[str] | None, shape: Shape, with_source: bool
) -> Iterator[dict[str, Any]]:
    """For the named cards, or those with a table."""
    layers = overlay.layers(next(iter(spaces.values())).op)
    cards = {slug: table.gpu.as_gpu() for _, slug, table in layers.each()}
    for slug in dict.fromkeys(slugs or sorted(cards)):
        if (gpu := cards.get(slug) or _card_named(overlay, slug)) and any(layers.for_chip(gpu)):
            yield _explain(_listing_on(spaces, layers, slug, gpu), overlay, slug, gpu, shape, with_source)


def _cover_on_cards(
    ops: Sequence[Operation], wanted: Wanted, additions: Sequence[Path], folder: Path | None, slugs: list[str] | None
) -> dict[str, list[Coverage]]:
    """By slug: for the named cards, or all that have any table."""
    deployments = [deployment for deployment, _ in wanted]
    if not (called := [op for op in ops if any(map(op.keys_for, deployments))]):
        why = ops[0].use.unused_by(deployments[0]) or "has no kernels for that model's head dimensions"
        raise UserError(f"{ops[0].name} {why}. Name no operation, to list those that it calls.")
    overlay = options.overlaid(folder)
    cards = {slug: gpu for slug in slugs or sorted(overlay.cards()) if (gpu := _card_named(overlay, slug))}
    if not cards:
        raise UserError("there is no table, and so no card. Run `tilefit tune` with these flags, or give --results.")
    covered: dict[str, list[Coverage]] = {slug: [] for slug in cards}
    for op in called:
        spaces = load_spaces([op], additions)
        layers = overlay.layers(op).mapped(functools.partial(narrowed, op, wanted=deployments))
        for slug, gpu in cards.items():
            covered[slug] += coverage(_listing_on(spaces, layers, slug, gpu), wanted, gpu)
    return covered


def _listing_on(spaces: Spaces, layers: Layers, slug: str, gpu: Gpu) -> Listing:
    """Of the first space's operation. A card may borrow from the tables of cards with the same chip."""
    (space, *steps), like = spaces.values(), layers.for_chip(gpu)
    own = {other: table for other, table in like.own.items() if other == slug or table.gpu.as_gpu() != gpu}
    parts = [(space, like._replace(own=own)), *((step, Layers({}, {})) for step in steps)]
    return package_listings(parts, [gpu.arch])[0]


def _card_named(overlay: Overlay, slug: str) -> Gpu | None:
    """Any of its tables describes it."""
    tables = (table for op in options.tuned_operations(None) for *_, table in overlay.layers(op, [slug]).each())
    return next((table.gpu.as_gpu() for table in tables), None)


def _explain(
    listing: Listing, overlay: Overlay, slug: str, gpu: Gpu, shape: Shape, with_source: bool
) -> dict[str, Any]:
    op = listing.space.op
    try:
        winner, kernels, steps, row, is_own, warning = listing.explain(shape, gpu)
    except NotTunedError as error:
        raise UserError(str(error)) from None
    why, answer = list(steps), dict[str, Any](gpu=slug, op=op.name, shape=shape, kernel=str(winner))
    answer |= {"variant": winner.variant, "config": winner.config, "why": why, "row": None, "origin": None}
    if row:
        answer |= {"row": as_json(row), "origin": _origin(overlay, is_own)}
        why.append(f"that row is yours, from {answer['origin']}" if is_own else "that row ships with tilefit")
        why.append(f"at {describe(timed_shape(row))} it took {row.time_us} us, and {op.baseline} {row.baseline_us}")
    if warning:
        why.append(f"the warning: {warning}")
    if with_source:
        from ..codegen.recipe import recipe_for

        answer["source"] = "\n".join(filter(None, (recipe_for(*one, gpu.arch).source for one in kernels.values())))
    return answer
