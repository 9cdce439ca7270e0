"""Generated inputs contain the values at which a graph's behaviour changes, separately for each column."""

import numpy as np
import pytest

from nnpkg_run import Session
from testdata.builders import FlatModel, add_extra_domains, build_onnx_graph, save_onnx_model
from tests.generation.single_input_models import (
    I32,
    I64,
    ML_DOMAIN,
    MS_DOMAIN,
    build_model,
    describe_input,
    generate_valid_input,
)
from tests.harness import F32


def test_scalar_alternates_between_compared_constant_and_random_value():
    nodes = [("Sub", "x,one", "d"), ("Equal", "d,rate", "y")]
    path = build_model(nodes, I64, [], {"one": I64(1), "rate": I64(16000)}, bool)
    assert generate_valid_input(path, sample=0) == 16001
    assert generate_valid_input(path, sample=1) != 16001


def test_floats_equal_compared_constant_and_straddle_threshold():
    nodes = [("Equal", "x,label", "a"), ("Abs", "x", "size"), ("Greater", "size,limit", "b"), ("Or", "a,b", "y")]
    values = generate_valid_input(build_model(nodes, F32, [1, 40], {"label": F32(-1.5), "limit": F32(300)}, bool))
    assert -1.5 in values
    assert values.min() < -300 < 300 < values.max()
    assert 300 not in values


def test_threshold_for_probabilities_is_in_unit_interval():
    nodes = [("Sigmoid", "logits", "p"), ("Greater", "p,x", "y")]
    assert 0 < generate_valid_input(build_model(nodes, F32, [], {"logits": F32([1, 2])}, bool)) < 1


