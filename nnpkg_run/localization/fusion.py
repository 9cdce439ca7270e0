"""Finding faults that appear only when an engine fuses operators.

Reading a model's layers (intermediate tensors) makes them outputs, which prevents fusion and hides such a fault. So
this module runs subgraphs without exposing their layers, and compares the results with the unfused values.
"""

import math
from collections.abc import Mapping
from functools import partial

from ..comparison.comparator import compare
from ..errors import ModelError
from ..model.graph import TensorId
from ..reduction.bisection import LayerRange, minimize_subgraph
from ..session.activations import ActivationCollector, Activations, make_input_infos
from ..tensor.tensors import Tensors
from . import thresholds


def find_fusion_fault(
    collector: ActivationCollector, unfused: Activations, output_snrs: Mapping[TensorId, float]
) -> LayerRange | None:
    """Return the smallest range of layers whose fused results differ from `unfused`, or None if the model's do not.

    `output_snrs` has the SNR of each unfused output against the other model. A difference much smaller than that
    cannot be the cause of the mismatch, and is ignored.
    """
    activation_graph = unfused.activation_graph
    graph = activation_graph.graph
    all_layers = tuple(activation_graph.layers)
    tolerance_steps = 1 if graph.is_quantized else None
    min_output_snr = min(output_snrs.values(), default=math.inf)

    def is_significant_difference(layer: TensorId, actual: Tensors, expected: Tensors) -> bool:
        comparison = compare(actual, expected, steps=tolerance_steps).tensors[0]
        if comparison.ok:
            return False
        if comparison.statistics is None or comparison.statistics.nonfinite_mismatch_count:
            return True
        return comparison.min_snr < output_snrs.get(layer, min_output_snr) - thresholds.FUSION_SNR_MARGIN_DB

    def has_fusion_fault(layers: LayerRange) -> bool:
        inputs, outputs = activation_graph.get_subgraph_io(layers)
        if layers == all_layers:
            inputs = graph.inputs
            outputs = [layer for layer in outputs if layer in graph.outputs]
        if not outputs or not all(layer in unfused for layer in (*inputs, *outputs)):
            return False
        feeders = [partial(unfused.get_array, layer) for layer in inputs]
        try:
            input_infos = make_input_infos(graph, {layer: unfused.shapes[layer] for layer in inputs}, unfused.infos)
            for sample, fused in enumerate(collector.run_subgraph(inputs, outputs, feeders, input_infos)):
                for layer, array in fused.items():
                    actual = Tensors([unfused.infos[layer]], [array])
                    expected = Tensors([unfused.infos[layer]], [unfused.get_array(layer, sample)])
                    if is_significant_difference(layer, actual, expected):
                        return True
        except ModelError:
            pass  # a subgraph that the engine cannot run is no evidence of a fault
        return False

    if not all_layers or not has_fusion_fault(all_layers):
        return None
    return minimize_subgraph(all_layers, has_fusion_fault)
