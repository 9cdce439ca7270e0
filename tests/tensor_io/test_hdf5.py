"""HDF5 tensor files, and their compatibility with the tools of Samsung's ONE project."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import nnpkg_run
from nnpkg_run import UsageError
from nnpkg_run.tensor_io.registry import open_tensors
from testdata.builders import save_onnx_model, write_onert_hdf5
from tests.harness import (
    DATA,
    F32,
    build_flat_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    list_temporary_files,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)


@pytest.mark.skipif(not shutil.which("h5diff"), reason="needs hdf5-tools")
def test_h5diff_compares_dump_with_onert_golden():
    """This is the h5diff command that ONE's tests run."""
    golden_directory = DATA / "convnet_circle/metadata/tc"
    run_cli("--nnpackage", DATA / "convnet_circle", "--load", golden_directory / "input.h5", "--dump", "out.h5")
    wrong_path = write_onert_hdf5("wrong.h5", read_hdf5_values("out.h5")[0] + F32(0.01))
    for golden_path, expected_exit_code in ((golden_directory / "expected.h5", 0), (wrong_path, 1)):
        command = ["h5diff", "-d", "0.001", "-v", "out.h5", golden_path, "/value"]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == expected_exit_code
        assert "not comparable" not in process.stdout.lower()


def test_dump_keeps_metadata_outside_value_group():
    run_cli(build_unary_model("Not", bool), "--dump", "out.h5", "--seed", 4, "--threads", 1)
    expected_attributes = {"format_version": 1, "model": "m.onnx", "engine": "onnxruntime", "threads": 1, "seed": 4}
    with h5py.File("out.h5") as file:
        assert file["value/0"].dtype == np.uint8
        assert dict(file["name"].attrs) == {"0": "y"}
        assert len(file["name"]) == 0
        assert not file["value"].attrs
        assert not file["value/0"].attrs
        assert {key: file.attrs[key] for key in expected_attributes} == expected_attributes


def test_version_1_dump_loads_with_metadata():
    tensors = nnpkg_run.load(Path(__file__).with_name("version1.h5"), sample=1)
    assert [str(info) for info in tensors.infos] == ["QUANT8_ASYMM 1x2", "BOOL 2", "STRING 1", "FLOAT32 1x1x2x1"]
    assert [array.ravel().tolist() for array in tensors.values()] == [[1, 255], [True, False], ["é"], [0.5, 1]]
    assert tensors.info("codes").quantization.zero_point == 3
    assert tensors.info("image").layout == "NHWC"
    assert tensors.origin["seed"] == 7


def test_version_1_dump_with_corrupt_info_link_loads_with_metadata():
    Path("t.h5").write_bytes(gzip.decompress(Path(__file__).with_name("version1_long_info.h5.gz").read_bytes()))
    tensors = nnpkg_run.load("t.h5")
    assert set(tensors["codes"]) == {7}
    assert tensors["flag"].dtype == bool
    assert tensors.origin["seed"] == 7
    assert tensors.info("codes").quantization.zero_point == (3,) * 30_000


def test_dump_of_20000_tensors_keeps_all_metadata():
    names = [f"/model/layers.{index}/self_attn/q_proj/MatMul_output_0" for index in range(20_000)]
    nnpkg_run.dump("t.h5", {name: F32([index]) for index, name in enumerate(names)})
    with h5py.File("t.h5") as file:
        assert [record["name"] for record in json.loads(file["info"][()])] == names
        assert file["name"].attrs["19999"] == names[-1]
        assert file["value/19999"][0] == 19_999
    assert [tensor["name"] for tensor in run_cli_json("inspect", "t.h5")["tensors"]] == names


def test_newer_format_version_is_rejected():
    with h5py.File(write_onert_hdf5("t.h5", [1]), "a") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(UsageError, match="format version 99"):
        nnpkg_run.load("t.h5")


def test_datasets_load_in_numeric_order():
    tensors = nnpkg_run.load(write_onert_hdf5("t.h5", *F32(range(12))))
    assert [array.item() for array in tensors.values()] == list(range(12))


@pytest.mark.parametrize("size", [10, 700])
def test_compressed_dataset_loads_exactly(size):
    array = np.random.default_rng(0).random((size, size), F32)
    write_onert_hdf5("compressed.h5", array, compression="gzip", shuffle=True)
    np.testing.assert_array_equal(nnpkg_run.load("compressed.h5")[0], array, strict=True)
    write_onert_hdf5("uncompressed.h5", array)
    assert "PASS" in run_cli("diff", "compressed.h5", "uncompressed.h5", "--atol", 0, "--rtol", 0)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
def test_large_compressed_chunk_is_read_once():
    def count_bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    array = np.random.default_rng(0).random((1700, 1700), F32)
    write_onert_hdf5("compressed.h5", array, compression="gzip", chunks=array.shape)
    with open_tensors(Path("compressed.h5")) as file:
        lazy_array = file.read(0).arrays[0]
        initial_byte_count = count_bytes_read()
        for row in range(5):
            np.testing.assert_array_equal(lazy_array[row], array[row])
    assert count_bytes_read() - initial_byte_count < 2 * Path("compressed.h5").stat().st_size


@pytest.mark.parametrize("is_raw", [False, True])
def test_typed_or_raw_calibration_set_loads_as_series(is_raw):
    samples = np.arange(72, dtype=F32).reshape(12, 2, 3)
    with h5py.File("set.h5", "w") as file:
        for index, sample in enumerate(samples):
            file[f"value/{index}/0"] = sample.ravel().view(np.uint8) if is_raw else sample
        if is_raw:
            file["value"].attrs["rawData"] = 1
    run_cli(build_flat_identity_model(), "--load", "set.h5", "--dump", "out.h5")
    np.testing.assert_array_equal([read_hdf5_values("out.h5", f"value/{index}")[0] for index in range(12)], samples)


