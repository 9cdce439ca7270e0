"""The options of the `test` command: nnpkg_run.toml, flags that apply to only some models, and `--update`."""

import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from testdata.builders import save_onnx_model
from tests.harness import (
    DATA,
    F32,
    build_crashing_model,
    build_infinite_loop_model,
    build_unary_model,
    list_temporary_files,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)

GOLDEN_GAIN = 2


@pytest.fixture(autouse=True)
def create_suite_directory(tmp_path):
    (tmp_path / "suite").mkdir()


def build_gain_model(path, gain=GOLDEN_GAIN, output_name="y", shape=("n", 3)):
    """Save a model that multiplies its input by `gain`, and return its path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nodes = [("Mul", "x,gain", output_name)]
    return save_onnx_model(path, {"x": (F32, shape)}, {output_name: (F32, shape)}, nodes, {"gain": F32(gain)})


def create_gain_package(package_path, gain=GOLDEN_GAIN, output_name="y"):
    """Create a package whose model has `gain`, and whose goldens were made with GOLDEN_GAIN."""
    run_cli("pack", build_gain_model("m.onnx", GOLDEN_GAIN, output_name), "--golden", "-o", package_path)
    run_cli("pack", build_gain_model("m.onnx", gain, output_name), "--force", "-o", package_path)


def write_settings(text, directory="suite"):
    Path(directory, "nnpkg_run.toml").write_text(text)


def collect_statuses(*arguments, code=0):
    """Run `test`, and return the status of each model by its file name."""
    results = run_cli_json("test", *arguments, code=code)["results"]
    return {Path(result["path"]).name: result["status"] for result in results}


def run_single_failing_model(*arguments):
    """Run `test` on a suite of one model that must fail, and return that model's JSON result."""
    (result,) = run_cli_json("test", *arguments, code=1)["results"]
    return result


def test_settings_make_mixed_suite_pass_without_hiding_small_float_error():
    create_gain_package("suite/float")
    shutil.copytree(DATA / "convnet_uint8", "suite/vision/net_int8")
    run_cli("pack", "suite/vision/net_int8", "--golden", "--engine", "litert:reference", "-o", "reference")
    shutil.copytree("reference/metadata/tc", "suite/vision/net_int8/metadata/tc")
    nodes = [("Reshape", "x,shape", "y")]
    constants = {"shape": np.int64([1009])}
    save_onnx_model("suite/dynamic.onnx", {"x": (F32, ["frames"])}, {"y": (F32, [1009])}, nodes, constants)
    build_crashing_model("suite/broken.tflite")
    build_infinite_loop_model("suite/slow.onnx")
    build_infinite_loop_model("suite/hangs.onnx")
    write_settings("""
        [models."vision/*_int8"]
        engine = "litert"
        min-snr = 10
        [models."dynamic.onnx"]
        dim = { frames = 1009 }
        [models."**/*.tflite"]
        xfail = "aborts <here>"
        [models.vision]
        xfail = false
        [models."slow.*"]
        skip = "too slow"
        [models."hangs.onnx"]
        timeout = 0.5
        xfail = true
    """)
    assert collect_statuses("suite", "--junit", "out.xml") == {
        "float": "pass",
        "net_int8": "pass",
        "dynamic.onnx": "pass",
        "broken.tflite": "xfail",
        "hangs.onnx": "xfail",
        "slow.onnx": "skip",
    }
    junit_suite = ElementTree.parse("out.xml").find("testsuite")
    assert [junit_suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "0", "0", "3"]
    skip_messages = {element.get("message") for element in junit_suite.iter("skipped")}
    assert skip_messages == {"aborts <here>", "too slow", "no reason given"}
    assert collect_statuses("suite/slow.onnx") == {"slow.onnx": "skip"}
    build_gain_model("suite/float/m.onnx", gain=2.01)
    assert collect_statuses("suite/float", "suite/vision", code=1) == {"float": "mismatch", "net_int8": "pass"}


def test_unexpected_pass_fails_suite():
    build_gain_model("suite/m.onnx")
    write_settings('[models."m.onnx"]\nxfail = "old bug"')
    assert "it passes, but is expected to fail: old bug" in run_cli("test", "suite", "--junit", "out.xml", code=1)
    assert ElementTree.parse("out.xml").find(".//failure").get("type") == "xpass"


def test_nearest_settings_file_later_table_and_flag_take_precedence():
    create_gain_package("suite/inner/p", gain=2.1)
    write_settings('[models."*"]\nskip = true')
    write_settings('\ufeff[models."*"]\nrtol = 0.001\n[models.p]\nrtol = { y = 0.1 }', "suite/inner")
    assert collect_statuses("suite") == {"p": "pass"}
    replay_command = run_single_failing_model("suite", "--rtol", 0.01)["command"]
    run_cli(*shlex.split(replay_command)[1:], code=1)


