"""Feeding a reference model (A) and a target model (B) the same real values.

The two may differ in the order, layout, dtype and quantization of their inputs. The shared inputs are in the
reference's order and layout, and each model's runner converts them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, permutations

import numpy as np

from ..engines.registry import can_run
from ..errors import UsageError
from ..generation.constraints.value_constraint import UNCONSTRAINED, ValueConstraint
from ..generation.generator import InputGenerator
from ..model.layout_inference import find_images
from ..options.groups import Engines, TensorMatches
from ..package.pipeline import Pipeline
from ..session.session import Session
from ..tensor.convert import Converter, is_convertible
from ..tensor.info import Shape, StaticShape, TensorInfo, are_shapes_compatible, format_names
from ..tensor.layout import (
    NHWC,
    PERMUTATIONS,
    Permutation,
    are_layout_compatible,
    describe_channel_order,
    find_channel_permutation,
    find_transposition,
    invert_permutation,
    permute_info,
)
from ..tensor.matching import match_tensors, resolve_explicit_matches
from ..tensor.tensors import Tensors

_MAX_FULLY_PERMUTED_INPUTS = 4  # with more inputs, only swaps of two are tried
_MAX_INPUT_ORDERS = 24


def assign_engines(requested: Engines, pipelines: Sequence[Pipeline]) -> list[str | None]:
    """Return the engine for each of `pipelines`, or None for its default.

    A single requested engine applies to the models that it can run. If it can run none, the session reports that.
    """
    if len(requested) != 1:
        return [*requested] or [None] * len(pipelines)
    are_supported = [can_run(requested[0], pipeline.graphs) for pipeline in pipelines]
    return [requested[0] if is_supported or not any(are_supported) else None for is_supported in are_supported]


@dataclass(frozen=True, eq=False)
class ModelRunner:
    """Runs one model of a pair on the shared `inputs`."""

    session: Session
    inputs: tuple[TensorInfo, ...]
    converter: Converter
    input_order: Sequence[int]  # for each of the model's own inputs, the index of the shared one
    permutations: Mapping[int, Permutation]  # by shared index, for inputs that are not known images

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.session.outputs

    def convert_inputs(self, shared_inputs: Tensors) -> Tensors:
        """Return `shared_inputs` in the model's own order, layout and dtypes."""
        arrays = []
        for shared_index, target_info in zip(self.input_order, self.session.inputs):
            array = shared_inputs.arrays[shared_index]
            info = shared_inputs.declared[shared_index]
            if permutation := self.permutations.get(shared_index):
                array = array.transpose(permutation)
                info = permute_info(info, permutation)
            description = f"input {target_info.name!r} of {self.session.pipeline.name}"
            arrays.append(self.converter(array, info, target_info, description, "its data"))
        return Tensors(self.session.inputs, arrays)

    def run(self, inputs: Tensors) -> Tensors:
        return self.session.run(self.convert_inputs(inputs))

    def reset(self) -> None:
        self.session.reset()

    def explain_inference_error(self, inputs: Tensors) -> str | None:
        return self.session.explain_inference_error(self.convert_inputs(inputs))


