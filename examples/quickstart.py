"""Tune, emit, import and call for DeepSeek-V3. With no GPU, the shipped H100 table stands in for tuning."""

import functools
import importlib
import shlex
import subprocess
import sys

import torch

MODEL = ["--model", "deepseek-v3", "--tp", "8"]
RESULTS, PACKAGE = "build/results", "build/package"
TUNED = ["qkv_a_gemm", "mla_decode", "mla_gen_pre", "mla_gen_post"]
TIME_LIMIT_S = "50"  # on a host with few cores, the rows that are done by then serve every call


def tilefit(*arguments: str) -> None:
    print(f"\n$ tilefit {shlex.join(arguments)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "autotune", *arguments]).returncode:
        sys.exit(status)


def compare(name: str, out: torch.Tensor, exact: torch.Tensor, roundings: int) -> None:
    error = (out - exact).norm() / exact.norm()
    print(f"mla_kernels.{name} on {out.device.type}: {list(out.shape)}, relative error {error:.1e}", flush=True)
    if not error < roundings * torch.finfo(torch.bfloat16).eps / 2:
        sys.exit("That is more than rounding to bf16 explains.")


def call_the_package(device: str) -> None:
    sys.path.insert(0, PACKAGE)
    mla_kernels = importlib.import_module("mla_kernels")
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    print()

    x, weight = normal(8, 7168), normal(2112, 7168)
    compare("qkv_a_gemm", mla_kernels.qkv_a_gemm(x, weight), x.double() @ weight.double().T, roundings=1)

    # One sequence of 1000 tokens, scattered over pages of 64. The values are the first 512 channels of the keys.
    q, kv_cache, scale = normal(1, 1, 16, 576), normal(16, 64, 576), 0.135234
    block_table = torch.randperm(16, dtype=torch.int32, device=device)[None]
    seq_lens = torch.tensor([1000], dtype=torch.int32, device=device)
    out, _lse = mla_kernels.mla_decode(q, kv_cache, block_table, seq_lens, softmax_scale=scale)
    keys = kv_cache[block_table[0]].flatten(0, 1)[:1000].double()
    compare("mla_decode", out, (scale * q.double() @ keys.T).softmax(-1) @ keys[:, :512], roundings=2)


if __name__ == "__main__":
    if torch.cuda.is_available():
        tilefit("tune", *TUNED, *MODEL, "--quick", "--time-limit", TIME_LIMIT_S, "--results", RESULTS)
        tilefit("emit", *MODEL, "--results", RESULTS, "--out", PACKAGE)
        call_the_package("cuda")
        tilefit("bench", *MODEL, "--results", RESULTS)
    else:
        print("There is no CUDA GPU here, so nothing is tuned or timed. The shipped H100 table is used instead.")
        tilefit("emit", *MODEL, "--gpu", "h100-sxm", "--out", PACKAGE)
        tilefit("check", *MODEL, "--static", "--allow-stale")
        call_the_package("cpu")
