"""`diff --plot`: a histogram of each output's errors, an error map for an image, and the SNR of each layer."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..commands.diff.result import DiffResult
from ..comparison.plot_data import ErrorPlotData
from ..system.formatting import shorten_name
from ..tensor.dtypes import Array
from .figures import BLUE, GRAY, RED, format_source_name, open_figure

if TYPE_CHECKING:
    from ..localization.results import LayerTable

_MAX_PLOTTED_OUTPUTS = 4
_MAX_ANNOTATED_LAYERS = 3
_MAX_MARKER_COUNT = 200  # a longer curve is drawn as a plain line
# Between these, the width of a bin is neither zero nor infinite in float64.
_MIN_HISTOGRAM_LIMIT = 1e-300
_MAX_HISTOGRAM_LIMIT = 1e300


def write_diff_plot(path: Path, result: DiffResult) -> None:
    failing_names = {tensor.name for tensor in result.comparison.tensors if not tensor.ok}
    outputs = sorted(result.plot_data, key=lambda output: output.name not in failing_names)[:_MAX_PLOTTED_OUTPUTS]
    layers = result.layers if result.layers and result.layers.rows else None
    row_count = max(len(outputs) + bool(layers), 1)
    with open_figure(path, height_inches=0.4 + 2.7 * row_count) as figure:
        grid = figure.add_gridspec(row_count, 2)
        figure.suptitle(f"B: {format_source_name(result.target)}  against  A: {format_source_name(result.reference)}")
        for row, output in enumerate(outputs):
            histogram_cells = grid[row, :] if output.error_map is None else grid[row, 0]
            _draw_histogram(figure.add_subplot(histogram_cells), output, RED if output.name in failing_names else BLUE)
            if output.error_map is not None:
                _draw_error_map(figure, figure.add_subplot(grid[row, 1]), output.error_map)
        if layers:
            _draw_snr_curves(figure.add_subplot(grid[-1, :]), layers)
        if not outputs and not layers:
            figure.text(0.5, 0.5, "no tensors could be compared", ha="center")


def _draw_histogram(axes: Axes, output: ErrorPlotData, color: str) -> None:
    max_error = float(np.abs(output.errors).max(initial=0)) or 1
    limit = min(max(max_error, _MIN_HISTOGRAM_LIMIT), _MAX_HISTOGRAM_LIMIT)
    axes.hist(output.errors, bins=61, range=(-limit, limit), color=color, log=bool(output.errors.size))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="y", which="minor", labelleft=False)
    axes.locator_params(axis="x", nbins=5)
    axes.set(title=f"errors of {shorten_name(output.name)}", xlabel="B - A", ylabel="element count")


def _draw_error_map(figure: Figure, axes: Axes, error_map: Array) -> None:
    is_elongated = max(error_map.shape) >= 4 * min(error_map.shape)
    image = axes.imshow(error_map, cmap="magma", vmin=0, aspect="auto" if is_elongated else "equal")
    axes.set(title="largest error at each position")
    figure.colorbar(image, label="|B - A|")


def _draw_snr_curves(axes: Axes, layers: LayerTable) -> None:
    """Draw each layer's cumulative SNR, which includes earlier layers' errors, and its local SNR, which does not.

    An infinite SNR is drawn at the top.
    """
    curves = {"cumulative": [layer.snr for layer in layers.rows]}
    if layers.has_local_errors:
        curves["local"] = [math.nan if layer.local_snr is None else layer.local_snr for layer in layers.rows]
    all_values = [value for curve in curves.values() for value in curve]
    finite_values = [value for value in all_values if math.isfinite(value)] or [0]
    bottom = min(finite_values) - 10
    top = max(finite_values) + max(0.2 * (max(finite_values) - min(finite_values)), 10)
    marker = "." if len(layers.rows) < _MAX_MARKER_COUNT else ""
    for (label, curve), color in zip(curves.items(), (GRAY, BLUE)):
        axes.plot(np.clip(curve, bottom, top), color=color, marker=marker, linewidth=1, label=label, zorder=1)
    if math.inf in all_values:
        axes.axhline(top, color=GRAY, linestyle=":", zorder=0)
        axes.annotate("identical", (1, top), xycoords=("axes fraction", "data"), ha="right", va="bottom", color="0.4")
    _annotate_worst_layers(axes, layers, np.clip(curves.get("local", curves["cumulative"]), bottom, top))
    axes.margins(y=0.3)
    axes.legend(loc="upper left", ncols=2, frameon=False)
    axes.locator_params(axis="x", integer=True)
    axes.set(title="SNR per layer", xlabel="layer", ylabel="dB")


def _annotate_worst_layers(axes: Axes, layers: LayerTable, snr_values: Array) -> None:
    """Name the failing layers, or else the noisiest quantized ones, on the curve whose y values are `snr_values`."""
    failing = [layer for layer in layers.ranked if not layer.ok]
    worst_layers = failing or [layer for layer in layers.ranked if layer.is_quantized]
    max_count = _MAX_ANNOTATED_LAYERS if layers.has_local_errors else 1
    for rank, layer in enumerate(worst_layers[:max_count]):
        index = layers.rows.index(layer)
        point = (index, snr_values[index])
        is_in_right_half = 2 * index > len(layers.rows)
        axes.scatter(*point, s=30, color=BLUE if layer.ok else RED, zorder=2)
        axes.annotate(
            layer.producer,
            point,
            xytext=(-14 if is_in_right_half else 14, -12 - 11 * rank),
            textcoords="offset points",
            ha="right" if is_in_right_half else "left",
            arrowprops={"arrowstyle": "-", "color": "0.5", "linewidth": 0.5},
        )
