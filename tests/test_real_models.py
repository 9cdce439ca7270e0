"""Tests on third-party models and their authors' expected outputs, in the directory that NNPKG_RUN_MODELS names.

Its INDEX.tsv has a row for each model: `path`, whether it has `goldens`, and what to `expect` of running it.
"""

import csv
from pathlib import Path

import numpy as np
import pytest

from nnpkg_run import InferenceError, Session, compare
from nnpkg_run.model.reader import read_graph
from tests.harness import ONERT, read_hdf5_values, run_bare_litert, run_cli, run_cli_json

ULTRAFACE = "ultraface/version-slim-320_without_postprocessing"
STATUS_BY_INDEX_LABEL = {"runs": "pass", "refused": "error", "hangs on zeros": "pass", "crashes the engine": "crash"}
STATUS_OVERRIDES = {
    "one-vscode/while_000.circle": "pass",  # nnpkg_run lowers its custom operator to builtin ones
    "one-vscode/history/test.circle": "error",  # the shape of one of its filters was edited by hand
}
FLOAT_MODELS = [
    "mlperf-tiny/pretrainedResnet.tflite",
    "mlperf-tiny/vww_96_float.tflite",
    "tflite-support/mobilenet_v1_0.25_224_1_default_1.tflite",
    "tflite-support/movie_review.tflite",
    "one-vscode/test_onnx.circle",
    "tico/convnet",
    "tico/masked",
]
REFERENCE_AND_TARGET_ENGINES = {
    ".onnx": ("onnxruntime:unoptimized", "onnxruntime"),
    ".tflite": ("litert:reference", "litert"),
    ".circle": ("litert:reference", "litert"),
}


def read_model_index(models):
    return list(csv.DictReader((models / "INDEX.tsv").read_text().splitlines(), delimiter="\t"))


def iter_deterministic_float_models(models):
    """Yield the path of each model file that runs, is not quantized, and has no random operator."""
    for row in read_model_index(models):
        path = models / row["path"]
        if row["expect"] != "runs" or row["path"] in STATUS_OVERRIDES:
            continue
        if path.suffix in REFERENCE_AND_TARGET_ENGINES:
            graph = read_graph(path)
            if not graph.is_quantized and not graph.is_random:
                yield path


def test_every_model_has_expected_status(models):
    results = run_cli_json("test", models, code=1)["results"]
    status_by_path = {Path(result["path"]): result["status"] for result in results}
    rows = read_model_index(models)
    for row in rows:
        path = models / row["path"]
        reported_path = path if path in status_by_path else path.parent  # a package is reported by its directory
        expected_status = STATUS_OVERRIDES.get(row["path"], STATUS_BY_INDEX_LABEL[row["expect"]])
        assert status_by_path.get(reported_path) == expected_status, path
    assert len(status_by_path) == len(rows)


def test_models_with_goldens_also_run_on_generated_inputs(models):
    for row in read_model_index(models):
        if row["goldens"] == "yes":
            assert run_cli_json(models / row["path"], "--samples", 2)["status"] == "pass"


def test_infinite_loop_on_zero_inputs_is_timeout(models):
    result = run_cli_json(models / "litert/tflite/nested_while.tflite", "--fill", "zeros", "--timeout", 1, code=3)
    assert result["status"] == "timeout"


