"""The commands as Python functions: paths as arguments, and long flags as keywords with Python values.

Each call runs in a new process, which contains a crash or a hang. Where the command would exit with 2, 3 or 4, the
function raises an Error.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .commands.test import discovery
from .dispatch import execute_command, execute_function_diff
from .errors import InternalError, UsageError
from .options.commands import (
    DiffOptions,
    InspectOptions,
    Options,
    PackOptions,
    ProfileOptions,
    ReduceOptions,
    RunOptions,
    TestOptions,
)
from .options.keywords import build_options
from .report.result import Result
from .system.spawn import run_in_subprocess
from .system.worker_pool import ignore_progress

PathLike = str | os.PathLike[str]


def _call_command(options_type: type[Options], paths: tuple[PathLike | bytes, ...], keywords: dict[str, Any]) -> Result:
    options = build_options(options_type, paths, keywords)
    result = run_in_subprocess(partial(execute_command, options, ignore_progress))
    if result.has_internal_error:
        raise InternalError(result.text)
    return result


def run(model: PathLike | bytes, /, **flags: Any) -> Result:
    """Run a model on generated or replayed inputs; dump, check and time it."""
    return _call_command(RunOptions, (model,), flags)


def inspect(path: PathLike | bytes, /, **flags: Any) -> Result:
    """List the tensors of a model or of a dump."""
    return _call_command(InspectOptions, (path,), flags)


def diff(a: PathLike | bytes | Callable[..., Any], b: PathLike | bytes | None = None, /, **flags: Any) -> Result:
    """Compare two dumps, two models, or one model on two engines. `a` is the reference.

    It may also be a function, which is called in this process with each of the model's inputs as an array.
    """
    if callable(b):
        raise UsageError("a function is the reference, so it comes first")
    if callable(a):
        return execute_function_diff(a, build_options(DiffOptions, [b], flags))
    return _call_command(DiffOptions, (a,) if b is None else (a, b), flags)


def test(*paths: PathLike, **flags: Any) -> Result:
    """Smoke-test every model below the paths, and check those that have goldens."""
    return _call_command(TestOptions, paths, flags)


def pack(*models: PathLike, **flags: Any) -> Result:
    """Make an nnpackage, with goldens if `golden=True`."""
    return _call_command(PackOptions, models, flags)


def reduce(model: PathLike | bytes, /, **flags: Any) -> Result:
    """Write the smallest subgraph of a model that still fails. The result is true if there is one."""
    return _call_command(ReduceOptions, (model,), flags)


def profile(a: PathLike | bytes, b: PathLike | bytes | None = None, /, **flags: Any) -> Result:
    """Time each operator of a model; or two models, or one on two engines, side by side."""
    return _call_command(ProfileOptions, (a,) if b is None else (a, b), flags)


def find_models(*paths: PathLike) -> list[Path]:
    """Return the models and packages that `test` would find below these paths, in its order."""
    return [target.path for target in discovery.find_targets(list(map(Path, paths)))]


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it from a module that imports it
