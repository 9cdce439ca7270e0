"""How constraints propagate backward through operators, for whole tensors and for single columns."""

from itertools import pairwise

import numpy as np
import pytest

from nnpkg_run import Session
from testdata.builders import FlatModel, save_onnx_model
from tests.generation.single_input_models import (
    I32,
    I64,
    ML_DOMAIN,
    MS_DOMAIN,
    build_model,
    describe_input,
    generate_valid_input,
    generate_valid_samples,
)
from tests.harness import F32

TO_FLOAT = {"to": 1}
TO_INT64 = {"to": 7}
TO_BOOL = {"to": 9}
CONSTANTS = {
    "table": np.ones(50, F32),
    "small_table": np.ones(3, F32),
    "true": np.array(True),
    "max_index": I64(49),
    **{f"i{value}": I64([value]) for value in (-1, 0, 1, 2, 3, 5, 100)},
    **{f"f{value}": F32(value) for value in (-20, 0, 1, 2, 300)},
    "epsilon": F32(1e-6),
}


@pytest.mark.parametrize(
    ("nodes", "dtype", "expected_range"),
    [
        ([("Floor", "x", "f"), ("Cast", "f", "i", TO_INT64)], F32, (0, 49)),
        ([("Transpose", "x", "i")], I64, (0, 49)),
        ([("ReduceMax", "x", "i")], I64, (0, 49)),
        ([("Where", "true,x,i5", "i")], I64, (0, 49)),
        ([("Concat", "i5,x", "i", {"axis": 0})], I64, (0, 49)),
        ([("TopK", "x,i5", "i,positions")], I64, (0, 49)),
        ([("Neg", "x", "i")], I64, (-49, 0)),
        ([("Abs", "x", "i")], I64, (-49, 49)),
        ([("Relu", "x", "i")], I32, (-99, 49)),
        ([("Min", "x,max_index", "i")], I64, (0, 99)),
        ([("Max", "x,i0", "i")], I64, (-99, 49)),
        ([("Clip", "x,,max_index", "i")], I64, (0, 99)),
        ([("Div", "x,i2", "i")], I64, (0, 98)),
        ([("Mul", "x,i0", "i")], I64, (-99, 99)),
        ([("Sub", "x,i5", "a"), ("Abs", "a", "b"), ("Sub", "b,i5", "i")], I64, (10, 59)),
    ],
)
def test_index_range_propagates_through_operator(nodes, dtype, expected_range):
    values = generate_valid_samples(build_model([*nodes, ("Gather", "table,i", "y")], dtype, [300], CONSTANTS))
    assert (values.min(), values.max()) == expected_range


def test_log_domain_propagates_through_sum():
    assert generate_valid_samples(build_model([("Sum", "x,x", "s"), ("Log", "s", "y")], F32, [300])).min() > 0


def test_mask_propagates_through_logical_operators():
    nodes = [("Not", "x", "n"), ("And", "n,true", "keep"), ("Where", "keep,f1,bias", "s"), ("Softmax", "s", "y")]
    assert generate_valid_samples(build_model(nodes, bool, [50, 2], CONSTANTS | {"bias": F32("-inf")})).any()


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([("Abs", "x", "a"), ("Log", "a", "y")], "random -8..8, sigma 2.5 without 0, the domain of Log 'log1'"),
        (
            [("Relu", "x", "a"), ("Reciprocal", "a", "y")],
            "random 0..8 without 0, a divisor in Reciprocal 'reciprocal1'",
        ),
        ([("Max", "x,epsilon", "a"), ("Log", "a", "y")], "random -8..8, sigma 2.5"),
        ([("ReduceSum", "x", "a"), ("Div", "f1,a", "y")], "random 0..8, a divisor in Div 'div1'"),
        ([("Sub", "f-20,x", "a"), ("Sqrt", "a", "y")], "random -36..-20, the domain of Sqrt 'sqrt1'"),
        ([("Min", "x,f300", "y")], "random -8..8, sigma 2.5"),
        ([("Greater", "x,f1", "a"), ("Cast", "a", "y", TO_FLOAT)], "random -8..8, sigma 2.5"),
        ([("MatMul", "x,signed", "a"), ("Sqrt", "a", "y")], "random -8..8, sigma 2.5"),
        ([("Mul", "x,signed", "a"), ("Sub", "a,f1", "b"), ("Sqrt", "b", "y")], "random -8..8, sigma 2.5"),
        ([("Sub", "x,signed", "y")], "random -8..8, sigma 2.5"),
        (
            [("Mul", "x,f2", "a"), ("QuantizeLinear", "a,f300", "q"), ("Cast", "q", "y", TO_FLOAT)],
            "random -3825..3825, sigma 956.25",
        ),
    ],
)
def test_float_range_is_no_narrower_than_necessary(nodes, expected):
    path = build_model(nodes, F32, [100, 2], CONSTANTS | {"signed": F32([1, -1])})
    assert describe_input(path) == expected


