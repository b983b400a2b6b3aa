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
from multiprocessing.connection import Connection

PATIENCE = 600  # seconds for one call, which on a GPU may start an engine
IMPORTED_ONCE = (
    "vllm.entrypoints.llm", "vllm.v1.engine.core", "benchmarks.serving.no_gpu.worker", "tests.vllm_plugin.engine",
    "vllm.v1.worker.gpu.model_runner", "vllm.v1.core.sched.async_scheduler", "vllm.model_executor.models.deepseek_v2",
    "vllm.models.deepseek_v32", "vllm.compilation.backends", "vllm.model_executor.layers.quantization.fp8",
)  # fmt: skip


class ChildError(Exception):
    """Its text has the child's traceback, and then the end of its log."""


class Child:
    """`child(function, ...)` runs there. `child.become(cls, ...)` makes an object there, and takes its methods."""

    def __init__(self, connection, log):
        self._connection, self._log = connection, log
        self._pid = self._receive()

    def __call__(self, function, *args, **kwargs):
        self._connection.send_bytes(pickle.dumps((function, args, kwargs)))
        return self._receive()

    def become(self, cls, *args, **kwargs):
        self(_become, cls, *args, **kwargs)
        return self

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self(_call_method, name, *args, **kwargs)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def _receive(self):
        try:
            failure, result = self._connection.recv() if self._connection.poll(PATIENCE) else ("It hangs.", None)
        except EOFError:
            failure = "It has died."
        if failure:
            raise ChildError(f"{failure}\nThe end of {self._log}:\n{self.log[-4000:]}")
        return result

    def stop(self):
        """With the processes that vLLM has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._connection.close()


class Parent:
    def __init__(self, environment, folder, imports):
        self._socket, theirs = socket.socketpair()
        self._folder, self._count = folder, 0
        command = [
            sys.executable,
            "-c",
            f"from {__name__} import _fork_forever as run; run({theirs.fileno()}, {imports})",
        ]
        with theirs:
            self._process = subprocess.Popen(command, env=environment, cwd=folder, pass_fds=[theirs.fileno()])

    def fork(self, **variables):
        """With those environment variables changed. None removes one."""
        self._count += 1
        log, (ours, theirs) = self._folder / f"{self._count}.log", socket.socketpair()
        with theirs, log.open("w") as file:
            socket.send_fds(self._socket, [b"."], [theirs.fileno(), file.fileno()])
        child = Child(Connection(ours.detach()), log)
        child(_set_variables, variables)
        return child

    def stop(self):
        self._socket.close()
        self._process.wait()


_objects = []


def _become(cls, *args, **kwargs):
    _objects.append(cls(*args, **kwargs))


def _call_method(name, *args, **kwargs):
    return getattr(_objects[-1], name)(*args, **kwargs)


def _set_variables(variables):
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def _serve(connection):
    connection.send((None, os.getpid()))
    while connection.poll(None):
        message = connection.recv_bytes()
        try:
            function, args, kwargs = pickle.loads(message)
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        connection.send_bytes(reply)


def _fork_forever(descriptor, imports):
    gc.disable()
    for name in imports:
        importlib.import_module(name)
    gc.freeze()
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
