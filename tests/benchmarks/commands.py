"""The time and peak memory of each command, on a small model and on the models that NNPKG_RUN_LARGE lists."""

import sys

import numpy as np
from PIL import Image

import nnpkg_run
from tests.benchmarks.measure import LARGE_MODELS, NNPKG_RUN, format_duration, measure_command
from tests.harness import DATA

IMAGE_COUNT = 200
# The default engine for each format, and its unoptimized variant.
ENGINE_PAIRS = {".onnx": ("onnxruntime", "onnxruntime:unoptimized"), ".tflite": ("litert", "litert:builtin")}
IMAGE_LOOP_SCRIPT = """
import pathlib, sys, numpy, nnpkg_run
from PIL import Image
session = nnpkg_run.Session(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).iterdir():
    image = Image.open(path).resize(session.inputs[0].shape[2:0:-1], Image.Resampling.BILINEAR)
    session.run([numpy.asarray(image, "f4")[None] / 255])
"""


def write_images(directory):
    directory.mkdir()
    thumbnails = np.random.default_rng(0).integers(256, size=(IMAGE_COUNT, 24, 32, 3), dtype=np.uint8)
    for index, pixels in enumerate(thumbnails):
        Image.fromarray(pixels).resize((640, 480), Image.Resampling.BICUBIC).save(directory / f"{index}.jpg")


def iter_commands(model, suite_directory, image_directory):
    """Yield (label, argv) for each command to measure. `test` runs the package that `pack` has written before it."""
    reference_engine, target_engine = ENGINE_PAIRS[model.suffix]
    engine_flags = ["--engine", reference_engine, "--engine", target_engine]
    reduced_path = suite_directory.with_name("reduced")
    yield "run", [NNPKG_RUN, model]
    yield "run, from Python", [sys.executable, "-c", "import sys, nnpkg_run; nnpkg_run.run(sys.argv[1])", model]
    yield "pack --golden", [NNPKG_RUN, "pack", model, "--golden", "-o", suite_directory / "package", "--force"]
    yield "test, with settings", [NNPKG_RUN, "test", suite_directory]
    yield "diff of two engines", [NNPKG_RUN, "diff", model, *engine_flags]
    yield "diff --layers", [NNPKG_RUN, "diff", model, *engine_flags, "--layers"]
    yield "reduce", [NNPKG_RUN, "reduce", model, *engine_flags, "--atol", 0, "--rtol", 0, "-o", reduced_path, "--force"]
    yield "profile", [NNPKG_RUN, "profile", model]
    input_shape = nnpkg_run.inspect(model).as_json()["inputs"][0]["shape"]
    if input_shape[-1] == 3:  # an RGB image
        yield f"{IMAGE_COUNT} images", [NNPKG_RUN, model, "--load", image_directory, "--std", 255]
        yield "  a plain loop", [sys.executable, "-c", IMAGE_LOOP_SCRIPT, model, image_directory]


def measure_commands(directory):
    image_directory = directory / "images"
    write_images(image_directory)
    suite_directory = directory / "suite"
    suite_directory.mkdir()
    (suite_directory / "nnpkg_run.toml").write_text('[models."*"]\nmin-snr = { 0 = 60 }\ntimeout = 600')
    for model in (DATA / "convnet/convnet.onnx", *LARGE_MODELS):
        for label, argv in iter_commands(model, suite_directory, image_directory):
            seconds, peak_megabytes, exit_code = measure_command(*argv)
            yield f"{model.name}, {label}: {format_duration(seconds)}, {peak_megabytes:.0f} MB, exit {exit_code}"
