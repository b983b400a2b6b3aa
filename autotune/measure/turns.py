"""Lets processes share a GPU, and gives it to one of them alone while that one takes a time.

Four fifths of a search are the host's work, so one worker leaves a GPU mostly idle. There are two locks on files,
which end with their holders. Whoever uses the GPU shares the floor. Whoever needs it alone shuts the door, and waits
for the others to leave the floor. They look at the door from a timer, so they do that in the midst of any Python code.
"""

import contextlib
import fcntl
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..files import digest

LOOK_S = 0.0005


class Turns:
    def __init__(self, gpu: str, drain: Callable[[], None]) -> None:
        """`drain` waits for all that this process has asked of the GPU."""
        stem = Path(tempfile.gettempdir(), f"tilefit-{os.getuid()}-{digest(gpu)}")  # the cache may be on a network
        self._door, self._floor = (stem.with_suffix(name).open("a+") for name in (".door", ".floor"))
        self._drain, self.is_sharing = drain, False
        signal.signal(signal.SIGALRM, self._look)
        signal.siginterrupt(signal.SIGALRM, False)

    def enter(self) -> None:
        fcntl.flock(self._door, fcntl.LOCK_SH)
        fcntl.flock(self._floor, fcntl.LOCK_SH)
        fcntl.flock(self._door, fcntl.LOCK_UN)
        self.is_sharing = True
        signal.setitimer(signal.ITIMER_REAL, LOOK_S)

    def take(self) -> None:
        fcntl.flock(self._door, fcntl.LOCK_EX)
        fcntl.flock(self._floor, fcntl.LOCK_EX)

    def leave(self) -> None:
        self.is_sharing = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            self._drain()
        finally:
            fcntl.flock(self._floor, fcntl.LOCK_UN)
            fcntl.flock(self._door, fcntl.LOCK_UN)

    def _look(self, *_: object) -> None:
        if not self.is_sharing:
            return
        try:
            fcntl.flock(self._door, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            self.leave()
        self.enter()


_joined: list[Turns] = []  # empty in a process that has its GPU to itself


def join(gpu: str, drain: Callable[[], None]) -> None:
    _joined[:] = [Turns(gpu, drain)]


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """Around all that uses the GPU."""
    with contextlib.ExitStack() as stack:
        for turns in _joined:
            turns.enter()
            stack.callback(turns.leave)
        yield


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within `sharing`, or within itself."""
    with contextlib.ExitStack() as stack:
        for turns in filter(lambda turns: turns.is_sharing, _joined):
            turns.leave()
            turns.take()
            stack.callback(turns.enter)
            stack.callback(turns.leave)
        yield
