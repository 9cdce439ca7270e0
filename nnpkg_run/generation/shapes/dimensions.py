"""Find the dynamic dimensions of a package's inputs, and what is known about each before any size is tried.

Each input gets a *shape template*: its shape with a `Dimension` object for every dynamic axis. Axes that have the same
symbolic name share one object, even across inputs, and so always get the same size. A dimension is *fixed* if the user
or an operator's weights determine its size, and *free* otherwise.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...model.graph import Graph, TensorId
from ...tensor.info import StaticShape, TensorInfo
from ...tensor.layout import NHWC, PERMUTATIONS
from .heuristics import compute_reshape_multiple, estimate_receptive_field, find_required_sizes, infer_input_rank
from .inference_context import MIN_NON_BATCH_SIZE

# Limits on the estimated receptive field, by the number of dynamic spatial axes. The estimate may be far too high, and
# the input grows with its power. The solver still raises a size that turns out too small.
_MAX_RECEPTIVE_FIELDS = {1: 4096, 2: 256}
_MAX_VOLUME_RECEPTIVE_FIELD = 64  # for three or more axes
# A `multiple` in this range is probably the total stride of an image network. See `Dimension.pick_size`.
_IMAGE_STRIDES = range(MIN_NON_BATCH_SIZE, 64 + 1)


@dataclass(eq=False)
class Dimension:
    """A dynamic dimension of one or more inputs."""

    name: str | None
    axis: int  # the axis at which it first appears
    stored_size: int | None  # from the concrete shape that a tflite model stores beside the dynamic one
    # For an unnamed dimension: the one at the same axis of another input, which probably has the same size.
    counterpart: Dimension | None = None
    fixed_size: int | None = None
    min_size: int = 1
    multiple: int = 1  # preferred sizes are multiples of this
    reason: str = ""  # explains `fixed_size`, or else `min_size` and `multiple`, in reports

    @property
    def is_batch(self) -> bool:
        return self.axis == 0

    def set_fixed_size(self, size: int, reason: str) -> None:
        self.fixed_size = size
        self.reason = reason

    def pick_size(self, index: int, min_size: int = MIN_NON_BATCH_SIZE) -> int:
        """Return the `index`-th multiple of `self.multiple` that is at least `min_size` and `self.min_size`.

        Unless `min_size` is 1, an image axis skips the first, so that its coarsest feature map is larger than 1x1.
        """
        first_factor = math.ceil(max(self.min_size, min_size) / self.multiple)
        if min_size > 1 and self.multiple in _IMAGE_STRIDES:
            first_factor += 1
        return (first_factor + index) * self.multiple


type ModelInput = tuple[TensorInfo, Graph, TensorId]  # a package input, the graph that consumes it, and its id there
type ShapeTemplate = list[int | Dimension]


def list_dimensions(template: ShapeTemplate) -> list[Dimension]:
    return [entry for entry in template if isinstance(entry, Dimension)]


class InputDimensions:
    """The shape templates of `inputs`, their free dimensions, and the relations between those.

    `user_shapes` (by input index) and `user_sizes` (by dimension name) are fixed by the user. `default_rank` is for an
    input whose rank is neither declared nor implied by a convolution.
    """

    def __init__(
        self,
        inputs: Sequence[ModelInput],
        user_shapes: Mapping[int, StaticShape],
        user_sizes: Mapping[str, int],
        default_rank: int,
    ) -> None:
        self._by_name: dict[str, Dimension] = {}
        self._first_unnamed: dict[tuple[int | None, int], Dimension] = {}  # by (rank, axis)
        self.templates = [
            self._build_template(model_input, user_shapes.get(index), default_rank)
            for index, model_input in enumerate(inputs)
        ]
        for name, size in user_sizes.items():
            self._by_name[name].set_fixed_size(size, "as given")
        dimensions = dict.fromkeys(dimension for template in self.templates for dimension in list_dimensions(template))
        self.free = [dimension for dimension in dimensions if dimension.fixed_size is None]
        # A derived dimension starts as the sum of its terms. The solver may still change it independently.
        self.derived = {dimension: terms for dimension in self.free if (terms := self._find_terms(dimension))}
        self.independent = [dimension for dimension in self.free if dimension not in self.derived]

    def _build_template(
        self, model_input: ModelInput, user_shape: StaticShape | None, default_rank: int
    ) -> ShapeTemplate:
        info, graph, tensor_id = model_input
        if info.static_shape is not None:
            return list(info.static_shape)
        if info.shape:
            declared_shape = info.shape
        elif user_shape is not None:
            declared_shape = (None,) * len(user_shape)
        else:
            declared_shape = (None,) * (infer_input_rank(graph, tensor_id) or default_rank)
        rank = len(declared_shape)
        stored_shape = graph.get_value(tensor_id).stored_shape or ()
        required_sizes = find_required_sizes(graph, tensor_id, rank) if user_shape is None else {}

        template: ShapeTemplate = []
        for axis, declared_size in enumerate(declared_shape):
            if isinstance(declared_size, int):
                template.append(declared_size)
                continue
            graph_axis = PERMUTATIONS[NHWC][axis] if info.layout == NHWC else axis  # the graph itself uses NCHW
            required = required_sizes.get(graph_axis)
            stored_size = stored_shape[axis] if len(stored_shape) == rank else None
            dimension = Dimension(name=declared_size, axis=axis, stored_size=stored_size)
            if declared_size:
                dimension = self._by_name.setdefault(declared_size, dimension)
            elif required is None:
                self._link_counterpart(dimension, rank, is_user_fixed=user_shape is not None)
            if user_shape is not None:
                dimension.set_fixed_size(user_shape[axis], "as given")
            elif required is not None and dimension.fixed_size is None:
                dimension.set_fixed_size(required.size, f"required by {required.node}")
            template.append(dimension)

        if user_shape is not None:  # its dimensions are registered above, so that other inputs follow their sizes
            return list(user_shape)
        free_dimensions = [dimension for dimension in list_dimensions(template) if dimension.fixed_size is None]
        _apply_receptive_field(graph, tensor_id, free_dimensions)
        _apply_reshape_multiple(graph, tensor_id, free_dimensions)
        return template

    def _link_counterpart(self, dimension: Dimension, rank: int, is_user_fixed: bool) -> None:
        """Link an unnamed `dimension` with the first one at the same axis, such as the lengths of ids and their mask.

        Batch dimensions match across ranks, and the others only within the same `rank`.
        """
        position = (None if dimension.is_batch else rank, dimension.axis)
        first = self._first_unnamed.setdefault(position, dimension)
        if first is dimension:
            return
        if is_user_fixed and first.fixed_size is None:
            first.counterpart = dimension
        else:
            dimension.counterpart = first

    def _find_terms(self, dimension: Dimension) -> list[int | Dimension]:
        """Return the terms of a name such as `past + 1`, or else the dimension's counterpart, or else []."""
        terms = [term.strip() for term in (dimension.name or "").split("+")]
        if len(terms) > 1 and all(term.isdecimal() or term in self._by_name for term in terms):
            return [int(term) if term.isdecimal() else self._by_name[term] for term in terms]
        return [dimension.counterpart] if dimension.counterpart else []


