"""The environment of a process that runs vLLM: on loopback, with no usage reports, and with a package installed."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
ENGINES = Path(sys.prefix, "engines")  # where `make engines` puts vLLM
BACKEND = "TILEFIT_MLA"
HOOK = "tilefit_serving"

ENVIRONMENT = {
    # Without VLLM_HOST_IP, vLLM finds its address by connecting a socket to a public server.
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_DEEP_GEMM_WARMUP": "skip", "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "2",
    # What vLLM's compiler would otherwise need torch 2.12 for.
    "VLLM_USE_LAYERNAME": "0", "VLLM_DISABLE_COMPILE_CACHE": "1", "TORCHINDUCTOR_SIZE_ASSERTS": "0",
    "TORCHINDUCTOR_ALIGNMENT_ASSERTS": "0", "TORCHINDUCTOR_SCALAR_ASSERTS": "0",
}  # fmt: skip
WITHOUT_GPU = {
    "TILEFIT_PRETEND_GPU": "1", "TILEFIT_UNTUNED": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "",
    "VLLM_USE_DEEP_GEMM": "0", "OMP_NUM_THREADS": "1",
}  # fmt: skip


def has_vllm() -> bool:
    return any(Path(folder, "vllm", "__init__.py").exists() for folder in (ENGINES, *sys.path))


def install(package: Path, site: Path) -> None:
    """pip installs an emitted package into `site`, so vLLM finds the plug-in by its real entry point.

    Beside it goes the entry point of `shims.py`, which thereby reaches every process that vLLM starts.
    """
    offline = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, package.resolve()], check=True)
    (record := site / f"{HOOK}-0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {HOOK}\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{HOOK} = {__package__}.shims:platform\n")


def environment(site: Path, cache: Path, device: str) -> dict[str, str]:
    """For a process that runs vLLM on `device`, "cuda" or "cpu", with what `install` put into `site`."""
    inherited = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
    paths = [site, CHECKOUT, *filter(None, [os.environ.get("PYTHONPATH")]), ENGINES]
    folders = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(cache)}
    return inherited | ENVIRONMENT | folders | (WITHOUT_GPU if device == "cpu" else {})
