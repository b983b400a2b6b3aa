"""Stands in for `autotune.measure.layer_on_gpu`. The script's `layer` may have:

gains       what a kernel takes off the chained layer's 100 us, by "step:name"
clashes     pairs of those that gain nothing together
wrong       those with which the layer is wrong
slowed      microseconds added to each arrangement but the baseline
absorbs     the most new tokens at which the absorbed form is the faster
too_large   whether no call fits
"""

from autotune.measure.reports import Failure, LayerRace, Race, Timing
from tests.fake_gpu.rig import ERROR, SPREAD_US, identify, note, script

BASELINE_US = 100.0


def race_steps(shape, package, reader, arrangements):
    layer, times = script().get("layer", {}), []
    named = [{f"{step}:{identify(folder)[0]}" for step, folder in one.items()} for one in arrangements]
    note("steps", arrangements=[sorted(names) for names in named], **shape)
    if layer.get("too_large"):
        return None
    for names in named:
        if names & set(layer.get("wrong", ())):
            return Failure("wrong: the layer is")
        clashing = {name for pair in layer.get("clashes", ()) if names >= set(pair) for name in pair[1:]}
        us = BASELINE_US + layer.get("slowed", 0) - sum(layer.get("gains", {}).get(n, 0) for n in names - clashing)
        times.append(Timing(us + 1, SPREAD_US, us))
    return LayerRace(Race(times, Timing(BASELINE_US + 1, SPREAD_US), 1.0), [ERROR] * len(times))


def race_forms(shape, package, reader):
    note("forms", **shape)
    absorbed = BASELINE_US * shape["q_len"] / script().get("layer", {}).get("absorbs", 200)
    return LayerRace(Race([Timing(absorbed, SPREAD_US)], Timing(BASELINE_US, SPREAD_US), 1.0), [ERROR])
