"""Processes that have vLLM. Each is a fork of one parent, so that on the CPU vLLM is imported only once."""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Self

from .environment import environment

PATIENCE = 600  # seconds for one call, which may start an engine
IMPORTED_ONCE = (
    "vllm.entrypoints.llm", "vllm.v1.engine.core", f"{__package__}.no_gpu.worker", "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.core.sched.async_scheduler", "vllm.model_executor.models.deepseek_v2", "vllm.models.deepseek_v32",
    "vllm.compilation.backends", "vllm.model_executor.layers.quantization.fp8",
)  # fmt: skip


class ChildError(Exception):
    """Its text has the child's traceback, and then the end of its log."""


class Child:
    """`child(function, ...)` runs there. `child.become(cls, ...)` makes an object there, and takes its methods."""

    def __init__(self, connection: Connection, log: Path) -> None:
        self._connection, self._log, self._pid = connection, log, 0
        self.patience: float = PATIENCE
        self._pid = self._receive()

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self._connection.send_bytes(pickle.dumps((function, args, kwargs)))
        except OSError:
            raise ChildError(f"The process of {self._log} has ended.") from None
        return self._receive()

    def become(self, cls: type, *args: Any, **kwargs: Any) -> Self:
        self(_become, cls, *args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self(_call_method, name, *args, **kwargs)

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def _receive(self) -> Any:
        try:
            if self._connection.poll(self.patience):
                failure, result = self._connection.recv()
            else:
                failure = f"It gave no answer within {self.patience:.0f} s, and was stopped."
                self.stop()
        except (EOFError, ConnectionError):
            failure = "It has died."
        if failure:
            raise ChildError(f"{failure}\nThe end of {self._log}:\n{self.log[-4000:]}")
        return result

    def stop(self) -> None:
        """With the processes that vLLM has started."""
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        self._pid = 0
        self._connection.close()


class Parent:
    """It has what `environment.install` put into `site`. On a GPU it imports nothing: CUDA does not survive a fork."""

    def __init__(self, site: Path, folder: Path, device: str) -> None:
        self._socket, theirs = socket.socketpair()
        self._folder, self._count = folder, 0
        imports, variables = IMPORTED_ONCE if device == "cpu" else (), environment(site, folder / "cache", device)
        code = f"from {__name__} import _fork_forever; _fork_forever({theirs.fileno()}, {imports})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code], env=variables, cwd=folder, pass_fds=[theirs.fileno()], stdout=2
            )

    def fork(self, log: Path | None = None, /, **variables: str | None) -> Child:
        """With those environment variables changed. None removes one."""
        self._count += 1
        log, (ours, theirs) = log or self._folder / f"{self._count}.log", socket.socketpair()
        with theirs, log.open("w") as file:
            socket.send_fds(self._socket, [b"."], [theirs.fileno(), file.fileno()])
        child = Child(Connection(ours.detach()), log)
        child(_set_variables, variables)
        return child

    def stop(self) -> None:
        self._socket.close()
        self._process.wait()


_objects: list[Any] = []


def _become(cls: type, *args: Any, **kwargs: Any) -> None:
    _objects.append(cls(*args, **kwargs))


def _call_method(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(_objects[-1], name)(*args, **kwargs)


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _serve(connection: Connection) -> None:
    connection.send((None, os.getpid()))
    while True:
        message = connection.recv_bytes()
        try:
            function, args, kwargs = pickle.loads(message)
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        connection.send_bytes(reply)


def _fork_forever(descriptor: int, imports: tuple[str, ...]) -> NoReturn:
    gc.disable()
    for name in imports:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        if not os.fork():
            os.setsid()
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                requests.close()
                os.dup2(descriptors[1], 1)
                os.dup2(descriptors[1], 2)
                _serve(Connection(descriptors[0]))
            finally:
                os.killpg(os.getpid(), signal.SIGKILL)
        for one in descriptors:
            os.close(one)
    os._exit(0)
