"""Calls functions in a process that may crash or hang without taking the caller along.

`multiprocessing` would import the user's main module again in each child, so `autotune.load` could not use it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, TypeVar, cast

from .errors import UserError
from .paths import PACKAGE

T = TypeVar("T")


class ChildFailed(Exception):
    """The call raised, or its process died or ran out of time. The next call gets a new process."""


class Child:
    """One process, started on first use. Serves one thread at a time."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def started(self) -> bool:
        return self._running is not None

    def call(
        self, limit_s: float, function: Callable[..., T], *arguments: Any, meanwhile: Callable[[], None] | None = None
    ) -> T:
        """`meanwhile` runs in this process while the other one works."""
        with self._line() as connection:
            connection.send((function, arguments))
            if meanwhile:
                meanwhile()
            if not connection.poll(limit_s):
                raise ChildFailed(f"no answer within {limit_s:g} s")
            return cast(T, _receive(connection))

    @contextlib.contextmanager
    def _line(self) -> Iterator[Connection]:
        """Any error ends the process."""
        self._running = process, connection = self._running or _start()
        try:
            yield connection
        except (EOFError, ConnectionError):
            self.stop()
            raise ChildFailed(f"the process died with status {process.returncode}") from None
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            with running[0] as process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with what it started, such as ptxas


def call_together(function: Callable[..., T], calls: Sequence[Sequence[Any]]) -> list[T]:
    """Makes each call in a process of its own, with no time limit. The first error stops them all."""
    children, waiting, results = [Child() for _ in calls], dict[Any, Child](), dict[Child, T]()
    try:
        for child, arguments in zip(children, calls, strict=True):
            with child._line() as connection:
                connection.send((function, arguments))
                waiting[connection] = child
        while waiting:
            child = waiting.pop(wait(waiting)[0])
            with child._line() as connection:
                results[child] = _receive(connection)
    finally:
        for child in children:
            child.stop()
    return [results[child] for child in children]


def _receive(connection: Connection) -> Any:
    result, error = connection.recv()
    if error:
        raise error
    return result


def _start() -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = Pipe()
    search_path = os.pathsep.join(dict.fromkeys([*filter(None, sys.path), str(PACKAGE.parent)]))
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # compilers print, and stdout is where --json goes
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the parent to handle
            env=os.environ | {"PYTHONPATH": search_path},
        )
    return process, ours


def _exit_with_parent() -> None:
    """Standard input closes when the parent dies, however it dies. An orphan would go on holding the GPU."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def in_one_line(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    return f"{message} ({Path(place.filename).name}:{place.lineno})"


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    while True:
        reply: tuple[Any, Exception | None]
        try:
            function, arguments = connection.recv()
            reply = function(*arguments), None
        except (EOFError, ConnectionError):
            os._exit(0)
        except (UserError, OSError) as error:
            reply = None, error
        except Exception as error:
            reply = None, ChildFailed(in_one_line(error))
        try:
            connection.send(reply)
        except ConnectionError:
            os._exit(0)