class ModelPair:
    """Matches the inputs of two models. `inputs` describes the shared ones, with the narrower dtype and shape of each.

    `explicit_pairs` is the value of `--pair`. `assumed_layout` is NHWC if the user gave `--layout channels-last`.
    """

    def __init__(
        self,
        reference: Pipeline,
        target: Pipeline,
        explicit_pairs: TensorMatches,
        rounding: str | None,
        assumed_layout: str | None,
    ) -> None:
        self._reference = reference
        self._target = target
        self._target_generator = InputGenerator(target)
        self._is_channels_last_requested = assumed_layout == NHWC
        self._may_transpose = reference.format != target.format or self._is_channels_last_requested
        self.converter = Converter(preserves_real_values=True, rounding=rounding, assumed_layout=assumed_layout)
        input_pairs, output_pairs = resolve_explicit_matches(
            explicit_pairs, (reference.inputs, target.inputs), (reference.outputs, target.outputs)
        )
        # By the target's output index, the reference's.
        self.explicit_output_matches = {target_index: index for index, target_index in output_pairs.items()}
        self._target_indices = self._match_inputs(input_pairs)  # for each shared input
        self._target_inputs = [target.inputs[index] for index in self._target_indices]
        self._target_input_order = [self._target_indices.index(index) for index in range(len(target.inputs))]
        self._non_image_permutations: dict[int, Permutation] = {}
        self._output_permutations: dict[int, Permutation] = {}
        self._input_permutations = [self._find_input_permutation(index) for index in range(len(reference.inputs))]
        self.inputs = tuple(map(self._merge_infos, reference.inputs, self._target_inputs, self._input_permutations))

    def _match_inputs(self, explicit_matches: Mapping[int, int]) -> list[int]:
        """Return the index of the target's input for each of the reference's."""
        reference = self._reference
        target = self._target
        matching = match_tensors(
            reference.inputs, target.inputs, is_compatible=self._are_compatible, explicit_matches=explicit_matches
        )
        if not matching.is_complete:
            descriptions = [f"{model.name} takes {format_names(model.inputs)}" for model in (reference, target)]
            raise UsageError(", but ".join(descriptions))
        self.are_inputs_matched_by_name = matching.method == "name"
        if renamed := matching.describe_renamed(reference.inputs, target.inputs):
            method = "as given" if explicit_matches else f"by {matching.method}"
            self.converter.add_note(f"inputs matched {method}: {renamed}")
        return [index for index in matching.matches if index is not None]

    def _are_compatible(self, first: TensorInfo, second: TensorInfo) -> bool:
        if are_layout_compatible(first, second):
            return True
        return self._may_transpose and bool(find_channel_permutation(first.shape, second.shape))

    def _find_input_permutation(self, index: int) -> Permutation | None:
        """Return the transposition from the reference's input `index` to the target's, or None."""
        reference_info = self._reference.inputs[index]
        target_info = self._target_inputs[index]
        if reference_info.layout != target_info.layout:
            description = f"input {reference_info.name!r}"
            layout = find_transposition(reference_info, target_info, self.converter.assumed_layout, description)
            return PERMUTATIONS[layout] if layout else None
        permutation = self._find_non_image_permutation(reference_info, target_info, self._is_channels_last_requested)
        if permutation:
            self._non_image_permutations[index] = permutation
            channel_order = describe_channel_order(permutation)
            self.converter.add_note(f"input {target_info.name!r} of B is {channel_order}, so its data is transposed")
        return permutation

    def _find_non_image_permutation(
        self, reference_info: TensorInfo, target_info: TensorInfo, assume_channels_last: bool
    ) -> Permutation | None:
        """Return how a converter has moved the channel axis of a tensor that is not a known image, or None.

        The shapes decide. If they fit either way, as a cube does, the axis is moved only with `assume_channels_last`,
        and only for the data of a 1-D or 3-D convolution in the ONNX model.
        """
        if not self._may_transpose or reference_info.layout or target_info.layout:
            return None
        if permutation := find_channel_permutation(reference_info.shape, target_info.shape):
            return permutation
        rank = len(reference_info.shape or ())
        if not assume_channels_last or rank not in (3, 5):
            return None
        to_channels_last = (0, *range(2, rank), 1)
        if target_info.name in find_images(self._target.graphs[0], rank):
            permutation = invert_permutation(to_channels_last)
        elif reference_info.name in find_images(self._reference.graphs[0], rank):
            permutation = to_channels_last
        else:
            return None
        is_valid = are_shapes_compatible(permute_info(reference_info, permutation).shape, target_info.shape)
        return permutation if is_valid else None

    def _merge_infos(
        self, reference_info: TensorInfo, target_info: TensorInfo, permutation: Permutation | None
    ) -> TensorInfo:
        """Return the description of a shared input that both models can represent."""
        aligned_info = permute_info(target_info, invert_permutation(permutation)) if permutation else target_info
        is_shape_compatible = are_shapes_compatible(reference_info.shape, aligned_info.shape)
        if not is_shape_compatible or not is_convertible(reference_info, target_info):
            message = (
                f"input {reference_info.name!r} of {self._reference.name} is {reference_info}, "
                f"but {target_info.name!r} of {self._target.name} is {target_info}"
            )
            looks_transposed = not permutation and find_channel_permutation(reference_info.shape, target_info.shape)
            raise UsageError(
                message, "if one is channels-last, add --layout channels-last" if looks_transposed else None
            )
        narrower = min(reference_info, aligned_info, key=lambda info: (not info.quantization, info.dtype.itemsize))
        return replace(
            reference_info,
            shape=_merge_shapes(reference_info.shape, aligned_info.shape),
            dtype=narrower.dtype,
            quantization=narrower.quantization,
            is_optional=reference_info.is_optional and target_info.is_optional,
        )

    def get_target_constraints(self, shapes: list[StaticShape], entropy: list[int]) -> list[ValueConstraint]:
        """Return what the target adds to the constraint on each shared input, given their `shapes`.

        `entropy` seeds any random choice. The result has the range that both dtypes can represent, the target's
        boundary values, and its masks, which the reference may have folded into arithmetic. The target's other
        constraints are ignored: it must accept whatever the reference accepts.
        """
        target_shapes = [
            tuple(shape[axis] for axis in permutation) if permutation else shape
            for shape, permutation in zip(shapes, self._input_permutations)
        ]
        ordered_shapes = [target_shapes[index] for index in self._target_input_order]
        target_constraints = self._target_generator.compute_constraints(ordered_shapes, entropy)
        constraints = []
        for reference_info, target_index in zip(self._reference.inputs, self._target_indices):
            constraint = target_constraints[target_index]
            if constraint.mask_value is None:
                constraint = ValueConstraint(
                    boundary_values=constraint.boundary_values, quantized_range=constraint.quantized_range
                )
            constraints.append(constraint & _intersect_ranges(reference_info, self._target.inputs[target_index]))
        return constraints

    def create_runners(self, reference: Session, target: Session) -> tuple[ModelRunner, ModelRunner]:
        return (
            ModelRunner(reference, self.inputs, self.converter, range(len(self.inputs)), {}),
            ModelRunner(target, self.inputs, self.converter, self._target_input_order, self._non_image_permutations),
        )

    def align_outputs(self, target_outputs: Tensors, reference_outputs: Tensors, is_trial: bool = False) -> Tensors:
        """Return `target_outputs`, transposed back wherever a converter has moved their channel axis.

        `is_trial` acts as if `--layout channels-last` were given, and records nothing for later samples.
        """
        if not self._may_transpose:
            return target_outputs
        infos = list(target_outputs.declared)
        arrays = list(target_outputs.arrays)
        matching = match_tensors(
            target_outputs.infos,
            reference_outputs.infos,
            is_compatible=self._are_compatible,
            explicit_matches=self.explicit_output_matches,
        )
        assume_channels_last = is_trial or self._is_channels_last_requested
        for index, reference_index in enumerate(matching.matches):
            if reference_index is None or arrays[index].ndim != reference_outputs.arrays[reference_index].ndim:
                continue
            actual_info = target_outputs.info(index)
            # An earlier sample decides first, then the declared shapes, then this sample's shapes.
            permutation = (
                self._output_permutations.get(index)
                or self._find_non_image_permutation(reference_outputs.declared[reference_index], infos[index], False)
                or self._find_non_image_permutation(
                    reference_outputs.info(reference_index), actual_info, assume_channels_last
                )
            )
            if not permutation:
                continue
            if not is_trial:
                self._output_permutations[index] = permutation
                channel_order = describe_channel_order(permutation)
                self.converter.add_note(f"output {actual_info.name!r} of B is {channel_order}, and was transposed")
            infos[index] = permute_info(actual_info, invert_permutation(permutation))
            arrays[index] = arrays[index].transpose(invert_permutation(permutation))
        return Tensors(infos, arrays, target_outputs.origin)

    def iter_reordered_runners(self, target: ModelRunner) -> Iterator[ModelRunner]:
        """Yield a copy of `target` for each other order of the shared inputs that their shapes and dtypes allow."""

        def is_valid_order(order: Sequence[int]) -> bool:
            pairs = [(self.inputs[new], self.inputs[old]) for new, old in zip(order, target.input_order)]
            return all(are_shapes_compatible(new.shape, old.shape) and is_convertible(new, old) for new, old in pairs)

        for order in islice(filter(is_valid_order, _iter_other_orders(target.input_order)), _MAX_INPUT_ORDERS):
            yield replace(target, input_order=order)

    def create_transposed_runner(self, target: ModelRunner) -> ModelRunner | None:
        """Return a copy of `target` that is fed as under `--layout channels-last`.

        Return None if the user has given a layout, or if both models have the same format.
        """
        if not self._may_transpose or self.converter.assumed_layout:
            return None
        input_permutations = {}
        for index, (reference_info, target_info) in enumerate(zip(self._reference.inputs, self._target_inputs)):
            if permutation := self._find_non_image_permutation(reference_info, target_info, assume_channels_last=True):
                input_permutations[index] = permutation
        return replace(target, permutations=input_permutations)


