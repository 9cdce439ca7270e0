"""onert_run's `--shape_prepare` and `--shape_run`, the only way to resize a static input."""

from pathlib import Path

from ..errors import UsageError
from ..options.groups import ResizeOptions
from ..package.pipeline import Pipeline
from ..tensor.info import Role, StaticShape, are_shapes_compatible, format_shape, get_tensor_index
from ..tensor.layout import are_layout_compatible
from ..tensor.matching import match_tensors
from ..tensor_io.registry import open_tensors


def apply_resize_options(options: ResizeOptions, load_path: Path | None, pipeline: Pipeline) -> dict[int, StaticShape]:
    """Make dynamic each input of `pipeline` whose declared shape `options` contradicts.

    Return the explicit shapes in `options`, by input index; `--shape-run` overrides `--shape-prepare`. The value `h5`
    gives no explicit shape, and makes dynamic the inputs that the samples in `load_path` contradict.
    """
    inputs = pipeline.inputs
    shapes: dict[int, StaticShape] = {}
    resized_indices: set[int] = set()
    for flag, value in (("--shape-prepare", options.shape_prepare), ("--shape-run", options.shape_run)):
        if isinstance(value, str):  # "h5"
            if not load_path:
                raise UsageError(f"{flag} h5 takes the shapes from the file given to --load, and there is none")
            shapes = {}
            resized_indices = _find_inputs_with_incompatible_shapes(load_path, pipeline)
        elif value:
            shapes |= {get_tensor_index(inputs, index, Role.INPUT): shape for index, shape in value.items()}
    for index, shape in shapes.items():
        info = inputs[index]
        if are_shapes_compatible(shape, info.shape):
            continue
        if len(shape) != len(info.shape or ()) or 0 in shape:
            message = f"input {index} {info.name!r} is {info}, and cannot become {format_shape(shape)}"
            raise UsageError(message, "a resized input keeps its rank, and has no empty dimension")
        resized_indices.add(index)
    if resized_indices:
        pipeline.allow_resizing(sorted(resized_indices))
    return shapes


def _find_inputs_with_incompatible_shapes(path: Path, pipeline: Pipeline) -> set[int]:
    """Return the indices of the inputs whose declared shape does not fit some sample in the file at `path`."""
    indices = set()
    with open_tensors(path) as file:
        first_sample = file.read(0)
        stored_indices = match_tensors(pipeline.inputs, first_sample.declared, first_sample.has_names).matches
        for sample in file:
            stored_infos = sample.infos
            for index, (info, stored_index) in enumerate(zip(pipeline.inputs, stored_indices)):
                if stored_index is None or are_layout_compatible(info, stored_infos[stored_index]):
                    continue
                if len(stored_infos[stored_index].shape or ()) == len(info.shape or ()):  # loading reports another rank
                    indices.add(index)
    return indices
