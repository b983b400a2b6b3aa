"""Stands in for `autotune.measure.on_gpu` in the real worker process. A script says how each kernel behaves.

A kernel's entry in the script may have:
  us, per_m    its time is us + per_m * m, where a batch stands in for m
  slow_at      an m at which it takes twice `us`
  us_at        other times, by m
  tile         its time is that of m rounded up to a multiple of this
  us_on        other times, by device
  in_a_heat    what its time is multiplied by in a heat
  fault        "crash", "raise", "memory" or "hang" in its trial, "heat" to crash there, or "race" also in a play-off
  fault_in_company  that of its trial in a worker that takes turns
  wrong_at     the values of m at which it is wrong
  wrong_in     the dtype in which it is wrong
  wrong_with   some entries of the shapes at which it is wrong

The script itself may have:
  peers         each installed peer's time, or "crash"
  fault         that of every kernel
  trial_s       how long a trial takes
  held_at       the values of m whose trials wait for another script
  too_large_on  the values of m that do not fit, by device
  gate_full_at  the values of m that fit, but not with the gate's tensors
  most_m        the largest m that fits, and most_m_in_company that for a worker that takes turns
  cards         the name of each device
  uuid          what nvidia-smi is asked about
"""

import functools
import importlib
import json
import os
import re
import signal
import sys
import time
import types
from pathlib import Path

from autotune.bench import Benchmark, LayerTime, PeerResult
from autotune.errors import UserError
from autotune.measure import turns
from autotune.measure.reports import Failure, Host, Race, Timing
from autotune.ops import operation
from autotune.runtime.layer import SPARSE_FUSED
from autotune.runtime.selection import Gpu, select

GPU = Gpu("Fake Card", 90, 132, 232448)
FOLDER = "FAKE_GPU_FOLDER"
SPREAD_US, ERROR = 0.05, 0.001


def script():
    return json.loads(Path(os.environ[FOLDER], "script.json").read_text())


