"""How workers share a job. Each goes through the same tasks, and puts off those that another has claimed."""

import contextlib
import fcntl
import math
import time
from collections.abc import Callable, Iterable, Iterator

from ..files import digest
from ..paths import cache_folder
from ..spaces.space import Space
from ..tables.format import Result
from .study import Study
from .trials import check_time

Task = Callable[[], bool]  # does its work and gives True, or gives False if it must wait for another worker

PAUSE_S = 0.2


class Team:
    """The workers of one host. They share the cache and the results folder, so they need tell each other nothing."""

    def __init__(self, say: Callable[[str], None], deadline: float = math.inf) -> None:
        self._say, self._deadline = say, deadline

    def finish(self, tasks: Iterable[Task]) -> None:
        """Raises OutOfTime at the deadline. A worker that is alone takes the tasks in order."""
        put_off: list[Task] = []
        for task in tasks:
            put_off = self._attempt_each([*put_off, task])
        if put_off:
            self._say("Waiting for the shapes that other workers are tuning.")
        while put_off:
            time.sleep(PAUSE_S)
            check_time(self._deadline)
            put_off = self._attempt_each(put_off)

    def _attempt_each(self, tasks: list[Task]) -> list[Task]:
        return [task for task in tasks if not self._attempt(task)]

    def _attempt(self, task: Task) -> bool:
        return task()

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Whether this worker now has `name` to itself. A claim ends with its holder, however that ends."""
        folder = cache_folder() / "claims"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / digest(name)).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = True
            except BlockingIOError:
                is_ours = False
            yield is_ours

    def study(self, space: Space, name: str) -> Study:
        return Study(space, name)

    def decision(self, study: str, question: str) -> list[Result]:
        """The rows that a host has announced, if any has: a searched row, or that with its edges."""
        return []

    def announce(self, study: str, question: str, rows: list[Result]) -> None:
        """Tells the other hosts, if there are any."""

    def close(self) -> None:
        """Lets go of what links the hosts, if anything does."""
