"""The real command in a process of its own, on the fake rig."""

import functools
import signal

from autotune.cli import main
from autotune.measure import worker
from tests.fake_gpu.worker import on_rig

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    worker.Worker = functools.partial(on_rig, "rig")
    main()
