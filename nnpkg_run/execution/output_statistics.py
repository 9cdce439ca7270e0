"""Statistics of a model's outputs over the samples of a run."""

import math
from dataclasses import dataclass

import numpy as np

from ..tensor.dtypes import Array, is_float, upcast_bfloat16
from ..tensor.info import TensorInfo
from ..tensor.tensors import Tensors


@dataclass(eq=False)
class OutputSummary:
    """One output over all samples. `info` is the first sample's, and `min` and `max` cover the finite values."""

    info: TensorInfo
    min: float | None = None
    max: float | None = None
    nan_count: int = 0
    inf_count: int = 0
    empty_sample_count: int = 0
    is_constant: bool = False  # it was the same for different inputs

    def add_array(self, array: Array) -> bool:
        """Update the statistics with one sample's `array`. Return True if all its values are finite."""
        if not array.size:
            self.empty_sample_count += 1
        if not array.size or array.dtype.kind == "O":
            return True
        values = upcast_bfloat16(array).ravel()
        # On small arrays, argmin and argmax are several times faster than min and max.
        low = values.item(values.argmin())
        high = values.item(values.argmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan_count += int(np.isnan(values).sum())
            self.inf_count += int(np.isinf(values).sum())
            finite_values = values[np.isfinite(values)]
            if finite_values.size:
                self.add_array(finite_values)
            return False
        if self.min is None or low < self.min:
            self.min = low
        if self.max is None or high > self.max:
            self.max = high
        return True


class OutputStatistics:
    def __init__(self) -> None:
        self.summaries: list[OutputSummary] = []
        self._first_inputs: list[Array] = []
        self._first_outputs: list[Array] | None = None
        self._constant_indices: list[int] = []  # of the outputs that still equal the first sample's
        self._have_inputs_varied = False

    def add_sample(self, inputs: Tensors, outputs: Tensors) -> list[str]:
        """Update the summaries, and return the names of the `outputs` that hold a NaN or an infinity."""
        if self._first_outputs is None:
            self._first_inputs = inputs.arrays
            self._first_outputs = outputs.arrays
            self._constant_indices = list(range(len(outputs)))
            self.summaries = [OutputSummary(info) for info in outputs.infos]
        elif self._constant_indices:
            if not self._have_inputs_varied:
                self._have_inputs_varied = not all(map(np.array_equal, self._first_inputs, inputs.arrays))
            self._constant_indices = [
                index
                for index in self._constant_indices
                if are_equal_up_to_repetition(self._first_outputs[index], outputs.arrays[index])
            ]
            for index, summary in enumerate(self.summaries):
                summary.is_constant = self._have_inputs_varied and index in self._constant_indices
        nonfinite_names = []
        for summary, array in zip(self.summaries, outputs.arrays):
            if not summary.add_array(array):
                nonfinite_names.append(summary.info.name)
        return nonfinite_names


def are_equal_up_to_repetition(first: Array, second: Array) -> bool:
    """Return True if two arrays are equal, or repeat one slice along the axes (such as a batch) where they differ."""
    if first.shape != second.shape and first.ndim == second.ndim and first.size and second.size:
        index = tuple(slice(None) if size == other else slice(1) for size, other in zip(first.shape, second.shape))
        return bool((first == first[index]).all() and (second == first[index]).all())
    return np.array_equal(first, second)


def find_nonfinite_tensors(tensors: Tensors) -> dict[str, str]:
    """Return "NaN" or "infinity" by tensor name, for each of `tensors` that holds one. NaN takes precedence."""
    kinds = {}
    for name, array in zip(tensors, tensors.arrays):
        if is_float(array.dtype):
            values = upcast_bfloat16(array)
            if not np.isfinite(values).all():
                kinds[name] = "NaN" if np.isnan(values).any() else "infinity"
    return kinds