def test_quantized_weights_below_zero_point_do_not_propagate_sign():
    model = FlatModel()
    quantized = model.add_constant("weights", np.uint8([[100, 200]]), 0.1, 128)
    weights = model.add_operator("DEQUANTIZE", [quantized], model.add_tensor("w", F32, [1, 2]))
    operands = [model.add_input("x", F32, [50, 2]), weights, -1]
    product = model.add_operator("FULLY_CONNECTED", operands, model.add_tensor("m", F32, [50, 1]), "FullyConnected")
    path = model.save_model("m", model.add_operator("SQRT", [product], model.add_tensor("y", F32, [50, 1])))
    assert Session(path).random_inputs()[0].min() < 0


def test_quantized_constant_is_dequantized_before_inversion():
    model = FlatModel()
    operands = [model.add_input("x", np.int8, [300], 1.0), model.add_constant("c", np.int8([20]), 0.5)]
    total = model.add_operator("ADD", operands, model.add_tensor("sum", np.int8, [300], 1.0), "Add")
    real = model.add_operator("DEQUANTIZE", [total], model.add_tensor("real", F32, [300]))
    path = model.save_model("m", model.add_operator("SQRT", [real], model.add_tensor("y", F32, [300])))
    assert generate_valid_input(path).min() == -10


def test_tflite_quantize_widens_sigma():
    model = FlatModel()
    output = model.add_operator("QUANTIZE", [model.add_input("x", F32, [9])], model.add_tensor("y", np.int8, [9], 8.0))
    assert "sigma 51" in describe_input(model.save_model("m", output))


def test_clamped_size_keeps_its_range():
    nodes = [("Max", "x,i1", "n"), ("ConstantOfShape", "n", "y")]
    assert generate_valid_samples(build_model(nodes, I64, [1], CONSTANTS)).min() == 1


def test_exact_shape_propagates_through_addition():
    nodes = [("Add", "x,i1", "shape"), ("Reshape", "table,shape", "y")]
    path = save_onnx_model("m.onnx", {"x": (I64, [2])}, {"y": (F32, [5, 10]), "shape": (I64, [2])}, nodes, CONSTANTS)
    assert generate_valid_input(path).tolist() == [4, 9]


def test_ids_compared_with_padding_are_not_mask():
    nodes = [("Equal", "x,i5", "is_padding"), ("Where", "is_padding,bias,f1", "y")]
    assert generate_valid_input(build_model(nodes, I64, [300], CONSTANTS | {"bias": F32(-1e9)})).max() == 99


@pytest.mark.parametrize(
    ("first_use", "expected_range"),
    [
        (("Acos", "x", "a"), (-1, 1)),
        (("Cast", "x", "a", TO_BOOL), (300, 316)),  # the heuristic range of a mask is dropped
    ],
)
def test_first_non_heuristic_range_is_kept_if_ranges_are_disjoint(first_use, expected_range):
    nodes = [first_use, ("Sub", "x,f300", "b"), ("Sqrt", "b", "y")]
    values = Session(build_model(nodes, F32, [99], CONSTANTS)).random_inputs()[0]
    assert (values.min(), values.max()) == expected_range


@pytest.mark.parametrize(
    ("nodes", "width", "expected_maxima"),
    [
        ([("Add", "x,i1", "pair")], 2, [48, 1]),
        ([("Slice", "x,i0,i3,i1,i2", "pair")], 3, [49, 99, 2]),
        ([("Split", "x,sizes", "first,pair", {"axis": 1})], 3, [99, 49, 2]),
        ([("Gather", "x,rows", "pair", {"axis": 0})], 2, [2, 2]),
        ([("Split", "x", "first,pair", {"axis": 0, "num_outputs": 2})], 2, [2, 2]),
        ([("Transpose", "x", "t", {"perm": [0, 1]}), ("Gather", "t,rows", "pair", {"axis": 1})], 2, [2, 2]),
        ([("Concat", "x,x", "pair", {"axis": 0})], 2, [2, 2]),
    ],
)
def test_column_ranges_propagate_through_operator(nodes, width, expected_maxima):
    """`nodes` compute `pair`, whose two columns are coordinates in a 50x3 matrix."""
    constants = CONSTANTS | {"sizes": I64([1, 2]), "rows": I64([1, 1]), "matrix": np.ones((50, 3), F32)}
    nodes = [*nodes, ("Reshape", "pair,pair_shape", "coordinates"), ("GatherND", "matrix,coordinates", "y")]
    path = build_model(nodes, I64, [300, width], constants | {"pair_shape": I64([-1, 2])})
    assert generate_valid_input(path).max(axis=0).tolist() == expected_maxima


