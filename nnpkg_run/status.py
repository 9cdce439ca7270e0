"""The statuses that reports show, and how a command's status follows from its findings."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """The values of `status` in JSON. A failure that is listed earlier takes precedence over a later one."""

    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"
    NONFINITE = "nonfinite"
    SLOW = "slow"
    XPASS = "xpass"
    NO_FAILURE = "no-failure"  # `reduce` found nothing to reduce
    PASS = "pass"
    # The other outcomes of one model in `test` that do not fail the command.
    UPDATED = "updated"
    SKIP = "skip"
    XFAIL = "xfail"

    @property
    def is_failure(self) -> bool:
        return self not in (Status.PASS, Status.UPDATED, Status.SKIP, Status.XFAIL)


@dataclass(frozen=True)
class Finding:
    """Evidence of a failure, which a check returns."""

    status: Status
    message: str


def derive_status(findings: Iterable[Finding]) -> Status:
    """Return the status of the most severe of `findings`, or PASS if there is none."""
    return min((finding.status for finding in findings), key=list(Status).index, default=Status.PASS)
