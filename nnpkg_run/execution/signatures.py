"""Which of a tflite model's signatures a command runs, besides the default one."""

from collections.abc import Iterable
from dataclasses import replace

from ..options.commands import InferenceOptions
from ..options.groups import InputOptions
from ..package.pipeline import Pipeline
from .coverage import CoverageGap, GapKind


def list_other_signatures(pipeline: Pipeline) -> list[str]:
    """Return the names of the model's signatures other than the one that `pipeline` runs."""
    if pipeline.signature is None:
        return []
    return [name for name in pipeline.graphs[0].signatures if name != pipeline.signature]


def can_run_all_signatures(options: InferenceOptions, input_options: InputOptions) -> bool:
    """Return False if the options select a signature, or give or name the inputs of one."""
    generation = options.generation
    names_inputs = generation.range or generation.shape or generation.dim
    loads_inputs = input_options.load or input_options.load_raw or input_options.input
    return options.model.signature is None and not names_inputs and not loads_inputs


def select_signature[T: InferenceOptions](options: T, signature: str | None) -> T:
    """Return a copy of `options` that runs `signature`."""
    return replace(options, model=replace(options.model, signature=signature))


def make_signature_gaps(signatures: Iterable[str]) -> list[CoverageGap]:
    """Return a coverage gap for each of `signatures`, which did not run."""
    return [CoverageGap(GapKind.SIGNATURE, name) for name in signatures]


def label_gaps(gaps: Iterable[CoverageGap], signature: str | None) -> list[CoverageGap]:
    """Return `gaps`, marked as belonging to `signature`."""
    return [replace(gap, signature=signature) for gap in gaps]
