"""From the tolerance options to the comparator's tolerance."""

from dataclasses import asdict

from ..comparison.tolerance import ToleranceSpec
from ..options.groups import ToleranceOptions


def make_tolerance_spec(options: ToleranceOptions) -> ToleranceSpec:
    return ToleranceSpec(**asdict(options))
