"""The range of each operand in the first attempt, for rules that ONNX's operator cases do not depend on.

The expected ranges come from the operators' specifications.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytest

from nnpkg_run import Session
from testdata.builders import FlatModel, add_extra_domains, build_onnx_graph, save_onnx_model
from tests.generation.single_input_models import (
    I32,
    I64,
    MS_DOMAIN,
    build_model,
    create_generator,
    generate_valid_samples,
)
from tests.harness import F32, run_cli

LARGE_SHAPE = [300]


@dataclass
class Input:
    """Marks the operand under test, which is the model's input. Other operands are constants, or None if omitted."""

    dtype: type = F32
    shape: Sequence[int] = ()


def make_ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def build_single_node_model(op, operands, output_dtype=F32, output_shape=None, output_count=1, opset=21, **attributes):
    operand_names = []
    inputs = {}
    constants = {}
    for index, operand in enumerate(operands):
        name = "" if operand is None else f"operand{index}"
        operand_names.append(name)
        if isinstance(operand, Input):
            inputs[name] = (operand.dtype, operand.shape)
        elif operand is not None:
            constants[name] = operand
    node = (op, ",".join(operand_names), ",".join("yzw"[:output_count]), attributes)
    outputs = {"y": (output_dtype, output_shape)}
    return add_extra_domains(save_onnx_model("m.onnx", inputs, outputs, [node], constants, opset=opset))


def make_case(op, operands, low, high, reaches_bounds=False, **options):
    """Return a case whose values must be within `low`..`high`, and include both if `reaches_bounds` is true."""
    input_index = [type(operand) for operand in operands].index(Input)
    return pytest.param(op, operands, low, high, reaches_bounds, options, id=f"{op}-{input_index}")


