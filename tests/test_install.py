"""tilefit and its package, installed by pip into an environment that cannot see the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv

import pytest

from autotune.paths import PACKAGE

CHECKOUT = PACKAGE.parent
OFFLINE = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
SERVER = "import mla_kernels, torch; print(mla_kernels.qkv_a_gemm(*[torch.ones(1, 8).half()] * 2).item())"

pytest.importorskip("hatchling")


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new environment. It borrows this one's libraries, but not its editable installs."""
    home = tmp_path / "environment"
    venv.create(home)
    [site] = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        done = subprocess.run(
            [home / "bin" / program, *arguments], cwd=tmp_path, env=clean, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_wheel_emits_from_its_own_tables_and_the_package_installs(run, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, CHECKOUT], check=True)
    run("python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", *tmp_path.glob("tilefit-*.whl"))
    assert run("python", "-c", "import autotune; print(autotune.__file__)").startswith(str(tmp_path))

    emitted = run("tilefit", "emit", "qkv_a_gemm", "--model", "deepseek-v2-lite", "--out", "package", "--json")
    run("python", "-m", "pip", "install", *OFFLINE, "./package")

    assert json.loads(emitted)["rows"] > 0
    assert run("python", "-c", SERVER) == "8.0\n"


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_git_has_the_tables_and_the_templates(run):
    run("python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", f"git+{CHECKOUT.as_uri()}")

    emitted = run("tilefit", "emit", "qkv_a_gemm", "--model", "deepseek-v2-lite", "--out", "package", "--json")

    assert json.loads(emitted)["rows"] > 0