@pytest.mark.parametrize(
    ("op", "operands", "options", "expected_maxima"),
    [
        ("SLICE", [[0, 1], [-1, 1]], {}, [99, 2, 99]),
        ("SLICE", [[0, 2], [-1, -1]], {}, [99, 99, 2]),
        ("STRIDED_SLICE", [[0, 2], [300, 1], [1, 1]], {"options": "StridedSlice", "beginMask": 2}, [2, 99, 99]),
        ("STRIDED_SLICE", [[0, 2], [300, 0], [1, 1]], {"options": "StridedSlice", "endMask": 2}, [99, 99, 2]),
        ("STRIDED_SLICE", [[0, 1], [300, 0], [1, -1]], {"options": "StridedSlice", "endMask": 2}, [2, 2, 99]),
        ("STRIDED_SLICE", [[0, -1], [300, 0], [1, 1]], {"options": "StridedSlice", "shrinkAxisMask": 2}, [99, 99, 2]),
        ("SPLIT_V", [[2, 1], 1], {"options": "SplitV", "numSplits": 2}, [99, 99, 2]),
        ("SPLIT_V", [[-1, 1], 1], {"options": "SplitV", "numSplits": 2}, [2, 2, 2]),
    ],
)
def test_tflite_slice_constrains_selected_column(op, operands, options, expected_maxima):
    model = FlatModel()
    inputs = [model.add_input("x", I32, [300, 3]), *(model.add_constant("c", I32(values)) for values in operands)]
    ids = model.add_tensor("ids", I32, [300, 1])
    outputs = [model.add_tensor("rest", I32, [300, 2]), ids] if op == "SPLIT_V" else ids
    model.add_operator(op, inputs, outputs, **options)
    table = model.add_constant("table", np.ones(3, F32))
    output = model.add_operator("GATHER", [table, ids], model.add_tensor("y", F32, [300, 1]))
    assert generate_valid_input(model.save_model("m", output)).max(axis=0).tolist() == expected_maxima


def test_tflite_pack_operand_gets_range_of_its_column():
    model = FlatModel()
    operands = [model.add_constant("rows", np.zeros(300, I32)), model.add_input("x", I32, [300])]
    pairs = model.add_operator(
        "PACK", operands, model.add_tensor("pairs", I32, [300, 2]), "Pack", valuesCount=2, axis=1
    )
    table = model.add_constant("table", np.ones((7, 3), F32))
    output = model.add_operator("GATHER_ND", [table, pairs], model.add_tensor("y", F32, [300]))
    assert generate_valid_input(model.save_model("m", output)).max() == 2


def test_float_that_is_cast_to_integer_divisor_is_integral():
    nodes = [("Cast", "x", "i", TO_INT64), ("Div", "i100,i", "y")]
    assert abs(generate_valid_input(build_model(nodes, F32, [300], CONSTANTS, I64))).min() == 1


def test_shape_operand_is_found_through_cast():
    nodes = [("Cast", "x", "shape", TO_INT64), ("Reshape", "table,shape", "y")]
    assert generate_valid_input(build_model(nodes, I32, [2], CONSTANTS)).prod() == 50


def build_reshape_model(shape_node, output_shape, element_count=50):
    """Build a Reshape whose two-element shape operand `shape_node` computes from the one-element input."""
    outputs = {"y": (F32, output_shape), "shape": (I64, [2])}
    constants = CONSTANTS | {"data": np.ones(element_count, F32), "offsets": I64([0, 5])}
    return save_onnx_model(
        "m.onnx", {"x": (I64, [1])}, outputs, [shape_node, ("Reshape", "data,shape", "y")], constants
    )


def test_concatenated_size_matches_declared_shape():
    assert generate_valid_input(build_reshape_model(("Concat", "i2,x", "shape", {"axis": 0}), [2, 25])) == 25


def test_concatenated_size_is_small_without_declared_shape():
    path = build_reshape_model(("Concat", "i-1,x", "shape", {"axis": 0}), None, element_count=840)
    assert generate_valid_samples(path).max() <= 8


def test_size_that_is_broadcast_into_shape_gets_range():
    path = build_reshape_model(("Add", "x,offsets", "shape"), [5, 10])
    assert 1 <= Session(path).random_inputs()[0].item() <= 3


def test_constraint_on_gathered_values_does_not_apply_to_indices():
    nodes = [("Gather", "ids,x", "i"), ("Gather", "small_table,i", "y")]
    assert generate_valid_input(build_model(nodes, I64, [300], CONSTANTS | {"ids": np.zeros(50, I64)})).max() == 49


