"""The page's plots, as SVG. The same data always gives the same bytes."""

import functools
import io
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from ..runtime.signature import describe
from .races import Race
from .roofline import Roofline
from .sheet import Sheet

P = ParamSpec("P")

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
MARKERS = "os^Dv<>PX"
OURS, BASELINE, FLOOR = COLOURS[0], COLOURS[1], "#767676"
WIDTH_IN, PANEL_IN, MOST_COLUMNS = 11, (2.2, 1.75), 5
STYLE: Any = {
    "svg.fonttype": "none", "svg.hashsalt": "tilefit", "text.parse_math": False, "font.size": 9, "axes.titlesize": 9,
    "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e6e6e6",
    "axes.axisbelow": True, "legend.frameon": False, "lines.markersize": 3.5, "figure.constrained_layout.use": True,
}  # fmt: skip


def _as_svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    @functools.wraps(draw)
    def svg(*args: P.args, **kwargs: P.kwargs) -> str:
        text = io.StringIO()
        with matplotlib.rc_context(matplotlib.rcParamsDefault | STYLE):
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*args, **kwargs).savefig(text, format="svg", metadata=metadata)
        return "<svg" + text.getvalue().partition("<svg")[2]

    return svg


def _log_ticks(axis: Axis, values: Sequence[float], most: int = 5) -> None:
    """At most so many of `values`, spread evenly on a log scale. They are plain numbers, with k for 1024."""
    gap, ticks = math.log(values[-1] / values[0]) / most, [values[0]]
    for value in values[1:]:
        ticks += [value] * (math.log(value / ticks[-1]) > gap)
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: f"{value / 1024:g}k" if value % 1024 == 0 else f"{value:g}")


def _round_ticks(axis: Axis, most: int = 5) -> None:
    """The sparsest series of round numbers that has three in view."""
    low, high = sorted(axis.get_view_interval())
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ([1], [1, 2, 5], [1, 1.5, 2, 3, 5, 7], [tenths / 10 for tenths in range(10, 100)]):
        values = [value for decade in decades for step in steps if low <= (value := step * 10**decade) <= high]
        if len(values) >= 3:
            break
    _log_ticks(axis, values or [low], most)


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper left", ncols=7)


@_as_svg
def times(sheet: Sheet, baseline: str) -> Figure:
    """A panel for each line of the sheet."""
    columns = min(len(sheet.lines), MOST_COLUMNS)
    lines, scale = -(-len(sheet.lines) // columns), max(4 - columns, 1)
    figure = Figure((scale * PANEL_IN[0] * columns + 0.3, min(scale, 1.5) * PANEL_IN[1] * lines + 0.5))
    for place, (title, line) in enumerate(sheet.lines.items(), 1):
        axes, sizes = figure.add_subplot(lines, columns, place, xscale="log", yscale="log"), sorted(line)
        rows = [line[size] for size in sizes]
        axes.plot(sizes, [row.time_us for row in rows], "o-", color=OURS, label="tilefit", zorder=3)
        axes.plot(sizes, [row.baseline_us for row in rows], "s-", color=BASELINE, label=baseline, linewidth=1)
        floors = [row.floor_us if row.floor_us > 0 else math.nan for row in rows]
        axes.plot(sizes, floors, "_--", color=FLOOR, label="floor", linewidth=1)
        axes.set_title(title.replace(",", ", "))
        _log_ticks(axes.xaxis, sizes, 4 * scale)
        _round_ticks(axes.yaxis, 6)
    _legend(figure, figure.axes[0])
    figure.supxlabel(sheet.axis, fontsize=9)
    figure.supylabel("microseconds", fontsize=9)
    return figure


@_as_svg
def races(found: Sequence[Race], baseline: str) -> Figure:
    """A line for each shape, with every other time as a multiple of ours."""
    figure = Figure((WIDTH_IN, 1.1 + 0.24 * len(found)))
    axes = figure.add_subplot(xscale="log")
    others: dict[str, list[tuple[float, int]]] = {"floor": [], baseline: []}
    for place, race in enumerate(found):
        peers = ((_printable(peer.name), peer.time_us) for peer in race.peers)
        for name, time in (("floor", race.floor_us), (baseline, race.baseline_us), *peers):
            others.setdefault(name, []).extend([(time / race.time_us, place)] if time else [])
    axes.axvline(1, color=OURS, label="tilefit")
    looks = zip(itertools.cycle((FLOOR, *COLOURS[1:])), itertools.cycle("|" + MARKERS))
    for (name, points), (colour, marker) in zip(others.items(), looks, strict=False):
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=name, markersize=6)
    varied = {name for race in found for name, _ in race.shape.items() ^ found[0].shape.items()}
    shapes = ({name: race.shape[name] for name in race.shape if name in varied or not varied} for race in found)
    labels = [f"{describe(shape)}: {race.time_us:.1f} µs" for shape, race in zip(shapes, found, strict=True)]
    axes.set_yticks(range(len(found)), list(map(_printable, labels)))
    axes.set(ylim=(len(found) - 0.5, -0.5), xlabel="time, as a multiple of tilefit's")
    _round_ticks(axes.xaxis, 12)
    _legend(figure, axes)
    return figure


def _printable(text: str) -> str:
    """Only what the layout's font can measure."""
    return "".join(letter if letter.isprintable() and letter <= "\xff" else "?" for letter in text[:100])


@_as_svg
def roofs(roofline: Roofline) -> Figure:
    points, terabytes_per_s, teraflops = roofline
    figure = Figure((0.85 * WIDTH_IN, 4.6))
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="FLOPs a byte", ylabel="TFLOP/s")
    for (op, own), marker in zip(points.items(), itertools.cycle(MARKERS)):
        axes.plot(*zip(*own, strict=True), marker, label=op, alpha=0.7, markeredgewidth=0, markersize=4.5)
    intensities = [intensity for own in points.values() for intensity, _ in own]
    corners = sorted([min(intensities) / 1.2, teraflops / terabytes_per_s, max(intensities) * 1.2])
    roof = [min(intensity * terabytes_per_s, teraflops) for intensity in corners]
    axes.plot(corners, roof, color=FLOOR, label=f"{terabytes_per_s:.3g} TB/s, {teraflops:.4g} TFLOP/s")
    _round_ticks(axes.xaxis, 10)
    _round_ticks(axes.yaxis, 10)
    figure.legend(loc="outside right upper", markerscale=1.5)
    return figure


@_as_svg
def searches(curves: Sequence[Sequence[float]]) -> Figure:
    """Each curve is a `progress`. In the median, a search that has ended counts as being at its best."""
    figure = Figure((0.55 * WIDTH_IN, 2.8))
    axes = figure.add_subplot(xlabel="trials", ylabel="best so far, % above the final best")
    medians = [statistics.median(step) for step in itertools.zip_longest(*curves, fillvalue=1.0)]
    for i, curve in enumerate((*curves, medians)):
        look: Any = {"color": FLOOR, "alpha": 0.35, "linewidth": 0.8, "label": "a shape" * (i == 0)}
        look = {"color": OURS, "linewidth": 2, "label": "median", "marker": "."} if curve is medians else look
        axes.step(range(1, len(curve) + 1), [100 * (ratio - 1) for ratio in curve], where="post", **look)
    axes.set_ylim(-1, min(max(axes.get_ylim()[1], 5), 50))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    _legend(figure, axes)
    return figure
