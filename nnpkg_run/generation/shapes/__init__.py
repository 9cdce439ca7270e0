"""Choose sizes for a model's dynamic input dimensions, so that every operator accepts its operands' shapes.

Suggested reading order:

- `dimensions` lists the dynamic dimensions of the inputs, and `heuristics` estimates their sizes from the graph.
- `planner` turns the estimates into a series of plans. A plan assigns a size to every dimension.
- `solver` corrects a plan that an operator would reject, by scoring thousands of similar plans, called candidates.
- `propagation` scores them: it runs shape inference over the graph for all candidates in one vectorized pass.
- `inference_context` defines the vectorized representation, and the interface that the rules use.
- `operators`, `windows` and `attention` hold the shape rules, and `value_rules` evaluates shape arithmetic.
"""
