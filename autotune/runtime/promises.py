"""What a caller promises about numbers that only the device holds, such as a bound on the lengths. No torch here.

A CPU call checks them, and raises before it writes anything. On a GPU the kernels check: they poison the results, and
leave a report in the host's memory, which a later call raises.
"""

import ctypes
import threading
from typing import Any, NamedTuple

MOST_PROMISES = 128


class BrokenPromiseError(ValueError):
    """A length, an offset or a slot in a tensor broke a bound of its call. On a GPU, a later call raises this."""


class Promise(NamedTuple):
    name: str  # among a launch's `args`, it stands for the word that a kernel reports in
    message: str  # its {} is the reported number, which is never 0

    def broken(self, value: int = 1, preface: str = "") -> BrokenPromiseError:
        return BrokenPromiseError(preface + self.message.format(value))

    def require_at_most(self, values: Any, bound: int) -> None:
        """For references, which can afford to look at a tensor."""
        if values.numel() and (most := int(values.max())) > bound:
            raise self.broken(most)

    def require_ascending(self, offsets: Any, rows: int) -> None:
        if offsets[0] < 0 or offsets[-1] > rows or (offsets[1:] < offsets[:-1]).any():
            raise self.broken()


def lengths_fit(caller: str, room: str = "max_seq_len, or than block_table addresses") -> Promise:
    return Promise(
        "too_long", f"{caller} got a length of {{0}}, which is more than {room}. Make room for {{0}} or more."
    )


def offsets_ascend(caller: str, offsets: str, rows: str) -> Promise:
    fix = "Pass the running total of the sequences' rows."
    return Promise("bad_offsets", f"{caller} got {offsets} that fall, or that leave the rows of {rows}. {fix}")


def slots_exist(caller: str, cache: str) -> Promise:
    fix = "Give the cache more pages, or pass -1 for a token to skip."
    return Promise("bad_slot", f"{caller} got a slot past the end of {cache}, which would need {{}} slots. {fix}")


class Reports:
    """A word for each promise, in memory that one GPU's kernels can write. The word after those is never read."""

    SIZE = 4 * (MOST_PROMISES + 1)
    _CLEAR = bytes(4 * MOST_PROMISES)

    def __init__(self, address: int) -> None:
        ctypes.memset(address, 0, self.SIZE)
        self._words = (ctypes.c_int32 * MOST_PROMISES).from_address(address)
        self._bytes = (ctypes.c_char * len(self._CLEAR)).from_address(address)
        self._promises: list[Promise] = []
        self._lock = threading.Lock()
        self.unread = address + len(self._CLEAR)

    def address(self, promise: Promise) -> int:
        with self._lock:
            if promise not in self._promises:
                if len(self._promises) == MOST_PROMISES:
                    raise RuntimeError(f"a package can check {MOST_PROMISES} promises. Emit fewer operations in one.")
                self._promises.append(promise)
            return ctypes.addressof(self._words) + 4 * self._promises.index(promise)

    def raise_any(self) -> None:
        """Raises the first and forgets the rest, since one mistake often breaks several promises."""
        if self._bytes.raw == self._CLEAR:
            return
        with self._lock:
            found = [(promise, value) for promise, value in zip(self._promises, self._words, strict=False) if value]
            self._bytes.raw = self._CLEAR
        if found:
            promise, value = found[0]
            raise promise.broken(value, "The results of an earlier call on this GPU are not usable: ")


REPORTS: dict[int, Reports] = {}  # by GPU, from its first call on


def check_promises() -> None:
    """Raises the BrokenPromiseError that a kernel has reported, if any has. It does not wait for a GPU.

    Every function does this before it launches. Call it where no call follows, as after replaying a graph.
    """
    for reports in list(REPORTS.values()):
        reports.raise_any()
