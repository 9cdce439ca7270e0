"""The glob patterns of `[models."PATTERN"]` tables in a settings file."""

from pathlib import Path, PurePosixPath

import pytest

from nnpkg_run.options.settings import SettingsTable


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("*.onnx", "m.onnx", True),
        ("*.onnx", "vision/m.onnx", False),
        ("*.onnx", "m.ONNX", False),
        ("**/*.onnx", "m.onnx", True),
        ("**/*.onnx", "vision/small/m.onnx", True),
        ("vision", "vision/small/m.onnx", True),
        ("vision", "vision2/m.onnx", False),
        ("vision/**", "vision", True),
        ("**", ".", True),
        ("m[12].onnx", "m1.onnx", True),
        ("m[12].onnx", "m[12].onnx", True),
        ("v[1]/*.onnx", "v[1]/m.onnx", True),
    ],
)
def test_pattern_matches_path_or_its_parent_directory(pattern, path, expected):
    table = SettingsTable(Path("nnpkg_run.toml"), pattern, values={})
    assert table.match_path(PurePosixPath(path)) == expected
