"""`diff`, `pack` and `test` run every signature of a tflite model, or report those that they did not run."""

import shutil
import struct
from pathlib import Path

from ai_edge_litert.schema_py_generated import BuiltinOperator

from tests.harness import build_two_signature_model, run_cli


def write_faulty_copy(model_path, copy_path):
    """Copy a two-signature model with POW instead of SUB, so that only its signature "sub" changes."""
    content = model_path.read_bytes()
    for int32_format in ("<i", ">i"):  # the big-endian pattern matches the deprecated int8 field after its padding
        old_code = struct.pack(int32_format, BuiltinOperator.SUB)
        new_code = struct.pack(int32_format, BuiltinOperator.POW)
        content = content.replace(old_code, new_code)
    Path(copy_path).write_bytes(content)


def test_diff_compares_every_signature():
    model_path = build_two_signature_model()
    assert "signature 'sub' agrees too" in run_cli("diff", model_path, model_path)
    write_faulty_copy(model_path, "bad.tflite")
    assert "this is signature 'sub'" in run_cli("diff", model_path, "bad.tflite", code=1)


def test_diff_reports_signature_skipped_because_of_input_option():
    model_path = build_two_signature_model()
    assert "signature 'sub' never ran" in run_cli("diff", model_path, model_path, "--range", "0=0:1")


def test_diff_matches_signatures_by_name():
    build_two_signature_model(order=-1).rename("reordered.tflite")
    run_cli("diff", build_two_signature_model(), "reordered.tflite")


def test_diff_fails_if_target_lacks_signature():
    model_path = build_two_signature_model()
    Path("renamed.tflite").write_bytes(model_path.read_bytes().replace(b"sub\0", b"bus\0"))
    assert "B has no signature 'sub'" in run_cli("diff", model_path, "renamed.tflite", code=1)


def test_goldens_cover_every_signature():
    model_path = build_two_signature_model()
    write_faulty_copy(model_path, "bad.tflite")
    run_cli("pack", model_path, "--golden", "-o", "p")
    assert "signature 'add' never ran" in run_cli("test", "p", "--signature", "sub")
    assert "'add' keeps its old" in run_cli("pack", model_path, "--golden", "--signature", "sub", "-o", "p", "--force")
    run_cli("test", "p", "--require-goldens")
    run_cli("pack", "p", "--golden", "--force")
    shutil.copy("bad.tflite", "p/m.tflite")
    assert "expected_signature_2.h5" in run_cli("test", "p", code=1)