MATRIX = make_ones(4, 5)
UINT8_MATRIX = make_ones(2, 2, dtype=np.uint8)
SCALE_AND_ZERO_POINT = [F32(1), np.uint8(0)]
IDS = make_ones(1, 50, dtype=I32)
EMBEDDINGS = [make_ones(70, 4), make_ones(60, 4), make_ones(3, 4), make_ones(4), make_ones(4)]
BOXES_AND_SCORES = [F32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), make_ones(1, 1, 2)]
MEL_OPERANDS = [I64(8), I64(16), I64(8192), F32(0), F32(3000)]
QKV = [make_ones(1, 2, 4), make_ones(1, 50, 4), make_ones(1, 50, 4)]
QATTENTION_OPERANDS = [make_ones(40, 5, 4, dtype=np.uint8), make_ones(4, 12, dtype=np.uint8), make_ones(12)]
GQA_OPERANDS = [make_ones(1, 6, 48), None, None, None, None, I32([5]), I32(6), make_ones(7, 8), make_ones(7, 8)]
GQA_ATTRIBUTES = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1}
ONNX_CASES = [
    make_case("ReduceProd", [Input(F32, [60])], -2, 2),
    make_case(
        "BitShift",
        [make_ones(300, dtype=np.uint8), Input(np.uint8, LARGE_SHAPE)],
        0,
        7,
        reaches_bounds=True,
        output_dtype=np.uint8,
        direction="LEFT",
    ),
    make_case("Clip", [MATRIX, Input(), F32(1e-3)], -np.inf, 0),
    make_case("Clip", [MATRIX, F32(0), Input()], 1e-9, np.inf),
    make_case("Bernoulli", [Input(F32, LARGE_SHAPE)], 0, 1, reaches_bounds=True),
    make_case("NonMaxSuppression", [*BOXES_AND_SCORES, Input(I64, [1])], 1, 10, output_dtype=I64),
    make_case("NegativeLogLikelihoodLoss", [make_ones(2, 300), I64([0, 1]), Input(F32, LARGE_SHAPE)], 1e-9, np.inf),
    make_case("DequantizeLinear", [UINT8_MATRIX, Input()], 1e-9, 1),
    make_case(
        "QLinearMatMul",
        [UINT8_MATRIX, Input(), np.uint8(0), UINT8_MATRIX, *SCALE_AND_ZERO_POINT, *SCALE_AND_ZERO_POINT],
        1e-9,
        1,
        output_dtype=np.uint8,
    ),
    make_case(
        "GatherBlockQuantized",
        [make_ones(9, 16, dtype="u1"), Input(I64, LARGE_SHAPE), make_ones(9, 1)],
        0,
        8,
        reaches_bounds=True,
        bits=8,
        block_size=16,
        **MS_DOMAIN,
    ),
    make_case(
        "RoiAlign", [make_ones(3, 1, 4, 4), make_ones(300, 4), Input(I64, LARGE_SHAPE)], 0, 2, reaches_bounds=True
    ),
    make_case(
        "EmbedLayerNormalization",
        [Input(I32, [1, 50]), IDS, *EMBEDDINGS],
        0,
        69,
        reaches_bounds=True,
        output_count=2,
        **MS_DOMAIN,
    ),
    make_case(
        "EmbedLayerNormalization",
        [IDS, Input(I32, [1, 50]), *EMBEDDINGS],
        0,
        2,
        reaches_bounds=True,
        output_count=2,
        **MS_DOMAIN,
    ),
    make_case(
        "EmbedLayerNormalization",
        [IDS, IDS, *EMBEDDINGS, Input(I32, [1, 50])],
        0,
        1,
        reaches_bounds=True,
        output_count=2,
        **MS_DOMAIN,
    ),
    make_case(
        "EmbedLayerNormalization",
        [IDS, IDS, *EMBEDDINGS, IDS, Input(I32, [1, 50])],
        0,
        59,
        reaches_bounds=True,
        output_count=2,
        **MS_DOMAIN,
    ),
    make_case("GatherND", [MATRIX, Input(I64, [300, 2])], 0, 4, reaches_bounds=True),
    make_case("OneHot", [Input(I64, LARGE_SHAPE), I64(6), F32([0, 1])], 0, 5, reaches_bounds=True),
    make_case("Range", [Input(I64), I64(20), I64(1)], 0, 19, reaches_bounds=True, output_dtype=I64),
    make_case("Range", [I64(200), Input(I64), I64(1)], 201, 300, output_dtype=I64),
    make_case("CenterCropPad", [MATRIX, Input(I64, [2])], 1, 20),
    make_case("HannWindow", [Input(I64)], 2, 20),
    make_case("DFT", [make_ones(1, 8, 1), Input(I64)], 2, 20),
    make_case("MelWeightMatrix", [MEL_OPERANDS[0], Input(I64), *MEL_OPERANDS[2:]], 16, 64),
    make_case("MelWeightMatrix", [*MEL_OPERANDS[:4], Input()], 1, 4096),
    make_case("Trilu", [MATRIX, Input(I64)], -4, 4),
    make_case("Mul", [Input(F32, LARGE_SHAPE), F32(-1e9)], 0, 1, reaches_bounds=True),
    make_case("Cast", [Input(I64, LARGE_SHAPE)], 0, 1, reaches_bounds=True, output_dtype=bool, to=9),
    make_case(
        "MultiHeadAttention", [*QKV, None, Input(I32, [1, 50])], 0, 1, reaches_bounds=True, num_heads=2, **MS_DOMAIN
    ),
    make_case(
        "MultiHeadAttention",
        [make_ones(40, 2, 4), make_ones(40, 5, 4), make_ones(40, 5, 4), None, Input(I32, [40])],
        1,
        5,
        reaches_bounds=True,
        num_heads=2,
        **MS_DOMAIN,
    ),
    make_case(
        "Attention",
        [make_ones(40, 5, 4), make_ones(4, 12), make_ones(12), Input(I32, [40])],
        1,
        5,
        reaches_bounds=True,
        num_heads=2,
        **MS_DOMAIN,
    ),
    make_case(
        "RotaryEmbedding",
        [make_ones(9, 1, 6, 4), Input(I64, [9, 6]), make_ones(7, 2), make_ones(7, 2)],
        0,
        6,
        reaches_bounds=True,
        **MS_DOMAIN,
    ),
    make_case(
        "RotaryEmbedding",
        [make_ones(1, 1, 6, 4), Input(I64, [1]), make_ones(9, 2), make_ones(9, 2)],
        0,
        3,
        reaches_bounds=True,
        **MS_DOMAIN,
    ),
    make_case(
        "QAttention",
        [*QATTENTION_OPERANDS, F32(1), F32(1), Input(I32, [40])],
        1,
        5,
        reaches_bounds=True,
        num_heads=2,
        **MS_DOMAIN,
    ),
    make_case(
        "GroupQueryAttention",
        [*GQA_OPERANDS, Input(I64, [1, 6])],
        0,
        1,
        reaches_bounds=True,
        output_count=3,
        **GQA_ATTRIBUTES,
        **MS_DOMAIN,
    ),
    make_case("Slice", [MATRIX, I64([2]), Input(I64, [1]), I64([1])], 3, 5),
    make_case("Pow", [Input(F32, LARGE_SHAPE), F32(0.5)], 0, 8, reaches_bounds=True),
    make_case("Pow", [Input(F32, LARGE_SHAPE), F32(-0.5)], 1e-3, 8),
    make_case("Pow", [F32(0), Input(F32, LARGE_SHAPE)], 0, 4, reaches_bounds=True),
    make_case(
        "BitShift",
        [np.uint32(1), Input(np.uint32, LARGE_SHAPE)],
        0,
        31,
        reaches_bounds=True,
        output_dtype=np.uint32,
        direction="LEFT",
    ),
    make_case("Slice", [make_ones(50), Input(I64, [1]), I64([2])], 0, 1),
    make_case("Pad", [make_ones(1), Input(I64, [2])], 0, 3, reaches_bounds=True),
    make_case("Pad", [make_ones(50, 2), Input(I64, [2]), None, I64([1])], 0, 1, mode="reflect"),
    make_case("Upsample", [make_ones(1, 1, 2, 2), Input(F32, [4])], 1, 3, opset=9),
    make_case("Resize", [make_ones(1, 1, 2, 2), Input(F32, [4])], 0.5, 3, opset=10),
    make_case("Expand", [make_ones(1, 7), Input(I64, [2])], 2, 7),
    make_case("Slice", [MATRIX, I64([0]), I64([2]), Input(I64, [1])], 0, 1),
    make_case("ReduceSum", [make_ones(0, 0), Input(I64, [1])], 0, 1),
    make_case("Tile", [make_ones(3), Input(I64, [1])], 2, 5),
    make_case("Reshape", [make_ones(0, 3), Input(I64, [2])], -1, 1),
    make_case("ReduceMax", [make_ones(0, 3, 3), Input(I64, [1])], 1, 2),
    make_case("Col2Im", [make_ones(1, 6, 12), Input(I64, [2]), I64([1, 6])], 1, 17),
]