def test_flag_and_setting_for_different_dimensions_are_merged():
    build_unary_model("Log", shape=("n", "m"), path="suite/m.onnx")
    write_settings('[models."*"]\ndim = { n = 16, m = 2 }\nrange = "-2:-1"')
    assert "--dim n=16 --dim m=5" in run_single_failing_model("suite", "--dim", "m=5")["command"]


def test_flag_with_default_value_overrides_setting():
    build_unary_model("Reciprocal", path="suite/m.onnx")
    write_settings('[models."*"]\nfill = "zeros"')
    assert collect_statuses("suite", code=1) == {"m.onnx": "nonfinite"}
    assert collect_statuses("suite", "--fill", "random") == {"m.onnx": "pass"}


def test_shape_flag_overrides_dim_setting():
    build_unary_model("Log", shape=("n", 3), path="suite/m.onnx")
    write_settings('[models."*"]\ndim = { n = 16 }\nrange = "-2:-1"')
    result = run_single_failing_model("suite", "--shape", "x=8x3")
    assert result["status"] == "nonfinite"
    assert "--dim n=8" in result["command"]


@pytest.mark.parametrize("shape_value", ["{ x = [5, 3] }", '{ x = "5x3" }', '"x=5x3"', "[5, 3]"])
def test_settings_accept_keyword_syntax_and_flag_syntax(shape_value):
    build_unary_model("Log", shape=("n", 3), path="suite/m.onnx")
    write_settings(f'[models."*"]\nshape = {shape_value}\nrange = {{ x = "-2:-1" }}')
    replay_command = run_single_failing_model("suite")["command"]
    assert "--range x=-2:-1 --shape " in replay_command
    assert "5x3" in replay_command


@pytest.mark.parametrize(
    ("settings_text", "expected_message"),
    [
        ('[models."*"]\natoll = 1', "unknown key 'atoll'"),
        ("[models.m.onnx]\natol = 1", "needs quotes"),
        ("atol = 1", "'atol' outside a table"),
        ('[models."other*"]\nskip = true', "matches no model"),
        ('[models."../*"]\nskip = true', "matches no model"),
        ('[models."*"]\ndim = { typo = 2 }', "a dimension 'typo'"),
        ('[models."*"]\nengine = "litert"', "a format that the engine litert runs"),
        ('[models."*"]\nsamples = 0', "--samples cannot be 0"),
        ('[models."*"]\nsamples = true', "samples takes an integer"),
        ('[models."*"]\nxfail = true\nmin-cosine = 99', "nnpkg_run.toml: --min-cosine cannot be 99"),
        ('[models."*"]\nskip = 1', "takes a reason"),
        ('[models."*"]\nengine = "command:touch created"', "starts no program"),
        *((f'[models."*"]\n{key} = "created"', "unknown key") for key in ("json", "junit", "dump", "update")),
        ("[models", "cannot read suite/nnpkg_run.toml"),
    ],
)
def test_invalid_settings_file_is_rejected(settings_text, expected_message):
    build_gain_model("suite/m.onnx")
    write_settings(settings_text)
    assert expected_message in run_cli("test", "suite", code=2)
    assert not Path("created").exists()


def test_flag_applies_only_to_models_with_named_tensor_or_dimension():
    create_gain_package("suite/a", gain=2.01, output_name="logits")
    shutil.copytree(DATA / "convnet_tflite", "suite/b")
    flags = ["--atol", "logits=0.3", "--dim", "n=4", "--engine", "litert:reference"]
    assert collect_statuses("suite", *flags) == {"a": "pass", "b": "pass"}
    assert "on onnxruntime, as litert does not run onnx" in run_cli("test", "suite", *flags)
    assert collect_statuses("suite", *flags, "--shard", "2/2") == {"b": "pass"}
    assert collect_statuses("suite", "--atol", "scores=0.3", code=1) == {"a": "mismatch", "b": "pass"}
    for inapplicable_flag in ("--atol=logit=0.3", "--dim=m=4", "--range=z=0:1", "--signature=s"):
        assert "no model has" in run_cli("test", "suite", inapplicable_flag, code=2)


def test_goldens_are_checked_on_recorded_engine_only_if_it_is_built_in():
    run_cli("pack", DATA / "convnet_uint8", "--golden", "--engine", "litert:reference", "-o", "p")
    run_cli("test", "p")
    with h5py.File("p/metadata/tc/expected.h5", "r+") as golden_file:
        golden_file["value/0"][0, 0] ^= 64
    result = run_single_failing_model("p")
    assert "--engine litert:reference" in result["command"]
    assert "were made with" not in result["cause"]
    assert "the goldens were made with litert:reference" in run_cli("test", "p", "--engine", "litert", code=1)
    with h5py.File("p/metadata/tc/expected.h5", "r+") as golden_file:
        golden_file.attrs["engine"] = "command:touch created"
        golden_file.attrs["engine_version"] = "0.1"
    assert "touch created 0.1, and this is litert" in run_cli("test", "p", code=1)
    assert not Path("created").exists()


