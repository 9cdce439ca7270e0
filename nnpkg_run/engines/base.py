"""The interfaces that engines implement.

An engine is an adapter for one inference runtime, such as onnxruntime. An instance has loaded one model, and is
constructed from that model's `Graph` and an `EngineSettings`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from ..model.graph import TensorId
from ..tensor.dtypes import Array

MAX_ERROR_LENGTH = 600  # characters of a runtime's error message to report; some list every tensor of the model


class EngineSettings(NamedTuple):
    variant: str  # the part of the engine name after the colon, such as "reference" in `litert:reference`
    threads: int
    seed: int  # for the model's random operators
    backends: str | None = None  # onert's BACKENDS setting, such as "acl_cl;cpu"
    resized_inputs: Sequence[int] = ()  # the indices of the inputs whose shape may differ from the declared one
    allow_known_bugs: bool = False  # run a model that the engine is known to miscompute, to compare its outputs


class Engine(Protocol):
    outputs: list[TensorId]  # the graph outputs that `run` returns; any that cannot be an array are omitted
    version: str
    backends: Sequence[str]  # the hardware in use, named as in onert's BACKENDS setting
    notes: Sequence[str]  # messages for the report about how the model runs
    is_stateful: bool  # whether one inference can affect the next

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Run one inference, and return arrays that the caller owns, in the order of `outputs`.

        `arrays` must have the dtypes of the graph's inputs, in native byte order, and be C-contiguous.
        """

    def invoke(self) -> object:
        """Repeat the last inference with minimal overhead, for timing."""

    def reset(self) -> None:
        """Restore the model's initial state."""


class Kernel(NamedTuple):
    """One step of an engine's execution plan.

    A fused kernel implements several of the model's operators. One that the engine inserted, such as a layout
    conversion, implements none.
    """

    type: str
    output_ids: list[TensorId]  # the model's tensors that the kernel is known to compute
    times: list[float]  # milliseconds, one entry for each run


@runtime_checkable
class Profiler(Protocol):
    """An engine that can time its own kernels."""

    def profile_kernels(self, runs: int) -> list[Kernel]:
        """Repeat the last inference `runs` times, and return the kernels in execution order."""


@runtime_checkable
class CaveatReporter(Protocol):
    """An engine with a known defect that affects only some models or processors."""

    def find_caveat(self) -> str | None:
        """Return a description of the defect, or None if it cannot affect the loaded model on this processor."""
