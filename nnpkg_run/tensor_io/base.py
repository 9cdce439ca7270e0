"""The types and helper functions that the readers and writers of all tensor file formats share.

A sample is the set of tensors for one inference, and a series is a sequence of samples. A flat file (raw bytes, text
or CSV) stores only values, so its reader needs a `TensorFileSpec` for their types and shapes. A dump is a tensor file
that nnpkg_run writes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..package.detection import is_model_or_weights
from ..system.output_files import FileKind
from ..tensor.convert import to_float32_info
from ..tensor.dtypes import Array
from ..tensor.info import Role, StaticShape, TensorInfo, format_names, format_shape, multiply_static_dims
from ..tensor.layout import create_ambiguous_layout_error, is_layout_significant
from ..tensor.matching import MatchMethod, match_tensors
from ..tensor.tensors import Tensors, create_tensor_info
from .file_format import FORMATS_BY_SUFFIX, FileFormat

# Small samples are read and written in chunks of several, which is faster. These limits bound a chunk's memory.
_MAX_CHUNK_ELEMENTS = 1 << 18
_MAX_CHUNK_SAMPLES = 256

# A function that writes one `Tensors`. The writer of a series accepts several per call, and may be called repeatedly.
type SampleWriter = Callable[..., None]


class PixelOptions(NamedTuple):
    """Image preprocessing: `value = (pixel - mean) / std`, with one number for all channels or one for each."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False  # reverse the color channels first

    @property
    def has_normalization(self) -> bool:
        return bool(self.mean or self.std)


@dataclass(frozen=True, eq=False)
class TensorFileSpec:
    """The tensors that a file is expected to contain, and the options for reading or writing them."""

    infos: Sequence[TensorInfo]
    role: Role
    layout: str | None = None  # the value of --layout
    requires_quantized_text: bool = True  # if False, text for a quantized tensor may hold real values, too
    force_float: bool = False  # raw files contain float32, regardless of the tensor's type
    pixel_options: PixelOptions = PixelOptions()

    def get_label(self, index: int) -> str:
        """Return the name of tensor `index` for messages, such as `input 'x'`."""
        return f"{self.role} {self.infos[index].name!r}"

    def check_tensor_count(self, source_labels: Sequence[str | Path]) -> None:
        """Raise UsageError unless `source_labels`, which name the available data, has one item for each tensor."""
        if len(source_labels) != len(self.infos):
            sources = ", ".join(map(str, source_labels)) or "none"
            raise UsageError(
                f"the {self.role}s are {format_names(self.infos)}, "
                f"but there is data for {len(source_labels)}: {sources}"
            )

    def check_layout(self, index: int, file_label: str) -> None:
        """Raise UsageError if tensor `index` is an image whose element order in a flat file needs `--layout`."""
        info = self.infos[index]
        if info.layout and not self.layout and is_layout_significant(info.shape, info.layout):
            raise create_ambiguous_layout_error(
                f"{file_label} records no layout, so its data for {self.get_label(index)}"
            )

    def apply_force_float(self) -> TensorFileSpec:
        """Return the spec with the element types that raw files contain."""
        if not self.force_float:
            return self
        return replace(self, infos=[to_float32_info(info) for info in self.infos])

    def infer_shape(self, index: int, value_count: int, file_label: str) -> StaticShape:
        """Return the shape of tensor `index` for a flat file of `value_count` values.

        The count can determine one dynamic dimension. Raise UsageError if it does not fit, or is ambiguous.
        """
        self.check_layout(index, file_label)
        info = self.infos[index]
        tensor_label = self.get_label(index)
        dims = info.shape if info.shape is not None else (None,)
        static_size = multiply_static_dims(dims)
        dynamic_dim_count = sum(not isinstance(dim, int) for dim in dims)
        if dynamic_dim_count and not value_count:
            raise UsageError(f"{file_label} is empty", f"if {tensor_label} is meant to be empty, set its --shape")
        if value_count != static_size:
            if dynamic_dim_count > 1:
                message = f"{file_label} has no shape, and {tensor_label} has {dynamic_dim_count} dynamic dimensions"
                raise UsageError(message, "set them with --shape or --dim, or use a file format that stores shapes")
            if not dynamic_dim_count or not static_size or value_count % static_size:
                expected = f"a multiple of {static_size}" if dynamic_dim_count else static_size
                raise UsageError(
                    f"{tensor_label} is {format_shape(info.shape)}, {expected} values, "
                    f"but {file_label} has {value_count}"
                )
        dynamic_size = value_count // (static_size or 1)
        return tuple(dim if isinstance(dim, int) else dynamic_size for dim in dims)