def test_inputs_reach_every_leaf_of_tree():
    tree = {
        "n_targets": 1,
        "nodes_treeids": [0] * 5,
        "nodes_nodeids": range(5),
        "nodes_featureids": [0, 1, 0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_EQ", "LEAF", "LEAF", "LEAF"],
        "nodes_values": [5e4, 77.0, 0, 0, 0],
        "nodes_truenodeids": [1, 3, 0, 0, 0],
        "nodes_falsenodeids": [2, 4, 0, 0, 0],
        "target_ids": [0] * 3,
        "target_treeids": [0] * 3,
        "target_nodeids": [2, 3, 4],
        "target_weights": [1.0, 2.0, 3.0],
    }
    scaler = {"offset": [9e5, 0.0], "scale": [0.5, 1.0]}
    nodes = [("Scaler", "x", "s", scaler | ML_DOMAIN), ("TreeEnsembleRegressor", "s", "y", tree | ML_DOMAIN)]
    session = Session(build_model(nodes, F32, [200, 2]))
    assert set(session.run(session.random_inputs())[0].flat) == {1, 2, 3}


def test_columns_are_near_scaler_means():
    nodes = [("Scaler", "x", "y", {"offset": [5e4, -3.0], "scale": [1e-3, 1.0], **ML_DOMAIN})]
    values = generate_valid_input(build_model(nodes, F32, [200, 2]))
    assert 4e4 < np.median(values[:, 0]) < 6e4
    assert -6 < np.median(values[:, 1]) < 0


def test_single_scaler_mean_applies_to_all_columns():
    nodes = [("Scaler", "x", "y", {"offset": [5e4], "scale": [1.0], **ML_DOMAIN})]
    assert np.median(generate_valid_input(build_model(nodes, F32, [200, 2])), axis=0).min() > 4e4


def test_values_exceed_binarizer_threshold():
    nodes = [("Binarizer", "x", "y", {"threshold": 90.0, **ML_DOMAIN})]
    assert generate_valid_input(build_model(nodes, F32, [9])).max() > 90


def test_each_column_has_categories_of_its_encoder():
    nodes = [
        ("ArrayFeatureExtractor", "x,first", "a", ML_DOMAIN),
        ("OneHotEncoder", "a", "p", {"cats_strings": ["oslo", "rome"], "zeros": 0, **ML_DOMAIN}),
        ("Slice", "x,second,end,second", "b"),
        ("LabelEncoder", "b", "q", {"keys_strings": ["yes"], "values_floats": [1.0], **ML_DOMAIN}),
        ("Mul", "p,q", "y"),
    ]
    constants = {"first": I64([0]), "second": I64([1]), "end": I64([2])}
    values = generate_valid_input(build_model(nodes, object, [99, 2], constants))
    assert set(values[:, 0]) == {"oslo", "rome"}
    assert "yes" in values[:, 1]
    assert len(set(values[:, 1])) > 2


@pytest.mark.parametrize(("dtype", "output_dtype", "expected"), [(object, I64, "oslo"), (I64, object, 777)])
def test_category_mapper_keys_depend_on_input_type(dtype, output_dtype, expected):
    nodes = [("CategoryMapper", "x", "y", {"cats_strings": ["oslo"], "cats_int64s": [777], **ML_DOMAIN})]
    assert expected in Session(build_model(nodes, dtype, [20], output_dtype=output_dtype)).random_inputs()[0]


def test_strings_that_are_parsed_match_numeric_categories():
    nodes = [
        ("Cast", "x", "i", {"to": 7}),
        ("OneHotEncoder", "i", "y", {"cats_int64s": [777], "zeros": 0, **ML_DOMAIN}),
    ]
    assert set(generate_valid_input(build_model(nodes, object, [5]))) == {"777"}


def test_integer_input_contains_missing_value_of_imputer():
    nodes = [("Imputer", "x", "y", {"imputed_value_int64s": [1], "replaced_value_int64": -999, **ML_DOMAIN})]
    assert -999 in generate_valid_input(build_model(nodes, I64, [20, 1], output_dtype=I64))


def test_texts_consist_of_vocabulary_words():
    vectorizer = {
        "pool_strings": ["good", "bad", "plot"],
        "ngram_counts": [0],
        "ngram_indexes": [0, 1, 2],
        "mode": "TF",
        "min_gram_length": 1,
        "max_gram_length": 1,
        "max_skip_count": 0,
    }
    nodes = [
        ("StringNormalizer", "x", "n", {"locale": "C"}),
        ("Tokenizer", "n", "t", {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "[a-z]+", **MS_DOMAIN}),
        ("TfIdfVectorizer", "t", "y", vectorizer),
    ]
    session = Session(build_model(nodes, object, [4]))
    assert session.run(session.random_inputs())[0].sum(axis=0).min() > 0
    assert "the vocabulary of TfIdfVectorizer" in describe_input("m.onnx")


TWO_LOOKUPS = [("Gather", "large,a", "p"), ("Gather", "small,b", "q"), ("Add", "p,q", "y")]


@pytest.mark.parametrize(
    "nodes",
    [
        [("Add", "x,offsets", "i"), ("Gather", "concatenated,i", "y")],
        [("Split", "x", "a,b", {"axis": 1, "num_outputs": 2}), *TWO_LOOKUPS],
        [("Gather", "x,zero", "a", {"axis": -1}), ("Gather", "x,one", "b", {"axis": 1}), *TWO_LOOKUPS],
    ],
)
def test_each_index_column_covers_its_table(nodes):
    constants = {
        "concatenated": np.ones(53, F32),
        "large": np.ones(50, F32),
        "small": np.ones(3, F32),
        "offsets": I64([0, 50]),
        "zero": I64(0),
        "one": I64(1),
    }
    values = generate_valid_input(build_model(nodes, I64, [2000, 2], constants))
    assert set(values[:, 0]) == set(range(50))
    assert set(values[:, 1]) == set(range(3))


def test_each_index_column_of_tflite_input_covers_its_table():
    model = FlatModel()
    x = model.add_input("x", I32, [2000, 2])
    outputs = []
    for column, row_count in enumerate((50, 3)):
        bounds = [model.add_constant("c", I32(values)) for values in ([0, column], [0, column + 1], [1, 1])]
        ids = model.add_tensor("ids", I32, [2000])
        model.add_operator("STRIDED_SLICE", [x, *bounds], ids, "StridedSlice", beginMask=1, endMask=1, shrinkAxisMask=2)
        table = model.add_constant("t", np.ones(row_count, F32))
        outputs.append(model.add_operator("GATHER", [table, ids], model.add_tensor("y", F32, [2000])))
    assert generate_valid_input(model.save_model("m", *outputs)).max(axis=0).tolist() == [49, 2]


def test_embedding_bag_offsets_ascend_from_zero():
    body_nodes = [
        ("Add", "i,one", "j"),
        ("Gather", "x,i", "a"),
        ("Gather", "x,j", "b"),
        ("Identity", "condition", "next_condition"),
        ("Unsqueeze", "a,axis", "start"),
        ("Unsqueeze", "b,axis", "end"),
        ("Slice", "items,start,end", "bag"),
        ("ReduceMean", "bag", "mean"),
    ]
    body_outputs = {"next_condition": (bool, []), "mean": (F32, [1])}
    body = build_onnx_graph({"i": (I64, []), "condition": (bool, [])}, body_outputs, body_nodes)
    constants = {"one": I64(1), "four": I64(4), "axis": I64([0]), "items": np.ones(20, F32), "true": np.array(True)}
    offsets = generate_valid_input(build_model([("Loop", "four,true", "y", {"body": body})], I64, [5], constants))
    assert offsets[0] == 0
    assert (np.diff(offsets) > 0).all()
    assert offsets[-1] < 20


@pytest.mark.parametrize("op", ["Mul", "Add", "Sub", "Div"])
def test_length_computed_from_two_inputs_exceeds_one(op):
    nodes = [(op, "a,b", "n"), ("Range", "zero,n,one", "y")]
    inputs = {"a": (I64, []), "b": (I64, [])}
    session = Session(save_onnx_model("m.onnx", inputs, {"y": (I64, None)}, nodes, {"zero": I64(0), "one": I64(1)}))
    assert min(session.run(session.random_inputs(seed))[0].size for seed in range(8)) > 1


def test_cache_positions_are_distinct_and_non_negative():
    nodes = [
        ("Less", "x,zero", "is_negative"),
        ("Add", "x,size", "wrapped"),
        ("Where", "is_negative,wrapped,x", "p"),
        ("Unsqueeze", "p,last", "column"),
        ("Concat", "rows,column", "indices", {"axis": -1}),
        ("ScatterND", "cache,indices,updates", "y"),
    ]
    constants = {
        "zero": I64(0),
        "size": I64(9),
        "last": I64([-1]),
        "rows": np.zeros((6, 1), I64),
        "cache": np.zeros((1, 9), F32),
        "updates": np.ones(6, F32),
    }
    path = build_model(nodes, I64, [6], constants)
    for sample in range(4):
        assert len(set(generate_valid_input(path, sample=sample)) & set(range(9))) == 6


@pytest.mark.parametrize("format", ["onnx", "external", "tflite"])
def test_log_domain_propagates_through_large_filter_bank(format):
    bank = np.ones((300, 300), F32)
    if format == "tflite":
        model = FlatModel()
        operands = [model.add_input("x", F32, [2, 300]), model.add_constant("bank", bank), -1]
        product = model.add_tensor("m", F32, [2, 300])
        model.add_operator("FULLY_CONNECTED", operands, product, "FullyConnected")
        path = model.save_model("m", model.add_operator("LOG", [product], model.add_tensor("y", F32, [2, 300])))
    else:
        path = save_onnx_model(
            "m.onnx",
            inputs={"x": (F32, [300, 2])},
            outputs={"y": (F32, None)},
            nodes=[("MatMul", "bank,x", "m"), ("Log", "m", "y")],
            constants={"bank": bank},
            save_as_external_data=format == "external",
        )
    assert generate_valid_input(path).min() > 0


def test_every_sample_spans_many_quantization_steps():
    nodes = [("QuantizeLinear", "x,scale,zero", "q"), ("DequantizeLinear", "q,scale,zero", "y")]
    session = Session(build_model(nodes, F32, [500], {"scale": F32(2), "zero": np.int8(0)}))
    for sample in range(4):
        assert np.unique(session.run(session.random_inputs(sample=sample))[0]).size > 16


@pytest.mark.parametrize("sample", range(3))
def test_group_query_attention_from_onnxruntime_genai_gets_consistent_inputs(sample):
    cache = (F32, ["batch", 1, "past", "head_size"])
    inputs = {"qkv": (F32, ["batch", "new", 64]), "mask": (I64, ["batch", "total"]), "keys": cache, "values": cache}
    attention = {"num_heads": 2, "kv_num_heads": 1, **MS_DOMAIN}
    nodes = [
        ("ReduceSum", "mask,one", "sum", {"keepdims": 0}),
        ("Sub", "sum,one", "last_index"),
        ("Cast", "last_index", "k", {"to": 6}),
        ("Shape", "mask", "s"),
        ("Gather", "s,second", "length"),
        ("Cast", "length", "total", {"to": 6}),
        ("GroupQueryAttention", "qkv,,,keys,values,k,total", "y,pk,pv", attention),
    ]
    constants = {"one": I64([1]), "second": I64(1)}
    path = add_extra_domains(save_onnx_model("m.onnx", inputs, {"y": (F32, None)}, nodes, constants))
    qkv, mask, keys = (generate_valid_input(path, name, sample=sample) for name in ("qkv", "mask", "keys"))
    assert mask.shape[1] == keys.shape[2] + qkv.shape[1]
    assert keys.shape[3] == 16
    assert mask.all()


def test_window_offset_covers_its_table():
    nodes = [
        ("Shape", "chunk", "length"),
        ("Add", "x,length", "end"),
        ("Slice", "table,x,end", "rows"),
        ("Add", "rows,chunk", "y"),
    ]
    path = build_model(nodes, I64, [1], {"chunk": np.ones(4, F32), "table": np.ones(20, F32)})
    assert [generate_valid_input(path, sample=sample).item() for sample in (1, 2)] == [16, 0]


def test_integers_summed_into_positions_are_mask():
    nodes = [("CumSum", "x,axis", "positions"), ("Gather", "table,positions", "y")]
    path = build_model(nodes, I64, [2, 9], {"axis": I64(1), "table": np.ones(10, F32)})
    assert set(generate_valid_input(path).flat) == {0, 1}


def test_svm_inputs_resemble_support_vectors():
    svm = {
        "support_vectors": [3e5, 1.0, 2e5, 2.0],
        "n_supports": 2,
        "coefficients": [1.0, -1.0],
        "rho": [0.0],
        "kernel_params": [1.0, 0, 3],
    }
    values = generate_valid_input(build_model([("SVMRegressor", "x", "y", svm | ML_DOMAIN)], F32, [99, 2]))
    assert (np.median(values, axis=0) > [1e5, 0]).all()


def test_linear_svm_input_is_unconstrained():
    svm = {"coefficients": [1.0, -1.0], "rho": [0.0], "kernel_params": [1.0, 0, 3]}
    assert abs(generate_valid_input(build_model([("SVMRegressor", "x", "y", svm | ML_DOMAIN)], F32, [9, 2]))).max() == 8


@pytest.mark.parametrize("node", [("Min", "x,limit", "y"), ("Clip", "x,,limit", "y")])
def test_integer_exceeds_its_clamp_limit(node):
    assert generate_valid_input(build_model([node], I64, [9], {"limit": I64(255)}, I64)).max() == 256


def test_rows_are_near_subtracted_means():
    nodes = [("Reshape", "x,shape", "rows"), ("Sub", "rows,means", "y")]
    constants = {"shape": I64([-1, 1, 2]), "means": F32([[[5e4, 1], [7e4, 2]]])}
    values = generate_valid_input(build_model(nodes, F32, [99, 2], constants))
    assert 3e4 < np.median(values[:, 0]) < 9e4
    assert abs(np.median(values[:, 1])) < 4


def test_roi_boxes_have_ordered_corners_within_image():
    nodes = [("RoiAlign", "image,x,batch", "y", {"spatial_scale": 0.25})]
    constants = {"image": np.ones((1, 1, 10, 20), F32), "batch": np.zeros(99, I64)}
    boxes = generate_valid_input(build_model(nodes, F32, [99, 4], constants))
    assert (boxes[:, :2] <= boxes[:, 2:]).all()
    assert boxes.min() == 0
    assert boxes[:, 2:].max(axis=0).tolist() == [80, 40]


def test_factor_of_pairwise_mask_is_mask():
    nodes = [("Unsqueeze", "x,last", "c"), ("Mul", "c,x", "pairs"), ("Cast", "pairs", "y", {"to": 9})]
    assert set(generate_valid_input(build_model(nodes, I64, [40], {"last": I64([-1])}, bool))) == {0, 1}


def test_strings_contain_compared_constant():
    path = build_model([("Equal", "x,city", "y")], object, [9], {"city": np.array("oslo", object)}, bool)
    assert "oslo" in generate_valid_input(path)
