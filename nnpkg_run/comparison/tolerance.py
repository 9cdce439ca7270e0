"""The tolerance settings that a user passes, and the tolerance that they imply for each tensor.

`atol`, `rtol` and `steps` (quantization steps) set the elementwise test, which each element must pass. `min_cosine`,
`min_snr` and `min_top1` are aggregate thresholds on a whole tensor. An aggregate threshold replaces the elementwise
test, unless an elementwise setting is passed too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..errors import UsageError
from ..options.fields import format_flag
from ..tensor.dtypes import DType
from ..tensor.info import Role, TensorInfo, find_tensor_index, get_tensor_index
from .class_scores import find_class_axis

# One number for all tensors, or numbers by tensor name or index, in which WILDCARD sets the remaining tensors.
Setting = float | Mapping[Any, float] | None
WILDCARD = "*"

# The default rtol grows with the rounding error of the float type.
FLOAT32_RTOL = 1e-3
_FLOAT16_RTOL = 1e-2
_BFLOAT16_RTOL = 3e-2
FLOAT32_ROUNDING_ERROR = 1e-6  # the residue of float32 arithmetic on values near 1 whose exact result is zero

_ELEMENTWISE_SETTINGS = frozenset({"atol", "rtol", "steps"})
_VALID_RANGES = {"min_cosine": (-1, 1), "min_snr": (-1e9, 1e9), "min_top1": (0, 1)}
_ELEMENTWISE_VALID_RANGE = (0, 1e300)


@dataclass(frozen=True, kw_only=True)
class TensorTolerance:
    """The tolerance of one tensor. Absolute values are in the unit of the comparison: real values, or integers."""

    rtol: float = 0
    atol: float | None = 0  # None selects the default, which depends on the expected values
    default_rtol: float = 0  # the default rtol of the tensor's float type; 0 for integers
    steps_atol: float = 0  # what the `steps` setting adds to atol
    quantization_step: float | None = None  # the size of one step; None if `steps` does not apply to the tensor
    min_cosine: float | None = None
    min_snr: float | None = None
    min_top1: float | None = None
    is_elementwise: bool = True  # False if aggregate thresholds replace the elementwise test
    is_probability: bool = False  # the tensor is the result of a softmax or a sigmoid
    applied_settings: frozenset[str] = frozenset()  # the names of the user's settings that apply to the tensor

    def compute_atol(self, max_expected_magnitude: float) -> float:
        """Return the atol, including `steps_atol`. The default is scaled down for a tensor whose values are below 1."""
        atol = self.default_rtol * min(1.0, max_expected_magnitude) if self.atol is None else self.atol
        return atol + self.steps_atol


@dataclass(frozen=True)
class ToleranceSpec:
    """The user's tolerance settings, for all tensors."""

    atol: Setting = None
    rtol: Setting = None
    steps: Setting = None
    min_cosine: Setting = None
    min_snr: Setting = None
    min_top1: Setting = None

    @property
    def settings(self) -> dict[str, Mapping[Any, float]]:
        """The settings that were passed, each as a mapping from a tensor name, an index or WILDCARD to a number."""
        settings: dict[str, Mapping[Any, float]] = {}
        for field in fields(self):
            setting = getattr(self, field.name)
            if setting is None:
                continue
            if not isinstance(setting, Mapping):
                settings[field.name] = {WILDCARD: setting}
            elif setting:
                settings[field.name] = {WILDCARD if key == "" else key: value for key, value in setting.items()}
        return settings

    def validate_names_and_values(self, *tensor_lists: Sequence[TensorInfo]) -> None:
        """Raise UsageError if a value is invalid, or if a setting names a tensor that is in none of `tensor_lists`."""
        self.validate_values()
        for values in self.settings.values():
            for key in values:
                if key != WILDCARD and all(find_tensor_index(infos, key) is None for infos in tensor_lists):
                    get_tensor_index(tensor_lists[0], key, Role.OUTPUT)  # raises the error that lists the valid names

    def validate_values(self) -> None:
        """Raise UsageError if a value is outside its setting's range, or if `steps` is not a whole number."""
        for setting, values in self.settings.items():
            minimum, maximum = _VALID_RANGES.get(setting, _ELEMENTWISE_VALID_RANGE)
            for value in values.values():
                if not minimum <= value <= maximum or (setting == "steps" and value % 1):
                    hint = f"pass a number from {minimum} to {maximum}" if maximum == 1 else None
                    raise UsageError(f"{format_flag(setting)} cannot be {value}", hint)

    def filter_to_tensors(self, infos: Sequence[TensorInfo]) -> ToleranceSpec:
        """Return a copy without the values for tensors that are not in `infos`."""
        filtered = {}
        for setting, values in self.settings.items():
            keys = [key for key in values if key == WILDCARD or find_tensor_index(infos, key) is not None]
            filtered[setting] = {key: values[key] for key in keys}
        return ToleranceSpec(**filtered)

    def resolve_indices(self, infos: Sequence[TensorInfo]) -> ToleranceSpec:
        """Return a copy in which indices into `infos` are replaced by names, as `get_tensor_tolerance` requires."""
        resolved = {}
        for setting, values in self.settings.items():
            values_by_name: dict[Any, float] = {}
            for key, value in values.items():
                index = find_tensor_index(infos, key)
                name = key if index is None else infos[index].name
                if values_by_name.setdefault(name, value) != value:
                    raise UsageError(f"{format_flag(setting)} is given twice for {name!r}")
            resolved[setting] = values_by_name
        return ToleranceSpec(**resolved)

    def get_tensor_tolerance(self, actual: TensorInfo, expected: TensorInfo, as_real: bool) -> TensorTolerance:
        """Return the tolerance for one pair of tensors. `as_real` is `TensorPair.compares_real_values`."""
        scales = [info.quantization.scale for info in (actual, expected) if info.quantization]
        # A tensor of plain integers must match exactly, even if the other side stores them as floats.
        uses_float_tolerance = as_real and not (actual.is_integer or expected.is_integer)
        values = self._select_values(actual, expected, uses_float_tolerance, is_quantized=bool(scales))
        steps = values.get("steps", 0)

        step: float | None
        if uses_float_tolerance:
            default_rtol = _get_default_rtol(actual, expected)
            atol = values.get("atol")
            step = max((max(scale) if isinstance(scale, tuple) else scale for scale in scales), default=None)
            steps_atol = steps * (step or 0)
        else:
            default_rtol = 0
            atol = 0
            step = 1 if scales or _is_narrow_integer(actual) or "steps" in values else None
            steps_atol = int(steps)
        return TensorTolerance(
            rtol=values.get("rtol", default_rtol),
            atol=atol,
            default_rtol=default_rtol,
            steps_atol=steps_atol,
            quantization_step=step,
            min_cosine=values.get("min_cosine"),
            min_snr=values.get("min_snr"),
            min_top1=values.get("min_top1"),
            is_elementwise=not values or not _ELEMENTWISE_SETTINGS.isdisjoint(values),
            is_probability=uses_float_tolerance and (actual.is_probability or expected.is_probability),
            applied_settings=frozenset(values),
        )

    def _select_values(
        self, actual: TensorInfo, expected: TensorInfo, uses_float_tolerance: bool, is_quantized: bool
    ) -> dict[str, float]:
        """Return the value of each setting that applies to a pair of tensors.

        Raise UsageError if a setting names the tensor but does not support its dtype.
        """
        supported_settings = _get_supported_settings(actual, uses_float_tolerance, is_quantized)
        # Class ids and counts must match exactly, unless a setting names them.
        accepts_wildcard = uses_float_tolerance or is_quantized or _is_narrow_integer(actual)
        names = [name for name in (actual.name, actual.signature_name, expected.name, expected.signature_name) if name]
        selected = {}
        for setting, values in self.settings.items():
            name = next((name for name in names if name in values), None)
            if name is not None:
                if setting not in supported_settings:
                    message = f"{format_flag(setting)} does not apply to {actual.name!r}, which is {actual}"
                    raise UsageError(message, "use --steps for integer tensors, and --atol and --rtol for floats")
                selected[setting] = values[name]
            elif WILDCARD in values and accepts_wildcard and setting in supported_settings:
                selected[setting] = values[WILDCARD]
        return selected


def _get_supported_settings(info: TensorInfo, uses_float_tolerance: bool, is_quantized: bool) -> set[str]:
    if info.dtype.kind == "O" and not uses_float_tolerance:
        return set()
    settings = {"min_cosine", "min_snr"}
    if find_class_axis(info) is not None:
        settings.add("min_top1")
    if uses_float_tolerance:
        settings |= {"atol", "rtol"}
    if is_quantized or not uses_float_tolerance:
        settings.add("steps")
    return settings


def _get_default_rtol(actual: TensorInfo, expected: TensorInfo) -> float:
    """Return the default rtol for the less precise of two tensors."""
    if DType.BFLOAT16 in (actual.dtype, expected.dtype):
        return _BFLOAT16_RTOL
    if any(info.dtype is DType.FLOAT16 or info.is_half_precision for info in (actual, expected)):
        return _FLOAT16_RTOL
    return FLOAT32_RTOL


def _is_narrow_integer(info: TensorInfo) -> bool:
    """Return True for 8-bit and 16-bit integers, which may be quantized values whose file records no scale."""
    return info.dtype.kind in "iu" and info.dtype.itemsize <= 2
