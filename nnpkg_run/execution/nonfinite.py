"""The check for NaN and infinity in outputs, which also finds the operator that first produces them."""

from ..errors import ExternalError
from ..session.session import Session
from ..status import Finding, Status
from ..tensor.tensors import Tensors
from .output_statistics import find_nonfinite_tensors


def make_nonfinite_finding(session: Session, sample_index: int, inputs: Tensors, output_names: list[str]) -> Finding:
    """Return the finding for the outputs `output_names`, which are not finite when `session` runs `inputs`."""
    location = ", ".join(map(repr, output_names))
    if sample_index:
        location += f" of sample {sample_index}"
    return Finding(
        Status.NONFINITE, f"NaN or infinity in {location}: {_describe_first_producer(session, inputs, output_names)}"
    )


def describe_nonfinite_input(inputs: Tensors) -> str | None:
    for name, kind in find_nonfinite_tensors(inputs).items():
        return f"input {name!r} already holds {kind}"
    return None


def _describe_first_producer(session: Session, inputs: Tensors, output_names: list[str]) -> str:
    if description := describe_nonfinite_input(inputs):
        return description
    try:
        layers = session.layers(inputs)
    except ExternalError as error:
        return f"its origin could not be traced: {error.message}"
    nonfinite_layers = find_nonfinite_tensors(layers)
    # A masked or discarded branch may hold them harmlessly, so only the ancestors of these outputs count.
    graph = session.pipeline.graphs[0]
    ancestors = set(output_names)
    for node in reversed(graph.nodes):
        if any(graph.get_value(tensor_id).name in ancestors for tensor_id in node.outputs):
            input_names = {graph.get_value(tensor_id).name for tensor_id in node.inputs}
            ancestors |= input_names & nonfinite_layers.keys()
    first_name_by_kind: dict[str, str] = {}
    for name in [name for name in nonfinite_layers if name in ancestors] or nonfinite_layers:
        first_name_by_kind.setdefault(nonfinite_layers[name], name)
    if not first_name_by_kind:
        return "no operator produces it in a run that outputs all intermediate tensors"
    return "; ".join(
        f"the first {kind} comes from {layers.info(name).producer}, in tensor {name!r}"
        for kind, name in first_name_by_kind.items()
    )
