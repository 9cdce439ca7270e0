"""The fraction of faults, injected one at a time into real networks, that the commands detect with no flags."""

import json
import os
import shutil
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from nnpkg_run.system.host import get_cpu_count
from tests.benchmarks.measure import MODELS, NNPKG_RUN, process
from tests.faults import plant

NETWORKS = [
    "mlperf-tiny/pretrainedResnet_quant.tflite",
    "mlperf-tiny/kws_ref_model.tflite",
    "mlperf-tiny/str_ww_ref_model.tflite",
    "mlperf-tiny/vww_96_int8.tflite",
    "arm-ml-zoo/ds_cnn_small_int16/ds_cnn_quantized.tflite",
    "arm-ml-zoo/har_int8.tflite",
    "coral/deeplabv3_mnv2_dm05_pascal_quant.tflite",
    "coral/mobilenet_v1_0.25_128_quant.tflite",
    "tflite-support/coco_ssd_mobilenet_v1_1.0_quant_2018_06_29.tflite",
    "tflite-support/mobilenet_v1_0.25_224_quant.tflite",
    "mlperf-tiny/pretrainedResnet.tflite",
    "mlperf-tiny/vww_96_float.tflite",
    "tflite-support/deeplabv3.tflite",
    "tflite-support/mobilenet_v1_0.25_224_1_default_1.tflite",
    "tflite-support/movie_review.tflite",
    "ultraface/version-slim-320_without_postprocessing.onnx",
    "ultraface/version-slim-320_without_postprocessing.tflite",
    "tico/convnet/convnet.circle",
]
FLOAT_AND_QUANTIZED_PAIRS = [
    ("mlperf-tiny/pretrainedResnet.tflite", "mlperf-tiny/pretrainedResnet_quant.tflite"),
    ("mlperf-tiny/vww_96_float.tflite", "mlperf-tiny/vww_96_int8.tflite"),
]
MAX_CULPRIT_OPERATORS = 5  # a dynamically quantized convolution is five ONNX operators
FAULTS_PER_KIND = 3  # in each network
LARGE_MODEL_BYTES = 1e6  # a quantized model of this size gets one fault of each kind, to save time
SEED = int(os.environ.get("NNPKG_RUN_FAULT_SEED", "0"))


class DiffOutcome(NamedTuple):
    is_detected: bool  # `diff` fails
    is_localized: bool  # its culprit is the faulty operator, or a small group that contains it


def check_faults_against_goldens(path, faults, directory):
    """Return, for each of `faults`, whether `test` fails on the goldens that `pack` made from the model at `path`."""
    correct_package = directory / "correct"
    process(NNPKG_RUN, "pack", path, "--golden", "-o", correct_package)()
    faulty_packages = []
    for index, fault in enumerate(faults):
        package = directory / f"{index:03}"
        package.mkdir()
        (package / "metadata").symlink_to(correct_package / "metadata")
        (package / path.name).write_bytes(fault.model_bytes)
        faulty_packages.append(package)
    command = [NNPKG_RUN, "test", *faulty_packages, correct_package, "--json", "-"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    *faulty_statuses, correct_status = (result["status"] for result in report["results"])
    assert correct_status == "pass"
    return [status == "mismatch" for status in faulty_statuses]


def diff_faults(reference_path, faults, directory):
    """Return a `DiffOutcome` for each of `faults`."""

    def diff_fault(index, fault):
        target_path = directory / f"fault{index}"
        target_path.write_bytes(fault.model_bytes)
        command = [NNPKG_RUN, "diff", reference_path, target_path, "--threads", "1", "--json", "-"]
        completed = subprocess.run(command, stdout=subprocess.PIPE)
        target_path.unlink()
        culprit = json.loads(completed.stdout).get("culprit")
        culprit_indices = [operator["index"] for operator in culprit["operators"]] if culprit else []
        return DiffOutcome(
            is_detected=completed.returncode == 1,
            is_localized=fault.operator_index in culprit_indices and len(culprit_indices) <= MAX_CULPRIT_OPERATORS,
        )

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(diff_fault, range(len(faults)), faults))


def format_success_rate(label, outcomes):
    """Yield a line for each failure among `outcomes`, which are (case name, is_success), and then the total."""
    for name, is_success in outcomes:
        if not is_success:
            yield f"{label} misses: {name}"
    success_count = sum(is_success for _, is_success in outcomes)
    yield f"{label}: {success_count} of {len(outcomes)} ({success_count / max(len(outcomes), 1):.1%})"


def planted_faults(directory):
    """Yield the report of each network against its own faulty copies."""
    outcomes = defaultdict(list)
    paths = [MODELS / name for name in NETWORKS] if MODELS else []
    for path in paths:
        faults = list(plant(path, FAULTS_PER_KIND, SEED))
        golden_outcomes = check_faults_against_goldens(path, faults, directory / "network")
        diff_outcomes = diff_faults(path, faults, directory)
        for fault, fails_goldens, diff_outcome in zip(faults, golden_outcomes, diff_outcomes, strict=True):
            name = f"{path.name}, {fault.description}"
            outcomes["caught by pack --golden, then test"].append((name, fails_goldens))
            outcomes["caught by diff"].append((name, diff_outcome.is_detected))
            outcomes["named by diff"].append((name, diff_outcome.is_localized))
        shutil.rmtree(directory / "network")
    for label, label_outcomes in outcomes.items():
        yield from format_success_rate(label, label_outcomes)


def list_model_pairs():
    """Return the paths of (float model, quantized model) pairs.

    The directory NNPKG_RUN_TWINS may hold more, as NAME.EXT and NAME.VARIANT.EXT.
    """
    pairs = [(MODELS / reference, MODELS / target) for reference, target in FLOAT_AND_QUANTIZED_PAIRS] if MODELS else []
    if extra_directory := os.environ.get("NNPKG_RUN_TWINS"):
        for target_path in sorted(Path(extra_directory).glob("*.*.*")):
            name = target_path.name.partition(".")[0]
            pairs.append((target_path.with_name(name + target_path.suffix), target_path))
    return pairs


def twins(directory):
    """Yield the report of float networks against their quantized versions, with and without a fault."""
    pass_outcomes = []
    localization_outcomes = []
    for reference_path, target_path in list_model_pairs():
        completed = subprocess.run([NNPKG_RUN, "diff", reference_path, target_path], stdout=subprocess.DEVNULL)
        pass_outcomes.append((target_path.name, completed.returncode == 0))
        faults_per_kind = FAULTS_PER_KIND if target_path.stat().st_size < LARGE_MODEL_BYTES else 1
        faults = list(plant(target_path, faults_per_kind, SEED))
        for fault, outcome in zip(faults, diff_faults(reference_path, faults, directory)):
            localization_outcomes.append((f"{target_path.name}, {fault.description}", outcome.is_localized))
    yield from format_success_rate("correct quantized models that pass", pass_outcomes)
    yield from format_success_rate("named by diff", localization_outcomes)
