"""Files that are easy to misread are either read exactly, or rejected with a message that names the cause."""

import os
import shlex
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import nnpkg_run
from testdata.builders import save_onnx_model, write_onert_hdf5
from tests.harness import (
    F32,
    ONERT,
    build_flat_identity_model,
    build_unary_model,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)

PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels


def write_16_bit_png(path, pixels):
    def make_chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    height, width, channel_count = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, PNG_COLOR_TYPES[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = [make_chunk(b"IHDR", header), make_chunk(b"IDAT", zlib.compress(rows)), make_chunk(b"IEND", b"")]
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize(
    ("stored_channel_count", "expected_channels"),
    [(1, [0]), (1, [0, 0, 0]), (2, [0]), (3, [0, 1, 2]), (4, [0, 1, 2, 3]), (4, [0, 1, 2])],
)
def test_16_bit_png_keeps_precision_for_float_input(stored_channel_count, expected_channels):
    pixels = np.random.default_rng(0).integers(65536, size=(5, 6, stored_channel_count))
    write_16_bit_png("a.png", pixels)
    model = build_flat_identity_model(shape=(1, 5, 6, len(expected_channels)))
    run_cli(model, "-l", "a.png", "--std", 255, "-d", "out.h5")
    np.testing.assert_allclose(read_hdf5_values("out.h5")[0][0], pixels[..., expected_channels] / 65535, atol=1e-6)


def test_16_bit_png_is_resized_without_rounding():
    write_16_bit_png("a.png", np.full((8, 8, 3), 1000))
    run_cli(build_flat_identity_model(shape=(1, 5, 6, 1)), "-l", "a.png", "--std", 255, "-d", "out.h5")
    np.testing.assert_allclose(read_hdf5_values("out.h5")[0], 1000 / 65535, rtol=1e-5)


def test_16_bit_color_that_cannot_be_decoded_exactly_is_rejected():
    Path("a.ppm").write_bytes(b"P6 6 5 65535\n" + bytes(180))
    assert "without loss" in run_cli(build_flat_identity_model(shape=(1, 5, 6, 3)), "-l", "a.ppm", "--std", 255, code=2)


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("1,2,3\n,,\n4,5,6\n", 2),
        (",,\n1,2,3\n", 1),
        ("a,b,c\n,,\n1,2,3\n", 2),
        ("1;2;3\n;;\n", 2),
        (",a,b,c\n0,,,\n", 2),
    ],
)
def test_csv_row_of_missing_values_is_rejected(text, line_number):
    Path("x.csv").write_text(text)
    error = run_cli(build_unary_model(shape=["n", 3]), "-l", "x.csv", code=2)
    assert f"line {line_number}: the row has separators but no values" in error


def test_blank_spreadsheet_rows_are_skipped_if_other_rows_fill_static_shape():
    Path("x.csv").write_text("Results,,\n,,\na,b,c\n1,2,3\n,,\n4,5,6\n,,\n")
    result = run_cli_json(build_unary_model(), "-l", "x.csv", "--print-outputs")
    assert result["values"] == [{"y": [[1, 2, 3], [4, 5, 6]]}]


@pytest.mark.parametrize("name", ["x.csv", "x.txt"])
def test_unicode_minus_sign_is_parsed(name):
    Path(name).write_text("\N{MINUS SIGN}1.5\n2e\N{MINUS SIGN}1\n")
    assert nnpkg_run.load(name)[0].tolist() == [-1.5, 0.2]


@pytest.mark.parametrize("first_value", ["\N{EN DASH}1.5", "\N{EURO SIGN}5", "'1.5", "\N{INFINITY}"])
def test_malformed_first_value_is_not_skipped_as_header(first_value):
    Path("x.csv").write_text(f"{first_value}\n2\n3\n")
    assert "line 1" in run_cli(build_unary_model(shape=["n"]), "-l", "x.csv", code=2)


@pytest.mark.parametrize("name", ["model/in", "/model/in"])
def test_hdf5_name_with_slashes_is_found_in_nested_groups(name):
    save_onnx_model("m.onnx", {name: (F32, [2])}, {"y": (F32, [2])}, [("Neg", name, "y")])
    with h5py.File("data.h5", "w") as file:
        file[name] = F32([1, 2])
        file["y"] = F32([-1, -2])
    result = run_cli_json("m.onnx", "-l", "data.h5", "--expect", "data.h5", "--print-outputs")
    assert result["values"] == [{"y": [-1, -2]}]


def test_tensor_with_output_name_is_not_loaded_as_input():
    np.savez("data.npz", y=np.ones((2, 3), F32))
    assert "named like an output" in run_cli(build_unary_model(), "-l", "data.npz", code=2)
    run_cli("m.onnx", "-i", "x=data.npz")


@pytest.mark.parametrize("open_options", [{"mode": "r"}, {"mode": "r+"}, {"mode": "r", "locking": False}])
def test_hdf5_file_loads_while_open_in_h5py(open_options):
    with h5py.File(write_onert_hdf5("a.h5", F32([1, 2])), **open_options) as file:
        assert nnpkg_run.load("a.h5")[0].tolist() == [1, 2]
        assert file["value/0"][0] == 1


@pytest.mark.parametrize("engine", ["onnxruntime", "litert", "openvino", ONERT])
def test_commands_accept_non_utf8_model_path(engine):
    Path("source").mkdir()
    if engine in ("litert", "onert"):
        model = build_flat_identity_model(path="source/m.tflite")
    else:
        save_options = {"save_as_external_data": True, "location": "w", "size_threshold": 0}
        tensor_type = (F32, [2])
        nodes = [("Add", "x,w", "y")]
        weights = {"w": F32([1, 2])}
        model = save_onnx_model("source/m.onnx", {"x": tensor_type}, {"y": tensor_type}, nodes, weights, **save_options)
    model = model.rename(model.with_stem(os.fsdecode(b"caf\xe9")))
    model = Path("source").rename(os.fsdecode(b"mod\xe8les")) / model.name
    run_cli(model, "--engine", engine, "-d", "out.h5", "--json", "r.json")
    run_cli("pack", model, "-o", "p", "--golden", "--engine", engine)
    assert run_cli_json("test", "p", "--junit", "r.xml")["summary"] == {"pass": 1}


def test_polygraphy_hint_is_quoted_for_the_shell():
    name = '$(touch x) "a".json'
    Path(name).write_text('[{"x": {"polygraphy_class": "ndarray"}}]')
    error = run_cli("inspect", name, code=2)
    command = shlex.split(error.partition("convert it with: ")[2])
    assert len(command) == 3
    assert command[2].count(repr(name)) == 1
    assert run_cli("-c", f"printf %s {shlex.join(command[2:])}", command=["sh"]) == command[2]


@pytest.mark.parametrize("name", ["x.txt", "x.csv", "x.pb"])
def test_oversized_file_is_rejected_before_reading(name):
    with Path(name).open("wb") as file:
        file.truncate(9 << 30)  # a sparse file of 9 GiB
    assert "past the size limit" in run_cli(build_unary_model(), "-l", name, code=2)
