"""Tune, emit, import and call for DeepSeek-V3. With no GPU, the shipped H100 table stands in for tuning."""

import importlib
import shlex
import subprocess
import sys

import torch

MODEL = ["--model", "deepseek-v3", "--tp", "8"]
RESULTS, PACKAGE = "build/results", "build/package"


def tilefit(*arguments: str) -> None:
    print(f"\n$ tilefit {shlex.join(arguments)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "autotune", *arguments]).returncode:
        sys.exit(status)


def call_the_package(device: str) -> None:
    sys.path.insert(0, PACKAGE)
    mla_kernels = importlib.import_module("mla_kernels")

    x = torch.randn(8, 7168, dtype=torch.bfloat16, device=device)
    weight = torch.randn(2112, 7168, dtype=torch.bfloat16, device=device)
    out = mla_kernels.qkv_a_gemm(x, weight)

    exact = x.double() @ weight.double().T
    error = (out - exact).norm() / exact.norm()
    print(f"\nmla_kernels.qkv_a_gemm on {device}: {list(out.shape)}, relative error {error:.1e}", flush=True)
    if not error < torch.finfo(torch.bfloat16).eps / 2:
        sys.exit("That is more than rounding to bf16 explains.")


if __name__ == "__main__":
    if torch.cuda.is_available():
        tilefit("tune", *MODEL, "--quick", "--results", RESULTS)
        tilefit("emit", *MODEL, "--results", RESULTS, "--out", PACKAGE)
        call_the_package("cuda")
        tilefit("bench", *MODEL, "--results", RESULTS)
    else:
        print("There is no CUDA GPU here, so nothing is tuned or timed. The shipped H100 table is used instead.")
        tilefit("emit", *MODEL, "--gpu", "h100-sxm", "--out", PACKAGE)
        tilefit("check", *MODEL, "--static", "--allow-stale")
        call_the_package("cpu")
