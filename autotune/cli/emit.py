"""tilefit emit."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import UserError
from ..ops import Operation, Use, operations
from ..runtime.signature import describe
from ..spaces.space import load_space
from ..tables.catalog import Listing, package_listings
from ..tables.format import Table
from ..tables.narrowing import narrowed
from ..tables.store import Results
from ..workloads.models import Deployment
from . import options
from .output import print_json, say


def emit(
    out: Annotated[Path, Option(metavar="DIR", help="Where pyproject.toml and the package go.")],
    ops: options.Ops = None,
    models: options.Models = None,
    tp: options.Tp = 1,
    slugs: options.Slugs = None,
    archs: Annotated[
        list[str] | None, Option("--arch", metavar="sm_80", help="Add untuned kernels for a card with no table.")
    ] = None,
    name: Annotated[str, Option(help="The package's import name.")] = "mla_kernels",
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
) -> None:
    """Write the winners as a package that needs only torch and cuda-bindings. Needs no GPU."""
    from ..codegen.builder import Builder
    from ..emit.folder import check_destination, write_package
    from ..emit.package import check_name, package_files, parse_arch, visible_archs

    check_name(name)
    deployments, untuned = options.deployments(models, tp), {*map(parse_arch, archs or ()), *visible_archs()}
    results, parts = options.readable(folder), []
    for op in operations(ops):
        tables = {slug: narrowed(op, table, deployments) for slug, table in results.tables(op, slugs).items()}
        parts.append((load_space(op, spaces or ()), tables))
    listings = package_listings(parts, untuned)
    rows = sum(len(table.rows) for listing in listings for table in listing.tables.values())
    if not rows and not archs:
        if not any(space.op.signature.tuned for space, _ in parts):
            raise UserError("these operations have no tables to name a card. Pass --arch, or emit a tuned one too.")
        raise UserError(
            f"{results.folder} has no rows{' for that model' if models else ''}. "
            "Run `tilefit tune` first, or pass --arch for a package of untuned kernels."
        )
    for listing in (one for one in listings if one.space.op.use is not Use.LAYER):
        op, keys = listing.space.op, [group.key for groups in listing.catalog.tables.values() for group in groups]
        for key in (op.key(fixed) for deployment in deployments for fixed in op.keys_for(deployment)):
            if not any(serving in keys for serving in op.signature.serving_keys(key)):
                say(f"warning: {op.name} has no rows for {describe(key)}, so fallbacks will serve it.")
    for slug, names in _lenders_left_out(results, listings, deployments).items() if slugs else ():
        say(
            f"warning: {slug} has rows of {', '.join(names)} that the chosen cards lack and would borrow. "
            f"Add `--gpu {slug}`, or those calls run untuned."
        )
    check_destination(out, name)
    if sys.stderr.isatty():
        say("Compiling the kernels that the cache lacks. From nothing, that takes minutes on a few cores.")
    with Builder() as builder:
        write_package(out, name, *package_files(listings, builder, say))

    kernels = sum(len(listing.orders) for listing in listings)
    built = [f"sm_{arch}" for arch in sorted({arch for listing in listings for arch in listing.catalog.fallbacks})]
    if json:
        print_json({"out": str(out), "name": name, "rows": rows, "kernels": kernels, "archs": built})
    else:
        print(f"Wrote {out / name}: {rows} rows and {kernels} kernels, for {', '.join(built)}.")
        print(f"Run `pip install {shlex.quote(str(out.absolute()))}`, or put that on PYTHONPATH. Then `import {name}`.")


def _lenders_left_out(
    results: Results, listings: Sequence[Listing], deployments: Sequence[Deployment]
) -> dict[str, list[str]]:
    """For each card, the operations in which it has a key that the package lacks for the same chip."""
    chips = {table.gpu.as_gpu().chip for listing in listings for table in listing.tables.values()}
    found: dict[str, list[str]] = {}
    for listing in listings:
        op = listing.space.op
        for slug, table in _readable(results, op, sorted(results.cards() - listing.tables.keys())).items():
            chip = table.gpu.as_gpu().chip
            held = [op.key(row.shape) for t in listing.tables.values() if t.gpu.as_gpu().chip == chip for row in t.rows]
            if chip in chips and any(op.key(row.shape) not in held for row in narrowed(op, table, deployments).rows):
                found.setdefault(slug, []).append(op.name)
    return found


def _readable(results: Results, op: Operation, slugs: Sequence[str]) -> dict[str, Table]:
    """A damaged table of a card that was left out does not stop the package."""
    tables: dict[str, Table] = {}
    for slug in slugs:
        try:
            tables |= results.tables(op, [slug])
        except UserError as error:
            say(f"warning: {error}")
    return tables
