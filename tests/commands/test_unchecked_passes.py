"""A command does not report a pass for something it has not checked, nor its own bug as a failure of the model."""

import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest

import nnpkg_run
from testdata.builders import FlatModel, save_onnx_model, write_onert_hdf5, write_package_manifest
from tests.commands.fault_injection import build_two_output_model, write_zip_with_links
from tests.harness import COMMAND, DATA, F32, ROOT, build_flat_identity_model, build_unary_model, run_cli, run_cli_json

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
XFAIL_ALL_SETTINGS = '[models."*"]\nxfail = "known"\n'
ENGINE_PLUGIN_TEMPLATE = """
class Engine:
    formats = ("onnx", "tflite")
    version = "1"

    def __init__(self, model, **settings):
        pass

    def run(self, inputs):
        x = inputs[0]
        return [{expression}]
"""


def copy_source_with_bug(function_name, statement):
    """Copy the package, and insert `statement` at the start of the function `function_name`, whose name is unique.

    Return the environment variables with which a subprocess imports the copy.
    """
    shutil.copytree(ROOT / "nnpkg_run", "source/nnpkg_run")
    definition = f"def {function_name}("
    (path,) = [path for path in Path("source").rglob("*.py") if definition in path.read_text()]
    before, after = path.read_text().split(definition)
    signature, _, body = after.partition(":\n")
    indentation = body.removesuffix(body.lstrip(" "))
    path.write_text(f"{before}{definition}{signature}:\n{indentation}{statement}\n{body}")
    return {"PYTHONPATH": str(Path("source").absolute())}


def install_stub_engine(expression):
    """Install an engine plugin named "stub", whose only output is `expression` evaluated on the input `x`.

    Return the environment variables with which a subprocess finds the plugin.
    """
    Path("site/stub-1.dist-info").mkdir(parents=True, exist_ok=True)
    Path("site/stub-1.dist-info/METADATA").write_text("Name: stub\nVersion: 1\n")
    Path("site/stub-1.dist-info/entry_points.txt").write_text("[nnpkg_run.engines]\nstub = stub:Engine\n")
    Path("site/stub.py").write_text(ENGINE_PLUGIN_TEMPLATE.format(expression=expression))
    return {"PYTHONPATH": str(Path("site").absolute()), "PYTHONDONTWRITEBYTECODE": "1"}


def build_scaling_model(path, factor):
    tensor = (F32, [4])
    return save_onnx_model(path, {"x": tensor}, {"y": tensor}, [("Mul", "x,w", "y")], {"w": F32([factor] * 4)})


@pytest.mark.parametrize(
    ("function_name", "statement", "exception_name"),
    [
        pytest.param("choose_distribution", "misspelled_name", "NameError", id="input generator"),
        pytest.param("_read_value", "self.misspelled_attribute", "AttributeError", id="tflite parser"),
        pytest.param("_parse_manifest", "len(1, 2)", "TypeError", id="manifest parser"),
        pytest.param("_scan_value_group", "np.misspelled_function()", "AttributeError", id="HDF5 reader attribute"),
        pytest.param("_scan_value_group", "{}['key']", "KeyError", id="HDF5 reader key"),
    ],
)
def test_bug_is_internal_error_even_under_xfail(function_name, statement, exception_name):
    environment = copy_source_with_bug(function_name, statement)
    shutil.copytree(DATA / "convnet_tflite", "zoo/net")
    Path("zoo/nnpkg_run.toml").write_text(f"{XFAIL_ALL_SETTINGS}samples = 2")
    expected_message = f"internal error: {exception_name}"
    error_output = run_cli("zoo/net", "--expect", "zoo/net/metadata/tc/expected.h5", env=environment, code=4)
    assert expected_message in error_output
    result = run_cli_json("test", "zoo", env=environment, code=4)
    assert result["status"] == "error"
    assert expected_message in str(result)


@pytest.mark.parametrize("arguments", ["m.onnx -v", "-v m.onnx", "m.onnx -v 1", "test m.onnx -v", "reduce m.onnx -v 1"])
def test_verbose_prints_traceback_of_bug(arguments):
    environment = os.environ | copy_source_with_bug("choose_distribution", "misspelled_name")
    build_unary_model()
    process = subprocess.run([*COMMAND, *arguments.split()], capture_output=True, text=True, env=environment)
    assert process.returncode == 4
    assert ", in choose_distribution" in process.stderr


def test_python_api_raises_internal_error_with_traceback(monkeypatch):
    environment = copy_source_with_bug("choose_distribution", "misspelled_name")
    monkeypatch.syspath_prepend(environment["PYTHONPATH"])
    with pytest.raises(nnpkg_run.InternalError, match="in choose_distribution") as raised:
        nnpkg_run.run(build_unary_model())
    assert not isinstance(raised.value, nnpkg_run.ModelError)
    with pytest.raises(nnpkg_run.InternalError, match="misspelled_name"):
        nnpkg_run.test("m.onnx")


