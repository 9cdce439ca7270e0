"""Text, CSV and raw files, which store values without a type or a shape."""

from pathlib import Path

import numpy as np
import pytest

import nnpkg_run
from nnpkg_run import DType, Quantization, TensorInfo, UsageError
from nnpkg_run.tensor.info import Role
from nnpkg_run.tensor_io.base import TensorFileSpec
from nnpkg_run.tensor_io.registry import open_tensors
from tests.harness import (
    F32,
    build_flat_identity_model,
    build_image_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    read_hdf5_values,
    run_cli,
)

FLOAT_VECTOR = TensorInfo("x", DType.FLOAT32, (None,))


def parse_text(text, info=FLOAT_VECTOR, suffix=".txt"):
    """Write `text` to a file with `suffix`, and return its values for the input `info` as nested lists."""
    path = Path(f"t{suffix}")
    path.write_bytes(text.encode())
    with open_tensors(path, TensorFileSpec([info], Role.INPUT)) as file:
        return file.read(0)[0].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1 -2.5 3e2 4",
        "1,-2.5,\n300,4,\n",
        "1, -2.5, 300, 4",
        "1:-2.5:300:4",
        "1;-2.5\n300;4;;\n;;\n",
        "\ufeff1\t-2.5\r\n\r\n+300\t4.\r\n\r\n",
        "x: 1 -2.5 300 4 \n",
        "StatefulPartitionedCall:0, Float32 : 1 -2.5 300 4",
        "473: 1 -2.5 300 4",
        "# a header\n1 -2.5\n300 4",
    ],
)
def test_text_accepts_common_separators_and_arm_nn_name_prefix(text):
    assert parse_text(text) == [1, -2.5, 300, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n3 x4\n", "line 2: 'x4' is not a number"),
        ("1\n1_000\n", "line 2: '1_000'"),
        ("1\n\n1e99\n", "line 3: '1e99' does not fit FLOAT32"),
        ("0,5 1,5", "decimal comma"),
        ("1\n0,5;1,25", "line 2.*decimal comma"),
        ("0,5\n1,25\n", "decimal comma"),
        ("1.5,,2.5", "a value is missing"),
        ("1;2\n3 000;4", "line 2.*group thousands"),
        ("", "is empty"),
    ],
)
def test_invalid_or_ambiguous_text_is_rejected_with_line_number(text, message):
    with pytest.raises(UsageError, match=message):
        parse_text(text)


def test_integers_are_parsed_exactly_and_validated():
    int64_info = TensorInfo("x", DType.INT64, (None,))
    quantized_info = TensorInfo("x", DType.QUANT8_ASYMM, (2,), Quantization(0.5))
    assert parse_text("9007199254740993 1.0 2e3", int64_info) == [9007199254740993, 1, 2000]
    assert parse_text("True,false", TensorInfo("x", DType.BOOL, (2,))) == [True, False]
    for text, info, message in (
        ("1 1.5", int64_info, "'1.5'"),
        ("1 256", quantized_info, "'256'"),
        ("1.0 2.0", quantized_info, "--quantize-input"),
    ):
        with pytest.raises(UsageError, match=message):
            parse_text(text, info)


def test_quoted_csv_cell_must_be_one_number():
    assert parse_text('"1.5","2"\r\n', suffix=".csv") == [1.5, 2]
    with pytest.raises(UsageError, match="line 1"):
        parse_text('"1,5","2,5"\r\n', suffix=".csv")


