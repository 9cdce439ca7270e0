"""Run shape inference over a whole graph, for many candidates in one pass.

A candidate is one assignment of sizes to the dynamic input dimensions. A size that differs between candidates is an
array with one entry per candidate, and so is a node's violation, which is 0 for the candidates that the node accepts.
`inference_context` explains this representation with an example.

Inference is best-effort. If a node has no rule, or its rule does not apply, its outputs keep their declared shapes.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from ...model.graph import Graph, Node, TensorId
from ...tensor.dtypes import Array
from .inference_context import (
    CandidateShape,
    InferenceContext,
    RankError,
    ShapeEnvironment,
    UnknownShapeError,
    get_trackable_shape,
    simplify_size,
)
from .operators import SHAPE_RULES
from .value_rules import VALUE_RULES, compute_max_index, has_float_output

logger = logging.getLogger(__name__)

# What a rule raises for an invalid node, which is the engine's to report: an axis out of range, an operand of the wrong
# rank, a stride of 0. Other exceptions, such as AttributeError, KeyError and TypeError, are bugs and propagate.
_INVALID_NODE_ERRORS = (ArithmeticError, IndexError, ValueError)
_LOOP_OPS = ("Loop", "Scan", "WHILE")
_SHAPE_QUERY_OPS = ("Shape", "Size")  # their values depend only on the operand's shape
# How many nodes to evaluate from the focus node on. They suffice to rank the candidates, and bound the time of a pass.
_LOOKAHEAD_NODE_COUNT = 400


@contextmanager
def _skip_inapplicable_rule(node: Node, subject: str) -> Iterator[None]:
    """Log and suppress the exceptions that mean that the `subject` of `node` cannot be inferred."""
    try:
        yield
    except (UnknownShapeError, *_INVALID_NODE_ERRORS) as error:
        logger.debug("cannot infer the %s of %s: %s: %s", subject, node, type(error).__name__, error)


class ShapePropagation(ShapeEnvironment):
    """The result of propagating `input_shapes` through `graph`. The constructor does the work.

    `violations` maps an index in `graph.nodes` to that node's violation. It omits the nodes that accept every
    candidate, and those whose violation is a scalar, since no choice of candidate can fix them. With a `focus_index`,
    inference stops _LOOKAHEAD_NODE_COUNT nodes after that node.

    Both branches of an If are evaluated, unless its condition follows from shapes alone. The first candidate then
    selects the branch for all. The shapes of loop-carried tensors are not inferred.
    """

    def __init__(
        self,
        graph: Graph,
        input_shapes: Mapping[TensorId, CandidateShape],
        focus_index: int | None = None,
        strict_broadcasting: bool = False,
    ) -> None:
        super().__init__(graph, strict_broadcasting)
        self.violations: dict[int, Array] = {}
        for tensor_id, shape in input_shapes.items():
            self._record_tensor(tensor_id, shape, None)
        nodes = graph.nodes if focus_index is None else graph.nodes[: focus_index + _LOOKAHEAD_NODE_COUNT]
        with np.errstate(all="ignore"):
            for node_index, node in enumerate(nodes):
                if node.qualified_op in SHAPE_RULES and self._is_reachable(node):
                    self._visit_node(node_index, node)

    def _is_reachable(self, node: Node) -> bool:
        """Return False if `node` is in a branch that the first candidate is known not to take."""
        for parent, branch in node.scope:
            condition = self.values.get(parent.get_input(0)) if parent.canonical_op == "If" else None
            skipping_value = 0 if branch == "then" else 1
            if condition is not None and condition.size and condition.flat[0] == skipping_value:
                return False
        return True

    def _visit_node(self, node_index: int, node: Node) -> None:
        context = InferenceContext(self, node)
        with _skip_inapplicable_rule(node, "output shapes"):
            try:
                self._apply_rules(context)
            except RankError:
                self._require_squeeze_branch(context, node_index)
        violation = context.violation
        if isinstance(violation, np.ndarray) and violation.size > 1 and violation.any():
            self.violations[node_index] = violation

    def _apply_rules(self, context: InferenceContext) -> None:
        node = context.node
        inferred = SHAPE_RULES[node.qualified_op](context)
        output_shapes = inferred if isinstance(inferred, tuple) else (inferred,)
        first_output = node.outputs[0]
        values = None
        with _skip_inapplicable_rule(node, "output values"):
            values = self._evaluate_output(context, output_shapes[0])
        with _skip_inapplicable_rule(node, "maximum index"):
            max_index = compute_max_index(context)
            if max_index is not None:
                self.max_indices[first_output] = max_index
        for tensor_id, shape in zip(node.outputs, output_shapes):
            self._record_tensor(tensor_id, shape, values if tensor_id == first_output else None)

    def _evaluate_output(self, context: InferenceContext, output_shape: CandidateShape) -> Array | None:
        """Return the values of the node's first output, or None if they are not tracked."""
        node = context.node
        trackable_shape = get_trackable_shape(output_shape)
        if node.qualified_op not in VALUE_RULES or trackable_shape is None:
            return None
        is_shape_query = node.canonical_op in _SHAPE_QUERY_OPS
        if not is_shape_query and node.outputs[0] in self.graph.input_dependent:
            return None
        values = VALUE_RULES[node.qualified_op](context)
        if not is_shape_query and has_float_output(context):
            self.float_tensors.add(node.outputs[0])
        return values.reshape(*trackable_shape, values.shape[-1])

    def _require_squeeze_branch(self, context: InferenceContext, node_index: int) -> None:
        """Handle a RankError by requiring that the condition of the last If before `node_index` is true.

        PyTorch exports `squeeze` of a dynamic axis as `If(Equal(size, 1))`, and later nodes expect the squeezed rank.
        """
        if_nodes = [node for node in self.graph.nodes[:node_index] if node.canonical_op == "If"]
        comparison = self.graph.producers.get(if_nodes[-1].inputs[0]) if if_nodes else None
        if comparison is not None and comparison.canonical_op == "Cast":
            comparison = self.graph.producers.get(comparison.inputs[0])
        if comparison is None or comparison.canonical_op != "Equal":
            raise UnknownShapeError("an operand has the wrong rank, and no conditional squeeze precedes the node")
        comparison_context = InferenceContext(self, comparison)
        context.require_equal(comparison_context.get_sizes(0)[0], comparison_context.get_sizes(1)[0])

    def _record_tensor(self, tensor_id: TensorId, shape: CandidateShape | None, values: Array | None) -> None:
        """Store a tensor's shape and values, and forward them across subgraph boundaries other than a loop's."""
        self.shapes[tensor_id] = shape
        self.values[tensor_id] = values
        if tensor_id not in self.graph.subgraph_edges:
            return
        if any(node.canonical_op in _LOOP_OPS for node, _ in self.graph.consumers.get(tensor_id, ())):
            return
        for target_id in self.graph.subgraph_edges[tensor_id]:
            producer = self.graph.producers.get(target_id)
            producer_op = None if producer is None else producer.canonical_op
            if producer_op == "If" and target_id in self.shapes:  # the other branch has already set this output
                self._record_tensor(target_id, _merge_branch_shapes(self.shapes[target_id], shape), None)
            elif producer_op not in _LOOP_OPS:
                self._record_tensor(target_id, shape, values)


def _merge_branch_shapes(first: CandidateShape | None, second: CandidateShape | None) -> CandidateShape | None:
    """Return the shape of an If's output: NaN where the branches' sizes differ, and None if their ranks do."""
    if first is None or second is None or len(first) != len(second):
        return None
    return [
        simplify_size(np.where(first_size == second_size, first_size, math.nan))
        for first_size, second_size in zip(first, second)
    ]
