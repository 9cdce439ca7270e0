"""Load ONNX's protobuf message classes, and convert between messages and this package's types.

`messages` is the generated module `onnx.onnx_ml_pb2`. It is loaded by path, because `import onnx` takes half a second.
"""

import importlib.util
import mmap
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ...errors import FormatError
from ...tensor.dtypes import BY_ONNX, Array, DType
from ...tensor.info import StaticShape, TensorInfo
from ...tensor.tensors import to_native_array


def _load_message_module() -> Any:
    package_spec = importlib.util.find_spec("onnx")
    assert package_spec and package_spec.origin
    module_path = Path(package_spec.origin).with_name("onnx_ml_pb2.py")
    module_spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", module_path)
    assert module_spec and module_spec.loader
    module = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


messages = _load_message_module()

# The field of a TensorProto that holds its values if `raw_data` does not. All other numeric types use `int32_data`.
_DATA_FIELD_BY_DTYPE = {
    DType.FLOAT32: "float_data",
    DType.FLOAT64: "double_data",
    DType.INT64: "int64_data",
    DType.UINT32: "uint64_data",
    DType.UINT64: "uint64_data",
}


def parse_message(message_class: Any, data: bytes | mmap.mmap) -> Any:
    """Return `data` parsed as an instance of `message_class`. Raise FormatError if it is malformed."""
    with memoryview(data) as view:
        try:
            return message_class.FromString(view)
        except DecodeError as error:
            raise FormatError(error) from None


def make_type_proto(info: TensorInfo) -> Any:
    """Return a TypeProto with the element type and shape of `info`."""
    shape = None
    if info.shape is not None:
        shape = {"dim": [{"dim_value": dim} if isinstance(dim, int) else {"dim_param": dim} for dim in info.shape]}
    return messages.TypeProto(tensor_type={"elem_type": info.dtype.onnx, "shape": shape})


def make_shape_proto(shape: StaticShape) -> Any:
    return messages.TensorShapeProto(dim=[{"dim_value": size} for size in shape])


def decode_element_type(code: int) -> DType | str:
    """Return the DType for a `TensorProto.DataType` code, or the name of the type if it is unsupported."""
    if code in BY_ONNX:
        return BY_ONNX[code]
    data_types = messages.TensorProto.DataType
    return data_types.Name(code).lower() if code in data_types.values() else f"number {code}"


def to_array(tensor: Any) -> Array:
    """Return the values of a TensorProto. Raise FormatError if its type is unsupported or its data is external."""
    dtype = decode_element_type(tensor.data_type)
    shape = tuple(tensor.dims)
    if isinstance(dtype, str):
        raise FormatError(f"the tensor has type {dtype}, which is not supported")
    if tensor.external_data:
        raise FormatError("the tensor's values are in an external data file")
    if dtype is DType.STRING:
        return to_native_array(np.array(list(tensor.string_data), object), "a string tensor").reshape(shape)
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype.dtype).reshape(shape).copy()
    values = getattr(tensor, _DATA_FIELD_BY_DTYPE.get(dtype, "int32_data"))[:]
    if dtype in (DType.FLOAT16, DType.BFLOAT16):  # stored as bit patterns
        return np.array(values, np.uint16).view(dtype.dtype).reshape(shape)
    return np.array(values, dtype.dtype).reshape(shape)
