"""What is written to a tensor file is read back unchanged."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx import TensorProto, helper, numpy_helper, save_tensor

import nnpkg_run
from nnpkg_run import DType, Session, Tensors
from nnpkg_run.system.output_files import open_transaction
from nnpkg_run.tensor.dtypes import upcast_bfloat16
from nnpkg_run.tensor.info import Role
from nnpkg_run.tensor_io.base import TensorFileSpec
from nnpkg_run.tensor_io.registry import open_numbered_writer, open_tensors
from tests.harness import DATA

NUMERIC_DTYPES = [dtype.dtype for dtype in DType if not dtype.is_quantized and dtype is not DType.STRING]
SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
# All examples of a test share its temporary directory, which is safe because each overwrites the same files.
shared_directory_settings = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])


def write_and_read(file_format, array):
    """Return `array` after a round trip. `file_format` is a suffix, or "raw" or "text" for numbered files."""
    tensors = Tensors.from_values({"a/b:0": array})
    spec = TensorFileSpec(tensors.infos, Role.OUTPUT)
    path = Path(f"t.{file_format}")
    match file_format:
        case "npy":
            np.save(path, array.astype(str) if array.dtype == object else array)
        case "pb":
            save_tensor(numpy_helper.from_array(array), path)
        case "raw" | "text":
            path = Path(f"{file_format}_files")
            with (
                open_transaction() as transaction,
                open_numbered_writer(transaction, path, file_format, spec, is_series=False) as write_sample,
            ):
                write_sample(tensors)
        case _:
            nnpkg_run.dump(path, tensors)
    with open_tensors(path, spec, raw_prefix=file_format == "raw") as file:
        return file.read(0)[0]


@pytest.mark.parametrize("file_format", ["h5", "npz", "npy", "pb", "bin", "raw", "text"])
@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
@shared_directory_settings
@given(data=st.data())
def test_numeric_arrays_round_trip(file_format, dtype, data):
    generated_dtype = np.float32 if dtype.kind == "V" else dtype  # hypothesis cannot generate bfloat16
    generated = data.draw(arrays(generated_dtype, SHAPES))
    with np.errstate(all="ignore"):
        expected = generated.astype(dtype)
        actual = write_and_read(file_format, expected)
        assert actual.dtype == dtype
        np.testing.assert_array_equal(upcast_bfloat16(actual), upcast_bfloat16(expected), strict=True)


@pytest.mark.parametrize("file_format", ["h5", "npz", "npy", "pb"])
@shared_directory_settings
@given(array=arrays(object, SHAPES, elements=st.text(st.characters(codec="utf-8", min_codepoint=1))))
def test_string_arrays_round_trip(file_format, array):
    np.testing.assert_array_equal(write_and_read(file_format, array), array, strict=True)


@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_pb_values_load_from_typed_fields(dtype):
    array = np.array([[0, 1], [1, 1]], dtype)
    save_tensor(helper.make_tensor("t", helper.np_dtype_to_tensor_dtype(dtype), array.shape, array.ravel()), "t.pb")
    assert not TensorProto.FromString(Path("t.pb").read_bytes()).raw_data
    np.testing.assert_array_equal(nnpkg_run.load("t.pb")["t"], array, strict=True)


@pytest.mark.parametrize("suffix", ["h5", "npz"])
@pytest.mark.parametrize("model_name", ["convnet", "convnet_uint8"])
def test_tensor_metadata_and_origin_round_trip(suffix, model_name):
    inputs = Session(DATA / model_name).random_inputs(seed=9)
    nnpkg_run.dump(f"t.{suffix}", inputs)
    loaded = nnpkg_run.load(f"t.{suffix}")
    assert loaded.infos == inputs.infos
    assert loaded.origin == inputs.origin


def test_numpy_loads_npz_dump():
    nnpkg_run.dump("t.npz", {"x": np.arange(3), "s": np.array(["é"], object)})
    with np.load("t.npz") as archive:
        assert {name: archive[name].tolist() for name in archive} == {"x": [0, 1, 2], "s": ["é"]}


def test_generator_of_mappings_is_dumped_as_series():
    nnpkg_run.dump("series.h5", ({"x": np.full(size, size)} for size in range(12)))
    actual = [sample["x"].tolist() for sample in nnpkg_run.load_samples("series.h5")]
    assert actual == [[size] * size for size in range(12)]
    assert nnpkg_run.load("series.h5", sample=10)["x"].size == 10
    with pytest.raises(nnpkg_run.UsageError, match="12 samples"):
        nnpkg_run.load("series.h5")


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_list_of_arrays_is_dumped_as_one_sample(suffix):
    nnpkg_run.dump(f"list.{suffix}", [np.ones(2), np.zeros(3)])
    assert [array.shape for array in nnpkg_run.load(f"list.{suffix}").values()] == [(2,), (3,)]
