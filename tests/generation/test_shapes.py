"""The sizes that input generation chooses for dynamic dimensions.

A Session presents an ONNX model's images channels-last, so the shape of a convolution's input is NHWC unless a test
passes `layout="model"`.
"""

import logging
import math

import numpy as np
import onnx
import pytest

from nnpkg_run import InferenceError, Session, UsageError
from nnpkg_run.generation.shapes.operators import SHAPE_RULES
from nnpkg_run.generation.shapes.planner import ShapePlanner
from nnpkg_run.generation.shapes.solver import Problem, solve_sizes
from nnpkg_run.generation.shapes.value_rules import VALUE_RULES
from testdata.builders import FlatModel, add_extra_domains, build_onnx_graph, save_onnx_model
from tests.harness import (
    F32,
    build_flat_identity_model,
    build_sum_and_difference_model,
    build_unary_model,
    run_cli,
    run_cli_json,
)

# An elementwise operator without a shape rule. The solver cannot see what the nodes after it require.
OPAQUE_OP = "Sinh"


def build_model(inputs, nodes, constants=None, opset=21):
    """Save an ONNX model with the float output `y`. `inputs` maps a name to a float shape, or to (dtype, shape)."""
    typed_inputs = {name: spec if isinstance(spec, tuple) else (F32, spec) for name, spec in inputs.items()}
    return save_onnx_model("m.onnx", typed_inputs, {"y": (F32, None)}, nodes, constants, opset)


def build_branches(then_nodes, else_nodes):
    """Return the attributes of an If whose branches output `t`."""
    return {
        "then_branch": build_onnx_graph({}, {"t": (F32, None)}, then_nodes),
        "else_branch": build_onnx_graph({}, {"t": (F32, None)}, else_nodes),
    }


def create_weights(*shape):
    return np.ones(shape, F32)


def generate_shapes(path, layout="channels-last", **options):
    """Return the input shapes of the first attempt, after checking that the engine accepts them."""
    session = Session(path, layout=layout, threads=1)
    inputs = session.random_inputs(**options)
    session.run(inputs)
    return [array.shape for array in inputs.values()]


def build_pool_node(input_name, output_name, kernel_shape, strides=None):
    return ("MaxPool", input_name, output_name, {"kernel_shape": kernel_shape, "strides": strides})


def build_model_with_hidden_count(inputs, nodes, element_count, constants=None):
    """Save a model that requires `element_count` elements in the tensor `t`, where shape inference cannot see it."""
    nodes = [*nodes, (OPAQUE_OP, "t", "hidden"), ("Reshape", "hidden,count", "y")]
    return build_model(inputs, nodes, (constants or {}) | {"count": np.int64([element_count])})


def add_dynamic_input(model, shape, stored_shape):
    input_id = model.add_input("x", F32, shape)
    model.graph.tensors[input_id].shape = stored_shape
    return input_id


def create_planner(session):
    graph = session.pipeline.graphs[0]
    return ShapePlanner([(info, graph, tensor_id) for info, tensor_id in zip(session.inputs, graph.inputs)], {}, {}, 2)


def find_accepted_shapes(path, sample=0):
    """Return the input shapes of the first plan that the engine accepts, or None."""
    session = Session(path, layout="model", threads=1)
    planner = create_planner(session)
    for plan in planner.iter_plans(sample):
        shapes = planner.get_shapes(plan)
        try:
            session.run({info.name: np.zeros(shape, F32) for info, shape in zip(session.inputs, shapes)})
        except InferenceError:
            continue
        return shapes
    return None


def test_first_batch_is_one_and_other_dimensions_differ():
    path = build_sum_and_difference_model(shape=["batch", "rows", None])
    first_a, first_b = generate_shapes(path)
    second_a, second_b = generate_shapes(path, sample=1)
    assert first_a == first_b
    assert second_a == second_b
    assert 1 == first_a[0] < first_a[1] < first_a[2]
    assert len(set(second_a) - {1}) == 3


def test_first_sample_of_tflite_model_has_stored_shape():
    path = build_flat_identity_model(shape=(2, -1))
    assert generate_shapes(path) == [(2, 1)]
    assert generate_shapes(path, sample=1)[0][1] > 1


def test_named_dimension_has_same_size_in_all_inputs():
    path = build_sum_and_difference_model(shape=["batch", "n"])
    assert generate_shapes(path, shapes={"a": (3, 5)}) == [(3, 5), (3, 5)]
    assert generate_shapes(path, dims={"batch": 4})[1][0] == 4
    for options in ({"dims": {"time": 2}}, {"dims": {"n": 2}, "shapes": {"a": (1, 3)}}, {"shapes": {"a": (3,)}}):
        with pytest.raises(UsageError):
            generate_shapes(path, **options)


