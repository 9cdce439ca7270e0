import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
for variable_name in ("NUM_THREADS", "BACKENDS", "FP16_ENABLE"):  # these would override a package's configuration
    os.environ.pop(variable_name, None)
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
_STARTUP_DIRECTORY = Path.cwd()  # NNPKG_RUN_MODELS may be relative to it


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    """Run every test in an empty working directory, so that it can name its files by relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(name="models")
def get_models_directory():
    """Return the directory of real third-party models, or skip the test if NNPKG_RUN_MODELS does not name one."""
    directory = os.environ.get("NNPKG_RUN_MODELS")
    if not directory:
        pytest.skip("NNPKG_RUN_MODELS is not set")
    return _STARTUP_DIRECTORY / directory
