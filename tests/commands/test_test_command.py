"""The `test` command: discovery of models and their goldens (expected outputs), statuses, reports and shards."""

import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from testdata.builders import write_onert_hdf5
from testdata.generate import SCORES
from tests.harness import DATA, F32, build_flat_identity_model, build_unary_model, run_cli, run_cli_json


def create_package_with_wrong_goldens(directory):
    shutil.copytree(DATA / "convnet", directory)
    write_onert_hdf5(f"{directory}/metadata/tc/expected.h5", SCORES[:, ::-1])


def write_identity_data_set(directory):
    """Write an ONNX test data set whose output equals its input, so that a Neg model fails it."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    tensor = onnx.numpy_helper.from_array(np.ones((2, 3), F32))
    onnx.save_tensor(tensor, f"{directory}/input_0.pb")
    onnx.save_tensor(tensor, f"{directory}/output_0.pb")


@pytest.fixture
def suite():
    """Create a directory with five models, and with other entries that discovery must ignore."""
    shutil.copytree(DATA / "convnet", "suite/good")
    create_package_with_wrong_goldens("suite/it's <bad>")
    shutil.make_archive("suite/zipped bad", "zip", "suite/it's <bad>")
    build_flat_identity_model(path="suite/no_suffix")
    Path("suite/broken\x1b.onnx").write_text("no model")
    Path("suite/notes.txt").write_text("not a model")
    Path("suite/._junk.onnx").write_text("macOS")
    Path("suite/loop").symlink_to(".")
    return "suite"


@pytest.mark.parametrize("job_count", [1, 3])
def test_statuses_and_order_are_independent_of_job_count(suite, job_count):
    results = run_cli_json("test", suite, "-j", job_count, code=1)["results"]
    assert [(result["path"], result["status"]) for result in results] == [
        ("suite/broken\x1b.onnx", "error"),
        ("suite/good", "pass"),
        ("suite/it's <bad>", "mismatch"),
        ("suite/no_suffix", "pass"),
        ("suite/zipped bad.zip", "mismatch"),
    ]


def test_replay_command_reproduces_each_failure(suite):
    results = run_cli_json("test", suite, "-j", 1, code=1)["results"]
    failures = [result for result in results if result["command"]]
    assert len(failures) == 3
    for failure in failures:
        expected_exit_code = 3 if failure["status"] == "error" else 1
        replay_result = run_cli_json(*shlex.split(failure["command"])[1:], code=expected_exit_code)
        assert replay_result["status"] == failure["status"]


def test_text_and_junit_reports_count_statuses_and_escape_names(suite):
    report = run_cli("test", suite, "--junit", "junit.xml", code=1)
    assert "5 models, 3 with goldens, seed 1: 2 pass, 1 error, 2 mismatch" in report
    assert "\x1b" not in report
    junit_suite = ElementTree.parse("junit.xml").find("testsuite")
    assert [junit_suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "2", "1"]
    assert "Mismatch count" in junit_suite.find("""testcase[@name="suite/it's <bad>"]/failure""").text


def test_shards_partition_models(suite):
    first_shard = run_cli_json("test", suite, "--shard", "1/2", code=None)["results"]
    second_shard = run_cli_json("test", suite, "--shard", "2/2", code=None)["results"]
    assert len(first_shard) == 3
    assert len({result["path"] for result in first_shard + second_shard}) == 5
    run_cli("test", suite, "--shard", "0/2", code=2)


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    ("old_path", "new_path", "expected_message"),
    [
        ("metadata/tc/expected.h5", "../gone", "has no expected.h5 beside it"),
        ("metadata/tc/expected.h5", "metadata/tc/expected.hdf5", "expected.hdf5 looks like test data"),
        ("metadata/tc/expected.h5", "metadata/tc/output.h5", "output.h5 looks like test data"),
        ("metadata/tc", "metadata/TC", "looks like test data"),
        ("metadata/tc", "tc", "looks like test data"),
        ("metadata/MANIFEST", "metadata/MANIFEST.json", "metadata/MANIFEST"),
        ("metadata", "Metadata", "metadata/MANIFEST"),
    ],
)
def test_misplaced_goldens_are_an_error(old_path, new_path, expected_message, is_zipped):
    package = Path("suite/p")
    create_package_with_wrong_goldens(package)
    (package / old_path).rename(package / new_path)
    if is_zipped:
        shutil.make_archive("suite/p", "zip", package)
        shutil.rmtree(package)
    result = run_cli_json("test", "suite", code=1)["results"][0]
    assert result["status"] == "error", result
    assert expected_message in result["cause"]


def test_broken_symlink_to_goldens_is_an_error():
    run_cli("pack", build_unary_model(), "-o", "p")
    Path("p/metadata/tc").symlink_to("absent")
    assert "p/metadata/tc is a broken symbolic link" in run_cli("test", "p", code=1)


def test_package_goldens_are_used_for_any_path_to_its_model():
    create_package_with_wrong_goldens("outer/inner")
    shutil.copytree(DATA / "convnet_tflite", "outer", dirs_exist_ok=True)
    for paths, expected_statuses in (
        (["outer"], {"outer": "pass", "outer/inner": "mismatch"}),
        (["outer/inner/convnet.onnx", "outer/inner"], {"outer/inner": "mismatch"}),
    ):
        results = run_cli_json("test", *paths, code=1)["results"]
        assert {result["path"]: result["status"] for result in results} == expected_statuses
    assert "mismatch" in run_cli("test", "convnet.onnx", cwd="outer/inner", code=1)


@pytest.mark.parametrize("directory_name", ["test_data_set0", "Test-Data-Set-1", "case", "."])
def test_onnx_data_set_is_found_under_any_directory_name(directory_name):
    write_identity_data_set(f"suite/{directory_name}")
    assert "no model beside it" in run_cli("test", "suite", code=1)
    build_unary_model("Neg", path="suite/a.onnx")
    assert run_cli_json("test", "suite/a.onnx", code=1)["status"] == "mismatch"
    build_unary_model(path="suite/b.onnx")
    assert "could be for a.onnx or for b.onnx" in run_cli("test", "suite", code=1)
    Path("suite/b.onnx").rename("suite/model.onnx")
    assert "2 models, 1 with goldens" in run_cli("test", "suite")
    Path("suite", directory_name, "output_0.pb").unlink()
    assert "has no output_0.pb" in run_cli("test", "suite", code=1)


@pytest.mark.parametrize("package_path", ["p", "p.zip"])
def test_onnx_data_set_in_package_is_used(package_path):
    run_cli("pack", build_unary_model("Neg"), "-o", "p")
    write_identity_data_set("p/test_data_set_0")
    run_cli("pack", "p", "-o", "p.zip")
    assert run_cli_json("test", package_path, code=1)["status"] == "mismatch"


def test_generation_flags_also_apply_to_model_with_goldens():
    run_cli("pack", build_unary_model("Sqrt"), "-o", "p", "--golden")
    assert run_cli_json("test", "p", "--range", "x=-2:-1", "--samples", 2, code=1)["status"] == "nonfinite"


def test_tolerance_without_goldens_is_rejected():
    assert "no model has goldens" in run_cli("test", build_unary_model("Sqrt"), "--atol", 1, code=2)


def test_goldens_may_resize_static_input_as_in_nnpkg_test():
    run_cli("pack", build_unary_model("Neg"), "-o", "p")
    Path("p/metadata/tc").mkdir()
    resized_input = np.ones((4, 5), F32)
    write_onert_hdf5("p/metadata/tc/input.h5", resized_input)
    write_onert_hdf5("p/metadata/tc/expected.h5", -resized_input)
    assert "1 with goldens" in run_cli("test", "p")


def test_empty_or_missing_directory_is_rejected():
    assert "no model" in run_cli("test", ".", code=2)
    assert "does not exist" in run_cli("test", "absent", code=2)


def test_suggested_min_cosine_passes_all_golden_files():
    """The first case has the lower SNR, and the second the lower cosine."""
    run_cli("pack", build_unary_model(shape=(3,)), "-o", "p")
    directory = Path("p/metadata/tc")
    directory.mkdir(exist_ok=True)
    for suffix, inputs in (("", [10, 20, 36]), ("_2", [2, 2, 2])):
        write_onert_hdf5(directory / f"input{suffix}.h5", np.float32(inputs))
        write_onert_hdf5(directory / f"expected{suffix}.h5", np.float32([1, 2, 3]))
    report = run_cli("test", "p", "--min-cosine", 0.999, code=1)
    flag, value = report.partition("would pass with ")[2].split()[:2]
    run_cli("test", "p", flag, value)