TABLE_VALUES = [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("batch_size", [2, "n"])
@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ("1.5,2,3\n4,5,6\n", ".csv"),
        ("a,b,c\n1.5,2,3\n4,5,6\n", ".csv"),
        ('Sensor run 3\n\n"x, m";"y, m";z\r\n1.5;2;3\r\n4;5;6\r\n', ".csv"),
        (",a,b,c\n0,1.5,2,3\n1,4,5,6\n", ".csv"),
        (",a,2020,c\n0,1.5,2,3\n1,4,5,6\n", ".csv"),
        (",0,1,2\n0,1.5,2.0,3.0\n1,4.0,5.0,6.0\n", ".csv"),
        ('"","a","b","c"\n"first, row",1.5,2,3\n"second",4,5,6\n', ".csv"),
        ("0,1,2\n1.5,2.0,3.0\n4.0,5.0,6.0\n", ".csv"),
        ("1.5,2,3,4,5,6", ".csv"),
        ("value\n1.5\n2\n3\n4\n5\n6\n", ".csv"),
        ("\ta\tb\tc\n0\t1.5\t2\t3\n1\t4\t5\t6\n", ".tsv"),
        ("1.5 2\n3 4\n5 6\n", ".txt"),
    ],
)
def test_tables_from_pandas_and_spreadsheets_are_parsed(text, suffix, batch_size):
    assert parse_text(text, TensorInfo("x", DType.FLOAT32, (batch_size, 3)), suffix) == TABLE_VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5,2\n3,4\n5,6\n", "3 rows of 2 columns"),
        ("0,1.5,2,3\n1,4,5,6\n2,7,8,9\n", "3 rows of 4 columns"),
        ("id,a,b,c\n7,1.5,2,3\n8,4,5,6\n9,7,8,9\n", "3 rows of 4 columns"),
        ("1.5,2,3\n4,5\n6\n", "line 2: the row has 2 of the table's 3"),
        ("0,1,2\n4,5,6\n", "could be a header"),
        ("0\n0.5\n0.25\n", "could be a header"),
        ("12:30,1\n12:31,2\n", "line 1: a value has a colon"),
        ("a,b,c,d\n1,2,3,\n4,5,6,\n", "line 2: a value is missing"),
        ("NA,NA,NA\n4,5,6\n", "line 1: 'NA' is not a number"),
        ("a,b,c\n1.5,x,3\n", "line 2: 'x' is not a number"),
        ('1.5\n""\n2\n3\n', "line 2: a value is missing"),
    ],
)
def test_malformed_or_mismatched_table_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        parse_text(text, TensorInfo("x", DType.FLOAT32, ("n", 3)), ".csv")


def test_static_shape_distinguishes_numeric_header_from_data():
    assert parse_text("0,1,2\n4,5,6\n", TensorInfo("x", DType.INT64, (1, 3)), ".csv") == [[4, 5, 6]]
    assert parse_text("0,1,2\n4,5,6\n", TensorInfo("x", DType.INT64, (2, 3)), ".csv") == [[0, 1, 2], [4, 5, 6]]


def test_table_determines_up_to_two_dynamic_dimensions():
    assert parse_text("1.5,2,3\n4,5,6\n", TensorInfo("x", DType.FLOAT32, (1, "n", "m")), ".csv") == [TABLE_VALUES]
    with pytest.raises(UsageError, match="more than one shape"):
        parse_text("1.5,2,3\n4,5,6\n", TensorInfo("x", DType.FLOAT32, ("n", "m", 3)), ".csv")


@pytest.mark.parametrize("flag", ["--dump-input:raw", "--dump:raw", "--dump:text", "--dump", "--dump-input"])
def test_flat_dump_of_multichannel_image_requires_layout_flag(flag):
    assert "--layout" in run_cli(build_image_identity_model(), flag, "out.bin", code=2)
    assert not list(Path().glob("out*"))
    run_cli("m.onnx", flag, "out.bin", "--layout", "model")
    run_cli(build_image_identity_model((1, 1, 4, 5)), flag, "gray.bin")


def test_force_float_reads_and_writes_integer_tensors_as_float32():
    model = build_unary_model("Neg", np.int32, [3])
    inputs = F32([1, 2000, 3])
    expected = -inputs
    offset = F32([0, 1, 0])
    inputs.tofile("in.0")
    expected.tofile("expected.0")
    (expected - offset).tofile("off_by_one.0")
    arguments = [model, "--load:raw", "in", "--force-float"]
    run_cli(*arguments, "--dump:raw", "out", "--dump-input", "in_copy.bin", "-d", "out.h5", "--expect:raw", "expected")
    assert Path("out.0").read_bytes() == expected.tobytes()
    assert Path("in_copy.bin").read_bytes() == inputs.tobytes()
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], expected, strict=True)

    # The values are still compared as integers, so a difference of 1 in 2000 fails.
    assert "Mismatch count: 1" in run_cli(*arguments, "--expect:raw", "off_by_one", code=1)
    (inputs + offset).tofile("in.0")
    run_cli(*arguments, "-d", "other.h5")
    run_cli("diff", "out.h5", "other.h5", code=1)

    (inputs / 2).tofile("in.0")
    assert "INT32 cannot hold" in run_cli(*arguments, code=2)


