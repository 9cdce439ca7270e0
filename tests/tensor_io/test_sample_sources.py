"""Images, directories and stacked arrays as sources of samples."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import nnpkg_run
from tests.harness import (
    F32,
    build_flat_identity_model,
    build_image_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(6, 8, 3), dtype=np.uint8)
NO_NORMALIZATION = ["--mean", 0, "--std", 1]
EXIF_ORIENTATION_TAG = 0x0112
EXIF_ROTATE_CLOCKWISE = 6


def capture_inputs(model, *arguments):
    """Run `model`, and return the input arrays that it received, as one list for each sample."""
    run_cli(model, *arguments, "--dump-input", "in.h5")
    return [sample.arrays for sample in nnpkg_run.load_samples("in.h5")]


def save_image(path="p.png", pixels=PIXELS, **save_options):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, **save_options)
    return path


@pytest.mark.parametrize(
    ("shape", "axis_order"),
    [
        ((1, 6, 8, 3), "nhwc"),
        ((1, 3, 6, 8), "nchw"),
        ((6, 8, 3), "hwc"),
        ((3, 6, 8), "chw"),
        (("n", "h", "w", 3), "nhwc"),
    ],
)
def test_image_is_normalized_and_transposed_to_input_axis_order(shape, axis_order):
    model = build_unary_model(shape=shape)
    [[actual]] = capture_inputs(model, "--load", save_image(), "--mean", "1,2,3", "--std", "2,4,8", "--bgr")
    normalized = (PIXELS[None, ..., ::-1] - [1, 2, 3]) / [2, 4, 8]
    assert np.array_equal(actual, np.einsum(f"nhwc->{axis_order}", normalized))


@pytest.mark.parametrize(("layout", "expected"), [("channels-last", PIXELS), ("model", PIXELS.transpose(2, 0, 1))])
def test_onnx_image_input_accepts_image_in_either_layout(layout, expected):
    model = build_image_identity_model((1, 3, 6, 8))
    run_cli(model, "--input", save_image(), *NO_NORMALIZATION, "--layout", layout, "--dump", "out.h5")
    assert np.array_equal(read_hdf5_values("out.h5")[0][0], expected)


def test_image_is_rotated_converted_and_resized_with_notes():
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATE_CLOCKWISE
    quadrants = np.kron([[0, 100], [200, 250]], np.ones((40, 40))).astype(np.uint16) * 257
    path = save_image(pixels=np.rot90(quadrants), exif=exif)
    model = build_unary_model(dtype=np.uint8, shape=(1, 8, 10, 3))
    notes = " ".join(run_cli_json(model, "--load", path, "--dump", "out.h5")["notes"])
    corners = read_hdf5_values("out.h5")[0][0, ::7, ::9]
    assert corners.tolist() == [[[0] * 3, [100] * 3], [[200] * 3, [250] * 3]]
    for phrase in ("Exif orientation", "16-bit gray to RGB", "height 8 and width 10", "without normalization"):
        assert phrase in notes


@pytest.mark.parametrize("quantization", [(), (1 / 128, 128), (1 / 255, 0)])
def test_uint8_input_with_pixel_range_needs_no_normalization(quantization):
    model = build_flat_identity_model(np.uint8, (1, 6, 8, 3), *quantization)
    [[actual]] = capture_inputs(model, "--load", save_image())
    assert np.array_equal(actual[0], PIXELS)


@pytest.mark.parametrize(("dtype", "quantization"), [(np.uint8, (0.0186, 114)), (np.int8, (1 / 128, 0)), (F32, ())])
def test_other_inputs_require_mean_and_std(dtype, quantization):
    model = build_flat_identity_model(dtype, (1, 6, 8, 3), *quantization)
    path = save_image()
    assert "--mean 127.5 --std 127.5" in run_cli(model, "--load", path, code=2)
    [[actual]] = capture_inputs(model, "--load", path, "--mean", 128, "--std", 128)
    scale, zero_point = quantization or (1, 0)
    real_values = (F32(actual) - zero_point) * scale
    tolerance = scale / 2 if quantization else 0
    assert np.abs(real_values - (PIXELS - 128.0) / 128).max() <= tolerance


def test_image_directory_is_dumped_as_calibration_set_in_natural_order():
    for number, suffix in ((10, "png"), (9, "png"), (1, "BMP")):
        save_image(f"photos/img{number}.{suffix}", np.full((6, 8, 3), number, np.uint8))
    Path("photos/.DS_Store").write_text("x")
    Path("photos/Thumbs.db").write_text("x")
    model = build_flat_identity_model(F32, (1, 6, 8, 3))
    run_cli(model, "--load", "photos", *NO_NORMALIZATION, "--dump-input", "in.h5")
    with h5py.File("in.h5") as file:
        assert [file[f"value/{index}/0"][0, 0, 0, 0] for index in range(len(file["value"]))] == [1, 9, 10]


def test_directories_provide_individual_inputs_and_expected_outputs():
    a, b = F32(RNG.normal(size=(2, 3, 2, 3)))
    for directory, arrays in {"a": a, "b": b, "sum": a + b, "short": b[:2]}.items():
        Path(directory).mkdir()
        for index, array in enumerate(arrays):
            if directory == "b":
                array.tofile(f"{directory}/{index}.bin")
            else:
                np.save(f"{directory}/{index}.npy", array)
    model = build_sum_and_difference_model()
    assert run_cli_json(model, "-i", "a=a", "-i", "b=b", "--expect", "sum=sum")["comparison"]["samples"] == 3
    report = run_cli(model, "-i", "a=a", "-i", "b=b", "--expect", "difference=sum", "--samples", 1, code=1)
    assert "sample 0 was read from a/0.npy, b/0.bin, sum/0.npy" in report

    batch_model = build_unary_model(shape=(1, 2, 3), path="batch.onnx")
    assert capture_inputs(batch_model, "--load", "a")[2][0].tolist() == a[2:].tolist()

    loaded_a, generated_b = zip(*capture_inputs(model, "-i", "a=a"))
    assert np.array_equal(loaded_a, a)
    assert not np.array_equal(generated_b[0], generated_b[1])
    assert "a holds 3 samples, but short holds 2" in run_cli(model, "-i", "a=a", "-i", "b=short", code=2)


def test_each_file_in_directory_is_matched_by_tensor_name():
    Path("samples").mkdir()
    ones = np.ones((2, 3), F32)
    zeros = np.zeros((2, 3), F32)
    np.savez("samples/1.npz", a=ones, b=zeros)
    np.savez("samples/2.npz", b=zeros, a=ones)
    assert np.array_equal(capture_inputs(build_sum_and_difference_model(), "--load", "samples"), [[ones, zeros]] * 2)


@pytest.mark.parametrize("shape", [(5, 3), (5, 1, 3)])
def test_stacked_array_is_split_into_samples_for_run_and_diff(shape):
    stacked = F32(RNG.normal(size=shape))
    np.save("in.npy", stacked)
    np.save("out.npy", -stacked)
    np.save("wrong.npy", -np.roll(stacked, 1, 0))
    model = build_unary_model("Neg", shape=(1, 3))
    assert run_cli_json(model, "--load", "in.npy", "--expect", "out.npy", "--dump", "out.h5")["samples"] == 5
    run_cli(model, "--input", "in.npy", "--expect", "y=wrong.npy", code=1)
    run_cli("diff", "out.npy", "out.h5")
    run_cli("diff", "out.h5", "out.npy")
    run_cli("diff", "wrong.npy", "out.h5", code=1)
    run_cli(build_unary_model("Neg", shape=("n", 3), path="dynamic.onnx"), "--load", "in.npy", "--expect", "out.h5")


def test_top1_is_computed_over_all_samples_and_snr_for_worst_sample():
    expected = np.eye(4, dtype=F32)[:, None] * F32([1, 100, 100, 100])
    actual = [F32([[1, 2, 0, 0]]), *expected[1:]]
    nnpkg_run.dump("a.h5", [{"y": scores} for scores in expected])
    nnpkg_run.dump("b.h5", [{"y": scores} for scores in actual])
    assert "3/4" in run_cli("diff", "a.h5", "b.h5", "--min-top1", 0.75)
    assert "would pass with --min-top1 0.75" in run_cli("diff", "a.h5", "b.h5", "--min-top1", 0.8, code=1)
    report = run_cli("diff", "a.h5", "b.h5", "--min-snr", 20, code=1)
    failing_row = next(line for line in report.splitlines() if "FAIL " in line)
    assert " -6.0 " in failing_row  # the SNR of the first sample; that of all samples together is 38.8 dB


def test_error_names_invalid_sample_file():
    model = build_unary_model(dtype=np.uint8, shape=(1, 6, 8, 3))
    save_image("mixed/a.png")
    save_image("mixed/b.png")
    np.save("mixed/c.npy", PIXELS[None])
    save_image("labeled/a.png")
    Path("labeled/notes.md").write_text("cat")
    Path("empty").mkdir()
    Path("text.jpg").write_text("<html>")
    Path("truncated.png").write_bytes(Path(save_image()).read_bytes()[:80])
    Image.new("1", (10_000, 10_000)).save("huge.png")
    Path("in.json").write_text('[\n  {\n    "x": {\n      "array": "k05VTVBZ", "polygraphy_class": "ndarray"}}]')
    expected_messages = {
        "mixed": "mixed/c.npy has a different format",
        "labeled": "labeled/notes.md is neither",
        "empty": "empty is an empty directory",
        "text.jpg": "text.jpg is not an image",
        "truncated.png": "cannot read the image truncated.png",
        "huge.png": "huge.png is too large",
        "in.json": "in.json is one of Polygraphy's JSON files\nhint: convert it with: python -c",
    }
    for path, expected_message in expected_messages.items():
        assert expected_message in run_cli(model, "--load", path, code=2)


def test_invalid_normalization_options_are_rejected():
    model = build_unary_model(dtype=np.uint8, shape=(1, 6, 8, 3))
    assert "are for image files" in run_cli(model, *NO_NORMALIZATION, code=2)
    error = run_cli(model, "--load", save_image(), "--mean", 0.5, "--std", 0.5, code=2)
    assert "use --mean 127.5 --std 127.5" in error


def test_image_for_input_with_ambiguous_channel_axis_is_rejected():
    model = build_unary_model(shape=(1, 3, 3, 3))
    assert "could be channels-last" in run_cli(model, "--load", save_image(), *NO_NORMALIZATION, code=2)
