"""Runs a module under compute-sanitizer. Select the tests that do with `-m sanitizer`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from autotune.runtime import launcher

SANITIZER = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
SUMMARIES = {"memcheck": "SUMMARY: 0 errors", "racecheck": "(0 errors, 0 warnings)"}
MARKS = [
    pytest.mark.gpu,
    pytest.mark.sanitizer,
    pytest.mark.skipif(not SANITIZER, reason="compute-sanitizer is not installed"),
    pytest.mark.parametrize("tool", SUMMARIES),
]


def require_clean(tool, module, jobs):
    """The module gets `jobs` as JSON. cuda-bindings asks the driver for functions that it may lack, which is no fault:
    a failed call of ours raises.
    """
    quiet = ["--report-api-errors", "no"]
    result = subprocess.run(
        [SANITIZER, "--tool", tool, *quiet, sys.executable, "-m", module, json.dumps(jobs)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor is an allocation of its own
        capture_output=True,
        text=True,
        timeout=540,
    )
    assert result.returncode == 0 and SUMMARIES[tool] in result.stdout, result.stdout[:4000] + result.stderr[-2000:]


def on_two_sms():
    """Plans then launch so few blocks that each goes round its ring."""
    return mock.patch.object(launcher.card(0), "gpu", launcher.describe_gpu(0)._replace(sms=2))
