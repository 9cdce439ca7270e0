"""The report of `pack`."""

from ..commands.pack.command import PackResult
from ..commands.run import RunResult
from ..options.commands import PackOptions
from ..status import Status
from ..system.formatting import escape_control_characters
from .replay import format_command_line
from .result import Result
from .run import format_summary, serialize_run
from .sections import format_notes, format_status, format_written_paths


def report_package(result: PackResult, options: PackOptions) -> Result:
    golden_run = result.golden_run
    replay = format_command_line(options)
    document = {
        "path": str(result.path),
        "files": result.files,
        "notes": result.notes,
        "golden": golden_run and serialize_run(RunResult(golden_run), replay),
    }
    sections = []
    notes = result.notes
    if golden_run:
        sections += format_summary(golden_run)
        if golden_run.comparison is not None:
            sections.append([repr(golden_run.comparison)])
        notes = [note for note in notes if note not in golden_run.notes]
    sections.append(format_notes(notes))
    if golden_run and result.status is not Status.PASS:
        nonfinite_message = golden_run.nonfinite.message if golden_run.nonfinite else None
        sections.append(format_status(result.status, [nonfinite_message, "no package was written"], replay))
    else:
        file_lines = [f"  {escape_control_characters(file)}" for file in result.files]
        sections.append([*format_written_paths([result.path]), *file_lines])
    return Result.from_sections(result.status, document, *sections)
