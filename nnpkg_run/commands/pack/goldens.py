"""Creating a package's goldens: stored inputs, with the outputs that `test` will expect for them."""

import re
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...errors import ModelError, UsageError
from ...execution.dump_writer import DumpWriter
from ...execution.model_run import RunSummary
from ...execution.setup import open_model_run, open_pipeline
from ...execution.signatures import can_run_all_signatures, label_gaps, make_signature_gaps, select_signature
from ...options.commands import PackOptions
from ...options.groups import DumpOptions, InputDumpOptions
from ...package.detection import is_package
from ...package.manifest import GOLDENS_DIRECTORY
from ...package.reader import open_package
from ...status import Status
from ...system.temporary_files import make_temporary_directory
from ...system.worker_pool import Progress
from ...tensor_io.registry import dump, load, load_samples
from ..path_checks import check_package_path

_GENERATED_GOLDEN = re.compile(rf"{GOLDENS_DIRECTORY.as_posix()}/(input|expected)(_more|_signature_\d+)?\.h5")
_FIRST_SIGNATURE_NUMBER = 2  # in file names; the default signature's files have no number


class _GoldenRun(NamedTuple):
    summary: RunSummary
    is_uninformative: bool  # no fault in the model could change its outputs


def is_generated_golden(name: str) -> bool:
    """Return True if `name`, a path in a package, is one that `--golden` writes and so may replace."""
    return _GENERATED_GOLDEN.fullmatch(name) is not None


def create_goldens(root: Path, package_path: Path, options: PackOptions, progress: Progress) -> RunSummary:
    """Run each signature of the package staged in `root`, and store its inputs and outputs there.

    Return the summary of the first run that failed, or else that of the default signature. The package will be moved
    to `package_path`. Outputs from `--expect` are stored in place of the model's own.
    """
    directory = root / GOLDENS_DIRECTORY
    directory.mkdir(exist_ok=True)
    with make_temporary_directory() as temporary_directory:
        copied_goldens = [
            Path(shutil.move(path, temporary_directory / f"old_{path.name}")) for path in _list_generated_goldens(root)
        ]
        summary, is_uninformative = _record_goldens(root, package_path, options, temporary_directory, "", progress)
        if summary.status is not Status.PASS:
            return summary
        if summary.comparison is not None and len(summary.comparison.tensors) < len(summary.outputs):
            raise UsageError("a package's goldens hold every output", "give --expect NAME=FILE for each")
        for file_name in ("input.h5", "expected.h5"):
            _split_dump(temporary_directory / file_name, directory, summary.sample_count, options.execution.keep_state)
        other_signatures = summary.other_signatures
        if other_signatures and not can_run_all_signatures(options, options.inputs):
            summary = _keep_other_signatures(summary, copied_goldens, package_path, directory)
            other_signatures = []
    coverage_gaps = list(summary.coverage_gaps)
    for number, name in enumerate(other_signatures, _FIRST_SIGNATURE_NUMBER):
        other = _record_goldens(
            root, package_path, select_signature(options, name), directory, f"_signature_{number}", progress
        )
        if other.summary.status is not Status.PASS:
            return other.summary
        coverage_gaps += label_gaps(other.summary.coverage_gaps, name)
        is_uninformative &= other.is_uninformative
    if is_uninformative:
        message = f"these goldens cannot detect a regression: {', '.join(map(str, coverage_gaps))}"
        raise UsageError(message, "give real inputs with --load or --input, or their range with --range")
    return replace(summary, coverage_gaps=coverage_gaps)


def _record_goldens(
    root: Path, package_path: Path, options: PackOptions, directory: Path, suffix: str, progress: Progress
) -> _GoldenRun:
    """Run one signature, and write `input{suffix}.h5` and `expected{suffix}.h5` to `directory`."""
    with ExitStack() as stack:
        pipeline = open_pipeline(stack, root, options.model)
        writer = DumpWriter(options.model.layout)
        writer.add_input_dumps(InputDumpOptions(dump_input=directory / f"input{suffix}.h5"), pipeline.inputs)
        writer.add_output_dumps(DumpOptions(dump=directory / f"expected{suffix}.h5"), pipeline.outputs)
        model_run = open_model_run(
            stack, pipeline, options, options.inputs, writer, goldens=options.goldens, tolerances=options.tolerances
        )
        check_package_path(model_run.read_paths, package_path)
        model_run.run_selected_samples(writer, progress)
        return _GoldenRun(model_run.summarize_samples(), model_run.coverage.are_outputs_uninformative())


def _split_dump(dump_path: Path, directory: Path, sample_count: int, keep_state: bool) -> None:
    """Copy a dump to `directory`: its first sample, which is all that ONE's nnpkg-test reads, and the rest beside it.

    With `keep_state`, the second file repeats the first sample, on whose state the others depend.
    """
    dump(directory / dump_path.name, load(dump_path, 0))
    if sample_count > 1:
        first_index = 0 if keep_state else 1
        dump(directory / f"{dump_path.stem}_more.h5", islice(load_samples(dump_path), first_index, None))


def _list_generated_goldens(root: Path) -> list[Path]:
    paths = (root / GOLDENS_DIRECTORY).glob("*")
    return sorted(path for path in paths if is_generated_golden(path.relative_to(root).as_posix()))


def _keep_other_signatures(
    summary: RunSummary, copied_goldens: list[Path], package_path: Path, directory: Path
) -> RunSummary:
    """Copy to `directory` the old goldens of the signatures that did not run, and return `summary` with notes on that.

    They come from the source package's `copied_goldens`, or else from the package at `package_path`.
    """
    signatures = summary.other_signatures
    kept = _copy_signature_goldens(signatures, copied_goldens, directory)
    if is_package(package_path):
        with suppress(ModelError), open_package(package_path) as old_package:
            remaining = [name for name in signatures if name not in kept]
            kept += _copy_signature_goldens(
                remaining, _list_generated_goldens(old_package.root or package_path), directory
            )
    notes = [f"signature {name!r} keeps its old goldens" for name in dict.fromkeys(kept)]
    gaps = make_signature_gaps(name for name in signatures if name not in kept)
    return replace(summary, notes=[*summary.notes, *notes], coverage_gaps=[*summary.coverage_gaps, *gaps])


def _copy_signature_goldens(signatures: list[str], old_paths: list[Path], directory: Path) -> list[str]:
    """Copy each pair of `old_paths` that is for one of `signatures` to an unused name. Return each pair's signature."""
    copied_signatures = []
    for input_path in old_paths:
        expected_path = input_path.with_name(input_path.name.replace("input", "expected"))
        if expected_path == input_path or expected_path not in old_paths:
            continue
        signature = load(input_path, 0).origin.get("signature")
        if signature in signatures:
            number = _FIRST_SIGNATURE_NUMBER + len(list(directory.glob("input_signature_*")))
            shutil.copyfile(input_path, directory / f"input_signature_{number}.h5")
            shutil.copyfile(expected_path, directory / f"expected_signature_{number}.h5")
            copied_signatures.append(str(signature))
    return copied_signatures
