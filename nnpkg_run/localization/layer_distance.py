"""The distance between the values of two layers (intermediate tensors) of different models, whatever their layouts.

The two models are called tested and oracle, as in `local_errors`. A probe is a fixed sample of a layer's dequantized
values; distances are computed between probes.
"""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ..model.graph import TensorId
from ..session.activations import Activations
from ..tensor.dtypes import Array
from ..tensor.info import StaticShape
from ..tensor.quantize import dequantize
from . import thresholds
from .quantized_range import get_quantized_range

# The source and destination for np.moveaxis that turn the tested layout into the oracle's. None is a plain reshape.
type AxisMove = tuple[int, int] | None

_AXIS_MOVES = ((-1, 1), (1, -1), (-1, -2), (-1, 0), (0, -1))
_MAX_PROBE_MAGNITUDE = 1e100  # infinities are clipped to this, whose square is finite


@dataclass(frozen=True)
class LayerMatch:
    """The oracle's layer that corresponds to a tested layer, and how their layouts differ."""

    oracle_layer: TensorId
    axis_move: AxisMove = None

    def to_oracle_layout(self, array: Array, oracle_shape: StaticShape) -> Array:
        if self.axis_move:
            array = np.moveaxis(array, *self.axis_move)
        return array.reshape(oracle_shape)

    def to_tested_layout(self, array: Array, tested_shape: StaticShape) -> Array:
        if not self.axis_move:
            return array.reshape(tested_shape)
        source, destination = self.axis_move
        return np.moveaxis(array.reshape(_move_axis(tested_shape, self.axis_move)), destination, source)


@dataclass(frozen=True)
class Candidate:
    """A possible match, with its distance from 0 (equal values) to 1."""

    match: LayerMatch
    distance: float


class LayerDistances:
    """Measures distances from the layers of `tested` to those of `oracle`, and caches their probes."""

    def __init__(self, tested: Activations, oracle: Activations) -> None:
        self._tested = tested
        self._oracle = oracle
        self._get_tested_probe = cache(partial(_create_probe, tested))
        self._get_oracle_probe = cache(partial(_create_probe, oracle))
        self._get_tested_range = cache(partial(get_quantized_range, tested))

    def are_comparable(self, layer: TensorId, oracle_layer: TensorId) -> bool:
        """Return True if both layers were recorded, have the same size, and are both real or both integer."""
        if layer not in self._tested or oracle_layer not in self._oracle:
            return False
        if "O" in (self._tested.infos[layer].dtype.kind, self._oracle.infos[oracle_layer].dtype.kind):
            return False
        has_same_size = bool(self._list_axis_moves(layer, oracle_layer))
        return has_same_size and self._tested.is_real(layer) == self._oracle.is_real(oracle_layer)

    def measure_candidate(self, layer: TensorId, oracle_layer: TensorId, previous_move: AxisMove = None) -> Candidate:
        """Return the match of two comparable layers in the layout that brings them closest.

        If they are dissimilar in every layout, as after a fault, the values cannot decide. Then `previous_move`, the
        layout of the preceding match, is kept if the shapes allow it.
        """
        moves = self._list_axis_moves(layer, oracle_layer)
        distances = [self._measure_distance(layer, oracle_layer, move) for move in moves]
        best_index = int(np.argmin(distances))
        if distances[best_index] > thresholds.SIMILAR_DISTANCE:
            best_index = moves.index(previous_move) if previous_move and previous_move in moves else 0
        return Candidate(LayerMatch(oracle_layer, moves[best_index]), distances[best_index])

    def _list_axis_moves(self, layer: TensorId, oracle_layer: TensorId) -> tuple[AxisMove, ...]:
        return _list_compatible_moves(tuple(self._tested.shapes[layer]), tuple(self._oracle.shapes[oracle_layer]))

    def _measure_distance(self, layer: TensorId, oracle_layer: TensorId, move: AxisMove) -> float:
        probe = self._get_tested_probe(layer, move)
        oracle_probe = self._get_oracle_probe(oracle_layer, None)
        distance = _compute_distance(probe, oracle_probe)
        value_range = self._get_tested_range(layer)
        if not value_range:
            return distance
        clipped_distance = _compute_distance(probe, np.clip(oracle_probe, value_range.low, value_range.high))
        weight = thresholds.UNCLIPPED_DISTANCE_WEIGHT
        return (1 - weight) * clipped_distance + weight * distance


def _move_axis(shape: StaticShape, move: tuple[int, int]) -> StaticShape:
    return np.moveaxis(np.broadcast_to(0, shape), *move).shape


def _squeeze_shape(shape: StaticShape) -> StaticShape:
    return tuple(size for size in shape if size != 1)


@cache
def _list_compatible_moves(
    tested_shapes: tuple[StaticShape, ...], oracle_shapes: tuple[StaticShape, ...]
) -> tuple[AxisMove, ...]:
    """Return the moves that turn `tested_shapes` into `oracle_shapes` (one per sample), the most likely first."""
    if list(map(math.prod, tested_shapes)) != list(map(math.prod, oracle_shapes)):
        return ()
    expected_shapes = list(map(_squeeze_shape, oracle_shapes))
    moves: list[AxisMove] = []
    if min(map(len, tested_shapes)) >= 2:
        for move in _AXIS_MOVES:
            if [_squeeze_shape(_move_axis(shape, move)) for shape in tested_shapes] == expected_shapes:
                moves.append(move)
    if list(map(_squeeze_shape, tested_shapes)) == expected_shapes:
        return (None, *moves)
    return (*moves, None)


@cache
def _choose_probe_indices(element_count: int) -> Array:
    if element_count <= thresholds.PROBE_SIZE:
        return np.arange(element_count)
    return np.sort(np.random.default_rng(0).integers(element_count, size=thresholds.PROBE_SIZE))


def _create_probe(activations: Activations, layer: TensorId, move: AxisMove) -> Array:
    """Return finite, dequantized values of `layer` from every sample, at positions that depend only on its size."""
    quantization = activations.infos[layer].quantization
    # Per-channel values must be dequantized while their channel is known. Otherwise only the probe need be.
    is_per_channel = quantization is not None and quantization.axis is not None
    sample_probes = []
    for sample in range(len(activations.shapes[layer])):
        array = (
            activations.get_dequantized_values(layer, sample)
            if is_per_channel
            else activations.get_array(layer, sample)
        )
        if move:
            array = np.moveaxis(array, *move)
        sample_probes.append(array.flat[_choose_probe_indices(array.size)])
    probe = np.concatenate(sample_probes)
    if quantization and not is_per_channel:
        probe = dequantize(probe, quantization)
    return np.nan_to_num(np.clip(probe.astype(np.float64), -_MAX_PROBE_MAGNITUDE, _MAX_PROBE_MAGNITUDE))


def _compute_distance(first: Array, second: Array) -> float:
    """Return |first - second| relative to how much the two vary, at most 1.

    The denominator is centered, so that a large common offset does not make unrelated values look similar. Positions
    at which both hold a huge attention mask value are ignored.
    """
    is_unmasked = np.minimum(np.abs(first), np.abs(second)) < thresholds.MIN_PROBE_MASK_MAGNITUDE
    first = first[is_unmasked]
    second = second[is_unmasked]
    difference = float(np.linalg.norm(first - second))
    if not difference:
        return 0
    variation = float(np.linalg.norm(first - first.mean()) + np.linalg.norm(second - second.mean()))
    return difference / max(variation, difference)
