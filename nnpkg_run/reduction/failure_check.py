"""Running a model and classifying how it fails. It runs in a worker process, because it may crash or hang."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ..comparison.comparator import Comparator
from ..comparison.tolerance import ToleranceSpec
from ..engines.base import EngineSettings
from ..engines.output_check import OutputChecker
from ..engines.registry import get_engine_variant, load_engine_class
from ..errors import Error, ExternalError, UsageError
from ..execution.output_statistics import find_nonfinite_tensors
from ..model.graph import Graph, TensorId
from ..model.reader import read_graph
from ..model.source import ModelSource
from ..session.subgraph import describe_tensor
from ..status import Status
from ..system.worker_pool import Progress, run_in_worker
from ..tensor.dtypes import Array
from ..tensor.tensors import Tensors

# Numbers, quoted names, and the context before the first colon, such as "onnxruntime failed on MODEL: ".
_VARIABLE_MESSAGE_PARTS = re.compile(r"\d+|'[^']*'|^[^:]*: ")


@dataclass(frozen=True)
class Failure:
    """How a model failed.

    Two failures are equal if they have the same `status`, `engine` and `normalized_message`. `message` is ignored, so
    that a subgraph's failure equals that of the whole model if it has the same cause.
    """

    status: Status
    engine: str = ""  # the engine that failed; empty for a mismatch, in which either may be wrong
    normalized_message: str = ""  # see `_normalize_message`; empty if `status` and `engine` alone identify the failure
    message: str = field(default="", compare=False)  # for the report

    @classmethod
    def from_error(cls, error: Error, engine: str, model_name: str) -> Failure:
        """Return the failure for `error`, which `engine` raised on the model whose display name is `model_name`."""
        return cls(error.status, engine, _normalize_message(error, model_name), error.message)


def _normalize_message(error: Error, model_name: str) -> str:
    """Return the message of `error` without the parts that differ between a model and its subgraphs.

    A subgraph has another name and other operator and tensor indices, and the engine may name a fused operator
    differently. All timeouts count as the same failure.
    """
    if error.status == Status.TIMEOUT:
        return ""
    message, *log_lines = error.message.replace(model_name, "").split("\n")
    if error.status == Status.ERROR and log_lines:
        message += log_lines[-1]  # the last line that an external program printed usually states the cause
    return _VARIABLE_MESSAGE_PARTS.sub("", message)


@dataclass(frozen=True)
class FailureChecker:
    """Checks a model for an error, a crash, a timeout, non-finite outputs, or a mismatch between two engines."""

    engines: Sequence[str]  # one name, or the reference engine followed by the target engine
    threads: int
    seed: int
    backends: str | None
    tolerance: ToleranceSpec
    allow_nonfinite: bool
    timeout: float  # seconds for one engine to load and run the model

    def run_engine(self, engine: str, graph: Graph, inputs: list[Array]) -> dict[TensorId, Array]:
        """Run `graph` on `engine` in a worker process, and return its outputs. Raise ExternalError if that fails."""
        settings = EngineSettings(
            variant=get_engine_variant(engine),
            threads=self.threads,
            seed=self.seed,
            backends=self.backends,
            allow_known_bugs=len(set(self.engines)) == 2,  # the comparison detects a wrong result
        )
        task = partial(_run_inference, graph.source, graph.signature, engine, settings, inputs)
        outputs_by_index = run_in_worker(task, self.timeout, None)
        return {graph.outputs[index]: array for index, array in outputs_by_index.items()}

    def find_failure(self, graph: Graph, inputs: list[Array]) -> Failure | None:
        """Return how `graph` fails on `inputs`, or None if it passes."""
        outputs_by_engine = []
        for engine in self.engines:
            try:
                arrays = self.run_engine(engine, graph, inputs)
            except UsageError:
                raise
            except ExternalError as error:
                return Failure.from_error(error, engine, graph.display_name)
            infos = [describe_tensor(graph, tensor_id, array) for tensor_id, array in arrays.items()]
            outputs_by_engine.append(Tensors(infos, list(arrays.values())))
        return self._find_mismatch(outputs_by_engine) or self._find_nonfinite_output(inputs, outputs_by_engine)

    def _find_mismatch(self, outputs_by_engine: list[Tensors]) -> Failure | None:
        if len(outputs_by_engine) != 2:
            return None
        expected, actual = outputs_by_engine
        comparator = Comparator(self.tolerance.filter_to_tensors(expected.declared))
        comparator.add_sample(actual, expected)
        if all(tensor_result.ok for tensor_result in comparator.result.tensors):
            return None
        return Failure(Status.MISMATCH, message=repr(comparator.result))

    def _find_nonfinite_output(self, inputs: list[Array], outputs_by_engine: list[Tensors]) -> Failure | None:
        """Return a failure if an engine computed NaN or infinity from finite `inputs`."""
        if self.allow_nonfinite:
            return None
        for engine, outputs in zip(self.engines, outputs_by_engine):
            nonfinite_kinds = find_nonfinite_tensors(outputs)
            if nonfinite_kinds and not find_nonfinite_tensors(Tensors.from_values(inputs)):
                # Report the first output with a NaN, or else the first with an infinity.
                nan_names = [name for name, kind in nonfinite_kinds.items() if kind == "NaN"]
                name = (nan_names or list(nonfinite_kinds))[0]
                message = f"{nonfinite_kinds[name]} in {name!r}, from finite inputs"
                return Failure(Status.NONFINITE, engine, message=message)
        return None


def _run_inference(
    source: ModelSource,
    signature: str | None,
    engine_name: str,
    settings: EngineSettings,
    inputs: list[Array],
    progress: Progress,
) -> dict[int, Array]:
    """Load and run the model in the worker process. Return the outputs keyed by their index in `Graph.outputs`."""
    graph = read_graph(source, signature)
    engine_class = load_engine_class(engine_name)
    engine = engine_class(graph, settings)
    outputs = OutputChecker(engine, engine_name, graph, settings).run(inputs)
    output_indices = {tensor_id: index for index, tensor_id in enumerate(graph.outputs)}
    return {output_indices[tensor_id]: array for tensor_id, array in zip(engine.outputs, outputs)}
