"""ctypes bindings for onert's C API (`nnfw.h`)."""

import ctypes
import ctypes.util
import os
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError
from ..tensor.dtypes import Array

LIBRARY_VARIABLE = "ONERT_LIBRARY"
MAX_RANK = 6
_DEFAULT_LIBRARY = "libonert.so"
_INSTALL_HINT = (
    f"set {LIBRARY_VARIABLE} to the libonert.so of a build of ONE, or fetch a prebuilt one (Linux) with "
    "`pip install --no-deps --only-binary :all: --python-version 3.12 --target DIR onert` "
    f"and set {LIBRARY_VARIABLE}=DIR/onert/native/libonert.so"
)
_INFO_ID_VERSION = 0
_ENABLE_INTERNAL_OUTPUT_ALLOC = 1
# The numpy dtype of each NNFW_TYPE.
_DTYPES = (np.float32, np.int32, np.uint8, np.bool_, np.uint8, np.int64, np.int8, np.int16)


class _TensorInfo(ctypes.Structure):
    _fields_ = (("dtype", ctypes.c_int), ("rank", ctypes.c_int32), ("dims", ctypes.c_int32 * MAX_RANK))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dims[: self.rank])


class OnertError(Exception):
    """A function of the C API returned a status other than NNFW_STATUS_NO_ERROR."""


class OnertLibrary:
    """A loaded `libonert.so`. `version` is (major, minor, patch)."""

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise ModelError(f"cannot load onert's C library: {error}", _INSTALL_HINT) from error
        if not hasattr(self._library, "nnfw_query_info_u32"):
            raise ModelError(f"{path} is not onert's C library: it exports no nnfw_query_info_u32", _INSTALL_HINT)
        packed_version = ctypes.c_uint32()  # 0xMMmmmmPP
        self._library.nnfw_query_info_u32(None, _INFO_ID_VERSION, ctypes.byref(packed_version))
        self.version = (packed_version.value >> 24, packed_version.value >> 8 & 0xFFFF, packed_version.value & 0xFF)
        self.version_text = ".".join(map(str, self.version))
        # nnfw_internal.h declares nnfw_get_output without `extern "C"`, so the symbol has its C++ name.
        for symbol in ("nnfw_get_output", "_Z15nnfw_get_outputP12nnfw_sessionjP15nnfw_tensorinfoPPKv"):
            if hasattr(self._library, symbol):
                self._symbols = {"nnfw_get_output": symbol}
                return
        raise ModelError(f"onert {self.version_text} in {path} is too old: it has no nnfw_get_output", _INSTALL_HINT)

    def call(self, function_name: str, *arguments: Any) -> None:
        """Call a function of the C API. Raise OnertError if it returns an error status."""
        status = getattr(self._library, self._symbols.get(function_name, function_name))(*arguments)
        if status:
            raise OnertError(f"{function_name} returned status {status}")

    def get_last_error(self, session: ctypes.c_void_p) -> str:
        """Return the message of the last error in `session`, or "" for a build that prints it to stderr instead."""
        message = ctypes.create_string_buffer(4096)
        if hasattr(self._library, "nnfw_get_last_error_message"):
            self._library.nnfw_get_last_error_message(session, message, ctypes.c_size_t(len(message)))
        return message.value.decode(errors="replace")

    def has_backend(self, name: str) -> bool:
        """Return True if the build has the backend `name`, which is a library in or below the core's directory."""
        cores = [Path(path) for path in ctypes.util.dllist() if Path(path).name.startswith("libonert_core")]
        directories = [directory for core in cores for directory in (core.parent, core.parent / "backend")]
        return any((directory / f"libbackend_{name}.so").exists() for directory in directories)


def load_library() -> OnertLibrary:
    """Return the library that ONERT_LIBRARY names, or else the one on the system's library path."""
    path = os.environ.get(LIBRARY_VARIABLE)
    return _load_cached_library(str(Path(path).absolute()) if path else _DEFAULT_LIBRARY)


_load_cached_library = cache(OnertLibrary)


class OnertSession:
    """An `nnfw_session`, which is closed when this object is garbage-collected."""

    def __init__(self, library: OnertLibrary) -> None:
        self._library = library
        self._handle = ctypes.c_void_p()
        self._inputs: Sequence[Array] = ()  # onert keeps pointers into these arrays
        library.call("nnfw_create_session", ctypes.byref(self._handle))
        finalizer = weakref.finalize(self, library.call, "nnfw_close_session", self._handle)
        finalizer.atexit = False

    def _call(self, function_name: str, *arguments: Any) -> None:
        try:
            self._library.call(function_name, self._handle, *arguments)
        except OnertError as error:
            raise OnertError(self._library.get_last_error(self._handle) or str(error)) from None

    def load_model(self, path: Path, backends: Sequence[str]) -> None:
        """Load a package directory, or a model file whose suffix is `.tflite` or `.circle`."""
        self._call("nnfw_load_model_from_file", os.fsencode(path))
        self._call("nnfw_set_available_backends", ";".join(backends).encode())

    def get_input_shape(self, index: int) -> tuple[int, ...]:
        return self._get_input_info(index).shape

    def _get_input_info(self, index: int) -> _TensorInfo:
        info = _TensorInfo()
        self._call("nnfw_input_tensorinfo", index, ctypes.byref(info))
        return info

    def prepare(self, input_shapes: Sequence[tuple[int, ...]]) -> None:
        """Compile the loaded model for `input_shapes`. onert allocates the outputs itself."""
        for index, shape in enumerate(input_shapes):
            info = self._get_input_info(index)
            if info.shape != shape:
                info.rank = len(shape)
                info.dims[: len(shape)] = shape
                self._call("nnfw_set_input_tensorinfo", index, ctypes.byref(info))
        self._call("nnfw_set_prepare_config", _ENABLE_INTERNAL_OUTPUT_ALLOC, b"true")
        self._call("nnfw_prepare")

    def set_inputs(self, arrays: Sequence[Array]) -> None:
        """Bind C-contiguous `arrays` to the inputs, without copying them."""
        self._inputs = arrays
        for index, array in enumerate(arrays):
            address = ctypes.c_void_p(array.ctypes.data)
            self._call(
                "nnfw_set_input", index, self._get_input_info(index).dtype, address, ctypes.c_size_t(array.nbytes)
            )

    def run(self) -> None:
        self._call("nnfw_run")

    def get_output(self, index: int) -> Array:
        """Return a copy of output `index` of the last run."""
        info = _TensorInfo()
        address = ctypes.c_void_p()
        self._call("nnfw_get_output", index, ctypes.byref(info), ctypes.byref(address))
        if not 0 <= info.dtype < len(_DTYPES) or min(info.shape, default=0) < 0:
            raise OnertError(f"output {index} has the unsupported type {info.dtype} or shape {info.shape}")
        array = np.empty(info.shape, _DTYPES[info.dtype])
        if array.size and not address:
            raise OnertError(f"output {index} has no data")
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array
