"""Reading inputs from files and from inline values, and converting them for the model."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from ..options.groups import InputOptions, ModelOptions
from ..options.value_types import InlineValue
from ..tensor.convert import Converter, convert_inline_value, to_dequantized_info
from ..tensor.dtypes import Array
from ..tensor.info import Role, TensorInfo, get_tensor_index
from ..tensor.tensors import Tensors
from ..tensor_io.base import PixelOptions, TensorFile, TensorFileSpec, list_sample_files
from ..tensor_io.batch_axis import adapt_batch_axis
from ..tensor_io.file_format import FileFormat
from ..tensor_io.registry import detect_file_format, open_tensors


class InputValue(NamedTuple):
    """One input's value, converted for the model."""

    array: Array
    info: TensorInfo


class ExplicitInput(NamedTuple):
    """The value of one `--input`: either the same for all samples, or read from `series_file` for each."""

    source: str  # for reports: "as given", or the file
    first_value: InputValue
    series_file: TensorFile | None = None
    read_value: Callable[[int], InputValue] | None = None

    def get_value(self, sample_index: int) -> InputValue:
        return self.read_value(sample_index) if self.read_value and sample_index else self.first_value


class InputReader:
    """Opens the files that `options` names, and keeps them open on `stack`.

    With `keeps_real_values`, data for a quantized input is not quantized here, because each of two models will do that
    with its own scale. `can_resize` says that the command takes `--shape_run`, which errors may then suggest.
    """

    def __init__(
        self,
        options: InputOptions,
        model_options: ModelOptions,
        stack: ExitStack,
        *,
        keeps_real_values: bool = False,
        force_float: bool = False,
        can_resize: bool = False,
    ) -> None:
        self.keeps_real_values = keeps_real_values
        self.converter = Converter(
            quantize=options.quantize_input or force_float,
            preserves_real_values=keeps_real_values,
            rounding=options.rounding,
            assumed_layout=model_options.assumed_layout,
            force_float=force_float,
        )
        self._options = options
        self._layout = model_options.layout
        self._stack = stack
        self._can_resize = can_resize
        self._pixel_options = _get_pixel_options(options)
        self._files: list[TensorFile] = []

    @property
    def paths(self) -> list[Path]:
        return [path for file in self._files for path in file.paths]

    @property
    def notes(self) -> list[str]:
        """The conversions that have been applied to the data so far."""
        return [*(note for file in self._files for note in file.notes), *self.converter.notes]

    def describe_unused_flags(self, input_infos: Sequence[TensorInfo]) -> list[str]:
        if self._options.quantize_input and not any(info.quantization for info in input_infos):
            return ["--quantize-input has no effect: no input is quantized"]
        return []

    def list_sample_files(self, sample_index: int) -> list[str]:
        return list_sample_files(self._files, sample_index)

    def _open_file(self, path: Path, input_infos: Sequence[TensorInfo], is_raw_prefix: bool = False) -> TensorFile:
        stored_infos = [to_dequantized_info(info) if self.converter.quantize else info for info in input_infos]
        requires_quantized_text = not self.keeps_real_values
        spec = TensorFileSpec(
            stored_infos,
            Role.INPUT,
            self._layout,
            requires_quantized_text,
            self.converter.force_float,
            self._pixel_options,
        )
        file = adapt_batch_axis(self._stack.enter_context(open_tensors(path, spec, is_raw_prefix)), input_infos)
        self._files.append(file)
        return file

    def open_loaded_file(self, input_infos: Sequence[TensorInfo]) -> TensorFile | None:
        """Return the file of `--load` or `--load:raw`, or None if neither is given."""
        options = self._options
        if options.load and options.load_raw:
            raise UsageError("--load and --load:raw both give all the inputs", "use one of them")
        path = options.load or options.load_raw
        return self._open_file(path, input_infos, is_raw_prefix=bool(options.load_raw)) if path else None

    def read_explicit_inputs(self, input_infos: Sequence[TensorInfo]) -> dict[int, ExplicitInput]:
        """Return the values of `--input`, by input index."""
        explicit_inputs = {}
        for name, value in self._options.input.items():
            index = get_tensor_index(input_infos, name, Role.INPUT)
            if index in explicit_inputs:
                raise UsageError(f"--input names {input_infos[index].name!r} twice")
            explicit_inputs[index] = self._read_explicit_input(index, input_infos[index], value)
        has_pixel_options = self._pixel_options != PixelOptions()
        if has_pixel_options and not any(detect_file_format(file.paths[0]) is FileFormat.IMAGE for file in self._files):
            raise UsageError("--mean, --std and --bgr are for image files, and none is given")
        return explicit_inputs

    def _read_explicit_input(self, index: int, target: TensorInfo, value: Path | InlineValue) -> ExplicitInput:
        if isinstance(value, Path):
            file = self._open_file(value, [target])
            source = f"from {value}"
        else:
            file = _wrap_inline_value(value, target)
            source = "as given"
        stored_index = file.get_tensor_index(target)

        def read_value(sample_index: int) -> InputValue:
            return self.convert_input(index, target, file, file.read(sample_index), stored_index, sample_index)

        if file.is_series:
            return ExplicitInput(source, read_value(0), file, read_value)
        return ExplicitInput(source, read_value(0))

    def convert_input(
        self, index: int, target: TensorInfo, file: TensorFile, stored: Tensors, stored_index: int, sample_index: int
    ) -> InputValue:
        """Return tensor `stored_index` of `stored`, a sample of `file`, converted for the input `target` at `index`."""
        array = stored.arrays[stored_index]
        stored_info = stored.declared[stored_index]
        converter = self.converter
        if file.holds_real_values:
            converter = replace(converter, quantize=True, force_float=True)
        if self._can_resize and file.label == str(self._options.load):
            converter = replace(converter, can_resize=True)
        is_float = stored_info.dtype.kind == "f"
        is_unquantized_number = stored_info.dtype.kind != "O" and not stored_info.quantization
        is_real = is_float or (converter.quantize and is_unquantized_number)
        if self.keeps_real_values and is_real and target.quantization:
            target = to_dequantized_info(target)
            if not is_float:
                array = array[...].astype("float64")
        location = file.describe_location(stored_index, sample_index)
        return InputValue(converter(array, stored_info, target, f"input {index} {target.name!r}", location), target)


def _wrap_inline_value(value: InlineValue, target: TensorInfo) -> TensorFile:
    """Return `value` as an in-memory tensor file, so that it is split into samples and converted as a file is."""
    array, info = convert_inline_value(value.content, target, f"the value for input {target.name!r}")
    tensors = Tensors([replace(info, layout=target.layout)], [array])
    return adapt_batch_axis(TensorFile("the given value", [], 1, lambda _: tensors), [target])


def _get_pixel_options(options: InputOptions) -> PixelOptions:
    mean = options.mean or ()
    std = options.std or ()
    if not all(map(math.isfinite, (*mean, *std))) or any(number <= 0 for number in std):
        raise UsageError("--mean takes finite numbers, and --std positive ones")
    if mean and std and all(0 < number < 1 for number in (*mean, *std)):
        hint = f"use --mean {_format_as_pixel_values(mean)} --std {_format_as_pixel_values(std)}"
        raise UsageError("--mean and --std are for pixels in 0..255, and these are for 0..1", hint)
    return PixelOptions(mean, std, options.bgr)


def _format_as_pixel_values(fractions: Sequence[float]) -> str:
    return ",".join(f"{255 * fraction:g}" for fraction in fractions)