@pytest.mark.parametrize(("op", "operands", "low", "high", "reaches_bounds", "options"), ONNX_CASES)
def test_onnx_operand_varies_within_valid_range(op, operands, low, high, reaches_bounds, options):
    values = generate_valid_samples(build_single_node_model(op, operands, **options))
    assert low <= values.min() < values.max() <= high
    if reaches_bounds:
        assert (values.min(), values.max()) == (low, high)


@pytest.mark.parametrize(
    ("op", "operands", "options", "expected"),
    [
        ("Reshape", [make_ones(24), Input(I64, [3])], {"output_shape": [4, 2, 3]}, [4, 2, 3]),
        ("Expand", [make_ones(1), Input(I64, [1])], {"output_shape": [77]}, [77]),
        ("Expand", [make_ones(4, 77), Input(I64, [1])], {"output_shape": [4, 77]}, [77]),
        ("Tile", [make_ones(2), Input(I64, [1])], {"output_shape": [40]}, [20]),
        ("Col2Im", [make_ones(1, 1, 1), I64([1, 1]), Input(I64, [2])], {}, [1, 1]),
        ("Unsqueeze", [MATRIX, Input(I64, [1])], {"output_shape": [4, 1, 5]}, [1]),
        ("Col2Im", [make_ones(1, 2, 1), I64([1, 1]), Input(I64, [2])], {"output_shape": [1, 2, 1, 1]}, [1, 1]),
        ("STFT", [make_ones(1, 64, 1), I64(8), make_ones(5), Input(I64)], {}, 5),
        (
            "GroupQueryAttention",
            [*GQA_OPERANDS[:6], Input(I32), *GQA_OPERANDS[7:]],
            {"output_count": 3, **GQA_ATTRIBUTES, **MS_DOMAIN},
            6,
        ),
    ],
)
def test_operand_with_one_valid_value_gets_that_value(op, operands, options, expected):
    assert (generate_valid_samples(build_single_node_model(op, operands, **options)) == expected).all()


