"""tilefit emit."""

import functools
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import UserError
from ..ops import operations
from ..tables.catalog import package_listings
from ..tables.narrowing import narrowed
from ..tables.overlay import merged
from ..tables.row_kernels import load_spaces
from . import options
from .output import print_json, say, tell


def emit(
    out: Annotated[Path, Option(metavar="DIR", help="Where pyproject.toml and the package go.")],
    ops: options.Ops = None,
    models: options.Models = None,
    tps: options.Tp = None,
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
    from ..emit.coverage import lenders_left_out, untuned_keys
    from ..emit.folder import check_destination, write_package
    from ..emit.package import PLUGIN, check_name, package_files, parse_arch, visible_archs

    check_name(name)
    deployments, untuned = options.deployments(models, tps), {*map(parse_arch, archs or ()), *visible_archs()}
    overlay, parts = options.overlaid(folder), []
    for space in load_spaces(operations(ops), spaces or ()).values():
        narrow = functools.partial(narrowed, space.op, wanted=deployments)
        parts.append((space, overlay.layers(space.op, slugs).mapped(narrow)))
    cards = [card for space, layers in parts for card in merged(space.op, layers)]
    rows, own = sum(len(card.table.rows) for card in cards), sum(len(card.own) for card in cards)
    if not rows and not archs:
        if not any(space.op.signature.tuned for space, _ in parts):
            raise UserError("these operations have no tables to name a card. Pass --arch, or emit a tuned one too.")
        raise UserError(
            f"{overlay.own.folder} has no rows{' for that model' if models else ''}, and none are shipped. "
            "Run `tilefit tune` first, or pass --arch for a package of untuned kernels."
        )
    for warning in lenders_left_out(overlay, slugs, parts, deployments):
        say(f"warning: {warning}")
    options.warn_of_strays(overlay.own, "emitted")
    check_destination(out, name)
    options.require_compiling(spaces)
    if sys.stderr.isatty():
        say("Compiling the kernels that the cache lacks. From nothing, that takes minutes on a few cores.")
    with Builder() as builder:
        listings = package_listings(parts, untuned, builder)
        for warning in untuned_keys(listings, deployments):
            say(f"warning: {warning}")
        files, version = package_files(listings, builder, say)
        write_package(out, name, files, version)

    kernels = sum(len(listing.orders) for listing in listings)
    built = [f"sm_{arch}" for arch in sorted({arch for listing in listings for arch in listing.catalog.fallbacks})]
    if json:
        print_json({"out": str(out), "name": name, "rows": rows, "own_rows": own, "kernels": kernels, "archs": built})
    else:
        tell(f"Wrote {out / name}: {rows} rows, {own} of them yours, and {kernels} kernels, for {', '.join(built)}.")
        tell(f"Run `pip install {shlex.quote(str(out.absolute()))}`, or put that on PYTHONPATH. Then `import {name}`.")
        if PLUGIN in files:
            tell("Once it is installed, vLLM takes `--attention-backend TILEFIT_MLA`.")
