"""`diff` of two tensor files."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ...comparison.comparator import Comparator
from ...comparison.plot_data import ErrorPlotData, compute_plot_data
from ...errors import UsageError
from ...execution.tolerances import make_tolerance_spec
from ...localization.dumped_layers import compare_layers
from ...options.commands import DiffOptions
from ...options.fields import get_non_default_flags
from ...options.groups import ModelOptions
from ...system.worker_pool import Progress
from ...tensor.info import Role
from ...tensor.tensors import Tensors, is_same_model
from ...tensor_io.base import TensorFile, TensorFileSpec, get_chunk_length
from ...tensor_io.batch_axis import adapt_batch_axis
from ...tensor_io.file_format import FileFormat
from ...tensor_io.registry import detect_file_format, open_tensors
from .comparators import create_comparator, resolve_pair_option
from .result import DiffResult

type _SamplePairs = Iterator[tuple[Tensors, Tensors]]  # the expected and the actual tensors of each sample
# How much metadata a format lacks: text has no dtypes, and raw bytes have no element count either.
_MISSING_METADATA_RANK: dict[FileFormat | None, int] = {FileFormat.TEXT: 1, FileFormat.CSV: 1, FileFormat.RAW: 2}


def diff_dumps(reference_path: Path, target_path: Path, options: DiffOptions, progress: Progress) -> DiffResult:
    _validate_options(options)
    with ExitStack() as stack:
        reference, target = _open_files(reference_path, target_path, options.model.layout, stack)
        explicit_matches = {}
        if options.matching.pair:
            explicit_matches = resolve_pair_option(options, reference.read(0), target.read(0))
        is_other_model = not is_same_model(reference.origin, target.origin)
        comparator = create_comparator(options, explicit_matches, is_other_model=is_other_model)
        result = DiffResult(
            reference={"path": reference.label, **reference.origin},
            target={"path": target.label, **target.origin},
            comparison=comparator.result,
            notes=_list_notes(reference, target, options),
            problem=_compare_sample_counts(reference, target),
        )
        samples = _iter_sample_pairs(reference, target, progress)
        if options.localization.layers:
            for expected, actual in samples:
                result = _add_layer_sample(result, expected, actual, options)
        elif options.localization.plot:
            result = replace(result, plot_data=_compare_for_plot(comparator, samples))
        else:
            _compare_in_chunks(comparator, samples)
        if not result.comparison.ok and (_has_quantized_tensors(reference) or _has_quantized_tensors(target)):
            result.comparison.add_quantization_note()
    return result


def _validate_options(options: DiffOptions) -> None:
    signature_option = ModelOptions(signature=options.model.signature)
    groups = [options.generation, options.inputs, options.execution, options.input_dumps, signature_option]
    if model_flags := get_non_default_flags(*groups):
        raise UsageError(f"{model_flags[0]} is for models, and these are tensor files")
    if options.matching.pair and options.localization.layers:
        raise UsageError("--pair is for inputs and outputs, and these files hold layers")


def _open_files(
    reference_path: Path, target_path: Path, layout: str | None, stack: ExitStack
) -> tuple[TensorFile, TensorFile]:
    """Open both files. The one whose format records less takes its dtypes and shapes from the other."""
    reference_rank = _MISSING_METADATA_RANK.get(detect_file_format(reference_path), 0)
    target_rank = _MISSING_METADATA_RANK.get(detect_file_format(target_path), 0)
    if target_rank < reference_rank:
        target, reference = _open_files(target_path, reference_path, layout, stack)
        return reference, target
    reference = stack.enter_context(open_tensors(reference_path))
    spec = None
    if target_rank > reference_rank:
        spec = TensorFileSpec(reference.read(0).infos, Role.OUTPUT, layout, requires_quantized_text=False)
    target = stack.enter_context(open_tensors(target_path, spec))
    if reference.sample_count != target.sample_count:
        reference = adapt_batch_axis(reference, target.read(0).infos)
        target = adapt_batch_axis(target, reference.read(0).infos)
    return reference, target


def _list_notes(reference: TensorFile, target: TensorFile, options: DiffOptions) -> list[str]:
    """Return the notes on the two files. Raise UsageError for a tolerance on bytes that have no dtype."""
    notes = [*reference.notes, *target.notes]
    if untyped_labels := [file.label for file in (reference, target) if file.is_untyped]:
        if tolerance_flags := get_non_default_flags(options.tolerances):
            message = f"{tolerance_flags[0]} needs a dtype, and {untyped_labels[0]} holds raw bytes that record none"
            raise UsageError(message, "compare with an HDF5 or .npz dump, or use `run MODEL --expect FILE`")
        notes.append("raw files record no type, so they are compared as bytes")
    seeds = {file.origin["seed"] for file in (reference, target) if file.origin}
    if len(seeds) > 1:
        notes.append(f"the dumps were made with different seeds: {', '.join(map(str, sorted(seeds)))}")
    return notes


def _compare_sample_counts(reference: TensorFile, target: TensorFile) -> str | None:
    if reference.sample_count == target.sample_count:
        return None
    return f"{reference.label} has {reference.sample_count} samples, and {target.label} has {target.sample_count}"


def _has_quantized_tensors(file: TensorFile) -> bool:
    return any(info.quantization for info in file.read(0).declared)


def _iter_sample_pairs(reference: TensorFile, target: TensorFile, progress: Progress) -> _SamplePairs:
    for index, (expected, actual) in enumerate(zip(reference, target)):
        progress(index, reference.sample_count)
        if not expected and not actual:
            raise UsageError(f"neither {reference.label} nor {target.label} holds a tensor")
        yield expected, actual


def _compare_in_chunks(comparator: Comparator, samples: _SamplePairs) -> None:
    """Compare small samples several at a time, which is much faster than one by one."""
    for first_pair in samples:
        chunk = [first_pair, *islice(samples, get_chunk_length(first_pair[1]) - 1)]
        comparator.add_samples([actual for _, actual in chunk], [expected for expected, _ in chunk])


def _compare_for_plot(comparator: Comparator, samples: _SamplePairs) -> list[ErrorPlotData]:
    """Compare the samples one by one, and return the plot data of the one with the largest error."""
    plot_data = []
    for expected, actual in samples:
        comparator.add_sample(actual, expected)
        if comparator.is_last_sample_worst():
            plot_data = compute_plot_data(comparator.pairs)
    return plot_data


def _add_layer_sample(result: DiffResult, expected: Tensors, actual: Tensors, options: DiffOptions) -> DiffResult:
    """Return `result` with one more sample of two `--dump-layers` files.

    Such a file does not say which layers are outputs, so every matched layer is checked, and the comparison table shows
    the last one. The layer table is that of the first sample that fails.
    """
    if not all(any(info.producer for info in tensors.declared) for tensors in (expected, actual)):
        raise UsageError("--layers takes two models, or two files from --dump-layers")
    tolerance = make_tolerance_spec(options.tolerances)
    tolerance.validate_names_and_values(actual.declared, expected.declared)
    compared = compare_layers(actual, expected, tolerance)
    layers = compared.layers
    last_pair, last_result = compared.last_match or (None, None)
    result.comparison.add_results([last_result] if last_result else [])
    if not result.layers or (layers.first_failing and not result.layers.first_failing):
        plot_data = compute_plot_data([last_pair]) if options.localization.plot and last_pair else []
        result = replace(result, layers=layers, plot_data=plot_data)
    if result.problem:
        return result
    if layers.failing_count:
        return replace(result, problem=f"{layers.failing_count} of {len(layers.rows)} layers differ")
    if not compared.are_outputs_matched:
        return replace(result, problem="the last layer of one dump has no match in the other")
    return result
