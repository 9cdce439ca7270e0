"""JUnit XML, as Jenkins's xUnit schema defines it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from ..system.formatting import escape_control_characters


class JUnitCase(NamedTuple):
    name: str
    seconds: float = 0
    element: str | None = None  # failure, error or skipped; None for a pass
    status: str = "pass"
    message: str = ""
    details: str = ""


def format_junit(cases: Sequence[JUnitCase], seconds: float) -> str:
    counts = Counter(case.element for case in cases)
    totals = {
        "tests": str(len(cases)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "time": f"{seconds:.3f}",
    }
    suites = ElementTree.Element("testsuites", totals)  # the schema allows no `skipped` here
    suite = ElementTree.SubElement(suites, "testsuite", totals, skipped=str(counts["skipped"]), name="nnpkg_run")
    for case in cases:
        attributes = {
            "classname": "nnpkg_run",
            "name": escape_control_characters(case.name),
            "time": f"{case.seconds:.3f}",
        }
        test_case = ElementTree.SubElement(suite, "testcase", attributes)
        if case.element:
            outcome = ElementTree.SubElement(
                test_case, case.element, type=case.status, message=escape_control_characters(case.message)
            )
            outcome.text = case.details
    ElementTree.indent(suites)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(suites, "unicode") + "\n"
