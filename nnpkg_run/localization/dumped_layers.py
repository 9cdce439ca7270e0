"""Comparing the layers (intermediate tensors) of two runs without their graphs, as `--dump-layers` saves them."""

import math
from dataclasses import dataclass

import numpy as np

from ..comparison.comparator import compare_tensor
from ..comparison.result import TensorComparison
from ..comparison.tensor_pair import TensorData, TensorPair
from ..comparison.tolerance import ToleranceSpec
from ..tensor.dtypes import Array
from ..tensor.info import Shape
from ..tensor.layout import PERMUTATIONS, transpose_shape
from ..tensor.tensors import Tensors
from . import thresholds
from .results import LayerComparison, LayerTable, MatchMethod


@dataclass(frozen=True, eq=False)
class ComparedLayers:
    layers: LayerTable
    last_match: tuple[TensorPair, TensorComparison] | None  # the last matched layer
    are_outputs_matched: bool  # whether the last layer of each run, which is a model output, has a match


@dataclass(frozen=True)
class _Candidate:
    """A layer of the reference run, and the layout to transpose it to, if any."""

    index: int
    layout: str | None

    def get_tensor(self, reference: list[TensorData]) -> TensorData:
        tensor = reference[self.index]
        return tensor.transpose_to(self.layout) if self.layout else tensor


def compare_layers(actual: Tensors, expected: Tensors, tolerance: ToleranceSpec) -> ComparedLayers:
    """Match the layers of the target run, `actual`, with those of the reference run, and compare each match."""
    target = list(map(TensorData, actual.infos, actual.arrays))
    reference = list(map(TensorData, expected.infos, expected.arrays))
    method, pairs_by_index = _match_layers(target, reference)
    rows = []
    last = None
    for index in sorted(pairs_by_index):
        pair = pairs_by_index[index]
        pair_tolerance = tolerance.get_tensor_tolerance(pair.actual.info, pair.expected.info, pair.compares_real_values)
        comparison = compare_tensor(pair, pair_tolerance)
        rows.append(
            LayerComparison(
                name=comparison.name,
                reference_name=pair.expected.info.name,
                producer=pair.actual.info.producer or "",
                ok=comparison.ok,
                snr=math.nan if comparison.problem else comparison.min_snr,
            )
        )
        last = pair, comparison
    matched_names = {row.reference_name for row in rows}
    return ComparedLayers(
        layers=LayerTable(rows=rows, unmatched_count=len(target) - len(rows), match_method=method),
        last_match=last,
        are_outputs_matched=len(target) - 1 in pairs_by_index and reference[-1].info.name in matched_names,
    )


def _match_layers(target: list[TensorData], reference: list[TensorData]) -> tuple[MatchMethod, dict[int, TensorPair]]:
    """Return the method that suits these runs, and the matches by their index in `target`.

    Names are tried first, then the order, if both runs have the same sequence of operators. Converters fuse and
    rename, so between formats only the values show which layers correspond.
    """
    reference_by_name = {tensor.info.name: tensor for tensor in reference}
    pairs = {
        index: _align_layout(tensor, reference_by_name[tensor.info.name])
        for index, tensor in enumerate(target)
        if tensor.info.name in reference_by_name
    }
    if len(pairs) < len(target) and _list_op_types_and_shapes(target) == _list_op_types_and_shapes(reference):
        names_agree_with_order = all(reference[index].info.name == target[index].info.name for index in pairs)
        if names_agree_with_order:
            return MatchMethod.ORDER, dict(enumerate(map(TensorPair, target, reference)))
    if len(pairs) < thresholds.MIN_NAME_MATCH_FRACTION * min(len(target), len(reference)):
        return MatchMethod.VALUES, _match_by_values(target, reference)
    return MatchMethod.NAME, pairs


def _align_layout(actual: TensorData, expected: TensorData) -> TensorPair:
    """Pair two layers of the same name, transposing `expected` if a converter has changed the layout."""
    if expected.array.ndim == 4 and actual.array.shape != expected.array.shape:
        for layout in PERMUTATIONS:
            if transpose_shape(expected.array.shape, layout) == actual.array.shape:
                return TensorPair(actual, expected.transpose_to(layout))
    return TensorPair(actual, expected)


def _list_op_types_and_shapes(tensors: list[TensorData]) -> list[tuple[str, Shape]]:
    return [((tensor.info.producer or "").partition(" ")[0], tensor.array.shape) for tensor in tensors]


def _match_by_values(target: list[TensorData], reference: list[TensorData]) -> dict[int, TensorPair]:
    """Match layers of the same shape, in either layout, that are each other's nearest neighbor."""
    indices_by_shape: dict[Shape, list[int]] = {}
    for index, tensor in enumerate(target):
        if tensor.info.dtype.kind != "O":
            indices_by_shape.setdefault(tensor.array.shape, []).append(index)

    window_size = thresholds.MAX_DUMP_CANDIDATE_COUNT
    min_distances = np.full(len(reference), np.inf)  # from each reference layer to any target layer
    nearest: dict[int, tuple[_Candidate, float]] = {}  # for each target layer
    for shape, candidates in _group_candidates_by_shape(reference).items():
        if shape not in indices_by_shape:
            continue
        indices = indices_by_shape[shape]
        probes = np.array([_sample_values(candidate.get_tensor(reference)) for candidate in candidates])
        for position, index in enumerate(indices):
            center = position * len(candidates) // len(indices)
            start = max(min(center - window_size // 2, len(candidates) - window_size), 0)
            window = candidates[start : start + window_size]
            distances = _compute_distances(_sample_values(target[index]), probes[start : start + window_size])
            np.minimum.at(min_distances, [candidate.index for candidate in window], distances)
            nearest[index] = window[int(distances.argmin())], distances.min()
    return {
        index: TensorPair(target[index], candidate.get_tensor(reference))
        for index, (candidate, distance) in nearest.items()
        if distance <= min_distances[candidate.index] and distance < thresholds.MAX_DUMP_DISTANCE
    }


def _group_candidates_by_shape(reference: list[TensorData]) -> dict[Shape, list[_Candidate]]:
    """Return the numeric layers under their shapes. A layer of rank 4 is also listed for each transposed layout."""
    candidates: dict[Shape, list[_Candidate]] = {}
    for index, tensor in enumerate(reference):
        if tensor.info.dtype.kind == "O":
            continue
        candidates.setdefault(tensor.array.shape, []).append(_Candidate(index, None))
        if tensor.array.ndim == 4:
            for layout in PERMUTATIONS:
                candidates.setdefault(transpose_shape(tensor.array.shape, layout), []).append(_Candidate(index, layout))
    return candidates


def _sample_values(tensor: TensorData) -> Array:
    """Return dequantized values of `tensor`, from positions that depend only on its size."""
    values = np.ravel(tensor.make_block_reader(as_real=True)((...,)))
    if values.size > thresholds.DUMP_PROBE_SIZE:
        values = values[np.random.default_rng(0).integers(values.size, size=thresholds.DUMP_PROBE_SIZE)]
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _compute_distances(vector: Array, rows: Array) -> Array:
    """Return |row - vector| / (|row| + |vector|) for each of `rows`."""
    norm_sums = np.maximum(np.linalg.norm(rows, axis=1) + np.linalg.norm(vector), 1e-30)  # both may be all zeros
    return np.asarray(np.linalg.norm(rows - vector, axis=1) / norm_sums)