def test_inputs_are_matched_by_stored_names():
    with h5py.File(write_onert_hdf5("in.h5", np.ones((2, 3), F32), np.full((2, 3), 5, F32)), "a") as file:
        file.create_group("name").attrs.update({"0": np.bytes_(b"b"), "1": "a"})
    assert run_cli_json(build_sum_and_difference_model(), "-l", "in.h5")["outputs"][1]["min"] == 4
    with h5py.File("in.h5", "a") as file:
        file["name"].attrs["0"] = "c"
    error = run_cli("m.onnx", "-l", "in.h5", code=2)
    assert "'a', 'b'" in error
    assert "'c', 'a'" in error


def add_external_dataset_link(file):
    file["value/0"] = h5py.ExternalLink(write_onert_hdf5("other.h5", [1]).name, "/value/0")


def add_external_group_link(file):
    file["value"] = h5py.ExternalLink("other.h5", "/value")


def add_externally_stored_dataset(file):
    Path("secret").write_bytes(bytes(8))
    file.create_dataset("value/0", (2,), "f4", external=[("secret", 0, 8)])


def add_virtual_dataset(file):
    layout = h5py.VirtualLayout((1,), "i8")
    layout[:] = h5py.VirtualSource(write_onert_hdf5("other.h5", [1]).name, "/value/0", (1,))
    file.create_virtual_dataset("value/0", layout)


@pytest.mark.parametrize(
    ("populate_file", "message"),
    [
        (add_external_dataset_link, "could point outside"),
        (add_external_group_link, "could point outside"),
        (add_externally_stored_dataset, "outside the file"),
        (add_virtual_dataset, "outside the file"),
        (lambda file: file.create_dataset("value/0", (2**40,), "f4", chunks=(8,)), "size limit"),
        (lambda file: file.create_group("data"), "no group /value"),
        (lambda file: file.create_dataset("value/1", data=[1]), "no /value/0"),
        (lambda file: file.create_dataset("value/0", data=[1j]), "complex128"),
    ],
)
def test_unsafe_or_malformed_file_is_rejected(populate_file, message):
    with h5py.File("t.h5", "w") as file:
        populate_file(file)
    with pytest.raises(UsageError, match=message):
        nnpkg_run.load("t.h5")


def test_corrupt_string_heap_does_not_hang():
    run_cli(build_unary_model(), "-d", "out.h5")
    content = bytearray(Path("out.h5").read_bytes())
    first_object_offset = content.index(b"GCOL") + 16  # after the 16-byte header of HDF5's global heap
    content[first_object_offset : first_object_offset + 16] = bytes(16)  # sets the object's size to 0
    Path("out.h5").write_bytes(content)
    assert "out.h5" in run_cli("inspect", "out.h5", code=2)


def test_truncated_or_empty_input_is_rejected_without_writing_dump():
    content = write_onert_hdf5("in.h5", np.ones((2, 3), F32)).read_bytes()
    for size, message in ((len(content) // 2, "truncated"), (0, "is empty")):
        Path("in.h5").write_bytes(content[:size])
        assert message in run_cli(build_unary_model(), "-l", "in.h5", "-d", "out.h5", code=2)
    assert not Path("out.h5").exists()
    assert list_temporary_files() == []


def test_root_datasets_are_matched_by_name():
    a = np.arange(6, dtype=F32).reshape(2, 3)
    b = np.ones((2, 3), F32)
    with h5py.File("io.h5", "w") as file:
        file.update({"b": b, "a": a, "sum": a + b, "difference": a - b, "note": "from a script"})
    run_cli(build_sum_and_difference_model(), "-l", "io.h5", "--expect", "io.h5")
    with h5py.File("other.h5", "w") as file:
        file.update({"q": a, "p": b})
    assert "no defined order" in run_cli("m.onnx", "-l", "other.h5", code=2)


def test_bool_is_stored_as_uint8_in_single_sample_and_as_enum_in_series():
    """onert_run reads the first form, and ONE's quantizer the second."""
    nnpkg_run.dump("single.h5", {"x": [True]})
    nnpkg_run.dump("series.h5", [{"x": [True]}] * 2)
    with h5py.File("single.h5") as single_file, h5py.File("series.h5") as series_file:
        assert single_file["value/0"].dtype == np.uint8
        assert series_file["value/0/0"].id.get_type().get_class() == h5py.h5t.ENUM
    assert nnpkg_run.load("series.h5", 1)["x"].dtype == bool


def test_model_does_not_load_concurrently_with_cpu_limited_read():
    """The limit counts the CPU time of the whole process, so a thread that loads a large model could exceed it."""
    weights = {"w": np.ones((1 << 18, 2), F32)}
    save_onnx_model("m.onnx", {"x": (F32, [2])}, {"y": (F32, None)}, [("Mul", "x,w", "y")], weights)
    program = """
import threading
from nnpkg_run.cli.console import run_console
from nnpkg_run.tensor_io import hdf5_reader

limit_cpu_time = hdf5_reader.limit_cpu_time

def check_threads_and_limit_cpu_time(*arguments):
    # The worker's main thread, and its thread that monitors the supervisor process.
    assert threading.active_count() <= 2, threading.enumerate()
    return limit_cpu_time(*arguments)

hdf5_reader.limit_cpu_time = check_threads_and_limit_cpu_time
run_console()
"""
    run_cli("m.onnx", "-l", write_onert_hdf5("in.h5", F32([1, 2])), command=[sys.executable, "-c", program])
