"""A GPU that another process is using is refused. A script stands in for nvidia-smi."""

import ctypes
import mmap
import os
import uuid
from types import SimpleNamespace

import pytest

from autotune.errors import UserError
from autotune.measure import occupancy, on_gpu
from tests.fake_gpu.card import TOP
from tests.samples import H100

UUID = "GPU-00000000-1111-2222-3333-444444444444"
STRANGER = "4194303, python serve.py, --port 1"
SMI = f"""#!/bin/sh
test "$1" = --id={UUID} || exit 6
case "$2" in
  --query-compute-apps=pid,process_name) cat "$0.processes" ;;
  --query-gpu=memory.used,utilization.gpu) head -n 1 "$0.loads"; sed -i '1{{$!d}}' "$0.loads" ;;
  --query-gpu=driver_version) echo 580.95.05 ;;
  *) exit 2 ;;
esac
"""


@pytest.fixture
def smi(card, tmp_path, monkeypatch):
    """smi(processes, loads...) sets its answers. The last load stays."""

    def answer(processes, *loads):
        program.with_suffix(".processes").write_text(processes)
        program.with_suffix(".loads").write_text("".join(f"{load}\n" for load in loads))

    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text(SMI)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(occupancy, "PAUSE_S", 0)
    card.script({}, uuid=UUID)
    return answer


@pytest.mark.parametrize(
    ("processes", "load", "words"),
    [
        (STRANGER, "500, 0", "process 4194303 (python serve.py, --port 1) has it open"),
        ("", "4, 97", "a process keeps it 97% busy"),
        ("", "70000, [N/A]", "a process holds 70000 MiB"),
    ],
)
def test_a_gpu_in_use_is_refused_before_it_is_opened(card, smi, processes, load, words):
    smi(processes, load)

    outcome = card.run("tune", sizes=[TOP])

    assert (outcome.status, card.log("start"), card.results.exists()) == (2, [], False)
    assert words in outcome.stderr
    assert "--allow-busy" in outcome.stderr


@pytest.mark.parametrize("command", ["tune", "check", "bench"])
def test_each_command_that_measures_refuses_unless_the_flag_insists(card, smi, command):
    smi(STRANGER, "500, 0")
    card.tune("--allow-busy")
    card.script_bench()
    sizes = [TOP] * (command == "tune")

    assert "the GPU is in use" in card.run(command, "qkv_a_gemm", sizes=sizes).stderr
    assert card.run(command, "qkv_a_gemm", "--allow-busy", sizes=sizes).status == 0


@pytest.mark.parametrize(
    ("processes", "loads"),
    [("", ["4, 0"]), ("", ["4, 80", "4, 30", "4, 0"]), ("{parent}, pytest", ["9000, 0"])],
    ids=["idle", "just-ended", "our-own-parent"],
)
def test_an_idle_gpu_is_taken(card, smi, processes, loads):
    smi(processes.format(parent=os.getpid()), *loads)

    assert "nvidia-smi" not in card.tune().stderr
    assert card.tried() == [1, 2, 3]


def test_when_nvidia_smi_cannot_tell_the_run_says_so_and_goes_on(card, smi):
    card.script({}, uuid="GPU-unknown")

    assert "nvidia-smi does not say whether this GPU is idle" in card.tune().stderr


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """This process then looks like one that has a CUDA context."""
    (file := tmp_path / "uvm").write_bytes(b"0")
    monkeypatch.setattr(occupancy, "CONTEXT_FILE", bytes(file))
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0):
        yield


def test_in_a_container_the_process_that_started_tilefit_is_no_stranger_under_the_hosts_pid(smi, notebook):
    smi("4194302, python", "9000, 0")
    occupancy.require_idle(pytest.fail, UUID)
    for processes, load in [
        (f"4194302, python\n{STRANGER}", "9000, 0"),
        (f"{os.getpid()}, python\n{STRANGER}", "9000, 0"),
        ("4194302, python", "9000, 97"),
    ]:
        smi(processes, load)
        with pytest.raises(UserError, match="the GPU is in use"):
            occupancy.require_idle(pytest.fail, UUID)


def test_a_mig_slice_is_known_by_its_card_and_a_host_by_its_drivers_own_version(smi, monkeypatch):
    def name_card(identity, _):
        ctypes.memmove(identity, uuid.UUID(UUID.removeprefix("GPU-")).bytes, 16)

    driver = SimpleNamespace(cuInit=int, cuDeviceGet=lambda *_: 0, cuDeviceGetUuid=name_card)
    monkeypatch.setattr(on_gpu.ctypes, "CDLL", lambda _: driver)
    monkeypatch.setattr(on_gpu.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(on_gpu, "describe_gpu", lambda _: H100)
    monkeypatch.setattr(on_gpu, "supported_cuda", lambda: "CUDA 13.0")

    assert on_gpu.identify_gpu() == UUID
    assert on_gpu.describe_host().software["driver_version"] == "580.95.05"
    assert occupancy.driver_version("GPU-unknown") == "unknown"
