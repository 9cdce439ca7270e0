"""Comparing a normal run with one that also outputs all intermediate tensors, and so cannot fuse operators."""

from dataclasses import replace

from ..comparison.comparator import compare
from ..tensor.layout import MODEL_LAYOUT
from ..tensor.tensors import Tensors


def compare_with_layer_run(outputs: Tensors, layers: Tensors) -> str | None:
    """Return a note if `outputs` differ from the same tensors among `layers`, which come from a separate run."""
    layer_names = set(layers)
    names = [name for name in outputs if name in layer_names]
    plain = Tensors([outputs.info(name) for name in names], [outputs[name] for name in names])
    exposed = Tensors(
        [replace(layers.info(name), layout=MODEL_LAYOUT) for name in names], [layers[name] for name in names]
    )
    mismatch_count = compare(plain, exposed).mismatch_count
    if not mismatch_count:
        return None
    return f"reading the intermediate tensors changed {mismatch_count} output values; the checks use the normal run"
