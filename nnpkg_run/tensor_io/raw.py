"""Read and write raw tensor bytes, in native byte order and without a header.

Either each tensor has its own file, or one file has all tensors concatenated. The elements are in C order, unless
`--layout` selects one of the padded NPU layouts that `tensor.triv` describes.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UsageError, convert_exceptions
from ..system.host import check_size
from ..system.output_files import Transaction
from ..tensor.dtypes import Array, DType
from ..tensor.info import Role, StaticShape, TensorInfo
from ..tensor.tensors import Tensors
from ..tensor.triv import count_triv_elements, from_triv, to_triv
from . import npy
from .base import FLAT_DUMP, SampleWriter, TensorFile, TensorFileSpec, create_flat_tensors

_NPU_LAYOUTS = ("triv", "triv2")


def read_file(path: Path, spec: TensorFileSpec | None) -> TensorFile:
    """Read all tensors of `spec`, concatenated in `path`. At most one of them may have a dynamic shape."""
    if not spec or len(spec.infos) == 1:
        return read_files(path, [path], spec)
    spec = spec.apply_force_float()
    content = _read_bytes(path)
    element_counts = [_count_stored_elements(info, spec) for info in spec.infos]
    if element_counts.count(None) > 1:
        message = f"{path} has no shapes, and several {spec.role}s are dynamic"
        raise UsageError(message, "set their shapes with --shape or --dim")
    byte_counts = [(count or 0) * info.dtype.itemsize for count, info in zip(element_counts, spec.infos)]
    if None in element_counts:  # the dynamic tensor gets the remaining bytes
        byte_counts[element_counts.index(None)] = max(content.size - sum(byte_counts), 0)
    if sum(byte_counts) != content.size:
        raise UsageError(
            f"the {len(byte_counts)} {spec.role}s take {sum(byte_counts)} bytes together, but {path} has {content.size}"
        )
    buffers = np.split(content, np.cumsum(byte_counts)[:-1]) if byte_counts else []
    return TensorFile.from_sample(path, decode_tensors(buffers, spec, [f"its part of {path}"] * len(buffers)))


def read_files(source_path: Path, paths: Sequence[Path], spec: TensorFileSpec | None) -> TensorFile:
    """Read one tensor from each of `paths`, as uint8 if `spec` is None. `source_path` names them in messages."""
    buffers = [_read_bytes(path) for path in paths]
    tensors = decode_tensors(buffers, spec, [str(path) for path in paths]) if spec else Tensors.from_values(buffers)
    return replace(TensorFile.from_sample(source_path, tensors, paths), is_untyped=spec is None)


def decode_tensors(buffers: Sequence[Array], spec: TensorFileSpec, labels: Sequence[str]) -> Tensors:
    """Return the tensors of `spec`, each decoded from one of the uint8 `buffers`. `labels` names those in errors."""
    spec = spec.apply_force_float()
    spec.check_tensor_count(labels)
    arrays = []
    for index, (buffer, info, label) in enumerate(zip(buffers, spec.infos, labels)):
        shape = _infer_shape(spec, index, buffer.size, label)
        if info.dtype is DType.BOOL and buffer.max(initial=0) > 1:
            raise UsageError(f"{spec.get_label(index)} is BOOL, but {label} has bytes other than 0 and 1")
        # A tensor in a concatenated file can start at any offset, so it may need an aligned copy.
        values = np.require(buffer.view(info.dtype.dtype), requirements="A")
        if spec.layout in _NPU_LAYOUTS:
            values = from_triv(values, shape, spec.layout, is_input=spec.role == Role.INPUT)
        arrays.append(values.reshape(shape))
    return create_flat_tensors(spec, arrays)


def _read_bytes(path: Path) -> Array:
    check_size(path.stat().st_size, str(path))
    content = np.fromfile(path, np.uint8)
    if content[: len(npy.MAGIC)].tobytes() == npy.MAGIC:
        message = f"{path} is an .npy file, and its header would be read as raw data"
        raise UsageError(message, "pass it with --input or --load")
    return content


def _reject_strings(info: TensorInfo) -> None:
    if info.dtype is DType.STRING:
        raise UsageError(f"{info.name!r} holds strings, which have no raw form", "use HDF5 or .npz")


def _count_stored_elements(info: TensorInfo, spec: TensorFileSpec) -> int | None:
    """Return the number of elements, including padding, that `info` has in a file, or None if its shape is dynamic."""
    _reject_strings(info)
    if info.static_shape is None:
        return None
    if spec.layout in _NPU_LAYOUTS:
        return count_triv_elements(info.static_shape, spec.layout, is_input=spec.role == Role.INPUT)
    return math.prod(info.static_shape)


def _check_byte_count(spec: TensorFileSpec, index: int, nbytes: int, label: str) -> None:
    """Raise UsageError if `nbytes` is not the size of tensor `index` or, for a dynamic shape, of whole elements."""
    info = spec.infos[index]
    itemsize = info.dtype.itemsize
    element_count = _count_stored_elements(info, spec)
    if element_count is None:
        is_valid = nbytes % itemsize == 0
        expected_size = f"a multiple of {itemsize}"
    else:
        is_valid = nbytes == element_count * itemsize
        expected_size = str(element_count * itemsize)
    if is_valid:
        return
    hint = None
    if info.quantization and element_count and nbytes == element_count * DType.FLOAT32.itemsize:
        flag = "--quantize-input" if spec.role == Role.INPUT else "--dequantize-output"
        hint = f"if it holds float32, pass {flag}"
    raise UsageError(f"{spec.get_label(index)} is {info}, {expected_size} bytes, but {label} has {nbytes}", hint)


def _infer_shape(spec: TensorFileSpec, index: int, nbytes: int, label: str) -> StaticShape:
    """Return the shape of tensor `index` for a buffer of `nbytes` bytes, which `label` names in errors."""
    _check_byte_count(spec, index, nbytes, label)
    info = spec.infos[index]
    stored_count = nbytes // info.dtype.itemsize
    if spec.layout not in _NPU_LAYOUTS:
        return spec.infer_shape(index, stored_count, label)
    if info.static_shape is not None:
        return info.static_shape
    # The channels are padded, so the buffer's size can determine any dynamic dimension except that one.
    channel_count = info.shape[-1] if info.shape else None
    if not isinstance(channel_count, int):
        message = f"cannot infer the channel count of {spec.get_label(index)} from a {spec.layout} buffer"
        raise UsageError(message, "set its --shape")
    padded_channel_count = count_triv_elements((channel_count,), spec.layout, is_input=spec.role == Role.INPUT)
    pixel_count, remainder = divmod(stored_count, padded_channel_count or 1)
    if remainder:
        raise UsageError(
            f"{label} has {nbytes} bytes, which is not the size of a {spec.layout} buffer "
            f"for {spec.get_label(index)}, {info}"
        )
    return spec.infer_shape(index, pixel_count * channel_count, label)


@contextmanager
def open_writer(
    transaction: Transaction, path: Path, spec: TensorFileSpec, tensor_index: int | None = None
) -> Iterator[SampleWriter]:
    """Yield a function that writes tensor `tensor_index` of a sample or, by default, all its tensors concatenated.

    `transaction` moves the file to `path`.
    """
    for index in range(len(spec.infos)):
        spec.check_layout(index, str(path))
    staged_path = transaction.stage_file(path, FLAT_DUMP)

    def write_sample(tensors: Tensors) -> None:
        with convert_exceptions(UsageError, f"cannot write {path}"), staged_path.open("wb") as file:
            for index, (info, array) in enumerate(zip(tensors.declared, tensors.arrays)):
                if tensor_index is not None and index != tensor_index:
                    continue
                _reject_strings(info)
                if spec.layout in _NPU_LAYOUTS:
                    array = to_triv(array, spec.layout, is_input=spec.role == Role.INPUT)
                file.write(np.ascontiguousarray(array).ravel().view(np.uint8).data)

    yield write_sample
