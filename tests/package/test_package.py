"""Open packages: manifests, zips, symlinks, and models that are connected by edges."""

import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nnpkg_run import ModelError, Session
from testdata import generate
from testdata.builders import save_onnx_model, write_package_manifest
from tests.harness import (
    DATA,
    F32,
    build_flat_identity_model,
    build_image_identity_model,
    build_unary_model,
    list_temporary_files,
    run_bare_litert,
    run_bare_onnxruntime,
    run_cli,
)


@pytest.fixture
def package():
    """A package directory with the identity model `m.tflite`."""
    write_package_manifest("p", ["m.tflite"])
    build_flat_identity_model(path="p/m.tflite")
    return Path("p")


def assert_runs_as_identity(path):
    with Session(path) as session:
        inputs = session.random_inputs()
        assert np.array_equal(session.run(inputs)[0], inputs[0])


@pytest.mark.parametrize(
    "text",
    [
        '{"models": ["m.tflite"]}',
        '{"major-version": 1, "models": ["m.tflite"], "configs": [""], "model-types": ["circle"]}',
        '{"models": ["./m.tflite", "absent.tflite"], "configs": ["absent.cfg"]}',
        '\ufeff{\r\n // a comment\r\n\r\n "models": ["m.tflite",],\r\n}\r\n',
        '{"models": ["m.tflite"], "pkg-inputs": ["3:0:9"]}',
        '{"models": ["m.tflite"]}\n}\n',
        '{"models": ["m.tflite"], "configs": [null], "model-types": ["tflite", "circle"]}',
        '{"models": ["metadata/../m.tflite", "absent.tflite"], "model-types": ["tflite"]}',
    ],
)
def test_manifest_that_onert_accepts_is_accepted(package, text):
    (package / "metadata/MANIFEST").write_bytes(text.encode())
    assert_runs_as_identity(package)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "not valid JSON"),
        ('{"models": ["m.tflite"', "not valid JSON"),
        ("[]", 'no "models"'),
        ('{"models": "m.tflite"}', "list of strings"),
        ('{"models": ["other.tflite"]}', "other.tflite: No such file"),
        ('{"models": ["../m.tflite"]}', "outside the package"),
        ('{"models": ["/etc/hostname"]}', "outside the package"),
        ('{"models": ["m.tflite"], "configs": ["..\\\\..\\\\c"]}', "outside the package"),
        ('{"models": ["m.tflite"], "model-types": ["tvn"]}', "model type 'tvn'"),
    ],
)
def test_invalid_manifest_is_rejected_with_cause(package, text, expected_message):
    (package / "metadata/MANIFEST").write_text(text)
    with pytest.raises(ModelError, match=expected_message):
        Session(package)


def test_config_file_may_be_in_package_root(package):
    write_package_manifest(package, ["m.tflite"], configs=["../a.cfg"])
    (package / "a.cfg").write_text("NUM_THREADS=5")
    assert Session(package).threads == 5


def test_threads_argument_overrides_environment_which_overrides_config(package, monkeypatch):
    write_package_manifest(package, ["m.tflite"], configs=["c.cfg"])
    (package / "metadata/c.cfg").write_bytes(b"\xef\xbb\xbfNUM_THREADS=7\r\n\r\n NUM_THREADS = 3 # overrides 7\r\n")
    assert Session(package).threads == 3
    monkeypatch.setenv("NUM_THREADS", "5")
    assert Session(package).threads == 5
    assert Session(package, threads=1).threads == 1


