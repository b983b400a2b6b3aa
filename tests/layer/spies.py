"""Gets between a package's layer and the references that serve it on the CPU."""

import functools
import importlib


def intercept(monkeypatch, kernels, reference, spy):
    """`spy` takes the reference and its keywords. The layer binds afresh, so that it sees this and other patches."""
    name, _, function = reference.partition(".")
    module = importlib.import_module(f"{kernels.__name__}.runtime.reference.{name}")
    real, usual = getattr(module, function), kernels.MLALayer.kernels
    monkeypatch.setattr(module, function, functools.wraps(real)(lambda **given: spy(real, **given)))
    monkeypatch.setattr(kernels.MLALayer, "kernels", type(usual)(usual.dispatchers, usual.catalog))
