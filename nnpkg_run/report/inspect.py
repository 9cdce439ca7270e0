"""The report of `inspect`."""

from typing import Any

from ..commands.inspect import FileInspection, ModelInspection, OperatorEntry
from ..model.graph import Value
from ..status import Status
from ..system.formatting import abbreviate_names, escape_control_characters, format_count, format_table, shorten_name
from ..tensor.info import TensorInfo, format_shape
from .result import Result
from .sections import TensorRow, format_engine, format_notes, format_tensor_table

_MAX_NAME_LENGTH = 1000  # in effect the whole name, since users copy names from this report


def report_inspection(inspection: ModelInspection | FileInspection) -> Result:
    return _report_model(inspection) if isinstance(inspection, ModelInspection) else _report_file(inspection)


def _report_model(model: ModelInspection) -> Result:
    document: dict[str, Any] = {
        "name": model.name,
        "format": model.format,
        "notes": model.notes,
        "signatures": model.signatures,
        "inputs": [info.as_json() | ({"generated": values} if values else {}) for info, values in model.inputs],
        "outputs": [info.as_json() for info in model.outputs],
    }
    if model.operators is not None:
        document["operators"] = list(map(_serialize_operator, model.operators))
    rows = [_make_row("in", info, values) for info, values in model.inputs]
    rows += [_make_row("out", info) for info in model.outputs]
    return Result.from_sections(
        Status.PASS,
        document,
        [escape_control_characters(f"{model.name} ({model.format})")],
        format_tensor_table(rows, _MAX_NAME_LENGTH),
        _format_operator_table(model.operators or []),
        format_notes(model.notes),
    )


def _report_file(file: FileInspection) -> Result:
    document = {
        "name": file.name,
        "format": file.format,
        "notes": [],
        "samples": file.sample_count,
        **file.origin,
        "tensors": [info.as_json() for info in file.tensors],
    }
    title = f"{file.name} ({file.format}), {format_count(file.sample_count, 'sample')}"
    if "engine" in file.origin:
        title += f" of {file.origin['model']} on {format_engine(file.origin)}"
    rows = [_make_row(str(index), info) for index, info in enumerate(file.tensors)]
    table = format_tensor_table(rows, _MAX_NAME_LENGTH)
    return Result.from_sections(Status.PASS, document, [escape_control_characters(title)], table)


def _make_row(label: str, info: TensorInfo, generated_values: str = "") -> TensorRow:
    details = [info.quantization, info.producer, generated_values]
    return TensorRow(label, info, "; ".join(str(detail) for detail in details if detail))


def _serialize_operator(entry: OperatorEntry) -> dict[str, Any]:
    return {
        "model": entry.model_index,
        **entry.operator.as_json(),
        "inputs": entry.input_names,
        "outputs": [value.name for value in entry.outputs],
    }


def _format_operator_table(entries: list[OperatorEntry]) -> list[str]:
    """Return a row for each operator. An input is shown as the index of its producer, if it has one."""
    producers = {
        (entry.model_index, value.name): f"#{entry.operator.index}" for entry in entries for value in entry.outputs
    }
    is_chain = any(entry.model_index for entry in entries)
    rows = []
    for entry, operator_name in zip(entries, abbreviate_names([entry.operator.name for entry in entries], 60)):
        index = f"{entry.model_index}:#{entry.operator.index}" if is_chain else f"#{entry.operator.index}"
        inputs = [producers.get((entry.model_index, name)) or repr(shorten_name(name)) for name in entry.input_names]
        outputs = "; ".join(filter(None, map(_describe_value, entry.outputs)))
        rows.append([index, entry.operator.type, operator_name, f"of {', '.join(inputs)}" if inputs else "", outputs])
    return format_table(rows)


def _describe_value(value: Value) -> str:
    parts = []
    if value.dtype != "unknown":
        parts.append(f"{value.dtype} {format_shape(value.shape)}")
    if value.quantization:
        parts.append(str(value.quantization))
    return ", ".join(parts)