def _iter_other_orders(order: Sequence[int]) -> Iterator[Sequence[int]]:
    if len(order) <= _MAX_FULLY_PERMUTED_INPUTS:
        yield from islice(permutations(order), 1, None)
        return
    for first, second in combinations(range(len(order)), 2):
        swapped = list(order)
        swapped[first], swapped[second] = swapped[second], swapped[first]
        yield swapped


def _merge_shapes(reference: Shape, target: Shape) -> Shape:
    """Return the more specific of each pair of dimensions: a size before a name, and the reference's name first."""
    if reference is None or target is None:
        return target if reference is None else reference
    return tuple(
        target_dim if isinstance(target_dim, int) or reference_dim is None else reference_dim
        for reference_dim, target_dim in zip(reference, target)
    )


def _intersect_ranges(first: TensorInfo, second: TensorInfo) -> ValueConstraint:
    """Return the constraint to the real values that both tensors can represent."""
    if first.dtype == second.dtype and first.quantization == second.quantization:
        return UNCONSTRAINED
    constraint = UNCONSTRAINED
    for info in (first, second):
        if info.quantization:
            scale = np.ravel(info.quantization.scale)
            zero_point = np.ravel(info.quantization.zero_point)
            constraint &= ValueConstraint("", *info.dtype.limits).invert_affine(1 / scale, zero_point)
        elif info.dtype.kind == "u":
            constraint &= ValueConstraint("", 0)
    return constraint
