"""The time and peak memory of file formats, conversions and Python functions, at three tensor sizes."""

import numpy as np
from onnx import numpy_helper, save_tensor

import nnpkg_run
from testdata.builders import FlatModel
from tests.benchmarks.measure import NNPKG_RUN, format_duration, make_command_runner, measure_command, time_interleaved
from tests.harness import build_flat_identity_model, build_image_identity_model

# The tensors have the shape (1, height, WIDTH, CHANNELS).
HEIGHTS = (1, 100, 1000)
WIDTH = 150
CHANNELS = 70
DUMP_SUFFIXES = ("h5", "npz", "bin")


def build_fully_connected_model(path, row_count):
    model = FlatModel("circle")
    input_tensor = model.add_input("x", "f4", [1, 2100])
    weights = model.add_constant("w", np.ones((row_count, 2100), "f4"))
    output_tensor = model.add_tensor("y", "f4", [1, row_count])
    output = model.add_operator("FULLY_CONNECTED", [input_tensor, weights, -1], output_tensor, "FullyConnected")
    return model.save_model(path, output)


def write_input_files(directory, values):
    """Write `values` in every tensor file format, and return the paths by suffix."""
    paths = {suffix: directory / f"x.{suffix}" for suffix in (*DUMP_SUFFIXES, "npy", "pb", "csv")}
    for suffix in DUMP_SUFFIXES:
        nnpkg_run.dump(paths[suffix], [values])
    np.save(paths["npy"], values)
    save_tensor(numpy_helper.from_array(values), paths["pb"])
    np.savetxt(paths["csv"], values.reshape(-1, CHANNELS), "%.6g", ",")
    return paths


def prepare_cases(directory, height):
    """Return, for each feature's label, either the command's arguments or a Python function to time."""
    directory.mkdir()
    values = np.random.default_rng(0).standard_normal((1, height, WIDTH, CHANNELS), "f4")
    close_values = values * np.float32(1.0001)
    float_model = build_flat_identity_model(shape=values.shape, path=directory / "m.tflite")
    nchw_model = build_image_identity_model((1, CHANNELS, height, WIDTH), directory / "m.onnx")
    quantized_model = build_flat_identity_model(np.uint8, values.shape, 0.03, 128, path=directory / "q.tflite")
    circle_model = build_fully_connected_model(directory / "w.circle", 25 * height)
    inputs = write_input_files(directory, values)
    nnpkg_run.to_triv(values).tofile(directory / "triv.0")
    output = directory / "out"
    quantization = nnpkg_run.Quantization(0.03, 128)
    session = nnpkg_run.Session(nchw_model)

    cases = {"generate": [float_model]}
    for suffix, path in inputs.items():
        cases[f"--load .{suffix}"] = [float_model, "--load", path]
    for suffix in DUMP_SUFFIXES:
        cases[f"--dump .{suffix}"] = [float_model, "-l", inputs["bin"], "--dump", f"{output}.{suffix}"]
    return cases | {
        "--dump:text": [float_model, "-l", inputs["bin"], "--dump:text", output],
        "--expect": [float_model, "-l", inputs["bin"], "--expect", inputs["h5"]],
        "--force-float": [quantized_model, "-l", inputs["bin"], "--force-float"],
        "--layout triv": [float_model, "--load:raw", directory / "triv", "--layout", "triv", "--dump:raw", output],
        "channels-last": [nchw_model, "-l", inputs["npy"]],
        "diff --layers": ["diff", nchw_model, float_model, "--layers", "--samples", 1],
        "inspect": ["inspect", inputs["h5"]],
        "run a circle": [circle_model],
        "pack --golden": ["pack", circle_model, "--golden", "--force", "-o", f"{output}.zip"],
        "random_inputs()": session.random_inputs,
        "run()": lambda: session.run([values]),
        "dump()": lambda: nnpkg_run.dump(f"{output}.h5", [values]),
        "load()": lambda: nnpkg_run.load(inputs["h5"]),
        "compare()": lambda: nnpkg_run.compare(close_values, values),
        "quantize()": lambda: nnpkg_run.quantize(values, quantization, "u1"),
        "to_triv()": lambda: nnpkg_run.to_triv(values),
    }


def measure_features(directory):
    cases_by_height = [prepare_cases(directory / str(height), height) for height in HEIGHTS]
    yield f"{'values':<16}" + "".join(f"{height * WIDTH * CHANNELS:>21,}" for height in HEIGHTS)
    for label in cases_by_height[0]:
        cases = [cases_by_label[label] for cases_by_label in cases_by_height]
        functions = [case if callable(case) else make_command_runner(NNPKG_RUN, *case) for case in cases]
        line = f"{label:<16}"
        for case, seconds in zip(cases, time_interleaved(*functions, rounds=3)):
            memory = "" if callable(case) else f"{measure_command(NNPKG_RUN, *case).peak_megabytes:.0f} MB"
            line += f"{format_duration(seconds):>12}{memory:>9}"
        yield line
