"""Stands in for `autotune.measure.layer_on_gpu`. The script's `layer` may have:

gains       what a kernel takes off the chained layer's 100 us, by "step:name"
alone       more of those, which are lost between other kernels
clashes     pairs of those that gain nothing together
wrong       those with which the layer is wrong
slowed      microseconds added to each arrangement but the baseline
absorbs     the most new tokens at which the absorbed form is the faster
too_large   whether no call fits
"""

from pathlib import Path

from autotune.measure.reports import Failure, LayerRace, Race, Timing
from autotune.ops import operation
from autotune.ops.layer_step.steps import step_shapes
from autotune.runtime.selection import select
from tests.fake_gpu.rig import ERROR, GPU, SPREAD_US, identify, note, script

BASELINE_US = 100.0


def race(shape, reader, catalogs, field, baseline, in_company):
    """Also notes the kernel that the catalogs give o_proj, which a row may leave open."""
    signature, call = operation("qkv_a_gemm").signature, step_shapes(shape)["o"]
    choice = select(catalogs["qkv_a_gemm"], signature, signature.dense_call(**call), GPU, lambda _: None)
    note("usual", o=identify(Path(choice.kernel))[0])
    return race_forms(shape) if baseline == "expanded" else race_steps(shape, field, in_company)


def race_steps(shape, arrangements, in_company):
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
        us -= 0 if in_company else sum(layer.get("alone", {}).get(name, 0) for name in names)
        times.append(Timing(us + 1, SPREAD_US, us))
    return LayerRace(Race(times, Timing(BASELINE_US + 1, SPREAD_US), 1.0), [ERROR] * len(times))


def race_forms(shape):
    note("forms", **shape)
    absorbed = BASELINE_US * shape["q_len"] / script().get("layer", {}).get("absorbs", 200)
    return LayerRace(Race([Timing(absorbed, SPREAD_US)], Timing(BASELINE_US, SPREAD_US), 1.0), [ERROR])
