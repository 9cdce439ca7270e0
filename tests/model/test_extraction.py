"""Extract subgraphs from models of every format, and check that they compute what the whole model does."""

import csv
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from nnpkg_run import InferenceError, Session, UsageError, compare
from nnpkg_run.model.reader import read_graph
from testdata.builders import FlatModel, build_onnx_graph, save_onnx_model
from tests.harness import DATA, F32

X = F32([[1, -2, 3]])


def open_unoptimized_session(graph):
    """Return a session that fuses no operators, so that splitting the graph cannot change the results."""
    engine = "onnxruntime:unoptimized" if graph.format == "onnx" else "litert:builtin"
    return Session(graph.source, engine=engine, layout="model", threads=1)


def run_in_two_parts(graph, split_index, input_arrays, known_infos):
    """Return the outputs of `graph`, computed by the nodes before `split_index` and then by the remaining nodes."""
    nodes = graph.main_nodes
    used_later = {tensor_id for node in nodes[split_index:] for tensor_id in graph.get_node_inputs(node)}
    used_later.update(graph.outputs)
    first_outputs = [output for node in nodes[:split_index] for output in node.outputs]
    boundary = [tensor_id for tensor_id in first_outputs if tensor_id in used_later and tensor_id in known_infos]

    boundary_arrays = []
    if boundary:
        first_part = graph.extract_subgraph(graph.inputs, boundary, known_infos)
        boundary_arrays = open_unoptimized_session(first_part).run(input_arrays).arrays
    arrays = dict(zip(boundary, boundary_arrays))

    remaining_outputs = [output for output in graph.outputs if output not in boundary]
    if remaining_outputs:
        second_part = graph.extract_subgraph([*graph.inputs, *boundary], remaining_outputs, known_infos)
        assert len(second_part.main_nodes) < len(nodes) or not boundary
        second_outputs = open_unoptimized_session(second_part).run([*input_arrays, *boundary_arrays])
        arrays.update(zip(remaining_outputs, second_outputs.arrays))
    return [arrays[output] for output in graph.outputs]


