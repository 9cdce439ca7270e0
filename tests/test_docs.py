"""The examples in the README and in docs/ run, and print the output that the page gives for them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nnpkg_run.commands.registry import COMMANDS
from nnpkg_run.options.fields import get_flag
from tests.harness import COMMAND, DATA, ROOT, build_crashing_model, build_unary_model, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLOAT_PATTERN = r"-?\d+\.\d+(?:e[-+]\d+)?"
FLOAT_RTOL = 0.02  # results vary slightly between processors and engine versions


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def normalize_output(text):
    """Return `text` without what varies between machines: version numbers, thread counts and column widths."""
    return " ".join(re.sub(r"\d+\.\d+\.\d+|\d+ threads?", "N", text).split())


def matches_documented_output(expected, actual):
    """Return True if `actual` equals `expected`, in which `...` matches any text and floats match within FLOAT_RTOL."""
    expected = normalize_output(expected)
    segment_patterns = []
    for segment in expected.split("..."):
        literals = re.split(FLOAT_PATTERN, segment.strip())
        segment_patterns.append(f"({FLOAT_PATTERN})".join(map(re.escape, literals)))
    match = re.fullmatch(".*?".join(segment_patterns), normalize_output(actual))
    if not match:
        return False
    expected_floats = [float(number) for number in re.findall(FLOAT_PATTERN, expected)]
    actual_floats = [float(number) for number in match.groups()]
    return actual_floats == pytest.approx(expected_floats, rel=FLOAT_RTOL)


def infer_exit_code(documented_output):
    if documented_output.startswith("error"):
        return 2
    return 1 if "FAIL" in documented_output else 0


def test_output_matcher_detects_changed_number():
    assert matches_documented_output("a 1/2 ... 0.50 dB", "a  1/2 b 7.0\n0.501 dB")
    assert not matches_documented_output("a 1/2 0.50", "a 1/3 0.50")
    assert not matches_documented_output("a 1/2 0.50", "a 1/2 0.55")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "console")], ids=lambda page: page.name
)
def test_console_examples_print_documented_output(page, monkeypatch):
    Path("testdata").symlink_to(DATA)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    transcript = "".join(read_code_blocks(page, "console")).replace("\\\n", "")
    for example in transcript.split("$ nnpkg_run ")[1:]:
        arguments, _, expected_output = example.partition("\n")
        process = subprocess.run([*COMMAND, *shlex.split(arguments)], capture_output=True, text=True)
        actual_output = process.stdout + process.stderr
        assert process.returncode == infer_exit_code(expected_output), arguments
        assert matches_documented_output(expected_output, actual_output), actual_output


def test_python_examples_pass_their_assertions():
    Path("testdata").symlink_to(DATA)
    source = "".join(read_code_blocks(ROOT / "docs/python.md", "python"))
    assert "assert" in source
    exec(source, {})


def test_pytest_example_in_guide_reports_each_model():
    Path("zoo/deep").mkdir(parents=True)
    build_unary_model(path="zoo/deep/good.onnx")
    build_crashing_model("zoo/bad.tflite")
    build_crashing_model("zoo/known.tflite")
    run_cli("pack", DATA / "convnet_uint8", "--golden", "-o", "zoo/net_int8")
    guide = ROOT / "docs/guide.md"
    Path("zoo/nnpkg_run.toml").write_text(read_code_blocks(guide, "toml")[0] + '[models."known*"]\nxfail = true')
    Path("test_zoo.py").write_text(read_code_blocks(guide, "python")[0])
    process = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert "1 failed, 2 passed, 1 skipped" in process.stdout


def test_every_flag_is_documented():
    manual = (ROOT / "docs/commands.md").read_text()
    manual += (ROOT / "docs/migrating.md").read_text().replace("_", "-")
    flags = {get_flag(field) for command in COMMANDS.values() for field in command.options_type.get_fields().values()}
    assert [flag for flag in sorted(flags) if flag not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target_text = (page.parent / (target or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", target_text, re.MULTILINE)
        if anchor:
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
