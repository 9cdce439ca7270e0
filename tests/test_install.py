"""The installed package works outside the checkout. Its dependencies come from the test environment."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import DATA, ROOT, run_cli


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps", "--no-build-isolation"], check=True)


def build_wheel():
    run_pip("wheel", ROOT, "-w", "dist")
    return next(Path("dist").glob("*.whl"))


def get_repository_url():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("get_requirement", [build_wheel, get_repository_url], ids=["wheel", "repository"])
def test_installed_package_runs_each_model_format(get_requirement):
    install_directory = Path("installed").absolute()
    run_pip("install", get_requirement(), "--target", install_directory)
    environment = {"PYTHONPATH": str(install_directory)}
    script = "import nnpkg_run; print(nnpkg_run.__file__)"
    imported_path = run_cli("-c", script, command=[sys.executable], env=environment)
    assert imported_path.startswith(str(install_directory))
    assert (install_directory / "nnpkg_run/py.typed").exists()
    for name in ("convnet", "convnet_tflite", "convnet_circle"):
        assert "PASS" in run_cli(DATA / name, command=[install_directory / "bin/nnpkg_run"], env=environment)
