"""Recognize tensors of class scores, for which the top-1 agreement (equal argmax on both sides) is meaningful."""

from ..tensor.info import TensorInfo
from ..tensor.layout import PERMUTATIONS


def find_class_axis(info: TensorInfo) -> int | None:
    """Return the axis that would index the classes if the tensor held class scores, or None if no axis could.

    It is the channel axis of an image, and otherwise the last axis. Axes of size 1 and the batch axis do not qualify.
    """
    shape = info.shape or ()
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if info.layout in PERMUTATIONS:
        return next((axis for axis in axes if info.layout[axis] == "C"), None)
    has_only_batch_axis = axes == [0] and len(shape) > 1
    if not axes or has_only_batch_axis:
        return None
    return axes[-1]


def is_likely_class_scores(info: TensorInfo) -> bool:
    """Return True if the tensor holds probabilities, or one vector of real values for each item of a batch."""
    shape = info.shape or ()
    is_real = info.dtype.kind == "f" or info.quantization is not None
    is_batch_of_vectors = sum(size != 1 for size in shape[1:]) == 1
    return is_real and (is_batch_of_vectors or info.is_probability) and find_class_axis(info) is not None