def _apply_receptive_field(graph: Graph, tensor_id: TensorId, free_dimensions: Sequence[Dimension]) -> None:
    """Make the input's non-batch dimensions cover the graph's receptive field, in multiples of its total stride."""
    spatial_dimensions = [dimension for dimension in free_dimensions if not dimension.is_batch]
    if not spatial_dimensions:
        return
    receptive_field = estimate_receptive_field(graph, tensor_id)
    max_size = _MAX_RECEPTIVE_FIELDS.get(len(spatial_dimensions), _MAX_VOLUME_RECEPTIVE_FIELD)
    min_size = min(receptive_field.size, max_size)
    stride = min(receptive_field.stride, max_size // 2)
    for dimension in spatial_dimensions:
        dimension.min_size = max(dimension.min_size, min_size)
        dimension.multiple = max(dimension.multiple, stride)
        if stride > 1:
            dimension.reason = f"a multiple of the total stride, {stride}"
        elif min_size > 1:
            dimension.reason = "large enough for the convolution and pooling kernels"


def _apply_reshape_multiple(graph: Graph, tensor_id: TensorId, free_dimensions: Sequence[Dimension]) -> None:
    """Make the input's last free dimension a multiple of the factor that its Reshapes require."""
    if not free_dimensions:
        return
    multiple = compute_reshape_multiple(graph, tensor_id)
    if multiple > 1:
        dimension = free_dimensions[-1]
        dimension.multiple = math.lcm(dimension.multiple, multiple)
        dimension.reason = f"a multiple of {multiple}, for a Reshape"