@pytest.mark.parametrize(
    ("op", "operands", "options", "mask_value"),
    [
        ("Compress", [make_ones(2), Input(bool, [2])], {}, True),
        ("Where", [Input(bool, [2]), F32(-1e9), make_ones(2)], {}, False),
        (
            "Attention",
            [make_ones(1, 1, 1, 4), make_ones(1, 1, 2, 4), make_ones(1, 1, 2, 4), Input(bool, [1, 2])],
            {"opset": 23},
            True,
        ),
    ],
)
def test_two_element_mask_always_keeps_one_position(op, operands, options, mask_value):
    session = Session(build_single_node_model(op, operands, **options))
    assert all(mask_value in session.random_inputs(seed, sample=2)[0] for seed in range(8))
    assert all(session.random_inputs(seed)[0].flat[0] == mask_value for seed in range(8))


def test_where_condition_without_mask_bias_is_not_mask():
    path = build_single_node_model("Where", [Input(bool, [2]), F32(1), F32(2)])
    assert set(generate_valid_samples(path)[:, 0]) == {False, True}


def test_loss_has_label_that_is_not_ignored():
    path = build_single_node_model("NegativeLogLikelihoodLoss", [make_ones(1, 2), Input(I64, [1])], ignore_index=0)
    assert (generate_valid_samples(path) == 1).all()


@pytest.mark.parametrize(("op", "constants"), [("Reciprocal", []), ("Pow", [F32(-1)])])
def test_divisor_is_not_close_to_zero(op, constants):
    assert abs(generate_valid_samples(build_single_node_model(op, [Input(F32, [9999]), *constants]))).min() > 1e-3


@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_exp_does_not_overflow(dtype):
    tensor = (dtype, LARGE_SHAPE)
    nodes = [("Mul", "x,c", "a"), ("Exp", "a", "y")]
    outputs = {"y": tensor, "a": tensor} if dtype is np.float16 else {"y": tensor}  # the limit needs a declared type
    path = save_onnx_model("m.onnx", {"x": tensor}, outputs, nodes, {"c": dtype(50)})
    assert generate_valid_samples(path).max() < 2


def test_resize_roi_is_within_image():
    operands = [make_ones(1, 1, 4, 4), Input(F32, [8]), None, I64([1, 1, 3, 3])]
    path = build_single_node_model("Resize", operands, coordinate_transformation_mode="tf_crop_and_resize")
    starts, ends = np.hsplit(generate_valid_samples(path), 2)
    assert ((starts >= 0) & (starts < ends) & (ends <= 1)).all()


def test_mask_length_is_within_compared_positions():
    path = build_single_node_model("Less", [np.arange(12), Input(I64, [300, 1])], output_dtype=bool)
    values = generate_valid_samples(path)
    assert (values.min(), values.max()) == (1, 12)


def test_mask_length_is_within_dynamic_sequence_length():
    nodes = [("Size", "tokens", "n"), ("Range", "zero,n,one", "positions"), ("Less", "positions,x", "y")]
    inputs = {"x": (I64, [300, 1]), "tokens": (F32, [1, "length"])}
    path = save_onnx_model("m.onnx", inputs, {"y": (bool, None)}, nodes, {"zero": I64(0), "one": I64(1)})
    assert Session(path).random_inputs(dims={"length": 21})["x"].max() == 21


@pytest.mark.parametrize(("operands", "low", "high"), [("x,true,one", 1, 10), ("one,true,x", 0, 99)])
def test_loop_trip_count_is_small_and_carried_integer_is_non_negative(operands, low, high):
    body = build_onnx_graph(
        {"i": (I64, []), "condition": (bool, []), "v": (I64, [])},
        {"next_condition": (bool, []), "w": (I64, [])},
        [("Identity", "condition", "next_condition"), ("Neg", "v", "w")],
    )
    constants = {"true": np.array(True), "one": I64(1)}
    values = generate_valid_samples(build_model([("Loop", operands, "y", {"body": body})], I64, [], constants, I64))
    assert low <= values.min() < values.max() <= high


