"""Read and write ONNX test data.

A `.pb` file is one serialized TensorProto. A data set is a directory, named `test_data_set_N`, with one sample in the
files `input_0.pb`, `input_1.pb`, `output_0.pb` and so on.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError, convert_exceptions
from ..model.onnx.schema import messages, parse_message, to_array
from ..system.host import check_size
from ..tensor.convert import to_model_layout
from ..tensor.info import Role, make_unique_names
from ..tensor.layout import MODEL_LAYOUT
from ..tensor.tensors import Tensors, create_tensor_info
from .base import TensorFile, TensorFileSpec


def read_file(path: Path, spec: TensorFileSpec | None) -> TensorFile:
    """Read a `.pb` file, or the files of a data set that have the role of `spec`.

    Without `spec`, read the data set's outputs or, if it has none, its inputs.
    """
    if not path.is_dir():
        return _read_files(path, [path])
    if spec:
        role = spec.role
    elif any(path.glob("output_*.pb")):
        role = Role.OUTPUT
    else:
        role = Role.INPUT
    file_count = sum(file.stem.removeprefix(f"{role}_").isdecimal() for file in path.glob(f"{role}_*.pb"))
    return _read_files(path, [path / f"{role}_{index}.pb" for index in range(file_count)])


def _read_files(source_path: Path, paths: Sequence[Path]) -> TensorFile:
    """Read one tensor from each of `paths`. `source_path` names them in messages."""
    arrays = []
    names = []
    for path in paths:
        with convert_exceptions(UsageError, f"cannot read {path} as an ONNX tensor", ValueError):
            check_size(path.stat().st_size, str(path))
            tensor = parse_message(messages.TensorProto, path.read_bytes())
            arrays.append(to_array(tensor))
        names.append(tensor.name)
    has_names = all(names)
    names = make_unique_names(names, "tensor") if has_names else [str(index) for index in range(len(paths))]
    infos = [
        replace(create_tensor_info(name, array), layout=MODEL_LAYOUT if array.ndim == 4 else None)
        for name, array in zip(names, arrays)
    ]
    return TensorFile.from_sample(source_path, Tensors(infos, arrays, has_names=has_names), paths)


def write_outputs(directory: Path, tensors: Tensors) -> None:
    """Write `tensors` as the `output_N.pb` files of a data set, into the empty `directory`."""
    from onnx import numpy_helper  # slow to import

    for index, (name, array) in enumerate(zip(tensors, to_model_layout(tensors).arrays)):
        tensor = numpy_helper.from_array(array, name)
        (directory / f"output_{index}.pb").write_bytes(tensor.SerializeToString())