def test_dimension_named_as_sum_equals_sum():
    nodes = [("Concat", "past,new", "all", {"axis": 1}), ("Mul", "all,mask", "y")]
    past, new, mask = generate_shapes(build_model({"past": [1, "p"], "new": [1, "n"], "mask": [1, "p + n"]}, nodes))
    assert mask[1] == past[1] + new[1]


@pytest.mark.parametrize("declared_shape", [["n", "c", "h", "w"], [-1, -1, -1, -1], None])
def test_image_covers_receptive_field(declared_shape):
    nodes = [
        ("Conv", "x,w", "a", {"strides": [4, 4]}),
        ("MaxPool", "a", "y", {"kernel_shape": [9, 9], "strides": [2, 2]}),
    ]
    (shape,) = generate_shapes(build_model({"x": declared_shape}, nodes, {"w": create_weights(2, 3, 7, 7)}))
    channels, *spatial_sizes = sorted(shape[1:])
    assert (shape[0], channels) == (1, 3)
    assert all(39 <= size <= 128 for size in spatial_sizes)


def test_reshaped_dimension_is_multiple_of_row_length():
    path = build_model({"x": [1, "n"]}, [("Reshape", "x,s", "y")], {"s": np.int64([-1, 13])})
    assert generate_shapes(path)[0][1] % 13 == 0


def test_shape_flag_cannot_change_static_shape():
    assert "takes 2x3, not 4x3" in run_cli(build_unary_model(), "--shape", "x=4x3", code=2)


def test_rejected_attempts_are_retried_and_reported():
    nodes = [("Hardmax", "x", "h"), ("Transpose", "h", "t"), ("MatMul", "w,t", "y")]  # Hardmax has no shape rule
    path = build_model({"x": [1, "n"]}, nodes, {"w": create_weights(2, 64)})
    report = run_cli_json(path, "--samples", 3, "--dump-input", "in.h5")
    assert report["inputs"][0]["shape"] == [1, 64]
    assert "MatMul node 'matmul2" in report["failed_tries"][0]["error"]
    assert {attempt["sample"] for attempt in report["failed_tries"]} == {0, 1}  # the successful plan is reused
    assert "failed attempt: x 1x8" in run_cli(path)
    assert run_cli_json(path, "--load", "in.h5")["failed_tries"] == []
    error = run_cli(path, "--dim", "n=5", code=3)  # a size that the user gave is never changed
    for expected_text in ("'matmul2", "--shape", "generated inputs failed", "replay: nnpkg_run run m.onnx --seed 1"):
        assert expected_text in error


def test_range_is_narrowed_after_engine_error():
    nodes = [("Mul", "x,x", "square"), ("Gather", "table,square", "y")]
    path = build_model({"x": (np.int64, [50])}, nodes, {"table": create_weights(2)})
    assert run_cli_json(path)["inputs"][0]["source"] == "random 0..1"


def test_nan_output_is_not_retried():
    report = run_cli_json(build_model({"x": [50]}, [("Sin", "x", "s"), ("Sqrt", "s", "y")]), code=1)
    assert report["status"] == "nonfinite"
    assert report["failed_tries"] == []


