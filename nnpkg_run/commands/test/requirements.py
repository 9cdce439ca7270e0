"""Which models of a suite an option applies to.

An option such as `--range image=0:1` applies only to a model that has an input `image`: that is its requirement.
Other models ignore the option, and it is an error if no model meets the requirement.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import fields
from enum import StrEnum
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from ...engines.registry import can_run
from ...errors import Error, InternalError, UsageError
from ...options.fields import format_flag
from ...options.groups import TEST_TIMEOUT, ToleranceOptions
from ...options.settings import OptionValues
from ...options.value_types import UNNAMED
from ...package.pipeline import Pipeline
from ...package.reader import open_package
from ...system.worker_pool import Progress, run_in_workers
from ...tensor.info import find_tensor_index
from .discovery import TestTarget


class _Feature(StrEnum):
    """What an option names in a model. The value is the wording in an error."""

    INPUT = "an input"
    OUTPUT = "an output"
    DIMENSION = "a dimension"
    SIGNATURE = "a signature"
    ENGINE = "an engine"


_TOLERANCE_KEYWORDS = [field.name for field in fields(ToleranceOptions)]
_GOLDEN_KEYWORDS = [*_TOLERANCE_KEYWORDS, "update"]  # these also require goldens
_FEATURES = {
    "range": _Feature.INPUT,
    "shape": _Feature.INPUT,
    "dim": _Feature.DIMENSION,
    "signature": _Feature.SIGNATURE,
    "engine": _Feature.ENGINE,
    **dict.fromkeys(_TOLERANCE_KEYWORDS, _Feature.OUTPUT),
}


class _Requirement(NamedTuple):
    keyword: str  # of the option
    name: Any  # or the index, of the feature that the model must have

    def is_met(self, pipeline: Pipeline) -> bool:
        feature = _FEATURES[self.keyword]
        match feature:
            case _Feature.ENGINE:
                return can_run(self.name, pipeline.graphs)
            case _Feature.SIGNATURE:
                return len(pipeline.graphs) == 1 and self.name in pipeline.graphs[0].signatures
            case _Feature.DIMENSION:
                return any(self.name in (info.shape or ()) for info in pipeline.inputs)
        infos = pipeline.inputs if feature is _Feature.INPUT else pipeline.outputs
        return len(infos) == 1 if self.name == UNNAMED else find_tensor_index(infos, self.name) is not None


def _iter_requirements(values: OptionValues) -> Iterator[_Requirement]:
    for keyword, value in values.items():
        feature = _FEATURES.get(keyword)
        if feature is _Feature.SIGNATURE:
            yield _Requirement(keyword, value)
        elif feature:
            wildcards = (UNNAMED, "*") if feature is _Feature.OUTPUT else ()
            yield from (_Requirement(keyword, name) for name in value if name not in wildcards)


def filter_applicable_values(values: OptionValues, pipeline: Pipeline) -> OptionValues:
    """Return `values` without the entries whose requirement `pipeline` does not meet."""
    applicable = dict(values)
    for requirement in _iter_requirements(values):
        if not requirement.is_met(pipeline):
            value = applicable.pop(requirement.keyword)
            if isinstance(value, dict) and len(value) > 1:
                applicable[requirement.keyword] = {
                    name: item for name, item in value.items() if name != requirement.name
                }
    return applicable


def check_applicability(values: OptionValues, targets: Iterator[TestTarget], subject: str) -> None:
    """Raise UsageError if one of `values` applies to none of `targets`. `subject`, such as "no model", starts it."""
    golden_values = {keyword: value for keyword, value in values.items() if keyword in _GOLDEN_KEYWORDS}
    other_values = {keyword: value for keyword, value in values.items() if keyword not in _GOLDEN_KEYWORDS}
    all_targets, candidates = tee(targets)
    _check_requirements(other_values, all_targets, subject)
    if golden_values:
        targets_with_goldens = filter(TestTarget.may_have_goldens, candidates)
        first = next(targets_with_goldens, None)
        if first is None:
            flag = format_flag(next(iter(golden_values)))
            raise UsageError(f"{subject} has goldens, which {flag} needs", "make them with `pack --golden`")
        _check_requirements(golden_values, chain([first], targets_with_goldens), subject, " and goldens")


def _check_requirements(values: OptionValues, targets: Iterator[TestTarget], subject: str, suffix: str = "") -> None:
    unmet = _find_unmet_requirements(list(_iter_requirements(values)), targets)
    if not unmet:
        return
    keyword, name = unmet[0]
    if _FEATURES[keyword] is _Feature.ENGINE:
        raise UsageError(f"{subject} has a format that the engine {name} runs")
    feature = "just one input" if name == UNNAMED else f"{_FEATURES[keyword]} {name!r}"
    hint = "`nnpkg_run inspect MODEL` lists a model's names"
    raise UsageError(f"{subject} has {feature}{suffix}, which {format_flag(keyword)} needs", hint)


def _find_unmet_requirements(requirements: list[_Requirement], targets: Iterator[TestTarget]) -> list[_Requirement]:
    """Read `targets` in a worker, in batches that double in size, until each of `requirements` is met by one.

    Return an empty list if no target is readable, since each then fails its own test.
    """
    unmet = requirements
    read_paths: set[Path] = set()
    has_readable_target = False
    while unmet:
        paths = [target.path for target in islice(targets, len(read_paths) + 1)]
        if not paths:
            break
        tasks = [partial(_list_met_requirements, path, unmet) for path in paths if path not in read_paths]
        read_paths.update(paths)
        with closing(run_in_workers(tasks, 1, [TEST_TIMEOUT] * len(tasks))) as outcomes:
            for _, outcome, _ in outcomes:
                if isinstance(outcome, InternalError):
                    raise outcome
                if not isinstance(outcome, Error):
                    has_readable_target = True
                    unmet = [requirement for requirement in unmet if requirement not in outcome]
    return unmet if has_readable_target else []


def _list_met_requirements(path: Path, requirements: list[_Requirement], progress: Progress) -> list[_Requirement]:
    """Return those of `requirements` that any signature of the model at `path` meets."""
    with open_package(path) as package:
        default = Pipeline(package)
        signatures = default.graphs[0].signatures if default.signature else ()
        pipelines = [default, *(Pipeline(package, signature=name) for name in signatures)]
        return [requirement for requirement in requirements if any(map(requirement.is_met, pipelines))]