def test_quantized_model_output_equals_litert_output(models):
    model_path = models / "coral/mobilenet_v1_0.25_128_quant.tflite"
    run_cli(model_path, "--dump-input", "in.h5", "--dump", "out.h5")
    expected = run_bare_litert(model_path, *read_hdf5_values("in.h5"))[0]
    actual = read_hdf5_values("out.h5")[0]
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_seanet_models_match_csv_goldens_exactly(models):
    directories = sorted((models / "tflite-micro/seanet").iterdir())
    assert directories
    for directory in directories:
        input_paths = sorted(directory.glob("*_input*.csv"))
        input_flags = [f"--input={index}={path}" for index, path in enumerate(input_paths)]
        arguments = [directory / f"{directory.name}.tflite", *input_flags]
        golden_path = next(directory.glob("*_golden*.csv"))
        assert "Mismatch count: 0" in run_cli(*arguments, "--expect", golden_path)
    # Flipping one bit in the last model's golden must be detected.
    first_value, _, other_values = golden_path.read_text().partition(",")
    Path("changed.csv").write_text(f"{int(first_value) ^ 1},{other_values}")
    assert "Mismatch count: 1\n" in run_cli(*arguments, "--expect", "changed.csv", code=1)


def test_arm_ml_zoo_model_matches_npy_golden(models):
    directory = models / "arm-ml-zoo/ds_cnn_small_int16"
    input_path = next(directory.glob("testing_input/*/0.npy"))
    golden_path = next(directory.glob("testing_output/*/0.npy"))
    run_cli(directory / "ds_cnn_quantized.tflite", "-i", f"0={input_path}", "--expect", f"0={golden_path}")


@pytest.mark.parametrize(
    ("name", "exit_code"), [("qrelu_1", 0), ("qsigmoid_1", 0), ("byte_sb_bidi_lstm", 1), ("xgboost_regressor_tree", 1)]
)
def test_tract_npz_supplies_both_inputs_and_expected_outputs(models, name, exit_code):
    directory = models / "tract" / name
    run_cli(directory / "model.onnx", "--load", directory / "io.npz", "--expect", directory / "io.npz", code=exit_code)


def test_ultraface_onnx_and_tflite_dumps_agree_on_same_input_file(models):
    run_cli(models / f"{ULTRAFACE}.onnx", "--dump-input", "in.h5", "--dump", "a.h5")
    run_cli(models / f"{ULTRAFACE}.tflite", "--load", "in.h5", "--dump", "b.h5")
    assert "matched by shape" in run_cli("diff", "a.h5", "b.h5")


def test_ultraface_onnx_and_tflite_agree_in_every_layer(models):
    result = run_cli_json("diff", models / f"{ULTRAFACE}.onnx", models / f"{ULTRAFACE}.tflite", "--layers")
    assert result["layers"]["first"] is None


@pytest.mark.parametrize("engine", ["litert:reference", ONERT])
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_model_agrees_between_engines(models, name, engine):
    assert "PASS" in run_cli("diff", models / name, "--engine", "litert", "--engine", engine)


def test_default_tolerance_has_no_false_positives_on_float_models(models):
    comparison_count = 0
    for path in iter_deterministic_float_models(models):
        reference_engine, target_engine = REFERENCE_AND_TARGET_ENGINES[path.suffix]
        with Session(path, engine=reference_engine) as reference, Session(path, engine=target_engine) as target:
            for sample_index in range(4):
                try:
                    inputs = reference.random_inputs(sample=sample_index)
                    comparison = compare(target.run(inputs), reference.run(inputs))
                except InferenceError:  # a command would retry with other inputs
                    continue
                assert comparison.mismatch_count == 0, f"{path}\n{comparison}"
                comparison_count += 1
    assert comparison_count > 200


def test_default_tolerance_detects_zeroed_small_probabilities(models):
    with Session(models / "tflite-support/mobilenet_v1_0.25_224_1_default_1.tflite") as session:
        scores = session.run(session.random_inputs())[0]
    zeroed_scores = np.where(scores > np.quantile(scores, 0.4), scores, 0)
    assert not compare(zeroed_scores, scores)


def test_tico_quantized_exports_match_pytorch(models):
    directories = sorted((models.parent / "exports/tico-quantised").iterdir())
    assert directories
    for directory in directories:
        data_flags = ["-i", directory / "input.npy", "--expect", directory / "output.npy"]
        run_cli(directory / "model.circle", *data_flags, "--quantize-input", "--min-snr", 25)
