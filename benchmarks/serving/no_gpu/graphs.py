"""CUDA graphs, on the CPU.

As on a GPU, a replay repeats the captured kernels on the captured addresses with the captured numbers, and runs none of
the Python around them. So a stale bound, a buffer that has moved or a branch that was frozen gives a wrong answer here
too. Unlike a GPU, a capture also runs its kernels, and cannot tell host tensors from the device's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


def addresses(values: Any) -> Any:
    """Tensors that stay on this memory, whatever is assigned to the originals' `data`."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class Recorder(TorchDispatchMode):
    """There is only one, since a capture may end and the next begin inside an operator."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace.startswith("vllm"):  # written in Python, so only what it launches is kept
            with self:
                return op._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
        if op.is_view and op.has_kernel_for_dispatch_key(COMPOSITE):  # such as reshape, which may copy
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or "empty" in op.__name__:
            return op(*args, **kwargs)
        assert Graph.capturing
        return Graph.capturing.record(op, args, kwargs)


RECORDER = Recorder()


class Graph:
    capturing: ClassVar["Graph | None"] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.launches: list[tuple[Callable[..., Any], Any, Any, Any]] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        Graph.capturing = self
        RECORDER.__enter__()

    def capture_end(self) -> None:
        Graph.capturing = None
        RECORDER.__exit__(None, None, None)

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        Graph.capturing = None
        try:
            results = function(*args, **kwargs)
        finally:
            Graph.capturing = self
        self.launches.append((function, *addresses((args, kwargs, results))))
        return results

    @torch.inference_mode()
    def replay(self) -> None:
        for function, args, kwargs, results in self.launches:
            for kept, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

    def reset(self) -> None:
        self.launches.clear()


@contextlib.contextmanager
def capture(graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that a GPU would run as one kernel: a graph repeats it whole, so it may read its tensors' values."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        if Graph.capturing is None:
            return function(*args, **kwargs)
        with _disable_current_modes():
            return Graph.capturing.record(function, args, kwargs)

    return launch