def test_verbose_logs_to_stderr_and_leaves_report_unchanged():
    build_unary_model()
    process = subprocess.run([*COMMAND, "m.onnx", "-v", "-d", "out.h5"], capture_output=True, text=True, check=True)
    assert process.stdout == run_cli("m.onnx", "-d", "out.h5")
    assert "loading m.onnx on onnxruntime" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    "corruption", ["LFS pointer", "empty", "text", "truncated", "LFS pointer as weights", "dangling symlink"]
)
def test_invalid_model_file_is_error_even_under_xfail(corruption):
    Path("zoo").mkdir()
    Path("zoo/nnpkg_run.toml").write_text(XFAIL_ALL_SETTINGS)
    tensor = (F32, [2])
    model_path = save_onnx_model(
        "zoo/m.onnx",
        {"x": tensor},
        {"y": tensor},
        [("Add", "x,w", "y")],
        {"w": F32([1, 2])},
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    match corruption:
        case "LFS pointer":
            model_path.write_text(LFS_POINTER)
        case "empty":
            model_path.write_text("")
        case "text":
            model_path.write_text("<html>")
        case "truncated":
            os.truncate(model_path, 30)
        case "LFS pointer as weights":
            Path("zoo/w").write_text(LFS_POINTER)
        case "dangling symlink":
            model_path.unlink()
            model_path.symlink_to("absent.onnx")
    assert run_cli_json("test", "zoo", code=1)["summary"] == {"error": 1}


def test_lfs_pointer_as_zip_or_golden_is_error_even_under_xfail():
    shutil.copytree(DATA / "convnet", "zoo/net")
    Path("zoo/nnpkg_run.toml").write_text(XFAIL_ALL_SETTINGS)
    for name in ("zoo/p.zip", "zoo/net/metadata/tc/expected.h5"):
        Path(name).write_text(LFS_POINTER)
    assert run_cli_json("test", "zoo", code=1)["summary"] == {"error": 2}


@pytest.mark.parametrize("tolerance_flag", [["--min-snr", "40"], ["--steps", "1"], ["--atol", "1"]])
def test_tolerance_requires_dtype_on_at_least_one_side(tolerance_flag):
    values = np.random.default_rng(0).random(100, F32)
    values.tofile("a.bin")
    (4 * values).tofile("b.bin")
    with h5py.File("calibration.h5", "w") as file:
        file["value/0/0"] = values.view(np.uint8)
        file["value"].attrs["rawData"] = "1"
    assert "needs a dtype" in run_cli("diff", "a.bin", "b.bin", *tolerance_flag, code=2)
    assert "needs a dtype" in run_cli("diff", "calibration.h5", "calibration.h5", *tolerance_flag, code=2)
    run_cli("diff", write_onert_hdf5("a.h5", values), "a.bin", *tolerance_flag)


@pytest.mark.parametrize("golden_directory", ["zoo", "zoo/tc"])
@pytest.mark.parametrize("tested_path", ["zoo", "zoo/m.onnx"])
def test_goldens_next_to_unpackaged_model_are_error(golden_directory, tested_path):
    Path(golden_directory).mkdir(parents=True)
    build_unary_model(path="zoo/m.onnx")
    write_onert_hdf5(f"{golden_directory}/input.h5", np.ones((2, 3), F32))
    write_onert_hdf5(f"{golden_directory}/expected.h5", np.zeros((2, 3), F32))
    assert "expected.h5 looks like test data, but would not be read" in run_cli("test", tested_path, code=1)


def test_dangling_symlink_to_model_directory_fails():
    Path("zoo").mkdir()
    build_unary_model(path="zoo/m.onnx")
    Path("zoo/resnet-v1.5").symlink_to("../unmounted/resnet")
    assert "is a symbolic link to ../unmounted/resnet, which does not exist" in run_cli("test", "zoo", code=1)


@pytest.mark.parametrize("second_name", ["second.onnx", "second"])
def test_every_model_of_package_is_tested_in_directory_and_zip(second_name):
    write_package_manifest("p", ["first.onnx", second_name], model_types=[])
    build_unary_model(path="p/first.onnx")
    error_message = f"/{second_name} is not an ONNX"

    shutil.copy("p/first.onnx", Path("p", second_name))
    for package_path in ("p", shutil.make_archive("p", "zip", "p")):
        assert error_message not in run_cli("test", package_path)

    Path("p", second_name).write_bytes(b"corrupt")
    for package_path in ("p", shutil.make_archive("p", "zip", "p")):
        assert error_message in run_cli("test", package_path, code=1)


def test_tolerance_in_settings_file_must_apply_to_some_golden():
    shutil.copytree(DATA / "convnet", "zoo/with_goldens")
    build_unary_model(path="zoo/bare.onnx")
    for pattern, setting, exit_code in [
        ("bare.onnx", "atol = 0.1", 2),
        ("*", "atol = { y = 0.1 }", 2),
        ("*", "atol = { scores = 0.1 }", 0),
        ("*", "min-snr = 30", 0),
    ]:
        Path("zoo/nnpkg_run.toml").write_text(f'[models."{pattern}"]\n{setting}')
        run_cli("test", "zoo", code=exit_code)
    run_cli("test", "zoo/bare.onnx")


@pytest.mark.parametrize("sample_count", [1, 4])
def test_update_rejects_outputs_that_have_become_constant(sample_count):
    run_cli("pack", build_scaling_model("m.onnx", 2), "-o", "p", "--golden", "--samples", sample_count)
    expected_path = Path("p/metadata/tc/expected.h5")
    original_content = expected_path.read_bytes()
    build_scaling_model("p/m.onnx", 0)
    assert "cannot detect a regression" in run_cli("test", "p", "--update", code=1)
    assert expected_path.read_bytes() == original_content
    build_scaling_model("p/m.onnx", 3)
    assert run_cli_json("test", "p", "--update")["summary"] == {"updated": 1}


@pytest.mark.parametrize("expression", ["x[:, :0]", "x[:, :3]", "x[0]", "x.T", "x.astype('f8')"])
@pytest.mark.parametrize("shape", [(1, 4), ("batch", 4)])
def test_output_that_contradicts_declared_type_is_error(expression, shape):
    environment = install_stub_engine(expression)
    error_output = run_cli(build_unary_model(shape=shape), "--engine", "stub", env=environment, code=3)
    assert "for output 'y', which m.onnx declares as FLOAT32" in error_output


def test_misdeclared_output_shape_is_accepted_if_default_engine_returns_same_shape():
    model = FlatModel()
    x = model.add_input("x", F32, [1, 4])
    y = model.add_tensor("y", F32, [1, 5])
    model.add_operator("NEG", [x], y)
    model.save_model("m.tflite", y)
    for engine in ("litert", "litert:reference", "stub"):
        result = run_cli_json("m.tflite", "--engine", engine, env=install_stub_engine("-x"))
        assert result["notes"] == ["output 'y' is declared as FLOAT32 1x5, but is float32 1x4"]
    run_cli("m.tflite", "--engine", "stub", env=install_stub_engine("x[:, :0]"), code=3)


def test_empty_shard_passes():
    result = run_cli_json("test", build_unary_model(), "--shard", "2/2", "--junit", "r.xml")
    assert result["results"] == []
    assert ElementTree.parse("r.xml").getroot().attrib.keys() == {"tests", "failures", "errors", "time"}


def test_shard_of_empty_directory_is_rejected():
    Path("empty").mkdir()
    run_cli("test", "empty", "--shard", "2/2", code=2)


def test_child_processes_of_command_engine_are_terminated():
    script = 'sleep 60 & echo $! >child_pid; cp "$1.0" "$2.0"'
    run_cli(build_flat_identity_model(), "--engine", f"command:sh -c '{script}' sh {{inputs}} {{outputs}}")
    child_pid = Path("child_pid").read_text().strip()
    stat_path = Path(f"/proc/{child_pid}/stat")
    assert not stat_path.exists() or ") Z " in stat_path.read_text()  # Z is the zombie state


def test_plot_is_valid_svg_despite_control_characters_in_names():
    tensor = (F32, [2])
    model_path = save_onnx_model("m\x01.onnx", {"x": tensor}, {"y\x02": tensor}, [("Neg", "x", "y\x02")])
    for command in ("diff", "profile"):
        run_cli(command, model_path, model_path, "--plot", "plot.svg")
        assert ElementTree.parse("plot.svg").getroot().tag.endswith("svg")


def test_relative_symlink_in_zip_is_followed():
    build_two_output_model("p/m.onnx", 1)
    write_package_manifest("p", ["m.onnx"])
    Path("p/w0").rename("p/weights_of_version_1")
    Path("p/w0").symlink_to("weights_of_version_1")
    write_zip_with_links("p.zip", Path("p"))
    with nnpkg_run.Session("p.zip") as session:
        outputs = session.run([np.zeros(4, F32)])
    assert outputs[0].tolist() == [1, 1, 1, 1]


def test_absolute_symlink_in_zip_is_reported_as_missing_file():
    build_two_output_model("p/m.onnx", 1)
    write_package_manifest("p", ["m.onnx"])
    Path("p/w0").unlink()
    Path("p/w0").symlink_to(Path("p/w1").absolute())
    write_zip_with_links("p.zip", Path("p"))
    assert "w0, which is missing" in run_cli("p.zip", code=3)
