"""The flags, keywords, Python names, JSON keys and dump metadata that users depend on.

`public_surface.txt` lists them. A line may be added with a feature; removing one breaks users.
"""

import inspect
import json
import re
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import nnpkg_run
from testdata.builders import save_onnx_model, write_onert_hdf5
from tests.harness import DATA, F32, build_unary_model, run_cli, run_cli_json

COMMANDS = ("run", "inspect", "diff", "test", "pack", "reduce", "profile")
DOCUMENTED_MEMBERS = {
    "Session": "run random_inputs layers reset repeater close"
    " inputs outputs engine engine_version backends threads notes origin",
    "Result": "as_json ok status",
    "Comparison": "as_json ok mismatch_count",
    "Tensors": "info infos",
    "TensorInfo": "name dtype shape quantization layout nbytes signature_name producer is_optional",
    "Quantization": "scale zero_point axis",
    "DType": "dtype",
    "Error": "message hint replay status",
}
DOCUMENTED_CONSTRUCTORS = ("Session", "Quantization", "TensorInfo")
JSON_COMMAND_LINES = {
    "run": "run {data}/convnet_uint8 --dump-input in.h5 -d out.h5 -m --print-outputs",
    "run expect": "run m.onnx --expect wrong.h5",
    "run retry": "run rows.onnx",
    "error": "run absent.onnx",
    "inspect model": "inspect {data}/convnet_uint8 --operators",
    "inspect dump": "inspect dump.h5",
    "diff models": "diff {data}/convnet {data}/convnet_uint8_bad.tflite --layers",
    "diff dumps": "diff dump.h5 dump.h5",
    "test": "test stale --update",
    "pack": "pack m.onnx --golden",
    "reduce": "reduce log.onnx --range -2:-1",
    "reduce nothing": "reduce m.onnx",
    "profile": "profile m.onnx",
    "profile two": "profile m.onnx m.onnx",
}


def read_expected_entries(section):
    """Return the entries of public_surface.txt whose lines start with `section`."""
    lines = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    return {line.removeprefix(f"{section}: ") for line in lines if line.startswith(f"{section}: ")}


def list_key_paths(value, prefix=""):
    """Return the path of every key in a JSON value, as in `comparison.tensors[].name`."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = set()
    for key, item in value.items():
        path = f"{prefix}.{key}".lstrip(".")
        paths.add(path)
        paths |= list_key_paths(item, path)
    return paths


def write_command_inputs():
    """Write the models and tensor files that JSON_COMMAND_LINES refer to."""
    build_unary_model()
    build_unary_model("Log", path="log.onnx")
    write_onert_hdf5("wrong.h5", np.ones((2, 3), F32))
    nnpkg_run.run(DATA / "convnet_uint8", dump="dump.h5")
    shutil.copytree(DATA / "convnet", "stale")
    write_onert_hdf5("stale/metadata/tc/expected.h5", np.zeros((1, 10), F32))
    # Only an input with an even number of positive values can be reshaped, which the generator cannot know.
    nodes = [("Relu", "x", "relu"), ("NonZero", "relu", "indices"), ("Reshape", "indices,shape", "y")]
    save_onnx_model("rows.onnx", {"x": (F32, [64])}, {"y": (np.int64, None)}, nodes, {"shape": np.int64([-1, 2])})


def list_json_keys(case_name):
    write_command_inputs()
    arguments = JSON_COMMAND_LINES[case_name].format(data=DATA).split()
    exit_code = 3 if case_name == "error" else None
    return list_key_paths(run_cli_json(*arguments, code=exit_code))


def list_flags(command):
    option_lines = re.findall(r"^  (-\S.*?)(?:  |$)", run_cli(command, "--help"), re.MULTILINE)
    return {flag for line in option_lines for flag in re.findall(r"(?:^|, )(--?[\w:-]+)", line)}


def list_keywords(command):
    """Return the keywords of the Python function `command`, which the hint for an unknown keyword lists."""
    with pytest.raises(nnpkg_run.UsageError) as raised:
        getattr(nnpkg_run, command)("m.onnx", no_such_keyword=1)
    return set(raised.value.hint.rpartition("takes ")[2].split(", "))


def format_signature(function):
    """Return the signature of `function` without its annotations."""
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def list_python_names():
    """Return the documented Python names, with the signature of each function, method and documented constructor."""
    with nnpkg_run.Session(build_unary_model()) as session:
        tensors = session.random_inputs()
        instances = {
            "Session": session,
            "Result": nnpkg_run.inspect("m.onnx"),
            "Comparison": nnpkg_run.compare(tensors, tensors),
            "Tensors": tensors,
            "TensorInfo": session.inputs[0],
            "Quantization": nnpkg_run.Quantization(1.0),
            "DType": nnpkg_run.DType.BOOL,
            "Error": nnpkg_run.Error("message"),
        }
        members = {name: getattr(nnpkg_run, name) for name in nnpkg_run.__all__}
        for class_name, member_names in DOCUMENTED_MEMBERS.items():
            for name in member_names.split():
                members[f"{class_name}.{name}"] = getattr(instances[class_name], name)
    entries = {f"DType.{name}" for name in nnpkg_run.DType.__members__}
    for name, member in members.items():
        has_signature = inspect.isroutine(member) or name in DOCUMENTED_CONSTRUCTORS
        entries.add(name + format_signature(member) if has_signature else name)
    return entries


def list_dump_keys():
    """Return the key paths of the metadata in an HDF5 dump and in an npz dump."""
    run_cli(DATA / "convnet_uint8", "--keep-state", "--dump-input", "in.h5", "-d", "out.npz")
    with h5py.File("in.h5") as file, zipfile.ZipFile("out.npz") as archive:
        records = {
            "hdf5": {
                "members": dict.fromkeys(file),
                "attributes": dict(file.attrs),
                "info": json.loads(file["info"][()]),
            },
            "npz": {
                "header": json.loads(archive.comment.split(None, 1)[1]),
                "member": json.loads(archive.infolist()[0].comment),
            },
        }
    return list_key_paths(records)


@pytest.mark.parametrize("case_name", JSON_COMMAND_LINES)
def test_json_keys_are_unchanged(case_name):
    assert list_json_keys(case_name) == read_expected_entries(f"json {case_name}")


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_and_keywords_are_unchanged(command):
    assert list_flags(command) == read_expected_entries(f"flags {command}")
    assert list_keywords(command) == read_expected_entries(f"keywords {command}")


def test_python_names_and_parameters_are_unchanged():
    assert list_python_names() == read_expected_entries("python")


def test_dump_metadata_keys_are_unchanged():
    assert list_dump_keys() == read_expected_entries("dump")