def check_splits(path, max_split_count=1000):
    """Split the model at about `max_split_count` node indices or fewer, check each, and return the number checked."""
    graph = read_graph(path)
    session = open_unoptimized_session(graph)
    inputs = session.random_inputs()
    expected = session.run(inputs)
    layers = session.layers(inputs)
    layer_names = {tensor_id: graph.get_value(tensor_id).name for tensor_id in graph.list_layers()}
    known_infos = {tensor_id: layers.info(name) for tensor_id, name in layer_names.items() if name in layers}

    node_count = len(graph.main_nodes)
    split_indices = range(1, node_count, max(node_count // max_split_count, 1))
    for split_index in split_indices:
        actual = run_in_two_parts(graph, split_index, inputs.arrays, known_infos)
        comparison = compare(actual, expected.arrays, atol=0, rtol=0)
        assert comparison.mismatch_count == 0, (path, split_index, comparison)
    return len(split_indices)


@pytest.mark.parametrize("name", ["convnet", "convnet_tflite", "convnet_circle", "convnet_uint8", "classifier"])
def test_splitting_at_any_node_preserves_outputs(name):
    model_path = next(path for path in (DATA / name).iterdir() if path.is_file())
    assert check_splits(model_path) > 2


def test_splitting_real_models_preserves_outputs(models):
    split_count = 0
    for row in csv.DictReader((models / "INDEX.tsv").read_text().splitlines(), delimiter="\t"):
        path = models / row["path"]
        if row["expect"] != "runs" or not path.is_file() or path.suffix == ".zip" or "history" in row["path"]:
            continue
        graph = read_graph(path)
        if graph.is_random or getattr(graph, "has_resources", False):  # the two parts would not share that state
            continue
        try:
            split_count += check_splits(path, max_split_count=2)
        except InferenceError:
            # This is acceptable only if the whole model also rejects the first generated sample.
            session = open_unoptimized_session(graph)
            with pytest.raises(InferenceError):
                session.run(session.random_inputs())
    assert split_count > 80


def test_onnx_extraction_keeps_external_weights_branches_and_functions():
    def build_branch(op):
        return build_onnx_graph({}, {"t": (F32, None)}, [(op, "a,w", "t")])

    nodes = [
        ("Mul", "x,w", "a"),
        ("Twice", "a", "b", {"domain": "local"}),
        ("If", "condition", "c", {"then_branch": build_branch("Add"), "else_branch": build_branch("Sub")}),
        ("Add", "b,c", "y"),
    ]
    constants = {"w": X, "condition": True}
    model = onnx.load(save_onnx_model("m.onnx", {"x": (F32, [1, 3])}, {"y": (F32, [1, 3])}, nodes, constants))
    function_body = [helper.make_node("Add", ["v", "v"], ["out"])]
    model.functions.append(helper.make_function("local", "Twice", ["v"], ["out"], function_body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    path = Path("directory/m.onnx")
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert check_splits(path) == 3

    subgraph = read_graph(path).extract_subgraph(["a"], ["c"])  # the types of both tensors must be inferred
    assert [node.op for node in subgraph.main_nodes] == ["If"]
    assert list(subgraph.weight_files) == ["weights"]
    np.testing.assert_array_equal(open_unoptimized_session(subgraph).run(X)[0], X + X)


def build_double_negation_graph(model_format):
    """Return the graph `a = -x; y = -a`."""
    if model_format == "onnx":
        nodes = [("Neg", "x", "a"), ("Neg", "a", "y")]
        return read_graph(save_onnx_model("m", {"x": (F32, [1, 3])}, {"y": (F32, [1, 3])}, nodes))
    model = FlatModel(model_format)
    x = model.add_input("x", F32, [1, 3])
    a = model.add_operator("NEG", [x], model.add_tensor("a", F32, [1, 3]))
    y = model.add_operator("NEG", [a], model.add_tensor("y", F32, [1, 3]))
    return read_graph(model.save_model("m", y))


@pytest.mark.parametrize("model_format", ["onnx", "tflite", "circle"])
def test_tensor_can_be_both_input_and_output_of_subgraph(model_format):
    graph = build_double_negation_graph(model_format)
    (x,) = graph.inputs
    a, y = graph.list_layers()
    outputs = open_unoptimized_session(graph.extract_subgraph([x, a], [a, y])).run([X, X * 10])
    np.testing.assert_array_equal(outputs.arrays, [-X, -X * 10])


@pytest.mark.parametrize("model_format", ["onnx", "tflite", "circle"])
def test_extraction_rejects_output_that_needs_missing_input(model_format):
    graph = build_double_negation_graph(model_format)
    with pytest.raises(UsageError, match="'y' is computed from 'x'"):
        graph.extract_subgraph([], graph.outputs)


def test_subgraph_of_any_signature_runs_without_selecting_it(models):
    path = models.parent / "exports/litert/two_signatures.tflite"
    for signature in read_graph(path).signatures:
        graph = read_graph(path, signature)
        subgraph = graph.extract_subgraph(graph.inputs, graph.outputs)
        session = Session(path, signature=signature)
        inputs = session.random_inputs()
        assert compare(Session(subgraph.source).run(inputs.arrays), session.run(inputs))


def test_standalone_tflite_model_keeps_branch_without_operators():
    model = FlatModel()
    condition = model.add_input("condition", bool, [1])
    constant = model.add_constant("constant", X)
    y = model.add_tensor("y", F32, X.shape)
    model.add_operator("IF", [condition], y, "If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    branch = model.create_table(
        "SubGraph", tensors=[model.graph.tensors[constant]], inputs=[], outputs=[0], operators=[]
    )
    model.model.subgraphs.append(branch)
    path = Path("standalone.tflite")
    path.write_bytes(read_graph(model.save_model("m.tflite", y)).serialize_standalone())
    branch_output = (1, 0)  # subgraph 1, tensor 0
    np.testing.assert_array_equal(read_graph(path).get_constant(branch_output), X)
