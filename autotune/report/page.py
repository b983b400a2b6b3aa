"""Puts the page together. Its template escapes everything but the plots, which escape their own text."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from .. import __version__
from ..ops import Operation
from ..paths import TEMPLATES
from ..runtime.signature import describe
from ..search.study import trials_behind
from ..tables.format import Table
from . import plots, searches
from .races import Race, Run
from .roofline import roofline
from .sheet import sheets


class Part(NamedTuple):
    gpu: str  # its slug
    op: Operation
    table: Table


def page(parts: Sequence[Part], runs: Sequence[tuple[str, Run]], baselines: dict[str, str]) -> str:
    """`runs` come with their files' names. `baselines` names that of each operation whose races are shown."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    cards = [_card([part for part in parts if part.gpu == gpu]) for gpu in sorted({part.gpu for part in parts})]
    return environment.get_template("page.html.j2").render(
        version=__version__, describe=describe, cards=cards, runs=[_run(*run, baselines) for run in runs]
    )


def _card(parts: Sequence[Part]) -> dict[str, Any]:
    roofs = roofline([(part.op, part.table.rows) for part in parts])
    return {"gpu": parts[0].table.gpu, "roofs": roofs and plots.roofs(roofs), "sections": list(map(_section, parts))}


def _section(part: Part) -> dict[str, Any]:
    op, rows = part.op, part.table.rows
    gains = [row.baseline_us / row.time_us for row in rows if row.backend != "vendor"]
    trials = [found for row in rows if not row.edge and (found := trials_behind(row.study))]
    curves = list(filter(None, map(searches.progress, trials)))
    return {
        "op": op,
        "rows": len(rows),
        "generated": len(gains),
        "gain": statistics.geometric_mean(gains) if gains else None,
        "floor_share": statistics.median(row.floor_us / row.time_us for row in rows),
        "variants": sorted({row.variant for row in rows if row.backend != "vendor"}),
        "sheets": [(sheet, plots.times(sheet, op.baseline)) for sheet in sheets(op, rows)],
        "searches": len(curves),
        "progress": plots.searches(curves) if curves else None,
        "knobs": searches.knobs(rows, trials),
    }


def _run(name: str, run: Run, baselines: dict[str, str]) -> dict[str, Any]:
    by_op: dict[str, list[Race]] = {}
    for race in run.rows:
        if race.op in baselines:
            by_op.setdefault(race.op, []).append(race)
    return {"name": name, "gpu": run.gpu, "plots": {op: plots.races(own, baselines[op]) for op, own in by_op.items()}}
