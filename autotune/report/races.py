"""Reads what `tilefit bench --json` printed. Peers' times come only from there, with ours of the same run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import read_json
from ..records import parse
from ..tables.format import Card


@dataclass(frozen=True)
class PeerTime:
    name: str
    time_us: float | None = None
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Race:
    op: str
    shape: dict[str, int | str]
    time_us: float
    baseline_us: float | None = None  # the layer has neither this nor a floor
    floor_us: float | None = None
    peers: list[PeerTime] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    gpu: Card
    rows: list[Race]
    extra: dict[str, Any] = field(default_factory=dict)


def read_run(path: Path) -> Run:
    data = read_json(path)
    if not isinstance(data, dict) or "format" in data or not data.get("rows") or "gpu" not in data:
        raise UserError(f"{path} holds no times from `bench`. Write it with `tilefit bench --peers --json > FILE`.")
    run = parse(Run, data, f"{path}:")
    for i, race in enumerate(run.rows):
        times = race.time_us, race.baseline_us, race.floor_us, *(peer.time_us for peer in race.peers)
        if any(time is not None and time <= 0 for time in times):
            raise UserError(f"{path}: rows[{i}]: its times must be positive. Run `tilefit bench` again.")
    return run
