"""Nothing that tilefit tells a user to install replaces a server's torch. pip resolves against stand-in wheels."""

import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
import torch
from packaging.requirements import Requirement
from torch.torch_version import TorchVersion

from autotune.emit.package import render
from autotune.paths import PACKAGE
from autotune.runtime import tensors

CHECKOUT = PACKAGE.parent
# What each build of torch pins. The last is the newest on the index.
BUILDS = {
    "2.9.1+cu128": ["triton==3.5.1"],
    "2.11.0+cu128": ["triton==3.6.0", "cuda-bindings==12.9.4"],
    "2.15.0": ["triton==3.9.0", "cuda-bindings==13.2.0", "nvidia-cuda-nvrtc==13.2.86"],
    "3.0.0": ["triton==4.0.0", "cuda-bindings==14.0.0", "nvidia-cuda-nvrtc==14.0.0"],
}
SHARED_WITH_TORCH = {"torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc"}


def write_wheel(folder, name, version, requirements=()):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(fields + [f"Requires-Dist: {r}" for r in requirements]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return path


def requirements_of(pyproject):
    project = tomllib.loads(pyproject)["project"]
    extras = (line for lines in project.get("optional-dependencies", {}).values() for line in lines)
    return [line for line in (*project["dependencies"], *extras) if Requirement(line).name in SHARED_WITH_TORCH]


@pytest.mark.parametrize("build", BUILDS)
def test_pip_leaves_a_servers_torch_and_all_that_it_pins(tmp_path, build):
    venv.create(tmp_path / "server")
    [site] = tmp_path.glob("server/lib/*/site-packages")
    for version, pins in BUILDS.items():
        wheels = [write_wheel(tmp_path, "torch", version, pins), *(write_wheel(tmp_path, *p.split("==")) for p in pins)]
        for wheel in wheels if version == build else ():
            zipfile.ZipFile(wheel).extractall(site)
    projects = {
        "tilefit": (CHECKOUT / "pyproject.toml").read_text(),
        "mla-kernels": render("pyproject.toml", name="mla_kernels", version="1", has_layer=True).decode(),
    }
    ours = [write_wheel(tmp_path, name, "1", requirements_of(text)) for name, text in projects.items()]

    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "server/bin/python", "install", "--quiet"]
    flags = ["--dry-run", "--report=-", "--no-index", f"--find-links={tmp_path}"]
    report = json.loads(subprocess.check_output([*pip, *flags, *ours], env={"PIP_CONFIG_FILE": os.devnull}))

    installs = {item["metadata"]["name"] for item in report["install"]}
    assert installs >= projects.keys()
    assert installs.isdisjoint({"torch", *(Requirement(pin).name for pin in BUILDS[build])})


def test_no_command_in_the_docs_or_in_a_message_pins_or_upgrades_what_torch_needs():
    files = [
        CHECKOUT / "README.md",
        *CHECKOUT.glob("docs/*.md"),
        *CHECKOUT.glob("examples/**/*.py"),
        *PACKAGE.rglob("*.py"),
    ]
    commands = [found for file in files for found in re.findall(r"pip install ([^`\n#]*)", file.read_text())]
    replacing = rf"(^| )(-[cUIr]|--(constraint|upgrade|force|ignore|requirement))|({'|'.join(SHARED_WITH_TORCH)})[<>=~]"
    assert commands and not [command for command in commands if re.search(replacing, command)]


@pytest.mark.parametrize(("version", "accepted"), [("2.10.0+cu128", False), ("2.11.0a0+git1234", True)])
def test_a_torch_that_is_too_old_is_refused_by_the_import_instead(monkeypatch, version, accepted):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    with contextlib.nullcontext() if accepted else pytest.raises(ImportError, match=r"need torch 2\.11 .* is 2\.10"):
        assert "DTYPES" in runpy.run_path(tensors.__file__, {"__package__": tensors.__package__}, tensors.__name__)