@pytest.mark.parametrize("sample", range(3))
@pytest.mark.parametrize("image_size", [336, 518])
def test_position_table_determines_image_size(image_size, sample):
    nodes = [
        ("Conv", "x,w", "patches", {"strides": [14, 14]}),
        ("Reshape", "patches,flat", "row"),
        ("Pad", "row,class_token_pad", "tokens"),
        ("Add", "tokens,table", "y"),
    ]
    constants = {
        "w": create_weights(2, 3, 14, 14),
        "flat": np.int64([0, 2, -1]),
        "class_token_pad": np.int64([0, 0, 1, 0, 0, 0]),
        "table": create_weights(2, (image_size // 14) ** 2 + 1),
    }
    path = build_model({"x": ["n", "c", "h", "w"]}, nodes, constants)
    assert generate_shapes(path, sample=sample)[0][1:] == (image_size, image_size, 3)


@pytest.mark.parametrize("names", [("past", "new", "total"), (None, None, None), ("past", "new", "past + 1")])
def test_sum_inside_branch_is_solved_regardless_of_dimension_names(names):
    branches = build_branches([("Concat", "a,b", "all", {"axis": 1}), ("Mul", "all,mask", "t")], [("Neg", "b", "t")])
    nodes = [("Greater", "flag,zero", "c"), ("If", "c", "y", branches)]
    inputs = {input_name: [1, name] for input_name, name in zip(("a", "b", "mask"), names)}
    path = build_model(inputs | {"flag": [1]}, nodes, {"zero": F32(0)})
    past, new, mask, _ = generate_shapes(path, ranges={"flag": (1, 2)})
    assert mask[1] == past[1] + new[1]
    assert min(past[1], new[1]) > 1


def test_text_line_height_is_solved_independently_of_width():
    nodes = [("MaxPool", "x", "p", {"kernel_shape": [48, 4], "strides": [4, 4]}), ("Squeeze", "p,axis", "y")]
    ((_, height, width, _),) = generate_shapes(build_model({"x": ["n", 1, "h", "w"]}, nodes, {"axis": np.int64([2])}))
    assert 48 <= height < 52
    assert width >= 8


def test_state_matches_feature_map_that_it_is_concatenated_with():
    nodes = [
        ("MaxPool", "x", "p", {"kernel_shape": [8, 8], "strides": [8, 8]}),
        ("Concat", "p,state", "y", {"axis": 1}),
    ]
    image, state = generate_shapes(build_model({"x": [1, 2, "h", "w"], "state": [1, 2, "sh", "sw"]}, nodes))
    assert state[1:3] == (image[1] // 8, image[2] // 8)
    assert min(state[1:3]) > 1


def test_gathered_first_axis_is_not_treated_as_batch():
    path = build_model({"x": ["nodes", 4], "edges": (np.int64, ["count", 2])}, [("Gather", "x,edges", "y")])
    inputs = Session(path).random_inputs(shapes={"edges": (99, 2)})
    assert inputs["edges"].max() == len(inputs["x"]) - 1 > 4


def test_gathered_axis_covers_indices_from_range():
    nodes = [
        ("Shape", "x", "s"),
        ("Mul", "s,three", "n"),
        ("Squeeze", "n", "count"),
        ("Range", "zero,count,one", "r"),
        ("Gather", "mask,r", "y"),
    ]
    constants = {"three": np.int64(3), "zero": np.int64(0), "one": np.int64(1)}
    path = build_model({"x": ["a"], "mask": ["b"]}, nodes, constants)
    assert generate_shapes(path, dims={"a": 30})[1][0] >= 90


def test_dimension_forced_to_one_is_reported_as_coverage_gap():
    path = build_model({"x": [2, "steps"]}, [("Reshape", "x,two", "y")], {"two": np.int64([2])})
    assert "not covered: dimension 'steps' had a size of 1" in run_cli(path)
    assert run_cli_json("test", path)["results"][0]["unreached"] == ["dimension 'steps' had a size of 1"]


def test_sum_is_solved_in_tflite_model():
    model = FlatModel()
    past_id, new_id, mask_id = (model.add_input(name, F32, [1, -1]) for name in ("past", "new", "mask"))
    concatenated_id = model.add_tensor("all", F32, [1, -1])
    model.add_operator("CONCATENATION", [past_id, new_id], concatenated_id, "Concatenation", axis=1)
    output_id = model.add_operator("MUL", [concatenated_id, mask_id], model.add_tensor("y", F32, [1, -1]))
    past, new, mask = generate_shapes(model.save_model("m", output_id), sample=1)
    assert mask[1] == past[1] + new[1]


def test_each_distinct_error_is_reported_once_when_all_attempts_fail():
    nodes = [("Hardmax", "x", "h"), ("MatMul", "h,w", "m"), ("Reshape", "m,seven", "y")]
    error = run_cli(build_model({"x": [1, "n"]}, nodes, {"w": create_weights(64, 2), "seven": np.int64([7])}), code=3)
    assert error.count("MatMul node") == 1
    assert error.count("Reshape node") == 1


def test_exact_size_is_preferred_to_broadcasting():
    nodes = [("MaxPool", "x", "p", {"kernel_shape": [2], "strides": [2]}), ("Add", "p,table", "y")]
    path = build_model({"x": [1, 1, "frames"]}, nodes, {"table": create_weights(1750)})
    assert generate_shapes(path) == [(1, 1, 3500)]


@pytest.mark.parametrize("condition_op", ["Identity", "Cast"])
@pytest.mark.parametrize(
    "consumer", [("Transpose", "q", "y", {"perm": [2, 0, 1]}), ("RNN", "q,w,r", "y", {"hidden_size": 2})]
)
def test_conditionally_squeezed_axis_becomes_one(consumer, condition_op):
    condition_nodes = [("Equal", "height,one", "is_one")]
    if condition_op == "Cast":
        condition_nodes = [("Equal", "height,one", "equal"), ("Cast", "equal", "is_one", {"to": onnx.TensorProto.BOOL})]
    nodes = [
        build_pool_node("x", "p", [16, 2], [16, 2]),
        ("Shape", "p", "s"),
        ("Gather", "s,two", "height"),
        *condition_nodes,
        ("If", "is_one", "q", build_branches([("Squeeze", "p,two", "t")], [("Identity", "p", "t")])),
        consumer,
    ]
    constants = {"two": np.int64([2]), "one": np.int64([1]), "w": create_weights(1, 2, 8), "r": create_weights(1, 2, 2)}
    path = build_model({"x": ["n", 1, "h", "w"]}, nodes, constants)
    ((batch_size, height, width, _),) = generate_shapes(path, sample=1)
    assert batch_size > 1
    assert height // 16 == 1
    assert width > 8


# Errors in rules


@pytest.mark.parametrize("rules", [SHAPE_RULES, VALUE_RULES], ids=["shape", "value"])
@pytest.mark.parametrize(
    ("faulty_rule", "error_type"),
    [
        (lambda context: context.get_shap(0), AttributeError),
        (lambda context: context.get_shape(), TypeError),
        (lambda context: context.environment.shapes["misspelled"], KeyError),
    ],
)
def test_typo_in_rule_is_not_suppressed(monkeypatch, rules, faulty_rule, error_type):
    monkeypatch.setitem(rules, "Shape", faulty_rule)
    path = build_model({"x": [1, "n"]}, [("Shape", "x", "s"), ("Reshape", "x,s", "y")])
    with pytest.raises(error_type):
        generate_shapes(path)


def test_unsupported_use_is_logged_at_debug_level(caplog):
    path = build_model({"x": [1, "n"]}, [("Einsum", "x", "y", {"equation": "...i->..."})])
    with caplog.at_level(logging.DEBUG, "nnpkg_run"):
        assert generate_shapes(path) == [(1, 8)]
    assert "cannot infer the output shapes of Einsum 'einsum0': UnknownShapeError: equation" in caplog.text


@pytest.mark.parametrize(
    "node",
    [
        ("Einsum", "x", "y"),
        ("Einsum", "x", "y", {"equation": "abc->d"}),
        ("MaxPool", "x", "y"),
        ("RNN", "x,x,x", "y"),
        ("Slice", "x", "y"),
        ("Softmax", "x", "y", {"axis": 1.5}),
        ("Softmax", "x", "y", {"axis": 7}),
        ("Transpose", "x", "y", {"perm": [1, 0]}),
        ("GatherND", "x,x", "y"),
    ],
)
def test_invalid_node_causes_no_internal_error(node):
    run_cli("inspect", build_model({"x": [1, 2, "n"]}, [node]))


def test_variadic_max_does_not_corrupt_shape_arithmetic():
    nodes = [
        ("Shape", "x", "s"),
        ("Max", "s,s,row_length", "unused"),
        ("Concat", "minus_one,row_length", "target", {"axis": 0}),
        ("Reshape", "x,target", "y"),
    ]
    path = build_model({"x": ["n"]}, nodes, {"row_length": np.int64([5]), "minus_one": np.int64([-1])})
    assert generate_shapes(path) == [(5,)]


# Initial sizes


def test_opaque_op_has_no_shape_rule():
    assert OPAQUE_OP not in SHAPE_RULES


@pytest.mark.parametrize(
    "preprocessing", [("Sub", "x,mean", "t"), ("Cast", "x", "t", {"to": onnx.TensorProto.FLOAT})], ids=["Sub", "Cast"]
)
def test_undeclared_rank_follows_convolution_after_preprocessing(preprocessing):
    path = build_model(
        {"x": None}, [preprocessing, ("Conv", "t,w", "y")], {"mean": F32(1), "w": create_weights(2, 3, 1)}
    )
    assert generate_shapes(path, "model") == [(1, 3, 8)]


@pytest.mark.parametrize(
    ("user_shapes", "expected_shape"), [({}, (1, 8)), ({"a": (3, 5)}, (3, 5)), ({"b": (3, 5)}, (3, 5))]
)
def test_unnamed_dimensions_at_same_axis_start_equal(user_shapes, expected_shape):
    path = build_model({"a": [None, None], "b": [None, None]}, [(OPAQUE_OP, "a", "t"), ("Add", "t,b", "y")])
    assert generate_shapes(path, shapes=user_shapes) == [expected_shape, expected_shape]


def test_unnamed_batches_start_equal_across_ranks():
    path = build_model({"a": [None, 4], "b": [None]}, [(OPAQUE_OP, "b", "t"), ("MatMul", "t,a", "y")])
    assert generate_shapes(path, shapes={"a": (5, 4)}) == [(5, 4), (5,)]


def test_unnamed_dimension_does_not_follow_feature_count_of_other_input():
    nodes = [("MatMul", "a,w", "t"), ("Concat", "t,b", "y", {"axis": 1})]
    path = build_model({"a": [1, None], "b": [1, None]}, nodes, {"w": create_weights(3, 2)})
    assert generate_shapes(path) == [(1, 3), (1, 8)]


def test_dimension_named_as_sum_needs_no_shape_inference():
    nodes = [("Concat", "past,new", "all", {"axis": 1}), (OPAQUE_OP, "all", "t"), ("Mul", "t,mask", "y")]
    path = build_model({"past": [1, "p"], "new": [1, "n"], "mask": [1, "p + n"]}, nodes)
    assert generate_shapes(path) == [(1, 8), (1, 9), (1, 17)]


def test_reshape_multiple_is_found_beyond_trial_sizes_of_solver():
    path = build_model({"x": [1, "n"]}, [("Reshape", "x,s", "y")], {"s": np.int64([-1, 1999])})
    assert generate_shapes(path) == [(1, 1999)]


@pytest.mark.parametrize(
    ("nodes", "expected_sizes"),
    [
        pytest.param([(OPAQUE_OP, "x", "t"), build_pool_node("t", "y", [30, 30])], (30, 31), id="covers_kernel"),
        pytest.param([build_pool_node("x", "y", [16, 16], [16, 16])], (32, 48), id="feature_map_exceeds_1x1"),
        pytest.param([build_pool_node("x", "y", [300, 1])], (300, 257), id="size_is_capped"),
        pytest.param([build_pool_node("x", "y", [1, 1], [512, 1])], (128, 256), id="stride_is_capped"),
        pytest.param([(OPAQUE_OP, "x", "t"), ("SpaceToDepth", "t", "y", {"blocksize": 5})], (10, 15), id="block_size"),
        pytest.param(
            [("MaxPool", "x", "y", {"kernel_shape": [31, 31], "auto_pad": "SAME_UPPER"})], (8, 9), id="same_padding"
        ),
        pytest.param(
            [
                build_pool_node("x", "down", [4, 4], [4, 4]),
                ("ConvTranspose", "down,w", "up", {"strides": [4, 4]}),
                build_pool_node("up", "y", [4, 4], [4, 4]),
            ],
            (8, 12),
            id="stops_at_upsampling",
        ),
        pytest.param(
            [
                build_pool_node("x", "down", [4, 1], [4, 1]),
                ("Concat", "x,down", "merged", {"axis": 2}),
                build_pool_node("merged", "y", [4, 4], [4, 4]),
            ],
            (8, 12),
            id="finer_path_sets_stride",
        ),
    ],
)
def test_image_size_follows_receptive_field(nodes, expected_sizes):
    path = build_model({"x": [1, 1, "h", "w"]}, nodes, {"w": create_weights(1, 1, 4, 4)})
    assert generate_shapes(path, "model") == [(1, 1, *expected_sizes)]


def build_loop_body(nodes, carried_inputs):
    """Return the attributes of a Loop whose body outputs `t`."""
    inputs = {"i": (np.int64, []), "condition": (bool, [])} | carried_inputs
    outputs = {"next_condition": (bool, []), "t": (F32, None)}
    return {"body": build_onnx_graph(inputs, outputs, [("Identity", "condition", "next_condition"), *nodes])}


def test_receptive_field_includes_loop_body():
    body = build_loop_body([build_pool_node("carried", "t", [30])], {"carried": (F32, None)})
    path = build_model({"x": [1, 1, "n"]}, [("Loop", "one,true,x", "y", body)], {"one": np.int64(1), "true": True})
    assert generate_shapes(path, "model") == [(1, 1, 30)]


@pytest.mark.parametrize(
    ("declared_shape", "node", "weights_shape", "element_count", "expected_shape"),
    [
        ([1, "n", "c"], ("Add", "x,w", "t"), (5,), 60 * 5, (1, 60, 5)),
        ([1, "n", "c"], ("Concat", "x,w", "t", {"axis": 1}), (1, 1, 5), 61 * 5, (1, 60, 5)),
        ([1, "n", "c"], ("MatMul", "x,w", "t"), (5, 2), 60 * 2, (1, 60, 5)),
        (["n", "c"], ("Gemm", "x,w", "t"), (5, 2), 60 * 2, (60, 5)),
        (["n", 1, "c"], ("RNN", "x,w,r", "t", {"hidden_size": 2}), (1, 2, 5), 60 * 2, (60, 1, 5)),
    ],
)
def test_size_required_by_weights_stays_fixed_in_fallbacks(
    declared_shape, node, weights_shape, element_count, expected_shape
):
    constants = {"w": create_weights(*weights_shape), "r": create_weights(1, 2, 2)}
    path = build_model_with_hidden_count({"x": declared_shape}, [node], element_count, constants)
    assert find_accepted_shapes(path) == [expected_shape]


@pytest.mark.parametrize(
    ("op", "options_name", "options", "outer_shape"),
    [("FULLY_CONNECTED", "FullyConnected", {}, [1]), ("CONV_2D", "Conv2D", {"strideH": 1, "strideW": 1}, [1, 1, 1])],
)
def test_tflite_weights_determine_channel_count(op, options_name, options, outer_shape):
    model = FlatModel()
    operands = [
        add_dynamic_input(model, [*outer_shape, -1], [*outer_shape, 5]),
        model.add_constant("w", create_weights(2, *outer_shape[1:], 5)),
        model.add_constant("bias", create_weights(2)),
    ]
    output_id = model.add_operator(op, operands, model.add_tensor("y", F32, [*outer_shape, 2]), options_name, **options)
    assert generate_shapes(model.save_model("m.tflite", output_id), sample=1) == [(*outer_shape, 5)]


# Shape inference


@pytest.mark.parametrize(
    ("inputs", "node", "expected_size"),
    [
        ({}, ("Softmax", "x", "y", {"axis": 0}), 8),
        ({}, ("RNN", "x,w,w", "y", {"hidden_size": 1}), 8),
        ({"indices": (np.int64, [1, 1, 1])}, ("ScatterElements", "x,indices,w", "y"), 8),
        ({"start": (np.int64, [1])}, ("Slice", "x,start,hundred", "y"), 32),
        ({}, ("Slice", "x,five,hundred", "y"), 6),
        ({}, ("Gather", "x,five", "y"), 6),
    ],
)
def test_first_axis_is_long_enough_for_operator_that_works_along_it(inputs, node, expected_size):
    constants = {"w": create_weights(1, 1, 1), "five": np.int64([5]), "hundred": np.int64([100])}
    path = build_model({"x": ["n", 1, 1]} | inputs, [node], constants)
    assert generate_shapes(path)[0] == (expected_size, 1, 1)


def test_sequence_input_has_several_elements():
    path = build_model({"x": [2]}, [("SequenceAt", "x,zero", "y")], {"zero": np.int64(0)})
    model = onnx.load(path)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_sequence_value_info("x", onnx.TensorProto.FLOAT, [2]))
    onnx.save(model, path)
    assert generate_shapes(path) == [(8, 2)]


@pytest.mark.parametrize(
    ("nodes", "min_size"),
    [
        ([("Mul", "column,three", "indices"), ("Gather", "table,indices", "y")], 29 * 3 + 1),
        ([("Concat", "column,column", "indices", {"axis": 1}), ("GatherND", "table,indices", "y")], 30),
    ],
)
def test_gathered_axis_covers_indices_computed_from_range(nodes, min_size):
    range_nodes = [("Size", "x", "count"), ("Range", "zero,count,one", "r"), ("Unsqueeze", "r,axis", "column")]
    constants = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "axis": np.int64([1])}
    path = build_model({"x": ["a"], "table": ["b", "b"]}, range_nodes + nodes, constants)
    assert generate_shapes(path, dims={"a": 30})[1][0] >= min_size


def test_branch_that_shapes_rule_out_imposes_no_requirement():
    branches = build_branches([("Flatten", "x", "f"), ("Add", "f,table", "t")], [("Identity", "x", "t")])
    nodes = [("Size", "x", "count"), ("Greater", "count,limit", "is_long"), ("If", "is_long", "y", branches)]
    path = build_model({"x": [1, "n"]}, nodes, {"limit": np.int64(100), "table": create_weights(500)})
    assert generate_shapes(path) == [(1, 8)]


@pytest.mark.parametrize("condition", [False, True])
def test_size_that_differs_between_branches_is_unknown(condition):
    doubling = [("Concat", "x,x", "t", {"axis": 1})]
    identity = [("Identity", "x", "t")]
    branches = build_branches(doubling, identity) if condition else build_branches(identity, doubling)
    nodes = [("If", "condition", "doubled", branches), ("Add", "doubled,table", "y")]
    path = build_model({"x": [1, "n"], "condition": (bool, [])}, nodes, {"table": create_weights(16)})
    assert generate_shapes(path, ranges={"condition": (condition, condition)})[0] == (1, 8)


def test_shape_is_not_propagated_into_scan_body():
    body = build_onnx_graph({"row": (F32, None)}, {"t": (F32, None)}, [("Reshape", "row,four", "t")])
    nodes = [("Scan", "x", "y", {"body": body, "num_scan_inputs": 1})]
    assert generate_shapes(build_model({"x": ["n", 4]}, nodes, {"four": np.int64([4])}), sample=1) == [(3, 4)]


def test_shape_is_not_propagated_out_of_loop_body():
    body = build_loop_body([("Neg", "x", "t")], {})
    nodes = [("Loop", "three,true", "stacked", body), ("Reshape", "stacked,count", "y")]
    path = build_model({"x": [1, "n"]}, nodes, {"three": np.int64(3), "true": True, "count": np.int64([3 * 8])})
    assert generate_shapes(path) == [(1, 8)]


def test_group_query_attention_with_past_gets_batch_of_one():
    tokens = (F32, ["batch", "new", 16])
    cache = (F32, ["batch", 1, "past", 16])
    inputs = {"q": tokens, "k": tokens, "v": tokens, "past_k": cache, "past_v": cache}
    inputs |= {"lengths": (np.int32, ["batch"]), "total": (np.int32, [])}
    attributes = {"domain": "com.microsoft", "num_heads": 1, "kv_num_heads": 1}
    path = build_model(inputs, [("GroupQueryAttention", ",".join(inputs), "y,present_k,present_v", attributes)])
    batch_size, new_length, _ = generate_shapes(add_extra_domains(path), sample=1)[0]
    assert batch_size == 1
    assert new_length > 1


# The solver


def solve_constraints(initial_sizes, constraints):
    """Return the solver's sizes. Each of `constraints` stands for a node, and maps the sizes to its violation."""

    def compute_violations(candidates, focus_node):
        return {(0, index): np.fmax(constraint(*candidates), 0) for index, constraint in enumerate(constraints)}

    problem = Problem(
        compute_violations=compute_violations,
        compute_penalties=lambda candidates: np.zeros(candidates.shape[1]),
        row_groups=[[row] for row in range(len(initial_sizes))],
        batch_rows=[],
    )
    return solve_sizes(problem, np.array(initial_sizes, float)).sizes.tolist()


@pytest.mark.parametrize(
    ("initial_sizes", "constraints", "expected_sizes"),
    [
        pytest.param([48], [lambda a: a % 10 != 0], [50], id="prefers_nearest_size"),
        pytest.param([8, 9], [lambda a, b: a * b - 9], [4, 2], id="avoids_size_of_one"),
        pytest.param([8, 9], [lambda a, b: 30 - a - b, lambda a, b: b - 15], [21, 9], id="respects_later_nodes"),
        pytest.param([8], [np.ones_like, lambda a: abs(a - 50)], [50], id="skips_unsatisfiable_node"),
        pytest.param([8], [lambda a: a != 16000], [16000], id="tries_common_sizes"),
        pytest.param([8], [lambda a: abs(a - 5001)], [5001], id="refines_with_offsets"),
        pytest.param([1999, 9], [lambda a, b: a != 1999, lambda a, b: a != b], [1999, 1999], id="copies_other_size"),
    ],
)
def test_solver_chooses_expected_sizes(initial_sizes, constraints, expected_sizes):
    assert solve_constraints(initial_sizes, constraints) == expected_sizes


def test_dynamic_size_broadcasts_if_no_exact_size_exists():
    nodes = [("Flatten", "x", "f"), ("Add", "f,w3", "a"), ("Add", "f,w5", "b"), ("Concat", "a,b", "y", {"axis": 1})]
    path = build_model({"x": [1, "n"]}, nodes, {"w3": create_weights(3), "w5": create_weights(5)})
    assert generate_shapes(path) == [(1, 1)]


def test_solver_changes_unnamed_dimensions_at_same_axis_together():
    nodes = [("Concat", "a,b", "t", {"axis": 1}), ("Add", "t,table", "y")]
    path = build_model({"a": [1, None], "b": [1, None]}, nodes, {"table": create_weights(50)})
    assert generate_shapes(path) == [(1, 25), (1, 25)]


def test_solver_prefers_multiple_of_stride():
    nodes = [("Pad", "x,pads", "padded"), build_pool_node("padded", "p", [4], [4]), ("TopK", "p,k", "y,indices")]
    path = build_model({"x": [1, 1, "n"]}, nodes, {"pads": np.int64([0, 0, 1, 0, 0, 0]), "k": np.int64([5])})
    assert generate_shapes(path, "model") == [(1, 1, 20)]  # 19 is valid too


def test_solver_prefers_sum_in_dimension_name():
    nodes = [("TopK", "past,twenty", "y,i"), ("TopK", "mask,fifteen", "z,j")]
    constants = {"twenty": np.int64([20]), "fifteen": np.int64([15])}
    path = build_model({"past": [1, "p"], "mask": [1, "p + 1"]}, nodes, constants)
    assert generate_shapes(path) == [(1, 20), (1, 21)]


def test_batch_of_fixed_size_images_is_not_solved():
    path = build_model({"x": ["n", 1, 2, 2]}, [("Softmax", "x", "y", {"axis": 0})])
    assert generate_shapes(path, "model") == [(1, 1, 2, 2)]


def test_solution_with_too_many_elements_is_discarded():
    path = build_model(
        {"x": [1, "h", "w"]}, [("Flatten", "x", "f"), ("Gather", "f,i", "y", {"axis": 1})], {"i": 1 << 27}
    )
    planner = create_planner(Session(path))
    assert planner.get_shapes(next(planner.iter_plans(0))) == [(1, 8, 9)]


# Plans after the first


@pytest.mark.parametrize(
    ("node", "sample", "expected_shapes"),
    [
        pytest.param(("Identity", "t", "y"), 1, [(3, 9, 10), (4, 11, 12)], id="distinct_batches"),
        pytest.param(("Einsum", "t,b", "y", {"equation": "nij,nkl->n"}), 1, [(2, 9, 10), (2, 11, 12)], id="same_batch"),
        pytest.param(("Identity", "t", "y"), 0, [(1, 8, 9), (1, 10, 11)], id="distinct_sizes"),
        pytest.param(("Add", "t,b", "y"), 1, [(2, 9, 10), (2, 9, 10)], id="same_shape"),
        pytest.param(("Add", "t,b", "y"), 0, [(1, 8, 9), (1, 8, 9)], id="same_shape_in_first_sample"),
    ],
)
def test_sizes_differ_as_much_as_hidden_requirement_allows(node, sample, expected_shapes):
    path = build_model({"a": ["n", "h", "w"], "b": ["m", "i", "j"]}, [(OPAQUE_OP, "a", "t"), node])
    assert find_accepted_shapes(path, sample) == expected_shapes


def test_minimum_sizes_are_solved_too():
    nodes = [("TopK", "b,k", "z,i"), (OPAQUE_OP, "a", "t"), ("MatMul", "t,t", "y")]
    path = build_model({"a": [1, "h", "w"], "b": [1, "n"]}, nodes, {"k": np.int64([13])})
    assert find_accepted_shapes(path) == [(1, 8, 8), (1, 13)]


@pytest.mark.parametrize("expected_shape", [(1, 8, 9), (1, 8, 8)])
def test_unsolved_sizes_are_tried_if_rule_is_stricter_than_engine(expected_shape):
    nodes = [("Softmax", "x", "t", {"axis": 0})]  # its rule asks for 8 rows
    path = build_model_with_hidden_count({"x": ["n", "h", "w"]}, nodes, math.prod(expected_shape))
    assert find_accepted_shapes(path) == [expected_shape]


@pytest.mark.parametrize("expected_shape", [(1, 224, 224), (1, 48, 9), (1, 32, 256), (1, 1, 9), (1, 1, 1)])
def test_fallbacks_try_common_sizes(expected_shape):
    path = build_model_with_hidden_count({"x": [1, "h", "w"]}, [("Neg", "x", "t")], math.prod(expected_shape))
    assert find_accepted_shapes(path) == [expected_shape]


def test_fallbacks_try_sum_of_two_dimensions():
    nodes = [("Concat", "past,new", "all", {"axis": 1}), (OPAQUE_OP, "all", "t"), ("Mul", "t,mask", "y")]
    path = build_model({"past": [1, "p"], "new": [1, "n"], "mask": [1, "total"]}, nodes)
    assert find_accepted_shapes(path) == [(1, 8), (1, 9), (1, 17)]


def test_fallbacks_separate_unnamed_dimensions_at_same_axis():
    nodes = [("Concat", "a,b,b", "t", {"axis": 1})]
    path = build_model_with_hidden_count({"a": [1, None], "b": [1, None]}, nodes, 8 + 2 * 48)
    assert find_accepted_shapes(path) == [(1, 8), (1, 48)]


def test_fallbacks_omit_large_inputs():
    planner = create_planner(Session(build_unary_model(shape=[1, "d", "h", "w"])))
    assert max(math.prod(planner.get_shapes(plan)[0]) for plan in planner.iter_plans(0)) == 96**3


def test_stored_shape_is_tried_before_fallbacks():
    model = FlatModel()
    input_id = add_dynamic_input(model, [1, -1], [1, 48])
    hidden_id = model.add_operator("SIN", [input_id], model.add_tensor("hidden", F32, [1, -1]))  # it has no shape rule
    operands = [hidden_id, model.add_constant("shape", np.int32([-1, 16]))]
    output_id = model.add_operator("RESHAPE", operands, model.add_tensor("y", F32, [-1, 16]))
    assert find_accepted_shapes(model.save_model("m.tflite", output_id), sample=1) == [(1, 48)]


@pytest.mark.parametrize(
    ("declared_shape", "expected_shapes"), [(["n", 4], [(1024, 4)]), (["n", "t"], [(1, 256)]), ([1, "h", "w"], None)]
)
def test_large_plan_extends_batch_or_sequence_but_not_image(declared_shape, expected_shapes):
    planner = create_planner(Session(build_unary_model(shape=declared_shape)))
    plan = planner.make_large_plan(1024)
    assert (plan and planner.get_shapes(plan)) == expected_shapes


def test_large_plan_reaches_length_of_position_table():
    nodes = [("Shape", "x", "length", {"start": 1}), ("Slice", "table,zero,length", "t"), ("Add", "x,t", "y")]
    path = build_model({"x": [1, "n"]}, nodes, {"table": create_weights(512), "zero": np.int64([0])})
    planner = create_planner(Session(path))
    assert planner.get_shapes(planner.make_large_plan(1024)) == [(1, 512)]
