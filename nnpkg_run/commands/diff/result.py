"""The result of the `diff` command. A is the reference, and B is the target that is compared with it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...comparison.result import Comparison
from ...status import Finding, Status, derive_status

if TYPE_CHECKING:  # a diff of two dumps imports none of these
    from ...comparison.plot_data import ErrorPlotData
    from ...execution.coverage import CoverageGap
    from ...execution.input_source import InputDescription
    from ...execution.sample_loop import FailedAttempt
    from ...localization.results import Culprit, LayerTable
    from ...tensor.tensors import Tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class DiffResult:
    # Each has the path of a model or a dump, and the engine, threads and seed that produced its values.
    reference: dict[str, Any]
    target: dict[str, Any]
    comparison: Comparison
    inputs: list[InputDescription] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage_gaps: list[CoverageGap] = field(default_factory=list)  # of the reference model
    failed_attempts: list[FailedAttempt] = field(default_factory=list)
    problem: str | None = None  # a mismatch that belongs to no single tensor, such as different sample counts
    nonfinite: Finding | None = None
    cause: str | None = None  # swapped inputs or outputs, or another layout, if that explains the mismatch
    basis: str | None = None  # why the result is a pass although values are outside the tolerance
    layers: LayerTable | None = None
    culprit: Culprit | None = None
    written_paths: list[Path] = field(default_factory=list)
    worst_inputs: Tensors | None = None  # of the sample with the largest error, converted for the target model
    plot_data: list[ErrorPlotData] = field(default_factory=list)  # of that sample

    @property
    def findings(self) -> list[Finding]:
        findings = []
        if self.problem:
            findings.append(Finding(Status.MISMATCH, self.problem))
        if not self.comparison.ok:
            findings.append(Finding(self.comparison.status, self.comparison.problem or "the tensors differ"))
        if self.nonfinite:
            findings.append(self.nonfinite)
        return findings

    @property
    def status(self) -> Status:
        return derive_status(self.findings)
