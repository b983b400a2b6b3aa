"""Whether another process is using a GPU, which would spoil every time taken on it."""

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


def require_idle(say: Callable[[str], None], gpu: str) -> None:
    """`gpu` is its UUID. Call this before tilefit itself has put anything on it."""
    try:
        for look in range(LOOKS):
            time.sleep(PAUSE_S if look else 0)
            if not (sign := _sign_of_use(gpu)):
                return
    except (OSError, subprocess.SubprocessError, ValueError):
        say("nvidia-smi does not say whether this GPU is idle. Make sure that nothing else is using it.")
        return
    raise UserError(
        f"the GPU is in use: {sign}. Times taken on it would be wrong. "
        "Stop that process or choose another GPU, or add --allow-busy."
    )


def _sign_of_use(gpu: str) -> str | None:
    processes = _query(gpu, "--query-compute-apps=pid,process_name")
    for pid, name in processes:
        if int(pid) not in _lineage():
            return f"process {pid} ({name}) has it open"
    [(memory, load)] = _query(gpu, "--query-gpu=memory.used,utilization.gpu")
    if load.isdecimal() and int(load) > MOST_IDLE_PERCENT:
        return f"a process keeps it {load}% busy"
    if not processes and memory.isdecimal() and int(memory) > MOST_IDLE_MIB:
        return f"a process holds {memory} MiB of its memory"
    return None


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
