"""Read and write text files with one tensor each, in the format of Arm NN's ExecuteNetwork tool: `NAME: 1.0 2.5 3.0`.

The values are in C order, without a shape. The `NAME:` prefix is optional when reading.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import UsageError, convert_exceptions
from ..system.host import check_size
from ..system.output_files import Transaction
from ..tensor.blocks import iter_blocks
from ..tensor.dtypes import Array, DType, upcast_bfloat16
from ..tensor.info import TensorInfo
from ..tensor.tensors import Tensors
from .base import FLAT_DUMP, SampleWriter, TensorFile, TensorFileSpec, create_flat_tensors
from .number_parser import parse_numbers

# The `NAME:` or `NAME, TYPE :` before the values. A colon is also a valid separator, so `1:2:3` must not match.
_NAME_PREFIX = re.compile(
    r"""
    \s*
    (?:
        [^\s\d+.,;:-] [^\n]*?           # a name that does not start like a number: `x`, `Call:0, Float32 `
      | [^\s,]+ (?: ,[ ]? \w+ [ ]? )?   # any name without spaces, and an optional type: `473`, `473, Float32 `
    )
    :
    (?= [ \t] [^:]* \Z | \s* \Z )       # it is the last colon, and a space or the end of the file follows
    """,
    re.VERBOSE,
)
# The first bytes of a file in this format, such as `sum: 1.0 2.0`.
_TEXT_DUMP_HEADER = re.compile(
    rb"""
    [^\x00-\x1f]+ :[ ]                  # a name without control characters
    (?: [-+\d"] | nan | inf | \s*$ )    # the start of a number or a quoted string, or no values
    [^\x00-\x08]* \Z                    # no bytes that occur only in binary data
    """,
    re.VERBOSE,
)
_DETECTION_BYTES = 4096  # enough for a long tensor name and the first values


def is_text_dump(path: Path) -> bool:
    """Return True if the file starts with `NAME: VALUE`, as the text dumps of nnpkg_run and Arm NN do."""
    with path.open("rb") as file:
        return bool(_TEXT_DUMP_HEADER.match(file.read(_DETECTION_BYTES)))


def read_text(path: Path, info: TensorInfo | None) -> str:
    """Return the content of `path`, with ASCII minus signs. Raise UsageError if `info` is a string tensor."""
    if info and info.dtype is DType.STRING:
        raise UsageError(f"{info.name!r} holds strings, and {path} can hold only numbers", "use .npy or a JSON literal")
    with convert_exceptions(UsageError, f"cannot read {path} as UTF-8 text"):
        check_size(path.stat().st_size, str(path))
        return path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-")


def _strip_name_prefix(text: str, info: TensorInfo | None) -> str:
    """Return `text` without its `NAME:` prefix. Line breaks are kept, so that line numbers do not change."""
    if info and text.startswith(f"{info.name}: "):
        return text.removeprefix(f"{info.name}:")
    prefix = _NAME_PREFIX.match(text) if ":" in text else None  # the search is slow for a long text without a colon
    if not prefix:
        return text
    return "\n" * prefix[0].count("\n") + text[prefix.end() :]


def read_files(source_path: Path, paths: Sequence[Path], spec: TensorFileSpec | None) -> TensorFile:
    """Read one tensor from each of `paths`, as a vector if `spec` is None. `source_path` names them in messages."""
    if spec:
        spec.check_tensor_count(paths)
    arrays = []
    for index, path in enumerate(paths):
        info = spec.infos[index] if spec else None
        text = _strip_name_prefix(read_text(path, info), info)
        values = parse_numbers(text, path, info, requires_quantized_text=bool(spec and spec.requires_quantized_text))
        if spec:
            values = values.reshape(spec.infer_shape(index, values.size, str(path)))
        arrays.append(values)
    tensors = create_flat_tensors(spec, arrays) if spec else Tensors.from_values(arrays)
    return TensorFile.from_sample(source_path, tensors, paths)


def read_file(path: Path, spec: TensorFileSpec | None) -> TensorFile:
    return read_files(path, [path], spec)


def _format_values(values: Array) -> Iterable[str]:
    """Return each element of the vector `values` as text. Strings are quoted, and bools are 0 or 1."""
    if values.dtype == object:
        return (json.dumps(string, ensure_ascii=False) for string in values)
    if values.dtype.kind == "f":
        # A numpy scalar prints the fewest digits that round-trip in its own type. `tolist` would widen it to float64.
        return map(str, values)
    if values.dtype == bool:
        values = values.astype(np.uint8)
    return map(str, values.tolist())


def format_text_line(name: str, array: Array) -> str:
    """Return `NAME: VALUE VALUE ...` for the elements of `array` in C order."""
    blocks = (np.ravel(upcast_bfloat16(array[block])) for block in iter_blocks(array.shape))
    formatted_blocks = (" ".join(_format_values(values)) for values in blocks)
    return f"{name}: {' '.join(formatted_blocks)}"


@contextmanager
def open_writer(
    transaction: Transaction, path: Path, spec: TensorFileSpec, tensor_index: int
) -> Iterator[SampleWriter]:
    """Yield a function that writes tensor `tensor_index` of a sample. `transaction` moves the file to `path`."""
    spec.check_layout(tensor_index, str(path))
    staged_path = transaction.stage_file(path, FLAT_DUMP)

    def write_sample(tensors: Tensors) -> None:
        with convert_exceptions(UsageError, f"cannot write {path}"):
            line = format_text_line(tensors.declared[tensor_index].name, tensors.arrays[tensor_index])
            staged_path.write_text(f"{line}\n", encoding="utf-8", errors="backslashreplace")

    yield write_sample
