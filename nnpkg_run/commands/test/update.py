"""`test --update`: replacing the goldens that differ, once all of a model's cases have run."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UsageError
from ...package.reader import Package
from ...status import Status
from ...system.output_files import convert_write_errors, copy_permissions, open_transaction
from ...system.temporary_files import make_temporary_directory, make_temporary_path
from ...tensor_io.registry import load
from .case_runs import CaseRun

if TYPE_CHECKING:
    from ...comparison.result import TensorComparison


@dataclass(frozen=True, kw_only=True)
class GoldenChange:
    """How one output of one golden file changed."""

    file: str
    tensor_name: str
    mismatch_count: int
    # The values at the largest change; or the dtypes and shapes, if the values cannot be compared.
    old: object
    new: object
    # These are set only if the values can be compared.
    element_count: int | None = None
    index: tuple[int, ...] | None = None  # of the largest change
    sample_index: int = 0
    snr: float | None = None


def _describe_change(file: str, tensor: TensorComparison) -> GoldenChange:
    statistics = tensor.statistics
    if tensor.problem or not statistics:
        return GoldenChange(
            file=file,
            tensor_name=tensor.name,
            mismatch_count=tensor.mismatch_count,
            old=str(tensor.expected or "none"),
            new=str(tensor.actual or "none"),
        )
    largest = statistics.max_absolute
    return GoldenChange(
        file=file,
        tensor_name=tensor.name,
        mismatch_count=tensor.mismatch_count,
        old=largest.expected,
        new=largest.actual,
        element_count=statistics.size,
        index=largest.index,
        sample_index=largest.sample or 0,
        snr=statistics.snr,
    )


class GoldenUpdater(ExitStack):
    """Collects new goldens for `package` in temporary files, which are removed on exit."""

    def __init__(self, package: Package) -> None:
        super().__init__()
        self._package = package
        self._dumps_by_golden: dict[Path, Path] = {}
        self._changes: list[GoldenChange] = []

    def make_dump_path(self) -> Path:
        """Return a temporary path for the actual outputs of one case."""
        return self.enter_context(make_temporary_path(suffix=".h5"))

    def accept_outputs(self, run: CaseRun) -> bool:
        """Record the outputs of a failed `run` as its new goldens. Return False for a NaN or an empty result."""
        summary = run.summary
        if not run.output_dump or summary.status is not Status.MISMATCH or summary.nonfinite or run.is_uninformative:
            return False
        golden_path = run.case.golden_path
        assert golden_path
        directory = self._package.root or self._package.path.parent
        for path in _list_golden_files(golden_path):  # a package must not be able to redirect a write
            if path.resolve() != directory.resolve() / path.absolute().relative_to(directory.absolute()):
                raise UsageError(
                    f"cannot update {path}: its path contains a symbolic link", "update the link's target directly"
                )
        self._dumps_by_golden[golden_path] = run.output_dump
        relative_path = str(golden_path.absolute().relative_to(directory.absolute()))
        self._changes += [_describe_change(relative_path, tensor) for tensor in run.tensor_results if not tensor.ok]
        return True

    def write_goldens(self) -> list[GoldenChange]:
        """Replace all the accepted goldens, or none, and return what changed."""
        if not self._dumps_by_golden:
            return []
        package = self._package
        with convert_write_errors(package.path):
            new_files = self._create_new_files()
            if package.extracted_directory:
                from ...package.zip_archive import update_zip

                members = {path.relative_to(package.extracted_directory): file for path, file in new_files.items()}
                update_zip(package.path, members)
            else:
                _replace_files(new_files)
        return self._changes

    def _create_new_files(self) -> dict[Path, Path | None]:
        """Return the temporary file that replaces each golden file, or None for one that is to be removed."""
        new_files: dict[Path, Path | None] = {}
        for golden, dump in self._dumps_by_golden.items():
            directory = self.enter_context(make_temporary_directory())
            if golden.is_dir():
                from ...tensor_io import pb

                pb.write_outputs(directory, load(dump))
                new_files |= dict.fromkeys(_list_golden_files(golden))
            else:
                from ...tensor_io.hdf5_update import merge_outputs

                merge_outputs(golden, dump, directory / golden.name)
            parent = golden if golden.is_dir() else golden.parent
            new_files |= {parent / file.name: file for file in directory.iterdir()}
        return new_files


def _replace_files(new_files: dict[Path, Path | None]) -> None:
    """Replace single files, not their directories, in which other workers may be testing other models."""
    with open_transaction() as transaction:
        for target, new_file in new_files.items():
            if new_file is None:
                transaction.stage_removal(target)
                continue
            staged = transaction.stage_path(target)
            shutil.copyfile(new_file, staged)
            if target.exists():
                target.open("ab").close()  # a rename would bypass a read-only mode
                copy_permissions(target, staged)


def _list_golden_files(golden: Path) -> list[Path]:
    """Return `golden` itself, or its `output_N.pb` files if it is a data set directory."""
    if not golden.is_dir():
        return [golden]
    return [path for path in golden.glob("output_*.pb") if path.stem.removeprefix("output_").isdecimal()]
