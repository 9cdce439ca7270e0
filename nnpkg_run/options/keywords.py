"""Converting the arguments of a Python API function to a command's options."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .commands import Options
from .fields import get_value_type


def build_options[T: Options](options_type: type[T], paths: Sequence[Any], keywords: Mapping[str, Any]) -> T:
    """Return validated options for the positional `paths` and the `keywords`. A value of None selects the default."""
    command = options_type.command
    option_fields = options_type.get_fields()
    values = {}
    for keyword, value in keywords.items():
        if keyword not in option_fields:
            raise UsageError(f"{command} does not take {keyword}", f"it takes {', '.join(option_fields)}")
        if value is None:
            continue
        value_type = get_value_type(option_fields[keyword])
        try:
            values[keyword] = value_type.convert(value)
        except TypeError, ValueError:
            raise UsageError(f"{keyword} takes {value_type.keyword_syntax}, not {value!r}") from None
    if not paths or not all(path and isinstance(path, str | os.PathLike | bytes) for path in paths):
        raise UsageError(f"{command} takes paths, or a model's bytes", "pass each as a separate positional argument")
    arguments = tuple(path if isinstance(path, bytes) else Path(path) for path in paths)
    return options_type.from_values(arguments, values)