@dataclass(eq=False)
class TensorFile:
    """An open source of samples: a tensor file, a set of files with one tensor each, or a directory.

    A large array from `read` may be lazy: it reads from the file when indexed. `materialize_tensors` loads it.

    Attributes:
        label: The name of the source in messages.
        paths: The files that it reads.
        read: Returns the sample with the given index.
        origin: The model and engine settings that produced the data, if the file records them.
        is_series: Whether it is stored as a series of samples, even a series of one.
        allows_extra_tensors: Whether another tool saved the tensors by name, so that unrelated ones may be present.
        location_formatter: Returns the location of a tensor for messages, given its index and the sample index.
        read_chunk: Returns the samples in a range. It is equivalent to calling `read` for each, but faster.
        is_directory: Whether each of `paths` is one sample.
        is_untyped: Whether its tensors are uint8 arrays of raw bytes, because their dtype is unknown.
        holds_real_values: Whether the reader computed floats, which must be quantized or cast to the model's type.
        notes: Messages for the report about the samples read so far, as an ordered set.
    """

    label: str
    paths: Sequence[Path]
    sample_count: int
    read: Callable[[int], Tensors]
    origin: Mapping[str, Any] = field(default_factory=dict)
    is_series: bool = False
    allows_extra_tensors: bool = False
    location_formatter: Callable[[int, int], str] | None = None
    read_chunk: Callable[[range], list[Tensors]] | None = None
    is_directory: bool = False
    is_untyped: bool = False
    holds_real_values: bool = False
    notes: dict[str, None] = field(default_factory=dict)

    @classmethod
    def from_sample(cls, path: Path, tensors: Tensors, tensor_paths: Sequence[Path] = ()) -> TensorFile:
        """Wrap the single sample `tensors`. Pass `tensor_paths` if each tensor came from a separate file."""

        def format_location(index: int, sample_index: int) -> str:
            return str(tensor_paths[index] if tensor_paths else path)

        return cls(
            label=str(path),
            paths=tensor_paths or [path],
            sample_count=1,
            read=lambda sample_index: tensors,
            origin=tensors.origin,
            location_formatter=format_location,
        )

    def __iter__(self) -> Iterator[Tensors]:
        return self.iter_samples(self.sample_count)

    def iter_samples(self, count: int) -> Iterator[Tensors]:
        """Yield the first `count` samples."""
        if not self.read_chunk:
            yield from map(self.read, range(count))
            return
        start = 0
        while start < count:
            first_sample = self.read(start)  # its size determines the length of the chunk
            stop = min(start + get_chunk_length(first_sample), count)
            other_samples = self.read_chunk(range(start + 1, stop))
            yield first_sample
            yield from other_samples
            start = stop

    def get_tensor_index(self, info: TensorInfo) -> int:
        """Return the index of the tensor that `NAME=FILE` selects for `info`: the only one, or that with its name."""
        tensors = self.read(0)
        matching = match_tensors([info], tensors.declared, tensors.has_names)
        index = matching.matches[0]
        if index is None or (matching.unmatched_right_indices and matching.method is not MatchMethod.NAME):
            raise UsageError(
                f"{self.label} must hold one tensor, or one named {info.name!r}, but it has {len(tensors)}"
            )
        return index

    def describe_location(self, index: int, sample_index: int) -> str:
        """Return the location of tensor `index` for messages, such as `/value/0 in input.h5`."""
        return self.location_formatter(index, sample_index) if self.location_formatter else self.label


def list_sample_files(sources: Iterable[TensorFile], sample_index: int) -> list[str]:
    """Return the path of sample `sample_index` in each of `sources` that is a directory."""
    return [
        str(source.paths[sample_index])
        for source in sources
        if source.is_directory and sample_index < source.sample_count
    ]


def _is_flat_dump(path: Path) -> bool:
    """Return True if `path` is named like a raw or text dump, and neither it nor its link target belongs to a model.

    These formats have no magic number, so their content cannot identify them.
    """
    resolved_path = path.resolve()
    suffix = resolved_path.suffix.lower()
    has_dump_name = FORMATS_BY_SUFFIX.get(suffix) is FileFormat.RAW or suffix[1:].isdecimal()
    return has_dump_name and not is_model_or_weights(path) and not is_model_or_weights(resolved_path)


# The existing files that a raw or text dump may overwrite. The description follows "it exists and is not".
FLAT_DUMP = FileKind(
    "a raw or text dump: it is a model, or part of one, or links to another kind of file", _is_flat_dump
)


def materialize_tensors(tensors: Tensors) -> Tensors:
    """Return `tensors` with every lazy array loaded, so that they remain valid after their file is closed."""
    arrays = [np.asarray(array) for array in tensors.arrays]
    return Tensors(tensors.declared, arrays, tensors.origin, tensors.has_names)


def get_chunk_length(sample: Tensors) -> int:
    """Return how many samples of the size of `sample` to read or write in one call."""
    element_count = sum(array.size for array in sample.arrays)
    chunk_length = _MAX_CHUNK_ELEMENTS // (element_count + 1)  # + 1 because the sample may be empty
    return max(min(chunk_length, _MAX_CHUNK_SAMPLES), 1)


def create_flat_tensors(spec: TensorFileSpec, arrays: list[Array]) -> Tensors:
    """Wrap `arrays` from a flat file. They get the layouts of `spec`, but no names or quantization parameters."""
    infos = [
        replace(create_tensor_info(str(index), array), layout=expected_info.layout)
        for index, (expected_info, array) in enumerate(zip(spec.infos, arrays))
    ]
    return Tensors(infos, arrays, has_names=False)


def list_numbered_files(prefix: Path) -> list[Path]:
    """Return the paths PREFIX.0, PREFIX.1 and so on, up to the first that does not exist."""
    paths: list[Path] = []
    while (path := Path(f"{prefix}.{len(paths)}")).exists():
        paths.append(path)
    return paths
