"""Match the tensors of one list with those of another: a model's inputs with a file's, or two models' outputs.

The lists are called left and right. Each left tensor is matched with at most one right tensor, and vice versa.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from ..errors import UsageError
from .info import TensorInfo, find_tensor_index, format_names

type TensorListPair = tuple[Sequence[TensorInfo], Sequence[TensorInfo]]  # left and right
type CompatibilityCheck = Callable[[TensorInfo, TensorInfo], bool]  # takes a left and a right tensor


class MatchMethod(StrEnum):
    """How tensors were matched. ORDER and SHAPE apply to those that neither a name nor the user matched."""

    NAME = "name"
    ORDER = "order"
    SHAPE = "shape"


class Matching(NamedTuple):
    """The result of `match_tensors`."""

    matches: list[int | None]  # for each left tensor, the index of its right tensor, or None if it has none
    unmatched_right_indices: list[int]  # the indices of the unmatched right tensors
    method: MatchMethod

    @property
    def is_complete(self) -> bool:
        """Whether every tensor of both lists is matched."""
        return not self.unmatched_right_indices and None not in self.matches

    def describe_renamed(self, left: Sequence[TensorInfo], right: Sequence[TensorInfo]) -> str:
        """Return the matches whose names differ, as `'a' with 'x', 'b' with 'y'`. It is empty if there are none."""
        return ", ".join(
            f"{info.name!r} with {right[right_index].name!r}"
            for info, right_index in zip(left, self.matches)
            if right_index is not None and info.name != right[right_index].name
        )


def match_tensors(
    left: Sequence[TensorInfo],
    right: Sequence[TensorInfo],
    has_names: bool = True,
    is_compatible: CompatibilityCheck | None = None,
    explicit_matches: Mapping[int, int] = {},
) -> Matching:
    """Match the tensors by name if the lists have any name in common, and otherwise in order.

    Args:
        has_names: False if the names of either list are placeholders, which must be ignored.
        is_compatible: Pass it for two different models, which may share only some names. The remaining tensors are
            then matched in order or, if that fails this check, each with the only right tensor that passes it.
        explicit_matches: Right indices by left index, from `--pair`. They override names, and the remaining tensors
            are matched in order.
    """
    matches: list[int | None] = _match_by_name(left, right) if has_names else [None] * len(left)
    if explicit_matches:
        reserved_indices = set(explicit_matches.values())
        matches = [None if right_index in reserved_indices else right_index for right_index in matches]
        matches = [explicit_matches.get(left_index, right_index) for left_index, right_index in enumerate(matches)]

    method = MatchMethod.NAME
    unmatched_left = [left_index for left_index, right_index in enumerate(matches) if right_index is None]
    is_nothing_matched = len(unmatched_left) == len(left)
    if unmatched_left and (is_nothing_matched or is_compatible or explicit_matches):
        method = MatchMethod.ORDER
        right_indices = _list_unmatched_indices(right, matches)
        if is_compatible:
            unmatched_infos = [left[left_index] for left_index in unmatched_left]
            indices_by_shape = _match_by_shape(unmatched_infos, right, right_indices, is_compatible)
            if indices_by_shape is not None:
                method = MatchMethod.SHAPE
                right_indices = indices_by_shape
        for left_index, right_index in zip(unmatched_left, right_indices):
            matches[left_index] = right_index
    return Matching(matches, _list_unmatched_indices(right, matches), method)


def _match_by_name(left: Sequence[TensorInfo], right: Sequence[TensorInfo]) -> list[int | None]:
    """Return the right index for each left tensor. Tensor names take precedence over signature names."""
    unmatched_by_name = {info.name: right_index for right_index, info in enumerate(right)}
    matches = [unmatched_by_name.pop(info.name, None) for info in left]

    unmatched_by_any_name = {
        name: right_index
        for right_index in unmatched_by_name.values()
        for name in (right[right_index].signature_name, right[right_index].name)
        if name
    }
    matched_indices = set(matches)
    for left_index, info in enumerate(left):
        candidate = unmatched_by_any_name.get(info.signature_name or "", unmatched_by_any_name.get(info.name))
        if matches[left_index] is None and candidate not in matched_indices:
            matches[left_index] = candidate
            matched_indices.add(candidate)
    return matches


def _match_by_shape(
    left: Sequence[TensorInfo], right: Sequence[TensorInfo], candidates: list[int], is_compatible: CompatibilityCheck
) -> list[int] | None:
    """Return, for each left tensor, the only compatible index among `candidates`, which are indices into `right`.

    Return None if `candidates` are compatible in their present order, or if there is no unique assignment.
    """
    if all(is_compatible(info, right[right_index]) for info, right_index in zip(left, candidates)):
        return None
    matches = []
    for info in left:
        compatible_indices = [right_index for right_index in candidates if is_compatible(info, right[right_index])]
        if len(compatible_indices) != 1:
            return None
        matches.append(compatible_indices[0])
    return matches if len(set(matches)) == len(matches) else None


def _list_unmatched_indices(right: Sequence[TensorInfo], matches: Sequence[int | None]) -> list[int]:
    return sorted(set(range(len(right))).difference(matches))


def resolve_explicit_matches(
    name_pairs: Mapping[str | int, str | int], *tensor_lists: TensorListPair
) -> list[dict[int, int]]:
    """Return the `--pair` arguments `name_pairs` as one mapping of left to right indices for each of `tensor_lists`.

    `tensor_lists` is either (inputs, outputs) of two models, or just the tensors of two files. In each, left is A and
    right is B, as on the command line. Raise UsageError for a pair that is unknown, ambiguous or repeated.
    """
    all_matches: list[dict[int, int]] = [{} for _ in tensor_lists]
    for left_key, right_key in name_pairs.items():
        candidates = []
        for matches, (left, right) in zip(all_matches, tensor_lists):
            left_index = find_tensor_index(left, left_key)
            right_index = find_tensor_index(right, right_key)
            if left_index is not None and right_index is not None:
                candidates.append((matches, left_index, right_index))
        argument = f"--pair {left_key}={right_key}"
        if not candidates:
            raise UsageError(f"{argument} names neither two inputs nor two outputs", _format_valid_names(tensor_lists))
        if len(candidates) > 1 and str(left_key).isdecimal() and str(right_key).isdecimal():
            raise UsageError(f"{argument} could mean inputs or outputs", "use tensor names instead of indices")
        for matches, left_index, right_index in candidates:
            if left_index in matches or right_index in matches.values():
                raise UsageError(f"--pair matches {left_key!r} or {right_key!r} more than once")
            matches[left_index] = right_index
    return all_matches


def _format_valid_names(tensor_lists: Sequence[TensorListPair]) -> str:
    descriptions = []
    for side_index, side_label in enumerate("AB"):
        names = [format_names(pair[side_index]) for pair in tensor_lists]
        if len(names) == 1:
            descriptions.append(f"{side_label} has {names[0]}")
        else:
            descriptions.append(f"{side_label} has inputs {names[0]} and outputs {names[1]}")
    return "; ".join(descriptions)
