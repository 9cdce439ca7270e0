"""`Session`, the public class that loads a model or a package and runs inferences on it.

A package (nnpackage) is a directory or a zip file with a manifest and one or more models. An engine is the runtime
that executes a model, such as onnxruntime.
"""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..engines.base import CaveatReporter, Engine
from ..engines.registry import COMMAND, UNOPTIMIZED_VARIANTS, get_engine_family, select_engines
from ..errors import ExternalError, ModelError, UsageError
from ..model.graph import Graph, Node
from ..model.source import ModelSource
from ..package.pipeline import Pipeline
from ..package.reader import get_thread_setting, open_package
from ..system.host import get_cpu_count
from ..tensor.convert import Converter, dequantize_tensors
from ..tensor.dtypes import Array
from ..tensor.info import TensorInfo
from ..tensor.tensors import Tensors, TensorsLike
from .binding import InputBinder
from .chain import EngineChain
from .layers import LayerReader

if TYPE_CHECKING:
    from ..generation.generator import InputGenerator


class Session:
    """Runs `model` in the current process. It is a package directory, a zipped package, a model file or its bytes.

    `layout` is that of the images which the session accepts and returns. With "channels-last", an ONNX model's NCHW
    images are NHWC; with "model", nothing is transposed. `signature` selects an entry point of a tflite model.
    Each run starts from the model's initial state unless `keep_state` is set. `seed` seeds the model's random
    operators. `allow_known_bugs` runs a model that `engine` is known to compute incorrectly.

    A session is thread-safe: concurrent runs are serialized.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | ModelSource | Pipeline,
        *,
        engine: str | None = None,
        threads: int | None = None,
        layout: str = "channels-last",
        signature: str | None = None,
        keep_state: bool = False,
        seed: int = 1,
        allow_known_bugs: bool = False,
    ) -> None:
        if threads is not None and threads < 1:
            raise UsageError(f"threads must be at least 1, not {threads}")
        if not 0 <= seed < 2**63:
            raise UsageError(f"seed must be from 0 to 2**63 - 1, not {seed}")
        self._is_command_engine = get_engine_family(engine or "") == COMMAND
        if keep_state and self._is_command_engine:
            raise UsageError("the command engine starts a new process for each sample, so it cannot keep state")
        with ExitStack() as stack:
            if isinstance(model, Pipeline):
                pipeline = model
            else:
                source = model if isinstance(model, bytes | ModelSource) else Path(model)
                pipeline = Pipeline(stack.enter_context(open_package(source)), layout, signature)
            self.threads = threads or get_thread_setting(pipeline.package) or get_cpu_count()
            try:
                chain = EngineChain(pipeline, engine, self.threads, seed, allow_known_bugs)
            except ModelError as error:
                if not error.hint:
                    error.hint = _try_unoptimized_engines(pipeline, select_engines(pipeline.graphs, engine))
                raise
            self._resources = stack.pop_all()
        self.pipeline = pipeline
        self.inputs: tuple[TensorInfo, ...] = pipeline.inputs
        self.outputs: tuple[TensorInfo, ...] = pipeline.outputs
        versions_by_name = {name: instance.version for name, instance in zip(chain.engine_names, chain.engines)}
        self.engine = "+".join(versions_by_name)
        self.engine_version = "+".join(versions_by_name.values())
        self.backends = list(dict.fromkeys(backend for instance in chain.engines for backend in instance.backends))
        self._keep_state = keep_state
        self.origin = self._describe_origin(list(versions_by_name), seed)
        self._binder = InputBinder(pipeline.inputs)
        self._open_chain: EngineChain | None = chain
        self._stateful_engines = [instance for instance in chain.engines if instance.is_stateful]
        self._has_run = False  # since the last reset
        self._layer_reader: LayerReader | None = None
        self._lock = threading.RLock()  # an engine reuses its input and output buffers, so runs must not overlap

    def _describe_origin(self, engine_names: Sequence[str], seed: int) -> dict[str, Any]:
        """Return the metadata with which a dump records how its tensors were computed."""
        # Dumps get shared, so they omit a command's arguments, which may contain a password.
        redacted_names = [COMMAND if get_engine_family(name) == COMMAND else name for name in engine_names]
        origin: dict[str, Any] = {
            "model": self.pipeline.name,
            "model_hash": self.pipeline.content_hash,
            "engine": "+".join(redacted_names),
            "engine_version": self.engine_version,
            "threads": self.threads,
            "seed": seed,
        }
        if self.pipeline.signature:
            origin["signature"] = self.pipeline.signature
        if self._keep_state:
            origin["keep_state"] = True
        return origin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the engines, and delete the temporary files of a zipped package."""
        with self._lock:
            self._open_chain = None
            self._layer_reader = None
            self._stateful_engines = []
            self._resources.close()

    @property
    def _chain(self) -> EngineChain:
        if self._open_chain is None:
            raise UsageError("the session is closed")
        return self._open_chain

    @property
    def notes(self) -> list[str]:
        """Messages for the user about how the model runs, such as settings that were ignored."""
        chain = self._chain
        package = self.pipeline.package
        notes = list(self.pipeline.notes)
        for engine in chain.engines:
            notes += engine.notes
        for checker in chain.output_checkers:
            notes += checker.notes.values()
        requested_backends = (package.get_setting("BACKENDS") or "").split(";")
        unused_backends = ", ".join(name for name in requested_backends if name and name not in self.backends)
        if unused_backends:
            used_backends = ", ".join(self.backends)
            notes.append(f"BACKENDS names {unused_backends}, which was not used: this ran on {used_backends}")
        if package.get_setting("FP16_ENABLE") not in (None, "0", "false"):
            notes.append("FP16_ENABLE is not applied: float32 is computed as float32")
        return notes + chain.edge_converter.get_clipping_notes()

    @property
    def timing_notes(self) -> list[str]:
        """Messages for the user about what the measured inference times include."""
        if not self._is_command_engine:
            return []
        return ["these are whole-process times: each includes starting the program, and writing and reading its files"]

    @property
    def caveat(self) -> str | None:
        """A known engine defect that may explain a mismatch in this model's outputs, if there is one."""
        for engine in self._chain.engines:
            if isinstance(engine, CaveatReporter) and (caveat := engine.find_caveat()):
                return caveat
        return None

    @cached_property
    def _input_generator(self) -> InputGenerator:
        from ..generation.generator import InputGenerator

        return InputGenerator(self.pipeline)

    def random_inputs(
        self,
        seed: int = 1,
        *,
        sample: int = 0,
        fill: str = "random",
        ranges: Mapping[str | int, tuple[float, float]] | None = None,
        shapes: Mapping[str | int, Sequence[int]] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> Tensors:
        """Return generated inputs that satisfy the graph's constraints, such as the range of an index.

        They are the first inputs that the `run` command tries for the sample with index `sample`, given the same
        --seed, --fill, --range, --shape and --dim. `ranges` and `shapes` are keyed by input name or index, and `dims`
        by the name of a dynamic dimension.
        """
        from ..generation.request import GenerationRequest

        request = GenerationRequest.from_names(self.inputs, seed, fill, ranges or {}, shapes or {}, dims or {})
        with self._lock:
            first_attempt = next(self._input_generator.iter_attempts(request, sample))
        return Tensors(self.inputs, first_attempt.arrays, self.origin | {"seed": seed})

    def run(
        self,
        inputs: TensorsLike = (),
        *,
        quantize_input: bool = False,
        dequantize_output: bool = False,
        rounding: str | None = None,
    ) -> Tensors:
        """Run one inference and return the outputs, which the caller owns.

        `inputs` is a mapping by name or index, or a sequence in the model's order. A quantized input takes quantized
        values, unless `quantize_input` is set: real values are then quantized with the rounding mode `rounding`,
        which defaults to that of the model's format. `dequantize_output` returns quantized outputs as real values.
        """
        arrays = self._bind_inputs(inputs, quantize_input, rounding)
        with self._lock:
            chain = self._chain
            if self._stateful_engines:
                if self._has_run and not self._keep_state:
                    self.reset()
                self._has_run = True
            outputs = Tensors(self.outputs, chain.run(arrays), self.origin)
        return dequantize_tensors(outputs) if dequantize_output else outputs

    def _bind_inputs(self, inputs: TensorsLike, quantize: bool = False, rounding: str | None = None) -> list[Array]:
        """Return one array for each of `self.inputs`, with its dtype and in the session's layout."""
        if not quantize:
            arrays = self._binder.bind_without_conversion(inputs)
            if arrays is not None:
                return arrays
        converter = Converter(quantize, rounding=rounding, assumed_layout=self.pipeline.layout)
        return self._binder.bind_with_conversion(inputs, converter)

    def reset(self) -> None:
        """Restore the model's initial state."""
        with self._lock:
            for engine in self._stateful_engines:
                engine.reset()
            self._has_run = False
            if self._keep_state:  # otherwise the reader resets its own engines before each run
                self._layer_reader = None

    def repeater(self) -> Callable[[], object]:
        """Return a function for timing, which repeats the last inference without converting inputs or outputs."""
        invoke_methods = [engine.invoke for engine in self._chain.engines]

        def repeat_inference() -> None:
            with self._lock:
                for invoke in invoke_methods:
                    invoke()

        return repeat_inference

    def layers(self, inputs: TensorsLike = ()) -> Tensors:
        """Return every tensor that the graph computes for `inputs`, in execution order and in the model's layout.

        This is a separate inference. An engine cannot fuse operators whose results are returned, so the outputs can
        differ slightly from those of `run`.
        """
        with self._lock:
            if self._layer_reader is None:
                self._layer_reader = LayerReader(self._chain, self._keep_state)
            infos, arrays = self._layer_reader.read_layers(self._bind_inputs(inputs))
            return Tensors(infos, arrays, self.origin)

    # The remaining members serve nnpkg_run's commands, and are not part of the public API.

    @property
    def first_engine(self) -> Engine:
        """The engine of the package's first model."""
        return self._chain.engines[0]

    def bind_first_model_inputs(self, inputs: TensorsLike) -> list[Array]:
        """Return the arrays that `first_engine` would receive if the session ran `inputs`."""
        return self._chain.select_first_model_inputs(self._bind_inputs(inputs))

    def create_subgraph_engine(self, subgraph: Graph) -> Engine:
        """Load `subgraph`, a part of the first model, on a new engine with the settings of `first_engine`."""
        return self._chain.create_engine(0, subgraph)

    def create_probe_engine(self, probe_graph: Graph) -> Engine:
        """Load `probe_graph` on a new engine, as `EngineChain.create_probe_engine` describes."""
        return self._chain.create_probe_engine(probe_graph)

    @property
    def branches(self) -> list[Node]:
        """The first model's If nodes whose conditions depend on the inputs. Empty if they cannot be observed."""
        branches = self.pipeline.graphs[0].branches
        return branches if branches and self._chain.branch_probe else []

    def get_branch_decisions(self, inputs: TensorsLike) -> dict[int, bool]:
        """Return the condition of each If node that executes for `inputs`, keyed by its index in `branches`."""
        with self._lock:
            branch_probe = self._chain.branch_probe if self.branches else None
            if branch_probe is None:
                return {}
            probe_outputs = branch_probe.run(self.bind_first_model_inputs(inputs))
        conditions = [output.item() for output in probe_outputs]  # 1 or 0, or -1 for a node that did not execute
        return {index: bool(condition) for index, condition in enumerate(conditions) if condition >= 0}

    def explain_inference_error(self, inputs: TensorsLike) -> str | None:
        """Return a hint if the engine, which has rejected `inputs`, runs them with its optimizations disabled."""
        return _try_unoptimized_engines(self.pipeline, self._chain.engine_names, inputs)


def _try_unoptimized_engines(
    pipeline: Pipeline, engine_names: Sequence[str], inputs: TensorsLike | None = None
) -> str | None:
    """Return a hint that names an unoptimized variant of `engine_names` which runs `inputs`, or None if none does.

    If `inputs` is None, they are generated.
    """
    # A Session that fails to load calls this function again. Without this check, a package with models on two
    # engines would alternate between their variants indefinitely.
    if any(variant.engine in engine_names for variant in UNOPTIMIZED_VARIANTS.values()):
        return None
    for name in sorted(UNOPTIMIZED_VARIANTS.keys() & set(engine_names)):
        variant = UNOPTIMIZED_VARIANTS[name]
        with suppress(ExternalError), Session(pipeline, engine=variant.engine) as session:
            session.run(session.random_inputs() if inputs is None else inputs)
            return (
                f"the model runs with --engine {variant.engine}, so the fault is in {name}'s {variant.disabled_feature}"
            )
    return None
