"""Resource limits: the number of usable CPUs, and the maximum size of a tensor or file."""

import math
import os
from contextlib import suppress
from pathlib import Path

from ..errors import Error, UsageError

_MAX_BYTES = 8 << 30  # a larger declared size is assumed to come from a corrupt file
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, given its affinity and its container's CPU quota."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no cgroup, or its quota is "max"
        quota, period = map(int, _CGROUP_CPU_LIMIT.read_text().split())
        cpu_count = min(cpu_count, math.ceil(quota / period))
    return cpu_count


def format_size(nbytes: float) -> str:
    """Return `nbytes` with a binary unit, such as `1.0 KiB` for 1024."""
    if nbytes < 1024:
        return f"{nbytes} B"
    exponent = min((int(nbytes).bit_length() - 1) // 10, len(_SIZE_UNITS) - 1)
    return f"{nbytes / 1024**exponent:.1f} {_SIZE_UNITS[exponent]}"


def check_size(nbytes: int, description: str, error_type: type[Error] = UsageError) -> None:
    """Raise `error_type` if `nbytes` exceeds the size limit. Call this before allocating what `description` names."""
    if nbytes > _MAX_BYTES:
        limit = format_size(_MAX_BYTES)
        raise error_type(f"{description} would take {format_size(nbytes)}, past the size limit of {limit}")