def test_thread_count_from_package_config_is_used():
    Path("p.cfg").write_text("NUM_THREADS=3\n")
    run_cli("pack", build_unary_model("Log"), "--config", "p.cfg", "-o", "p")
    assert "--threads 3" in run_single_failing_model("p", "--range", "x=-2:-1")["command"]


@pytest.mark.parametrize("package_name", ["p", "p.zip"])
def test_update_rewrites_only_mismatching_goldens(package_name):
    create_gain_package(f"suite/{package_name}", gain=3)
    create_gain_package("suite/same")
    original_contents = {path: path.read_bytes() for path in Path("suite").rglob("*.h5")}
    report = run_cli("test", "suite", "--update", "--json", "out.json")
    for expected_text in (f"updated: suite/{package_name}", "expected_more.h5", " old ", " new "):
        assert expected_text in report
    changed_names = {path.name for path, content in original_contents.items() if path.read_bytes() != content}
    assert changed_names == ({"expected.h5", "expected_more.h5"} if package_name == "p" else set())
    assert collect_statuses("suite", "--update") == {package_name: "pass", "same": "pass"}
    if package_name == "p.zip":
        shutil.unpack_archive("suite/p.zip", "suite")
    stored_input = read_hdf5_values("suite/p/metadata/tc/input.h5")[0]
    stored_output = read_hdf5_values("suite/p/metadata/tc/expected.h5")[0]
    assert np.array_equal(stored_output, 3 * stored_input)
    assert list_temporary_files() == []


def test_update_rewrites_onnx_data_set_and_reports_largest_change():
    build_gain_model("m/model.onnx", gain=3)
    data_set = Path("m/test_data_set_0")
    data_set.mkdir()
    onnx.save_tensor(numpy_helper.from_array(F32([[1, 2, 4]])), data_set / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(F32([[2, 4, 8]])), data_set / "output_0.pb")
    (change,) = run_cli_json("test", "m", "--update")["results"][0]["changes"]
    assert change["old"] == 8
    assert change["new"] == 12
    assert change["at"] == [0, 2]
    assert numpy_helper.to_array(onnx.load_tensor(data_set / "output_0.pb")).tolist() == [[3, 6, 12]]


def assert_update_changes_no_file(expected_exit_code):
    original_contents = {path: path.read_bytes() for path in Path().rglob("*.h5")}
    run_cli("test", "suite", "--update", code=expected_exit_code)
    assert {path: path.read_bytes() for path in original_contents} == original_contents


def test_update_does_not_store_nan():
    create_gain_package("suite/p", gain=np.nan)
    assert_update_changes_no_file(expected_exit_code=1)


def test_update_skips_expected_failure():
    create_gain_package("suite/p", gain=3)
    write_settings("[models.p]\nxfail = true")
    assert_update_changes_no_file(expected_exit_code=0)


def test_update_does_not_write_through_symlink():
    create_gain_package("suite/p", gain=3)
    golden_path = Path("suite/p/metadata/tc/expected_more.h5")
    link_target = golden_path.rename("outside.h5")
    golden_path.symlink_to(link_target.absolute())
    assert_update_changes_no_file(expected_exit_code=1)


def test_require_goldens_fails_model_until_it_has_goldens():
    create_gain_package("suite/p")
    build_gain_model("suite/bare.onnx")
    assert collect_statuses("suite", "--require-goldens", code=1) == {"p": "pass", "bare.onnx": "error"}
    replay_command = run_cli_json("test", "suite", "--require-goldens", code=1)["results"][0]["command"]
    run_cli(*shlex.split(replay_command)[1:], code=1)
    run_cli("pack", "suite/bare.onnx")
    run_cli("pack", "bare", "--golden", "--force")
    run_cli("test", "bare", "--require-goldens")


def test_min_top1_counts_rows_of_all_golden_files():
    inputs = F32(np.eye(3)[[0, 1, 2, 0]])
    np.save("in.npy", inputs)
    np.save("out.npy", inputs[[1, 1, 2, 0]])
    model_path = build_gain_model("m.onnx", shape=(1, 3))
    run_cli("pack", model_path, "--load", "in.npy", "--expect", "out.npy", "--min-top1", 0.75)
    assert collect_statuses("m", "--min-top1", 0.75, "--update") == {"m": "pass"}
    assert "top-1 agrees in 3 of 4 rows" in run_cli("test", "m", "--min-top1", 0.8, code=1)


def test_suggested_tolerance_passes_all_golden_files():
    create_gain_package("p", gain=2.1)
    report = run_cli("test", "p", code=1)
    flag, value = report.partition("would pass with ")[2].split()[:2]
    run_cli("test", "p", flag, value)
