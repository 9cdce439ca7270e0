"""`profile --plot`: bar charts of the slowest operators, and of the total time of each operator type."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from matplotlib.axes import Axes

from ..commands.profile import Profile
from ..system.formatting import escape_control_characters
from .figures import BLUE, format_source_name, open_figure

_MAX_BARS = 12


def write_profile_plot(path: Path, profiles: Sequence[Profile]) -> None:
    """Write a row of two charts for each of `profiles`. The charts in a column share their time axis."""
    with open_figure(path, height_inches=3.4 * len(profiles)) as figure:
        operator_axes = None
        type_axes = None
        for row, profile in zip(figure.subfigures(len(profiles), squeeze=False)[:, 0], profiles):
            row.suptitle(f"{format_source_name(profile.description)}: {profile.total_ms:.3g} ms")
            operator_axes = row.add_subplot(1, 2, 1, sharex=operator_axes, title="slowest operators", xlabel="ms")
            _draw_bars(operator_axes, {str(time.operator): time.ms for time in profile.times})
            type_axes = row.add_subplot(1, 2, 2, sharex=type_axes, title="by type", xlabel="ms")
            _draw_bars(type_axes, profile.sum_times_by_type())


def _draw_bars(axes: Axes, times_ms: Mapping[str, float]) -> None:
    """Draw the first _MAX_BARS entries of `times_ms`, which is in descending order, each with its percentage."""
    plotted = {name: ms for name, ms in islice(times_ms.items(), _MAX_BARS) if ms}
    bars = axes.barh(list(map(escape_control_characters, plotted)), list(plotted.values()), color=BLUE)
    total_ms = sum(times_ms.values())
    axes.bar_label(bars, [f"{ms / total_ms:.1%}" for ms in plotted.values()], padding=3, color="0.3")
    axes.set_ylim(_MAX_BARS - 0.4, -0.6)
    axes.margins(x=0.15)
    axes.locator_params(axis="x", nbins=4)
