"""The kinds of report file, and how to recognize one that nnpkg_run wrote, which it may replace."""

import json
import re
from contextlib import suppress
from pathlib import Path

from ..model.formats import read_header
from ..system.output_files import FileKind

PLOT_CREATOR = "nnpkg_run"
_HEADER_SIZE = 2048
# Besides `status`, each JSON report has all the keys of one of these sets.
_JSON_KEY_SETS = (
    {"error", "hint", "replay"},
    {"notes", "failed_tries", "replay"},  # run and diff
    {"seed", "summary", "results"},  # test
    {"path", "files", "notes", "golden"},  # pack
    {"failure", "path"},  # reduce
    {"inputs", "notes", "total_ms"},  # profile
    {"inputs", "notes", "ratio"},  # profile of two models
    {"name", "format", "notes"},  # inspect
)


def _is_json_report(path: Path) -> bool:
    if re.match(rb'\{\s*"status":', read_header(path, _HEADER_SIZE)):
        with suppress(ValueError):
            keys = json.loads(path.read_bytes()).keys()
            return any(keys >= key_set for key_set in _JSON_KEY_SETS)
    return False


def _make_header_matcher(description: str, pattern: bytes) -> FileKind:
    return FileKind(description, lambda path: bool(re.match(pattern, read_header(path, _HEADER_SIZE), re.DOTALL)))


JSON_REPORT = FileKind("a JSON report of nnpkg_run", _is_json_report)
JUNIT_REPORT = _make_header_matcher("a JUnit report of nnpkg_run", rb'<\?xml .*<testsuite [^>]*name="nnpkg_run"')
TIMING_REPORT = _make_header_matcher("a timing report", rb"Model,Backend,ModelLoad_Time,")
PLOT = _make_header_matcher("a plot of nnpkg_run", rb"\x89PNG.*tEXtSoftware\0nnpkg_run|<\?xml .*<dc:title>nnpkg_run<")