@pytest.mark.parametrize(
    ("prefix", "separator", "compression"),
    [("", "/", zipfile.ZIP_STORED), ("my pkg/", "/", zipfile.ZIP_DEFLATED), ("top/", "\\", zipfile.ZIP_DEFLATED)],
)
def test_zip_from_any_operating_system_opens(package, prefix, separator, compression, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    with zipfile.ZipFile("p.zip", "w", compression) as archive:
        archive.writestr(f"__MACOSX/{prefix}metadata/MANIFEST", "not JSON")
        for name in ("metadata/MANIFEST", "m.tflite"):
            archive.writestr((prefix + name).replace("/", separator), (package / name).read_bytes())
    assert_runs_as_identity("p.zip")
    assert list_temporary_files() == []


def test_zip_with_utf8_names_but_no_utf8_flag_opens():
    path = Path("p.zip")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata/MANIFEST", '{"models": ["모델.tflite"]}')
        archive.writestr("XXXXXX.tflite", build_flat_identity_model().read_bytes())
    # zipfile would set the flag for a non-ASCII name, so patch the name in afterwards.
    path.write_bytes(path.read_bytes().replace(b"XXXXXX", "모델".encode()))
    assert_runs_as_identity(path)


def test_zip_member_outside_package_is_rejected():
    with zipfile.ZipFile("p.zip", "w") as archive:
        archive.writestr("../outside", "x")
    assert "points outside" in run_cli("p.zip", code=3)


def test_zip_above_size_limit_is_rejected():
    path = Path("p.zip")
    with zipfile.ZipFile(path, "w") as archive:
        for name in "abc":
            archive.writestr(name, "1234567")
    # The header fields with the compressed and the uncompressed size of each member.
    real_sizes = struct.pack("<II", 7, 7)
    inflated_sizes = struct.pack("<II", 7, 2**32 - 2)
    path.write_bytes(path.read_bytes().replace(real_sizes, inflated_sizes))
    assert "past the size limit" in run_cli(path, code=3)


def test_format_is_detected_from_content_through_symlinks():
    Path("模型 a.tflite").symlink_to(build_unary_model())
    assert "(onnx) on onnxruntime" in run_cli("模型 a.tflite")
    assert "(circle) on litert" in run_cli(build_flat_identity_model(format="circle", path="c.onnx"))


@pytest.mark.parametrize(
    "name", ["convnet/convnet.onnx", "convnet_tflite/convnet.tflite", "convnet_circle/convnet.circle"]
)
def test_truncated_model_is_rejected(name):
    content = (DATA / name).read_bytes()
    for size in (9, len(content) // 2, len(content) - 40):
        Path("m").write_bytes(content[:size])
        with pytest.raises(ModelError, match=r"truncated|not a valid"):
            Session("m")


@pytest.mark.parametrize("symlink_names", [["m.onnx"], ["m.onnx", "w"]])
def test_symlinked_model_finds_its_external_weights(symlink_names):
    Path("store").mkdir()
    weights = np.arange(300, dtype=F32)
    tensor_type = (F32, [300])
    save_onnx_model(
        "store/m.onnx",
        {"x": tensor_type},
        {"y": tensor_type},
        [("Add", "x,w", "y")],
        {"w": weights},
        save_as_external_data=True,
        location="w",
    )
    Path("view").mkdir()
    for name in symlink_names:
        Path("view", name).symlink_to(Path("store", name).absolute())
    run_cli("pack", "view/m.onnx", "-o", "p")
    for session in (Session("view/m.onnx"), Session("p")):
        np.testing.assert_array_equal(session.run([weights])[0], 2 * weights)
        np.testing.assert_array_equal(session.layers([weights])[0], 2 * weights)


def test_empty_lfs_missing_and_oversized_models_have_specific_errors():
    Path("m.onnx").touch()
    assert "m.onnx is empty" in run_cli("m.onnx", code=3)
    Path("m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert "git lfs pull" in run_cli("m.onnx", code=3)
    assert "does not exist" in run_cli("absent.onnx", code=3)
    assert "past the size limit" in run_cli(build_unary_model(shape=[2**20, 2**20]), code=3)


def write_chained_package(first_model, second_model, **manifest_overrides):
    """Make the working directory a package in which output 0 of `first_model` is input 0 of `second_model`."""
    connections = {
        "pkg_inputs": ["0:0:0"],
        "pkg_outputs": ["1:0:0"],
        "model_connect": [{"from": "0:0:0", "to": ["1:0:0"]}],
    }
    return write_package_manifest(".", [str(first_model), str(second_model)], **(connections | manifest_overrides))


def test_chained_package_matches_its_models_run_separately():
    session = Session(DATA / "chained")
    image = session.random_inputs()[0]
    features = run_bare_onnxruntime(DATA / "chained/features.onnx", image.transpose(0, 3, 1, 2).copy())[0]
    quantized_features = np.clip(np.floor(features * 64 + 0.5), 0, 255).astype(np.uint8)
    generate.save_flat_convnet("head.tflite", "tflite", quantized=True, with_body=False)
    expected = run_bare_litert("head.tflite", quantized_features)[0]
    np.testing.assert_array_equal(session.run([image])[0], expected, strict=True)


def test_edge_requantizes_between_scales():
    first_model = build_flat_identity_model(np.uint8, [3], 0.5, 128, path="a.tflite")
    second_model = build_flat_identity_model(np.int8, [3], 0.25, -1, path="b.tflite")
    session = Session(write_chained_package(first_model, second_model))
    assert session.run([np.uint8([128, 131, 255])])[0].tolist() == [-1, 5, 127]
    assert session.notes == ["values clipped to the range of 'x': 1"]


def test_repeated_edge_between_shapes_of_equal_size_reshapes():
    edge = {"from": "0:0:0", "to": ["1:0:0"]}
    first_model = build_flat_identity_model(shape=(2, 3), path="a.tflite")
    second_model = build_flat_identity_model(shape=(6,), format="circle")
    session = Session(write_chained_package(first_model, second_model, model_connect=[edge, edge]))
    assert session.run([F32([[0, 1, 2], [3, 4, 5]])])[0].tolist() == [0, 1, 2, 3, 4, 5]
    assert "reshaped from 2x3 to 6" in session.notes[0]
    with pytest.raises(ModelError, match="the shapes differ"):
        Session(write_chained_package(first_model, build_flat_identity_model(shape=(7,))))


def test_edge_between_integer_and_quantized_tensors_copies_values():
    integer_model = build_unary_model(dtype=np.uint8, shape=[3])
    quantized_model = build_flat_identity_model(np.uint8, [3], 0.5, 128)
    for first_model, second_model in ((integer_model, quantized_model), (quantized_model, integer_model)):
        session = Session(write_chained_package(first_model, second_model))
        assert session.run([np.uint8([0, 7, 255])])[0].tolist() == [0, 7, 255]


@pytest.mark.parametrize("shape", [(1, 4, 5, 3), (1, 3, 3, 3)])
def test_edge_transposes_images_between_formats(shape):
    image = np.random.default_rng(0).random(shape, F32)
    onnx_model = build_image_identity_model(image.transpose(0, 3, 1, 2).shape)
    tflite_model = build_flat_identity_model(shape=shape)
    for first_model, second_model in ((onnx_model, tflite_model), (tflite_model, onnx_model)):
        session = Session(write_chained_package(first_model, second_model))
        np.testing.assert_array_equal(session.run([image])[0], image)


def test_manifest_determines_order_of_inputs_and_outputs():
    tensor_type = (F32, [1])
    save_onnx_model("sub.onnx", {"a": tensor_type, "b": tensor_type}, {"y": tensor_type}, [("Sub", "a,b", "y")])
    path = write_chained_package(
        build_unary_model("Neg", shape=[1]),
        "sub.onnx",
        pkg_inputs=["1:0:0", "0:0:0"],
        pkg_outputs=["1:0:0", "0:0:0"],
        model_connect=[{"from": "0:0:0", "to": ["1:0:1"]}],
    )
    outputs = Session(path).run([F32([10]), F32([3])])
    assert {name: array.item() for name, array in outputs.items()} == {"y": 13, "y_1": -3}


@pytest.mark.parametrize(
    ("dtype", "shape", "manifest_overrides", "expected_message"),
    [
        (F32, (3, 2), {}, "the shapes differ"),
        (np.int32, (2, 3), {}, "no scale to convert by"),
        (F32, (2, 3), {"model_connect": []}, "is fed by neither"),
        (F32, (2, 3), {"pkg_inputs": ["0:0:0", "1:0:0"]}, "more than once"),
        (F32, (2, 3), {"pkg_outputs": ["1:0:4"]}, "names output 4"),
        (F32, (2, 3), {"pkg_outputs": ["1:0"]}, "not model:subgraph:io"),
        (F32, (2, 3), {"model_connect": [{"from": "1:0:0", "to": ["0:0:0"]}]}, "goes backwards"),
    ],
)
def test_invalid_connection_is_rejected_at_load(dtype, shape, manifest_overrides, expected_message):
    path = write_chained_package(build_unary_model(), build_flat_identity_model(dtype, shape), **manifest_overrides)
    with pytest.raises(ModelError, match=expected_message):
        Session(path)


def test_committed_test_packages_match_their_generator():
    def list_paths(directory):
        return sorted(path.relative_to(directory) for path in Path(directory).rglob("*"))

    generate.main(Path("generated"))
    shutil.copytree(DATA, "committed", ignore=shutil.ignore_patterns("*.py", "__pycache__", "*.md"))
    assert list_paths("generated") == list_paths("committed")
    assert "PASS" in run_cli("diff", "generated/chained", "committed/chained")
