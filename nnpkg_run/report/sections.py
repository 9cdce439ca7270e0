"""The lines and JSON entries that the reports of several commands share."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..status import Status
from ..system.formatting import escape_control_characters, format_count, format_table, shorten_name
from ..system.host import format_size
from ..tensor.info import TensorInfo, format_shape
from .result import format_replay

if TYPE_CHECKING:
    from ..execution.coverage import CoverageGap
    from ..execution.input_source import InputDescription
    from ..execution.sample_loop import FailedAttempt

_MAX_LISTED_ATTEMPTS = 6


class TensorRow(NamedTuple):
    label: str  # "in", "out", or the tensor's index in a file
    info: TensorInfo
    remark: str


def format_tensor_table(rows: Iterable[TensorRow], max_name_length: int = 48) -> list[str]:
    table = []
    for label, info, remark in rows:
        name = shorten_name(info.name, max_name_length)
        if info.signature_name not in (None, info.name):
            name += f" ({info.signature_name})"
        size = "" if info.nbytes is None else format_size(info.nbytes)
        table.append([label, name, str(info.dtype), format_shape(info.shape), info.layout or "", size, remark])
    return format_table(table, right_aligned={5})


def format_input_table(inputs: Iterable[InputDescription]) -> list[str]:
    return format_tensor_table(TensorRow("in", info, source) for info, source in inputs)


def serialize_inputs(inputs: Iterable[InputDescription]) -> list[dict[str, Any]]:
    return [info.as_json() | {"source": source} for info, source in inputs]


def format_engine(origin: Mapping[str, Any]) -> str:
    """Return, for example, `litert 2.4.1, 2 threads, seed 1`. A chain of models joins its engines with `+`."""
    names_and_versions = zip(origin["engine"].split("+"), origin["engine_version"].split("+"))
    parts = [" + ".join(f"{name} {version}" for name, version in names_and_versions)]
    if origin["engine"] != "command":
        parts.append(format_count(origin["threads"], "thread"))
    parts.append(f"seed {origin['seed']}")
    return ", ".join(parts)


def format_source(description: Mapping[str, Any]) -> str:
    """Return the name of a compared model, dump or function, with the engine that produced its values."""
    text = description["path"]
    if "format" in description:
        text += f" ({description['format']})"
    elif "model" in description:
        text += f", from {description['model']}"
    if "engine" in description:
        text += f" on {format_engine(description)}"
    return escape_control_characters(text)


def format_notes(notes: Iterable[str], coverage_gaps: Iterable[CoverageGap] = ()) -> list[str]:
    lines = [f"note: {note}" for note in notes]
    lines += [f"not covered: {gap}" for gap in coverage_gaps]
    return list(map(escape_control_characters, lines))


def format_failed_attempts(attempts: Sequence[FailedAttempt]) -> list[str]:
    lines = []
    previous_error = None
    for attempt in attempts[:_MAX_LISTED_ATTEMPTS]:
        label = f"failed attempt for sample {attempt.sample_index}" if attempt.sample_index else "failed attempt"
        lines.append(f"  {label}: {attempt.inputs}")
        if attempt.error != previous_error:
            lines.append(f"    {attempt.error}")
        previous_error = attempt.error
    if len(attempts) > _MAX_LISTED_ATTEMPTS:
        lines.append(f"  and {len(attempts) - _MAX_LISTED_ATTEMPTS} more failed attempts, listed in --json")
    return list(map(escape_control_characters, lines))


def format_written_paths(paths: Sequence[Path]) -> list[str]:
    return [f"wrote {escape_control_characters(', '.join(map(str, paths)))}"] if paths else []


def format_status(status: Status, messages: Iterable[str | None], replay: str | None) -> list[str]:
    """Return the last lines of a report. A failure also shows its `messages` and the `replay` command."""
    if status is Status.PASS:
        return ["PASS"]
    lines = [escape_control_characters(message) for message in messages if message]
    return [*lines, *format_replay(replay), f"FAIL ({status})"]