def test_weights_are_not_loaded_for_constraint_that_cannot_propagate(monkeypatch):
    nodes = [("MatMul", "x,weights", "a"), ("Acos", "a", "y")]
    session = Session(build_model(nodes, F32, [1, 2], {"weights": F32([1, 1])}))
    monkeypatch.setattr(type(session.pipeline.graphs[0]), "load_constant", None)
    assert session.random_inputs()[0].shape == (1, 2)


def test_deep_graph_with_shared_tensors_is_analyzed():
    """Without a cache this takes 2**100 steps, and without a depth limit it exceeds Python's recursion limit."""
    names = ["x", *(f"t{index}" for index in range(1100)), "y"]
    nodes = [("Max", f"{source},{source}", target) for source, target in pairwise(names)]
    assert generate_valid_input(build_model(nodes, F32, [9])).max() == 8


def test_table_size_is_propagated_through_operator_without_onnx_shape_inference():
    nodes = [("Gelu", "table", "computed", MS_DOMAIN), ("Gather", "computed,x", "y")]
    assert generate_valid_input(build_model(nodes, I64, [300], CONSTANTS)).max() == 49


@pytest.mark.parametrize(
    ("nodes", "expected_range"),
    [
        ([("NonZero", "table", "data"), ("Slice", "data,x,i100", "s")], (0, 0)),
        ([("Add", "x,i1", "end"), ("Slice", "table,i0,end", "s")], (0, 7)),
        ([("Add", "x,x", "end"), ("Slice", "table,x,end", "s")], (0, 49)),
        ([("Add", "x,i2", "end"), ("Slice", "matrix,x,end,i1", "s")], (0, 1)),
    ],
)
def test_computed_slice_bound_stays_within_data(nodes, expected_range):
    constants = CONSTANTS | {"matrix": np.ones((50, 3), F32)}
    values = generate_valid_samples(build_model([*nodes, ("Cast", "s", "y", TO_FLOAT)], I64, [1], constants))
    assert expected_range[0] <= values.min() <= values.max() <= expected_range[1]


def test_quantize_with_computed_scale_leaves_input_unconstrained():
    nodes = [("Abs", "f300", "scale"), ("QuantizeLinear", "x,scale", "y")]
    assert describe_input(build_model(nodes, F32, [9], CONSTANTS, np.uint8)) == "random -8..8, sigma 2.5"


def test_shift_of_undeclared_type_is_valid_for_eight_bits():
    nodes = [("Abs", "c", "a"), ("BitShift", "a,x", "y", {"direction": "LEFT"})]
    assert generate_valid_input(build_model(nodes, np.uint8, [99], {"c": np.uint8(1)}, np.uint8)).max() == 7


@pytest.mark.parametrize("operands", ["x,computed,i2,i1", "x,i2,i0,i1,computed"])
def test_slice_with_computed_operand_constrains_all_columns(operands):
    nodes = [("Neg", "i1", "computed"), ("Slice", operands, "i"), ("Gather", "small_table,i", "y")]
    assert generate_valid_input(build_model(nodes, I64, [99, 3], CONSTANTS)).max(axis=0).tolist() == [2, 2, 2]


def test_columns_are_merged_through_reshape_of_unknown_output_shape():
    nodes = [
        ("NonZero", "small_table", "indices"),
        ("Squeeze", "indices", "axes"),
        ("ReduceMax", "axes", "size"),
        ("Reshape", "x,size", "row"),
        ("Scaler", "row", "y", {"offset": [5e4, 5e4], "scale": [1.0, 1.0], **ML_DOMAIN}),
    ]
    assert generate_valid_input(build_model(nodes, F32, [2], CONSTANTS)).max() > 4e4


def test_table_size_comes_from_onnx_shape_inference_for_operator_without_shape_rule():
    nodes = [("Det", "matrices", "computed"), ("Gather", "computed,x", "y")]
    assert generate_valid_input(build_model(nodes, I64, [300], {"matrices": np.ones((50, 2, 2), F32)})).max() == 49


def test_logarithm_of_size_is_small():
    nodes = [("Exp", "x", "limit"), ("Range", "f0,limit,f1", "y")]
    assert describe_input(build_model(nodes, F32, [], CONSTANTS)).startswith("random 0.5..1.5")


def test_columns_are_merged_through_concat_of_unknown_shape():
    nodes = [
        ("Compress", "x,keep", "rows", {"axis": 0}),
        ("Concat", "rows,rows", "pairs", {"axis": 1}),
        ("Scaler", "pairs", "y", {"offset": [5e4, 5e4], "scale": [1.0, 1.0], **ML_DOMAIN}),
    ]
    assert generate_valid_input(build_model(nodes, F32, [9, 1], {"keep": np.ones(9, bool)})).max() > 4e4
