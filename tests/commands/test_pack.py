"""The `pack` command: creating an nnpackage and its goldens (expected outputs), and replacing one with `--force`."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nnpkg_run.engines.onert_api import OnertSession, load_library
from testdata.builders import save_onnx_model, write_onert_hdf5
from testdata.generate import IMAGE, SCORES
from tests.harness import (
    DATA,
    F32,
    build_accumulator_model,
    build_two_signature_model,
    build_unary_model,
    list_temporary_files,
    needs_onert,
    read_hdf5_values,
    run_cli,
    run_cli_json,
)

TFLITE_MODEL = DATA / "convnet_tflite/convnet.tflite"


def list_entry_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize("package_path", ["out/pkg", "pkg.zip"])
def test_package_contains_external_weights_and_goldens(package_path):
    tensor = (F32, ["n", 300])
    Path("weights").mkdir()
    save_onnx_model(
        "m.onnx",
        {"x": tensor},
        {"y": tensor},
        [("Add", "x,w", "y")],
        {"w": np.arange(300, dtype=F32)},
        save_as_external_data=True,
        location="weights/w",
    )
    assert run_cli_json("pack", "m.onnx", "-o", package_path, "--golden", "--samples", 3)["files"] == [
        "m.onnx",
        "metadata/MANIFEST",
        "metadata/tc/expected.h5",
        "metadata/tc/expected_more.h5",
        "metadata/tc/input.h5",
        "metadata/tc/input_more.h5",
        "weights/w",
    ]
    shutil.rmtree("weights")
    assert run_cli_json("test", package_path)["results"][0]["checked"]
    assert list_temporary_files() == []


def test_goldens_detect_changed_model():
    run_cli("pack", build_unary_model("Relu"), "-o", "p", "--golden")
    build_unary_model("Abs", path="p/m.onnx")
    assert run_cli_json("test", "p", code=1)["results"][0]["status"] == "mismatch"


def test_package_with_loaded_inputs_and_config_follows_nnpackage_format():
    Path("threads.cfg").write_text("NUM_THREADS=1\n")
    write_onert_hdf5("in.h5", IMAGE)
    run_cli("pack", TFLITE_MODEL, "-o", "p", "--golden", "--load", "in.h5", "--config", "threads.cfg")
    np.testing.assert_allclose(read_hdf5_values("p/metadata/tc/expected.h5")[0], SCORES, atol=1e-6)
    manifest = json.loads(Path("p/metadata/MANIFEST").read_text())
    assert manifest["models"] == ["convnet.tflite"]
    assert manifest["model-types"] == ["tflite"]
    assert run_cli_json("p")["threads"] == 1


@needs_onert
def test_onert_loads_package_directory():
    run_cli("pack", TFLITE_MODEL, "-o", "p", "--golden")
    session = OnertSession(load_library())
    session.load_model(Path("p"), ["cpu"])
    assert session.get_input_shape(0) == (1, 16, 16, 3)


def test_goldens_record_signature_and_keep_state():
    run_cli("pack", build_two_signature_model(), "-o", "a", "--golden", "--signature", "sub")
    run_cli("pack", build_accumulator_model("variable"), "-o", "b.zip", "--golden", "--keep-state", "--samples", 3)
    assert "2 pass" in run_cli("test", "a", "b.zip")


def test_expected_outputs_become_goldens_only_if_model_matches_them():
    inputs = F32(np.random.default_rng(0).normal(size=(3, 3)))
    expected_outputs = inputs * F32(2.0001)  # within the tolerance, but distinguishable from the model's outputs
    np.save("in.npy", inputs)
    np.save("out.npy", expected_outputs)
    np.save("wrong.npy", inputs)
    tensor = (F32, (1, 3))
    save_onnx_model("m.onnx", {"x": tensor}, {"y": tensor}, [("Mul", "x,gain", "y")], {"gain": F32(2)})
    assert "no package was written" in run_cli("pack", "m.onnx", "--load", "in.npy", "--expect", "wrong.npy", code=1)
    assert not Path("m").exists()
    run_cli("pack", "m.onnx", "--load", "in.npy", "--expect", "out.npy")
    assert np.array_equal(read_hdf5_values("m/metadata/tc/expected.h5")[0], expected_outputs[:1])
    assert np.array_equal(read_hdf5_values("m/metadata/tc/expected_more.h5", "value/1")[0], expected_outputs[2:])
    run_cli("test", "m", "--require-goldens")


def test_expect_without_inputs_is_rejected():
    np.save("out.npy", np.ones((2, 3), F32))
    assert "needs the inputs" in run_cli("pack", build_unary_model(), "--expect", "out.npy", code=2)


def test_chained_models_can_be_packed_and_repacked():
    run_cli("pack", DATA / "chained/features.onnx", DATA / "chained/head.circle", "--chain", "-o", "p")
    run_cli("pack", "p", "-o", "p.zip", "--golden")
    with zipfile.ZipFile("p.zip") as archive:
        assert "p/metadata/tc/input.h5" in archive.namelist()
    run_cli("diff", "p.zip", DATA / "chained")


@pytest.mark.parametrize(
    "flags", [("--load", "p/x.bin"), ("--load", "p/x"), ("--load:raw", "p/x"), ("-i", "p/x.bin"), ("-i", "x=p/x.bin")]
)
def test_force_rejects_package_that_contains_input_files(flags):
    run_cli("pack", build_unary_model(), "-o", "p")
    input_paths = [Path("p/x.bin"), Path("p/x.0")]
    for path in input_paths:
        np.ones(6, F32).tofile(path)
    assert "this command reads" in run_cli("pack", "m.onnx", "-o", "p", "--force", "--golden", *flags, code=2)
    assert all(path.exists() for path in input_paths)


def test_package_is_replaced_only_by_successful_pack_with_force():
    run_cli("pack", TFLITE_MODEL, "-o", "p")
    assert "--force" in run_cli("pack", build_unary_model(), "-o", "p", code=2)
    assert "reads" in run_cli("pack", "p/convnet.tflite", "-o", "p", "--force", code=2)
    run_cli("pack", build_unary_model("Sqrt"), "-o", "p", "--force", "--golden", "--range", "x=-2:-1", code=1)
    assert Path("p/convnet.tflite").exists()
    run_cli("pack", "m.onnx", "-o", "p", "--force")
    assert list_entry_names("p") == ["m.onnx", "metadata"]
    assert list_entry_names(".") == ["m.onnx", "p"]


def test_force_rejects_directory_that_is_not_a_package():
    run_cli("pack", build_unary_model(), "-o", "p")
    assert "not an nnpackage" in run_cli("pack", TFLITE_MODEL, "-o", "p/metadata", "--force", code=2)
    assert list_entry_names(".") == ["m.onnx", "p"]


@pytest.mark.parametrize("package_path", ["p", "p.zip"])
def test_force_replaces_model_and_keeps_unrelated_files(package_path):
    run_cli("pack", TFLITE_MODEL, "-o", "p", "--golden")
    Path("p/custom_op").mkdir()
    for file_name in ("README.md", "custom_op/kernel.so", "metadata/labels.txt"):
        Path("p", file_name).write_text(file_name)
    run_cli("pack", "p", "-o", "p.zip")
    report = run_cli("pack", build_unary_model(), "-o", package_path, "--force", "--golden")
    assert "kept from the old package: README.md, custom_op/kernel.so, metadata/labels.txt\n" in report
    if package_path == "p.zip":
        shutil.rmtree("p")
        shutil.unpack_archive(package_path)
    assert Path("p/custom_op/kernel.so").read_text() == "custom_op/kernel.so"
    assert list_entry_names("p") == ["README.md", "custom_op", "m.onnx", "metadata"]
    assert run_cli_json("test", package_path)["results"][0]["checked"]


def test_symlinked_directory_is_read_but_never_written():
    run_cli("pack", build_unary_model(), "-o", "p", "--golden")
    Path("p/metadata/tc").rename("store")
    Path("p/metadata/tc").symlink_to("../../store")
    assert "metadata/tc/expected.h5" in run_cli_json("pack", "p", "-o", "p.zip")["files"]
    original_golden = Path("store/expected.h5").read_bytes()
    assert "linked directory" in run_cli("pack", build_unary_model("Neg"), "-o", "p", "--force", "--golden", code=2)
    assert Path("store/expected.h5").read_bytes() == original_golden
    shutil.rmtree("store")
    assert "p/metadata/tc is a broken symbolic link" in run_cli("pack", "p", "-o", "q.zip", code=2)


def test_force_does_not_overwrite_unrelated_file_named_like_new_model():
    run_cli("pack", build_unary_model(path="old.onnx"), "-o", "p")
    Path("p/new.onnx").write_text("user data")
    error = run_cli("pack", build_unary_model(path="new.onnx"), "-o", "p", "--force", code=2)
    assert "MANIFEST does not use it" in error
    assert Path("p/new.onnx").read_text() == "user data"
