"""The style of all plots, and writing one to a file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text

from ..system.formatting import escape_control_characters
from ..system.output_files import write_atomically
from .files import PLOT, PLOT_CREATOR

BLUE = "#3b6ea8"
RED = "#c8372d"
GRAY = "0.6"
_STYLE = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "axes.titlesize": 10,
}


@contextmanager
def open_figure(path: Path, height_inches: float) -> Iterator[Figure]:
    """Yield a new figure, and save it to `path` if the block does not raise."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, height_inches), layout="constrained")
        yield figure
        for text in figure.findobj(Text):  # XML allows no control characters
            text.set_text(escape_control_characters(text.get_text()))
        file_format = path.suffix[1:].lower()
        metadata = {"Software" if file_format == "png" else "Creator": PLOT_CREATOR}
        with write_atomically(path, PLOT) as staged:
            figure.savefig(staged, format=file_format, dpi=110, metadata=metadata)


def format_source_name(description: Mapping[str, Any]) -> str:
    """Return the file name of a dump, or that of a model with its engine."""
    name = Path(description["path"]).name
    return f"{name} ({description['engine']})" if "format" in description else name
