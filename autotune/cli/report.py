"""tilefit report."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import UserError
from ..tables.narrowing import narrowed
from ..tables.overlay import merged
from . import options
from .output import print_json, require_output, tell, write_output


def report(
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    ops: options.Ops = None,
    models: options.Models = None,
    tps: options.Tp = None,
    slugs: options.Slugs = None,
    benches: Annotated[
        list[Path] | None,
        Option("--bench", metavar="FILE.json", help="What `bench --peers --json` printed, to plot too. Repeatable."),
    ] = None,
    spaces: options.Spaces = None,
    folder: options.Folder = None,
    json: options.Json = False,
) -> None:
    """Write one page of plots, which needs no network. Needs no GPU."""
    from ..report.races import read_run

    chosen, deployments = options.tuned_operations(ops), options.deployments(models, tps)
    overlay = options.overlaid(folder)
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is not a page's name. Give one that ends in .html.")
    require_output(out)
    runs = [(path.name, read_run(path)) for path in benches or ()]
    tables = [
        (slug, op, table)
        for op in chosen
        for slug, whole, _ in merged(op, overlay.layers(op, slugs))
        if (table := narrowed(op, whole, deployments)).rows
    ]
    if not (tables or runs):
        raise UserError("there is no row to report. Run `tilefit tune`, or give --results.")

    from ..report.page import Part, page

    write_output(out, page([Part(*table) for table in tables], runs, {op.name: op.baseline for op in chosen}))
    rows = sum(len(table.rows) for *_, table in tables)
    if json:
        return print_json({"out": str(out), "rows": rows})
    return tell(f"Wrote {out}, with {rows} rows of {len(tables)} tables.")
