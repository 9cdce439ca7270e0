"""A command changes only the files that it is asked to write, and replaces each of them atomically."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from matplotlib.figure import Figure
from onnx import numpy_helper, save_tensor
from PIL import Image

import nnpkg_run
from testdata.builders import save_onnx_model, write_onert_hdf5, write_package_manifest
from tests.commands.fault_injection import SCENARIOS, build_two_output_model, take_snapshot
from tests.harness import F32, ROOT, build_image_identity_model, build_unary_model, run_cli, run_cli_json


def assert_rejected_without_changes(*arguments, expected_message="cannot "):
    """Assert that the command is a usage error, and that it changes no file in the working directory."""
    snapshot = take_snapshot(Path())
    assert expected_message in run_cli(*arguments, code=2)
    assert take_snapshot(Path()) == snapshot


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def create_package_with_inputs(model_path, *inputs):
    """Create the package "p" with golden `inputs`, and return the path at which its expected outputs belong."""
    run_cli("pack", model_path, "-o", "p")
    Path("p/metadata/tc").mkdir()
    write_onert_hdf5("p/metadata/tc/input.h5", *inputs)
    return Path("p/metadata/tc/expected.h5")


def write_unrelated_files():
    """Write files that nnpkg_run did not create, with the extensions that its outputs have."""
    Path("photos").mkdir()
    for name in ("photos/a.png", "cat.jpg"):
        Image.new("RGB", (4, 4)).save(name)
    Figure().savefig("figure.svg")
    Path("tokenizer.json").write_text('{"version": "1.0"}')
    Path("status.json").write_text(json.dumps({"status": "pass", "owner": "qa"}, indent=2))
    Path("ir.xml").write_text('<?xml version="1.0"?>\n<net name="model"/>')
    Path("pytest.xml").write_text('<?xml version="1.0"?><testsuites><testsuite name="pytest"/></testsuites>')
    for name in ("notes.md", "nnpkg_run-m.onnx-cpu.csv"):
        Path(name).write_text("my notes")
    Path("notes.bin").symlink_to("notes.md")
    write_onert_hdf5("experiment.h5", [1])
    with h5py.File("experiment.h5", "r+") as file:
        file["labels"] = [1]
    with zipfile.ZipFile("archive.npz", "w") as archive:
        archive.writestr("README", "text")


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded the engines")
@pytest.mark.parametrize("seed", range(int(os.environ.get("NNPKG_RUN_FAULT_SEEDS", 1))))
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_fault_at_any_operation_leaves_old_or_new_files(scenario, seed):
    command = [sys.executable, "-m", "tests.commands.fault_injection", scenario, str(seed)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    violations = json.loads(subprocess.check_output(command, env=environment, timeout=300))
    assert violations == []


@pytest.mark.parametrize(
    "command",
    [
        "m.onnx --json tokenizer.json",
        "m.onnx --json status.json",
        "absent.onnx --json tokenizer.json",
        "m.onnx --no-such-flag --json tokenizer.json",
        "test m.onnx --junit ir.xml",
        "test m.onnx --junit pytest.xml",
        "m.onnx --json photos/a.png",
        "m.onnx -l photos --json photos/a.png",
        "diff m.onnx m.onnx --plot photos/a.png",
        "profile m.onnx --plot figure.svg",
        "m.onnx --dump-input cat.jpg",
        "m.onnx --dump notes.md",
        "m.onnx --dump notes.bin",
        "m.onnx --dump-layers experiment.h5",
        "m.onnx --dump archive.npz",
        "m.onnx --dump fresh.h5 --dump-input cat.jpg",
        "m.onnx -p",
    ],
)
def test_output_does_not_overwrite_unrelated_file(command):
    build_unary_model()
    write_unrelated_files()
    original_contents = read_all_files()
    run_cli(*command.split(), code=2)
    assert read_all_files() == original_contents


@pytest.mark.parametrize(
    "command",
    [
        "m.onnx -p --dump-layers l.h5 --dump-input in.bin",
        "inspect m.onnx",
        "diff m.onnx m.onnx --plot p.png",
        "test m.onnx --junit r.xml",
        "pack m.onnx --force",
        "reduce m.onnx",
        "profile m.onnx --plot p.svg",
        "profile m.onnx m.onnx",
    ],
)
def test_command_overwrites_its_previous_outputs(command):
    build_unary_model()
    Path("r.json").touch()
    for _ in range(2):
        run_cli(*command.split(), "--json", "r.json", code=None)


def test_python_dump_does_not_overwrite_unrelated_file():
    Path("notes.md").write_text("my notes")
    with pytest.raises(nnpkg_run.UsageError, match="it exists and is not an HDF5 file"):
        nnpkg_run.dump("notes.md", [F32([1])])
    assert Path("notes.md").read_text() == "my notes"


def test_raw_dump_does_not_overwrite_external_weights_of_another_model():
    Path("other/weights").mkdir(parents=True)
    tensor = (F32, [2])
    save_onnx_model(
        "other/m.ONNX",
        {"x": tensor},
        {"y": tensor},
        [("Add", "x,w", "y")],
        {"w": F32([1, 2])},
        format="protobuf",
        save_as_external_data=True,
        location="weights/w.bin",
        size_threshold=0,
    )
    assert_rejected_without_changes(build_unary_model(), "-d", "other/weights/w.bin")


@pytest.mark.parametrize(
    "output_flag", ["-d samples/out.h5", "--dump:raw samples/out", "--json samples/r.json", "-d link/out.h5"]
)
def test_output_inside_sample_directory_is_rejected(output_flag):
    Path("samples").mkdir()
    Path("link").symlink_to("samples")
    np.save("samples/0.npy", np.ones((2, 3), F32))
    arguments = [build_unary_model(), "-l", "samples", *output_flag.split()]
    assert_rejected_without_changes(*arguments, expected_message="is read as a sample")


@pytest.mark.parametrize("invalid_arguments", [["--atol", "x"], ["--dim", "absent=1"], ["absent"]])
def test_usage_error_replaces_passing_junit_report(invalid_arguments):
    run_cli("test", build_unary_model(), "--junit", "r.xml")
    run_cli("test", "m.onnx", *invalid_arguments, "--junit", "r.xml", code=2)
    assert ElementTree.parse("r.xml").find("testsuite").get("errors") == "1"


def test_rejected_dump_path_replaces_passing_json_report():
    run_cli(build_unary_model(), "--json", "r.json")
    run_cli("m.onnx", "-d", "m.onnx", "--json", "r.json", code=2)
    assert json.loads(Path("r.json").read_text())["status"] == "error"


def test_pack_keeps_external_weights_of_retained_model():
    build_two_output_model("p/old.onnx", 0)
    shutil.copy("p/old.onnx", "p/retained.onnx")
    write_package_manifest("p", ["old.onnx"])
    build_two_output_model("new/new.onnx", 5)
    assert_rejected_without_changes(
        "pack", "new/new.onnx", "-o", "p", "--force", expected_message="weights of retained.onnx"
    )
    run_cli("pack", build_unary_model(), "-o", "p", "--force")
    assert list_file_names("p") == ["m.onnx", "metadata", "retained.onnx", "w0", "w1"]


@pytest.mark.parametrize("target", ["b", "b.zip"])
def test_pack_keeps_readme_and_unlisted_model_of_target(target):
    for name in ("a", "b"):
        run_cli("pack", build_unary_model(path=f"{name}.onnx"), "-o", name)
        Path(name, "README").write_text(f"about {name}")
    build_unary_model("Neg", path="b/m.onnx")
    shutil.make_archive("b", "zip", ".", "b")
    assert_rejected_without_changes(
        "pack", build_unary_model(), "-o", target, "--force", expected_message="MANIFEST does not use it"
    )
    assert "has other content: README" in run_cli("pack", "a", "-o", target, "--force")
    prefix = "b.zip:b" if target == "b.zip" else "b"
    snapshot = take_snapshot(Path())
    assert snapshot[f"{prefix}/README"][1] == b"about b"
    assert f"{prefix}/a.onnx" in snapshot
    assert f"{prefix}/b.onnx" not in snapshot


def test_pack_keeps_zip_members_inside_and_outside_package_root():
    run_cli("pack", build_unary_model(), "-o", "p.zip")
    with zipfile.ZipFile("p.zip", "a") as archive:
        archive.writestr("README", "outer")
        archive.writestr("p/README", "inner")
    run_cli("pack", build_unary_model("Neg"), "-o", "p.zip", "--force")
    with zipfile.ZipFile("p.zip") as archive:
        assert archive.read("README") == b"outer"
        assert archive.read("p/README") == b"inner"
        assert archive.read("p/m.onnx") == Path("m.onnx").read_bytes()


def test_pack_into_working_directory_keeps_its_inode():
    Path("p").mkdir()
    original_inode = Path("p").stat().st_ino
    build_unary_model(path="m.onnx")
    build_unary_model(path="n.onnx")
    run_cli("pack", "../m.onnx", "-o", ".", cwd="p")
    run_cli("pack", "../n.onnx", "-o", ".", "--force", "--golden", cwd="p")
    assert Path("p").stat().st_ino == original_inode
    assert list_file_names("p") == ["metadata", "n.onnx"]


def test_pack_onto_itself_keeps_symlinked_model():
    run_cli("pack", build_unary_model(), "-o", "p")
    Path("p/m.onnx").unlink()
    Path("p/m.onnx").symlink_to("../m.onnx")
    run_cli("pack", "p", "-o", "p", "--golden", "--force")
    assert Path("p/m.onnx").readlink() == Path("../m.onnx")


def test_update_keeps_other_hdf5_datasets_and_attributes():
    expected_path = create_package_with_inputs(build_unary_model("Neg", shape=[2]), F32([1, 2]))
    write_onert_hdf5(expected_path, F32([0, 0]))
    with h5py.File(expected_path, "r+") as file:
        file["history/loss"] = [0.5]
        file["info"] = "from the training run"
        file.attrs["author"] = "qa"
        file["value/0"].attrs["unit"] = "m"
    run_cli("test", "p", "--update")
    with h5py.File(expected_path) as file:
        assert file["value/0"][()].tolist() == [-1, -2]
        assert file["history/loss"][0] == 0.5
        assert file["info"][()] == b"from the training run"
        assert file.attrs["author"] == "qa"
        assert file["value/0"].attrs["unit"] == "m"
    assert run_cli_json("test", "p")["summary"] == {"pass": 1}


def test_update_keeps_layout_of_named_dataset():
    image = np.arange(60, dtype=F32).reshape(1, 3, 4, 5)
    expected_path = create_package_with_inputs(build_image_identity_model(), image)
    with h5py.File(expected_path, "w") as file:
        file["y"] = np.zeros_like(image)
        file["labels"] = [7]
    run_cli("test", "p", "--update")
    with h5py.File(expected_path) as file:
        np.testing.assert_array_equal(file["y"], image, strict=True)
        assert sorted(file) == ["labels", "y"]
        assert file["labels"][0] == 7


def test_update_adds_output_without_replacing_differently_named_dataset():
    expected_path = create_package_with_inputs(build_unary_model("Neg", shape=[2]), F32([1, 2]))
    with h5py.File(expected_path, "w") as file:
        file["labels"] = [7, 8, 9]
    run_cli("test", "p", "--update")
    with h5py.File(expected_path) as file:
        assert {name: file[name][()].tolist() for name in file} == {"labels": [7, 8, 9], "y": [-1, -2]}


def test_update_keeps_file_permissions_in_onnx_test_data_set():
    data_directory = Path("zoo/test_data_set_0")
    data_directory.mkdir(parents=True)
    tensor = (F32, [5000])
    nodes = [("ReduceMax", "x", "max"), ("Neg", "x", "y")]
    save_onnx_model("zoo/model.onnx", {"x": tensor}, {"max": (F32, [1]), "y": tensor}, nodes)
    for name, size in (("input_0", 5000), ("output_0", 1), ("output_1", 5000)):
        save_tensor(numpy_helper.from_array(np.arange(size, dtype=F32)), data_directory / f"{name}.pb")
    (data_directory / "output_1.pb").chmod(0o600)
    run_cli("test", "zoo", "--update")
    assert (data_directory / "output_1.pb").stat().st_mode & 0o777 == 0o600
    assert run_cli_json("test", "zoo")["summary"] == {"pass": 1}


PEAK_MEMORY_SCRIPT = """
import os, sys
from nnpkg_run.cli.main import main
main(sys.argv[1:])
os.system('grep VmHWM /proc/$PPID/status')
"""


def measure_peak_memory_kb(*arguments):
    """Run the command line with `arguments`, and return the peak resident memory of its main process."""
    output = run_cli("-c", PEAK_MEMORY_SCRIPT, *arguments, command=[sys.executable])
    return int(output.split()[-2])


def test_keep_state_memory_does_not_grow_with_sample_count():
    arguments = [build_unary_model(shape=[250_000]), "--keep-state", "--dump-input", "in.h5"]
    short_run_kb = measure_peak_memory_kb(*arguments, "--samples", 2)
    long_run_kb = measure_peak_memory_kb(*arguments, "--samples", 100)
    assert long_run_kb - short_run_kb < 20_000  # holding all 100 samples would take 100,000 kB
