"""Run an nnpackage, or a bare ONNX, tflite or circle model, and check its outputs."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import Error, InferenceError, InternalError, ModelError, UsageError

if TYPE_CHECKING:
    from .api import diff, find_models, inspect, pack, profile, reduce, run, test
    from .comparison.comparator import compare
    from .comparison.result import Comparison
    from .report.result import Result
    from .session.session import Session
    from .tensor.dtypes import DType
    from .tensor.info import Quantization, TensorInfo
    from .tensor.quantize import dequantize, quantize
    from .tensor.tensors import Tensors
    from .tensor.triv import from_triv, to_triv
    from .tensor_io.registry import dump, load, load_samples

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "DType",
    "Error",
    "InferenceError",
    "InternalError",
    "ModelError",
    "Quantization",
    "Result",
    "Session",
    "TensorInfo",
    "Tensors",
    "UsageError",
    "compare",
    "dequantize",
    "diff",
    "dump",
    "find_models",
    "from_triv",
    "inspect",
    "load",
    "load_samples",
    "pack",
    "profile",
    "quantize",
    "reduce",
    "run",
    "test",
    "to_triv",
]

# These names are imported on first use, so that `nnpkg_run --help` does not import numpy.
_LAZY_NAMES_BY_MODULE = {
    "api": ("diff", "find_models", "inspect", "pack", "profile", "reduce", "run", "test"),
    "report.result": ("Result",),
    "tensor_io.registry": ("dump", "load", "load_samples"),
    "session.session": ("Session",),
    "tensor.dtypes": ("DType",),
    "tensor.info": ("Quantization", "TensorInfo"),
    "tensor.quantize": ("dequantize", "quantize"),
    "tensor.tensors": ("Tensors",),
    "tensor.triv": ("from_triv", "to_triv"),
    "comparison.comparator": ("compare",),
    "comparison.result": ("Comparison",),
}

if not TYPE_CHECKING:  # with a module-level __getattr__, a type checker would accept any misspelled name

    def __getattr__(name: str) -> object:
        for module_name, names in _LAZY_NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(import_module(f".{module_name}", __name__), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
