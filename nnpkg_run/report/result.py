"""The result of a command: its report as text for the terminal, and as data for `--json`."""

import json
import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from ..errors import Error, InternalError
from ..status import Status
from ..system.formatting import escape_control_characters, escape_for_shell


@dataclass(frozen=True, repr=False)
class Result:
    """What a command found. It is true if it passed, and prints as the command's report."""

    status: str
    text: str
    data: dict[str, Any]  # plain values only, for a process that has not loaded numpy
    has_internal_error: bool = False  # `test` goes on to the other models after one

    @classmethod
    def from_sections(cls, status: Status, data: dict[str, Any], *sections: list[str]) -> Result:
        """Return a result whose text is the non-empty `sections`, each a list of lines, with a blank line between."""
        text = "\n\n".join("\n".join(lines) for lines in sections if lines)
        return cls(status.value, text, data)

    @classmethod
    def from_error(cls, error: Error) -> Result:
        text = f"error: {Error(error.message, error.hint)}"
        lines = [*escape_lines(text), *format_replay(error.replay)]
        data = {"error": error.message, "hint": error.hint, "replay": error.replay}
        return cls.from_sections(error.status, data, lines)

    @property
    def ok(self) -> bool:
        return self.status == Status.PASS

    @property
    def exit_code(self) -> int:
        if self.has_internal_error:
            return InternalError.exit_code
        return 0 if self.ok else 1

    def as_json(self) -> Any:
        """Return the document that `--json` writes."""
        return _to_json_value({"status": self.status, **self.data})

    def format_json(self) -> str:
        return json.dumps(self.as_json(), indent=2) + "\n"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


def _to_json_value(value: Any) -> Any:
    """Return `value` in JSON's types. NaN and infinity, which JSON lacks, become the strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    is_nonfinite = isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_nonfinite or isinstance(value, StrEnum) else value


def escape_lines(text: str) -> list[str]:
    """Return the lines of `text`, with their control characters escaped."""
    return [escape_control_characters(line) for line in text.split("\n")]


def format_replay(command_line: str | None) -> list[str]:
    return [f"replay: {escape_for_shell(command_line)}"] if command_line else []