@pytest.mark.parametrize(
    ("op", "operands", "output_shape", "bounds", "options"),
    [
        ("SCATTER_ND", [Input(I32, [50, 1]), make_ones(50), I32([7])], [7], (0, 6), {}),
        ("SCATTER_ND", [I32([[0]]), make_ones(1), Input(I32, [1])], [7], (7, 7), {}),
        ("SCATTER_ND", [Input(I32, [50, 1]), make_ones(50), I32([7])], [-1], (0, 6), {}),
        ("DYNAMIC_UPDATE_SLICE", [make_ones(6), make_ones(4), Input(I32, [1])], [6], (0, 2), {}),
        ("UNSORTED_SEGMENT_SUM", [make_ones(50), Input(I32, [50]), I32(5)], [5], (0, 4), {}),
        ("UNSORTED_SEGMENT_SUM", [make_ones(2), I32([0, 7]), Input(I32)], [8], (8, 8), {}),
        ("SEGMENT_SUM", [make_ones(3), Input(I32, [3])], [-1], (0, 2), {}),
        ("SLICE", [make_ones(6), Input(I32, [1]), I32([4])], [4], (0, 2), {}),
        ("SLICE", [make_ones(6), I32([4]), Input(I32, [1])], [-1], (1, 2), {}),
        ("SPLIT", [Input(I32), MATRIX], [-1, -1], (0, 1), {"options": "Split", "numSplits": 1}),
        ("TRANSPOSE", [MATRIX, Input(I32, [2])], [-1, -1], (0, 1), {}),
        ("MIRROR_PAD", [make_ones(1, 3), Input(I32, [2, 2])], [-1, -1], (0, 2), {"options": "MirrorPad"}),
        (
            "SPLIT_V",
            [make_ones(4, 1), Input(I32, [1]), I32(1)],
            [-1, -1],
            (1, 1),
            {"options": "SplitV", "numSplits": 1},
        ),
    ],
)
def test_tflite_operand_covers_valid_range(op, operands, output_shape, bounds, options):
    model = FlatModel()
    tensor_indices = []
    for operand in operands:
        if isinstance(operand, Input):
            tensor_indices.append(model.add_input("x", operand.dtype, operand.shape))
        else:
            tensor_indices.append(model.add_constant("c", operand))
    output = model.add_operator(op, tensor_indices, model.add_tensor("y", F32, output_shape), **options)
    values = generate_valid_samples(model.save_model("m.tflite", output))
    assert (values.min(), values.max()) == bounds


def test_tflite_while_integers_are_non_negative():
    main = FlatModel()
    condition = FlatModel()
    body = FlatModel()
    condition.model = main.model
    body.model = main.model
    main.model.subgraphs = [main.graph, condition.graph, body.graph]
    condition.add_input("i", I32, LARGE_SHAPE)
    condition.graph.outputs = [condition.add_constant("false", False)]
    body.graph.outputs = [body.add_input("i", I32, LARGE_SHAPE)]
    x = main.add_input("x", I32, LARGE_SHAPE)
    y = main.add_tensor("y", I32, LARGE_SHAPE)
    main.add_operator("WHILE", [x], y, "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    assert generate_valid_samples(main.save_model("m", y)).min() == 0


def test_first_label_varies_without_ignore_index():
    path = build_single_node_model("NegativeLogLikelihoodLoss", [make_ones(1, 2), Input(I64, [1])])
    assert set(generate_valid_samples(path).flat) == {0, 1}


def test_tflite_slice_begin_and_size_are_consistent():
    model = FlatModel()
    operands = [
        model.add_constant("data", make_ones(6)),
        model.add_input("begin", I32, [1]),
        model.add_input("size", I32, [1]),
    ]
    session = Session(model.save_model("m", model.add_operator("SLICE", operands, model.add_tensor("y", F32, [-1]))))
    samples = [session.random_inputs(seed) for seed in range(8)]
    assert all(inputs["begin"] + inputs["size"] <= 6 for inputs in samples)
    assert max(inputs["begin"] for inputs in samples) > 0


def test_empty_roi_operand_gets_no_exact_values():
    path = build_single_node_model("Resize", [make_ones(1, 1, 2, 2), Input(F32, [0]), None, I64([1, 1, 3, 3])])
    (constraint,) = create_generator(path).compute_constraints([(0,)], [1, 0, 0])
    assert constraint.exact_values is None


def test_coordinates_into_tensor_of_unknown_shape_are_zero():
    model = FlatModel()
    operands = [
        model.add_input("x", I32, [9, 1]),
        model.add_constant("updates", make_ones(9)),
        model.add_input("shape", I32, [1]),
    ]
    path = model.save_model("m", model.add_operator("SCATTER_ND", operands, model.add_tensor("y", F32, [-1])))
    assert not generate_valid_samples(path).any()


def test_encoder_without_keys_can_be_inspected():
    path = build_single_node_model("LabelEncoder", [Input(I64, [9])], domain="ai.onnx.ml")
    assert "random 0..99" in run_cli("inspect", path)