def device():
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def note(event, **facts):
    with Path(os.environ[FOLDER], "log").open("a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), "device": device(), **facts}) + "\n")


@functools.cache
def identify(kernel):
    """The candidate and the dtype that a kernel's folder was built for."""
    plan = (kernel / "plan.py").read_text()
    return re.search(r"plan of (\S+),", plan)[1], re.search(r"call.dtype == '(\w+)'", plan)[1]


def behaviour(name):
    return script()["kernels"].get(name, {})


def time_us(name, shape):
    m, entry = shape.get("m", shape.get("batch", 0)), behaviour(name)
    if str(m) in entry.get("us_at", {}):
        return entry["us_at"][str(m)]
    if device() in entry.get("us_on", {}):
        return entry["us_on"][device()]
    if m == entry.get("slow_at"):
        return 2 * entry["us"]
    return entry.get("us", 50.0) + entry.get("per_m", 0) * (m + -m % entry.get("tile", 1))


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise type("OutOfMemoryError", (RuntimeError,), {})("CUDA out of memory")


def identify_gpu():
    return script().get("uuid")


def take_turns():
    turns.join(device() or "", lambda: None)


def in_company(entry, name):
    return (turns._joined and entry.get(f"{name}_in_company")) or entry.get(name)


def describe_host():
    note("start")
    name = script()["cards"][device()] if "cards" in script() else GPU.name
    if name is None:
        raise UserError("this command needs a CUDA GPU")
    return Host(GPU._replace(name=name), {"driver": script().get("driver", "1")})


def prepare(op, shape):
    facts = script()
    if shape.get("m") in facts.get("too_large_on", {}).get(device(), ()):
        return False
    most = in_company(facts, "most_m")
    return most is None or shape["m"] <= most


def is_wrong(kernel, shape):
    name, dtype = identify(kernel)
    assert dtype == shape["dtype"]
    if shape.get("m") in script().get("gate_full_at", ()):
        run_out_of_memory()
    if "wrong_with" in (entry := behaviour(name)):
        return entry["wrong_with"].items() <= shape.items()
    return shape.get("m") in entry.get("wrong_at", ()) or dtype == entry.get("wrong_in")


def verify(op, probes):
    for kernel, shape, _ in probes:
        note("verify", kernel=identify(kernel)[0], **shape)
        if is_wrong(kernel, shape):
            return Failure(f"wrong at m={shape.get('m')} in {shape['dtype']}")
    return ERROR


def trial(op, shape, kernel, best_us):
    name, _ = identify(kernel)
    note("trial", kernel=name, at=time.monotonic(), **shape)
    time.sleep(script().get("trial_s", 0))
    while shape.get("m") in script().get("held_at", ()):
        time.sleep(0.05)
    match in_company(behaviour(name), "fault") or script().get("fault"):
        case "crash":
            crash()
        case "raise":
            raise RuntimeError("an illegal memory access was encountered\nadvice that nobody needs")
        case "memory":
            run_out_of_memory()
        case "hang":
            time.sleep(600)
    return Failure("wrong") if is_wrong(kernel, shape) else time_us(name, shape)


def heat(op, shape, kernels):
    names = [identify(kernel)[0] for kernel in kernels]
    note("heat", kernels=names, **shape)
    if any(behaviour(name).get("fault") in ("race", "heat") for name in names):
        crash()
    times = (time_us(name, shape) * behaviour(name).get("in_a_heat", 1) for name in names)
    return [Failure("wrong") if is_wrong(kernel, shape) else us for kernel, us in zip(kernels, times, strict=True)]


def race(op, shape, kernels, reader, baseline=None):
    names = [identify(kernel)[0] for kernel in kernels]
    note("race", kernels=names, **shape)
    if any(behaviour(name).get("fault") == "race" for name in names):
        crash()
    *ours, baseline = (time_us(name, shape) for name in (*names, identify(baseline)[0] if baseline else "cublas"))
    return Race([Timing(us, SPREAD_US, us) for us in ours], Timing(baseline, SPREAD_US), 1.0)


def benchmark(op, shape, package, reader, baseline, peers):
    """Takes the kernel from the package's own table. Its __init__ is skipped, as that imports torch."""
    sys.modules[package.name] = types.ModuleType(package.name)
    sys.modules[package.name].__path__ = [str(package)]
    catalog, signature = getattr(importlib.import_module(f"{package.name}.table"), op.upper()), operation(op).signature
    kernel = package / "kernels" / select(catalog, signature, signature.dense_call(**shape), GPU, lambda _: None).kernel
    if is_wrong(kernel, shape):
        return Failure("wrong")
    return Benchmark(race(op, shape, [kernel], reader, baseline), ERROR, 7.0, 8.0, list(map(peer_result, peers)))


def peer_result(name):
    us = script().get("peers", {}).get(name)
    if us == "crash":
        crash()
    return PeerResult(name, "timed", "", us, 2 * ERROR, ERROR) if us else PeerResult(name, "missing", "not installed")


def time_layer(call, package, reader):
    """The script's `layer` has its `us` and `per_token`, and the tokens at which it is `wrong` or will `crash`."""
    entry, tokens = script().get("layer", {}), call.batch * call.q_len
    source = (package / "__init__.py").read_text()
    table = (package / "table.py").read_text()
    held = {"has_sparse": "sparse_mla" in source, "fuses_sparse": all(name.upper() in table for name in SPARSE_FUSED)}
    note("layer", has_layer="class MLALayer" in source, **held, **call.shape)
    if tokens in entry.get("crash", ()):
        crash()
    if tokens > script().get("most_m", tokens):
        return None
    if tokens in entry.get("wrong", ()):
        return Failure("wrong")
    us = entry.get("us", 100.0) + entry.get("per_token", 0) * tokens
    return LayerTime(us, SPREAD_US, ERROR, **({"floor_us": us / 4, "baseline_us": 7 * us} if call.is_sparse else {}))
