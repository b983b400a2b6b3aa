"""Whether another process is using a GPU, which would spoil every time taken on it."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import UserError

# A container may hide other processes, but not the memory that they hold or the load that they make.
MOST_IDLE_MIB, MOST_IDLE_PERCENT = 1024, 10
LOOKS, PAUSE_S = 4, 0.5  # the load of a process that has just ended shows for up to a second
QUERY_LIMIT_S = 30
CONTEXT_FILE = b"/dev/nvidia-uvm"  # a process with a CUDA context has it mapped
_NO_ANSWER = OSError, subprocess.SubprocessError, ValueError


def require_idle(say: Callable[[str], None], gpu: str) -> None:
    """`gpu` is its UUID. Call this before tilefit itself has put anything on it."""
    try:
        for look in range(LOOKS):
            time.sleep(PAUSE_S if look else 0)
            if not (sign := _sign_of_use(gpu)):
                return
    except _NO_ANSWER:
        say("nvidia-smi does not say whether this GPU is idle. Make sure that nothing else is using it.")
        return
    raise UserError(
        f"the GPU is in use: {sign}. Times taken on it would be wrong. "
        "Stop that process or choose another GPU, or add --allow-busy."
    )


def driver_version(gpu: str) -> str:
    try:
        [[version]] = _query(gpu, "--query-gpu=driver_version")
    except _NO_ANSWER:
        return "unknown"
    return version


def _sign_of_use(gpu: str) -> str | None:
    processes = _query(gpu, "--query-compute-apps=pid,process_name")
    if stranger := _stranger({int(pid): name for pid, name in processes}):
        return f"process {stranger} has it open"
    [(memory, load)] = _query(gpu, "--query-gpu=memory.used,utilization.gpu")
    if load.isdecimal() and int(load) > MOST_IDLE_PERCENT:
        return f"a process keeps it {load}% busy"
    if not processes and memory.isdecimal() and int(memory) > MOST_IDLE_MIB:
        return f"a process holds {memory} MiB of its memory"
    return None


def _stranger(listed: dict[int, str]) -> str | None:
    """In a container, nvidia-smi may give the host's pids. As many of those are ours as we have contexts unlisted."""
    lineage = _lineage()
    strangers = [pid for pid in listed if pid not in lineage]
    visible = [pid for pid in strangers if Path(f"/proc/{pid}").exists()]
    if not visible and len(strangers) <= sum(_has_context(pid) for pid in lineage if pid not in listed):
        return None
    pid = (visible or strangers)[0]
    return f"{pid} ({listed[pid]})"


def _has_context(pid: int) -> bool:
    with contextlib.suppress(OSError):  # another user's, or the parent of a container's first process
        return CONTEXT_FILE in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _query(gpu: str, fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--id={gpu}", fields, "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, errors="replace", timeout=QUERY_LIMIT_S, check=True)
    return [line.split(", ", 1) for line in answer.stdout.splitlines() if line]


def _lineage() -> list[int]:
    """This process and those that started it. A notebook or a test runner may keep the GPU open while it waits."""
    pids = [os.getpid()]
    while pids[-1] > 1:
        pids.append(int(Path(f"/proc/{pids[-1]}/stat").read_bytes().rpartition(b")")[2].split()[1]))
    return pids
