"""The `diff` command. Its arguments decide whether it compares tensor files or models."""

from pathlib import Path

from ...errors import UsageError
from ...model.source import get_model_name
from ...options.commands import DiffOptions
from ...system.worker_pool import Progress
from ...tensor_io.registry import is_tensor_file
from .dumps import diff_dumps
from .result import DiffResult


def diff(options: DiffOptions, progress: Progress) -> DiffResult:
    arguments = options.paths
    engine_count = len(options.execution.engine)
    tensor_files = [path for path in arguments if isinstance(path, Path) and is_tensor_file(path)]
    is_one_model_on_two_engines = len(arguments) == 1 and not tensor_files and engine_count == 2
    if engine_count > 2 or not (len(arguments) == 2 or is_one_model_on_two_engines):
        raise UsageError("diff takes two dumps, two models, or one model with --engine given twice")
    if len(tensor_files) == 2:
        return diff_dumps(tensor_files[0], tensor_files[1], options, progress)
    if tensor_files:
        model = next(argument for argument in arguments if argument not in tensor_files)
        if isinstance(model, Path) and not model.exists():
            raise UsageError(f"{model} does not exist")
        hint = "check a model against a dump with `run MODEL --expect DUMP`"
        raise UsageError(f"{tensor_files[0]} is a tensor file, and {get_model_name(model)} is not", hint)
    from .models import diff_models  # a diff of two dumps needs none of its imports

    return diff_models(options, progress)
