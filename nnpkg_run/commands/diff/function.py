"""`diff` of a model against a Python function, which is the reference.

The model runs first, in a worker, and dumps its samples. The function is then called in the caller's process.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...comparison.plot_data import compute_plot_data
from ...errors import UsageError
from ...execution.dump_writer import DumpWriter
from ...execution.model_run import RunSummary
from ...execution.setup import open_model_run, open_pipeline
from ...execution.signatures import make_signature_gaps
from ...options.commands import DiffOptions
from ...options.groups import DumpOptions
from ...system.worker_pool import Progress
from ...tensor.convert import dequantize_tensors, to_model_layout
from ...tensor.dtypes import Array, DType
from ...tensor.tensors import Tensors
from ...tensor_io.registry import load_samples
from .comparators import create_comparator, resolve_pair_option
from .result import DiffResult


@dataclass(frozen=True, kw_only=True)
class RecordedRun:
    summary: RunSummary
    is_quantized: bool
    input_dump: Path
    output_dump: Path
    requested_dumps: list[Path]  # those that the caller asked for, which are not temporary


def record_model_run(options: DiffOptions, directory: Path, progress: Progress) -> RecordedRun:
    """Run the model on selected or loaded samples, and dump its inputs and outputs in the temporary `directory`."""
    if options.localization.layers or len(options.execution.engine) > 1:
        raise UsageError("a function has neither layers nor an engine", "leave out `layers`, and give one engine")
    input_dump = options.input_dumps.dump_input or directory / "inputs.h5"
    output_dump = directory / "outputs.h5"
    if input_dump.suffix.lower() in (".bin", ".raw"):
        raise UsageError("with a function, dump_input takes an HDF5 or an .npz file")
    with ExitStack() as stack:
        pipeline = open_pipeline(stack, options.paths[0], options.model)
        writer = DumpWriter(options.model.layout)
        writer.add_input_dumps(replace(options.input_dumps, dump_input=input_dump), pipeline.inputs)
        writer.add_output_dumps(DumpOptions(dump=output_dump), pipeline.outputs)
        model_run = open_model_run(
            stack, pipeline, options, options.inputs, writer, input_recorder=writer.input_recorder
        )
        model_run.run_selected_samples(writer, progress)
        return RecordedRun(
            summary=model_run.summarize_samples(),
            is_quantized=pipeline.is_quantized,
            input_dump=input_dump,
            output_dump=output_dump,
            requested_dumps=[path for path in writer.paths if directory not in path.parents],
        )


def diff_function(function: Callable[..., Any], recorded: RecordedRun, options: DiffOptions) -> DiffResult:
    """Call `function` on each recorded sample, with real values in the model's layout, and compare the outputs."""
    comparator = None
    plot_data = []
    for inputs, actual in zip(load_samples(recorded.input_dump), load_samples(recorded.output_dump)):
        arguments = dequantize_tensors(to_model_layout(inputs)).arrays
        expected = _convert_return_value(function(*arguments), len(actual))
        if comparator is None:
            explicit_matches = resolve_pair_option(options, expected, actual)
            comparator = create_comparator(options, explicit_matches, is_other_model=True, assumed_layout="NCHW")
        comparator.add_sample(to_model_layout(actual), expected)
        if options.localization.plot and comparator.is_last_sample_worst():
            plot_data = compute_plot_data(comparator.pairs)
    assert comparator
    if recorded.is_quantized:
        comparator.result.add_quantization_note()
    summary = recorded.summary
    function_name = getattr(function, "__name__", type(function).__name__)
    return DiffResult(
        reference={"path": f"the function {function_name}"},
        target={"path": summary.origin["model"], "format": summary.format, **summary.origin},
        comparison=comparator.result,
        inputs=summary.inputs,
        notes=summary.notes,
        coverage_gaps=[*summary.coverage_gaps, *make_signature_gaps(summary.other_signatures)],
        failed_attempts=summary.failed_attempts,
        nonfinite=summary.nonfinite,
        written_paths=recorded.requested_dumps,
        plot_data=plot_data,
    )


def _convert_return_value(value: Any, output_count: int) -> Tensors:
    """Return the tensors in `value`, which the function returned for a model that has `output_count` outputs."""
    if isinstance(value, Mapping) and all(hasattr(item, "shape") for item in value.values()):
        return Tensors.from_values({name: _to_array(item) for name, item in value.items()})
    if value is None:
        raise UsageError("the function returned None", "return an array for each of the model's outputs")
    is_list_of_scalars = isinstance(value, list) and not any(getattr(item, "shape", None) for item in value)
    if output_count == 1 and is_list_of_scalars:
        return Tensors.from_values([value])
    return Tensors.from_values([_to_array(item) for item in _iter_leaves(value)])


def _iter_leaves(value: Any, is_nested: bool = False) -> Iterator[Any]:
    """Yield the tensors in nested containers depth first, which is the order in which exporters list outputs.

    A nested list of plain numbers is one tensor.
    """
    is_number_list = isinstance(value, list) and not any(
        hasattr(item, "shape") or isinstance(item, tuple) for item in value
    )
    if isinstance(value, Mapping | tuple | list) and not (is_number_list and is_nested):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_leaves(item, is_nested=True)
    elif value is not None:
        yield value


def _to_array(value: Any) -> Array:
    """Return `value` as an array. numpy rejects a PyTorch tensor that needs gradients, is on a GPU or is bfloat16."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if "bfloat16" in str(tensor.dtype):
        return np.asarray(tensor.float()).astype(DType.BFLOAT16.dtype)
    return np.asarray(tensor)
