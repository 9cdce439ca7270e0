"""A fuzzer that runs the commands on corrupted packages, dumps, images and settings, and reports tracebacks and hangs.

`python -m tests.fuzz [ROUNDS] [SEED]` takes minutes, so CI does not run it.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from onnx import numpy_helper, save_tensor
from PIL import ExifTags, Image

from nnpkg_run.system.host import get_cpu_count
from tests.harness import COMMAND, DATA, run_cli

TIMEOUT_SECONDS = 30
BUG = "bug"  # the outcome of a round that found a traceback or a hang
PACKAGES = ["convnet", "convnet_tflite", "convnet_circle", "convnet_uint8", "chained", "classifier"]
IMAGE_FORMATS = [("png", "P"), ("png", "RGBA"), ("jpg", "RGB"), ("jpg", "CMYK"), ("bmp", "L"), ("gif", "P")]
IMAGE_FORMATS += [("tiff", "RGB"), ("webp", "RGB"), ("ppm", "RGB")]
SETTINGS_KEYS = ["atol", "steps", "shape", "range", "dim", "seed", "fill", "layout", "engine", "signature"]
SETTINGS_KEYS += ["timeout", "xfail"]
TOML_VALUES = ["1", "-1", "1.5", "nan", "inf", '""', '"x"', "true", "[]", "[1, 2]", '["a"]', "[[1]]", "{}"]
TOML_VALUES += ["1979-05-27", "{ ids = 1 }", "{ ids = [2, 1] }", '{ ids = "2x3" }', "{ length = -1 }"]
TOML_VALUES += ["{ a = { b = 1 } }", '"ids=1"']
JSON_VALUES = [None, 1, -1, "", "x", [], {}, [[]], [1], ["9:9:9"], ["0:0:0"], [{}], [{"from": 1, "to": 2}], True]


def corrupt_file(path, rng):
    """Truncate the file, or overwrite up to 8 of its bytes."""
    content = bytearray(path.read_bytes())
    if rng.random() < 0.15:
        del content[rng.randrange(len(content)) :]
    else:
        for _ in range(rng.choice([1, 1, 2, 8])):
            offset = rng.randrange(len(content))
            random_byte = rng.randrange(256)
            flipped_byte = content[offset] ^ (1 << rng.randrange(8))
            content[offset] = rng.choice([0, 1, 127, 255, random_byte, flipped_byte])
    path.write_bytes(content)


# Each of the following `build_..._case` functions writes corrupt files to `directory`, and returns the arguments of a
# command that reads them.


def build_package_case(directory, rng):
    original = DATA / rng.choice(PACKAGES)
    package = directory / "p"
    shutil.copytree(original, package)
    manifest_path = package / "metadata/MANIFEST"
    selector = rng.random()
    if selector < 0.15:
        manifest = json.loads(manifest_path.read_text())
        key = rng.choice([*manifest, "configs"])
        manifest[key] = rng.choice(JSON_VALUES)
        manifest_path.write_text(json.dumps(manifest))
    elif selector < 0.25:
        package = Path(shutil.make_archive(package, "zip", package))
        corrupt_file(package, rng)
    elif selector < 0.35:
        corrupt_file(manifest_path, rng)
    else:
        model_paths = sorted(package.glob("*.*"))
        corrupt_file(rng.choice(model_paths), rng)
    commands = [
        [package, "--samples", 2],
        [package, "--dump-layers", directory / "l.h5"],
        ["inspect", package, "--operators"],
        ["diff", original, package, "--layers"],
        ["reduce", package, "-o", directory / "reduced", "--timeout", 2],
        ["profile", package],
        ["pack", package, "--golden", "-o", directory / "packed"],
        ["test", package, "--update", "--timeout", 10],
    ]
    return rng.choice(commands)


def build_image_case(directory, rng):
    image_directory = directory / "images"
    image_directory.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    suffix, mode = rng.choice(IMAGE_FORMATS)
    for name in ("a", "b"):
        Image.fromarray(pixels).convert(mode).save(image_directory / f"{name}.{suffix}", exif=exif)
    corrupt_file(image_directory / f"b.{suffix}", rng)
    return [DATA / "convnet_uint8", "--load", image_directory]


def build_settings_case(directory, rng):
    shutil.copytree(DATA / "classifier", directory / "classifier")
    random_setting = f"{rng.choice(SETTINGS_KEYS)} = {rng.choice(TOML_VALUES)}"
    settings_path = directory / "nnpkg_run.toml"
    settings_path.write_text(f'[models."class*"]\ndim = {{ length = 4 }}\n[models."**"]\n{random_setting}\n')
    if rng.random() < 0.3:
        corrupt_file(settings_path, rng)
    return ["test", directory, "--junit", directory / "out.xml"]


def build_tensor_file_case(tensor_files, directory, rng):
    original = rng.choice(tensor_files)
    path = original.copy_into_package(directory)
    corrupt_file(path, rng)
    return rng.choice([[DATA / "classifier", "--load", path], ["inspect", path], ["diff", original, path]])


def write_tensor_files(directory):
    """Write valid inputs for the classifier model in every file format, and return their paths."""
    directory.mkdir()
    ids = np.arange(12).reshape(3, 4)
    run_cli(DATA / "classifier", "--dump-input", directory / "one.npz")
    run_cli(DATA / "classifier", "--dump-input", directory / "one.h5")
    run_cli(DATA / "classifier", "--samples", 3, "--dump-input", directory / "many.h5")
    np.save(directory / "ids.npy", ids)
    np.savetxt(directory / "ids.csv", ids, "%d", ",")
    save_tensor(numpy_helper.from_array(ids), directory / "ids.pb")
    return sorted(directory.iterdir())


def run_round(root, case_builders, seed):
    """Run one random case, and return a description of its outcome. Its files are kept if that is BUG."""
    rng = random.Random(seed)
    directory = Path(tempfile.mkdtemp(dir=root))
    build_case = rng.choice(case_builders)
    arguments = [str(argument) for argument in build_case(directory, rng)]
    try:
        process = subprocess.run(
            [*COMMAND, *arguments], capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        print(f"seed {seed}: hang in {' '.join(arguments)}")
        return BUG
    has_internal_error = "Traceback" in process.stderr or "internal error" in process.stdout + process.stderr
    if has_internal_error or process.returncode not in (0, 1, 2, 3):
        print(f"seed {seed}: {' '.join(arguments)}\n{process.stderr or process.stdout}")
        return BUG
    shutil.rmtree(directory)
    return "native crash, reported" if "crashed" in process.stderr else f"exit {process.returncode}"


def main(round_count=2000, first_seed=0):
    root = Path(tempfile.mkdtemp())
    tensor_files = write_tensor_files(root / "files")
    case_builders = [
        build_package_case,
        build_package_case,  # twice as likely as the others
        partial(build_tensor_file_case, tensor_files),
        build_image_case,
        build_settings_case,
    ]
    seeds = range(first_seed, first_seed + round_count)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        outcome_counts = Counter(pool.map(partial(run_round, root, case_builders), seeds))
    print(dict(sorted(outcome_counts.items())))
    if outcome_counts[BUG]:
        sys.exit(f"the failing files are kept in {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