def test_value_count_determines_one_dynamic_dimension():
    assert parse_text("1 2 3 4", TensorInfo("x", DType.INT32, ("n", 2))) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3,), "3 values, but t.txt has 4"), ((None, 3), "a multiple of 3"), ((None, None), "2 dynamic")],
)
def test_mismatched_or_ambiguous_value_count_is_rejected(shape, message):
    with pytest.raises(UsageError, match=message):
        parse_text("1 2 3 4", TensorInfo("x", DType.INT32, shape))


def test_raw_tensors_are_read_and_written_as_numbered_or_concatenated_files():
    """onert_run uses numbered files, and DPDK's machine learning tests use concatenated ones."""
    a = np.arange(6, dtype=F32)
    b = np.ones(6, F32)
    a.tofile("in.0")
    b.tofile("in.1")
    model = build_sum_and_difference_model()
    run_cli(model, "--load:raw", "in", "--dump:raw", "out", "--dump_input:raw", "in_copy", "--dump:text", "text")
    assert Path("out.1").read_bytes() == (a - b).tobytes()
    assert Path("in_copy.0").read_bytes() == a.tobytes()
    assert Path("text.0").read_text() == "sum: 1.0 2.0 3.0 4.0 5.0 6.0\n"

    np.concatenate([a, b]).tofile("in.bin")
    run_cli(model, "--load", "in.bin", "--dump", "out.bin", "--expect:raw", "out")
    assert Path("out.bin").read_bytes() == (a + b).tobytes() + (a - b).tobytes()
    run_cli(model, "--load", "in.bin", "--expect", "out.bin")
    run_cli(model, "--load", "in.bin", "--expect", "text")
    Path("in.bin").write_bytes(bytes(47))
    assert "48 bytes together, but in.bin has 47" in run_cli(model, "--load", "in.bin", code=2)


def test_npy_file_with_raw_suffix_is_rejected():
    with Path("x.bin").open("wb") as file:
        np.save(file, np.ones(8, F32))
    assert "is an .npy file" in run_cli(build_unary_model(shape=["n"]), "-i", "x=x.bin", code=2)


def test_pickled_npy_is_rejected():
    np.save("x.npy", np.array([{}], object))
    with pytest.raises(UsageError, match="pickled"):
        nnpkg_run.load("x.npy")


def test_raw_image_input_requires_layout_flag():
    image = np.arange(60, dtype=F32)
    image.tofile("x.raw")
    model = build_image_identity_model()
    assert "--layout" in run_cli(model, "-i", "x=x.raw", code=2)
    run_cli(model, "-i", "x=x.raw", "--layout", "model", "-d", "out.h5")
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], image.reshape(1, 3, 4, 5))


@pytest.mark.parametrize("batch_size", [1, -1])
def test_float_npu_buffer_is_quantized_and_dumped_with_padding(batch_size):
    real_values = np.arange(2 * 2 * 70, dtype=F32).reshape(1, 2, 2, 70) % 100 / 2
    padded = np.pad(real_values, [(0, 0), (0, 0), (0, 0), (0, 128 - 70)])
    buffer = padded.reshape(4, 2, 64).swapaxes(0, 1)  # (channel group, pixel, channel)
    buffer.tofile("in.0")
    model = build_flat_identity_model(np.uint8, (batch_size, 2, 2, 70), 0.5)
    run_cli(model, "--layout", "triv2", "--load:raw", "in", "--quantize-input", "--dump:raw", "out", "--dump", "out.h5")
    assert Path("out.0").read_bytes() == (buffer * 2).astype(np.uint8).tobytes()
    np.testing.assert_array_equal(read_hdf5_values("out.h5")[0], real_values * 2)
