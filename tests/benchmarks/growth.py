"""A check for superlinear running time: ten times the work should take ten times as long.

Each `prepare_...` function writes a workload of the given size to `directory`, and returns the function to time.
"""

import shutil

import numpy as np

import nnpkg_run
from testdata.builders import save_onnx_model
from tests.benchmarks.measure import NNPKG_RUN, format_duration, make_command_runner, time_interleaved
from tests.harness import F32, build_unary_model


def build_chain_model(directory, prefix, node_count, ends_with_identity):
    """Save a chain of Sin, Add and Mul nodes, whose tensor names start with `prefix`."""
    nodes = []
    for index in range(node_count):
        op_type = ("Sin", "Add", "Mul")[index % 3]
        operands = f"{prefix}{index}" if op_type == "Sin" else f"{prefix}{index},c"
        nodes.append((op_type, operands, f"{prefix}{index + 1}"))
    output_name = f"{prefix}{node_count}"
    if ends_with_identity:
        nodes.append(("Identity", output_name, "y"))
        output_name = "y"
    tensor = (F32, [1, 64])
    constants = {"c": np.linspace(0.9, 1.1, 64, dtype=F32)}
    path = directory / f"{prefix}{node_count}.onnx"
    return save_onnx_model(path, {f"{prefix}0": tensor}, {output_name: tensor}, nodes, constants)


def build_model_pair(directory, node_count):
    """Save two equivalent models whose tensors can be matched neither by name nor by node order."""
    return [
        build_chain_model(directory, "a", node_count, ends_with_identity=False),
        build_chain_model(directory, "b", node_count, ends_with_identity=True),
    ]


def prepare_test_suite(directory, model_count):
    suite_directory = directory / f"suite{model_count}"
    suite_directory.mkdir()
    first_model = build_unary_model("Neg", path=suite_directory / "m0.onnx")
    for index in range(1, model_count):
        shutil.copyfile(first_model, suite_directory / f"m{index}.onnx")
    return make_command_runner(NNPKG_RUN, "test", suite_directory)


def prepare_model_diff(directory, node_count):
    return make_command_runner(NNPKG_RUN, "diff", *build_model_pair(directory, node_count), "--layers")


def prepare_layer_dump_diff(directory, node_count):
    dump_paths = []
    for model in build_model_pair(directory, node_count):
        dump_path = model.with_suffix(".h5")
        dump_layers = make_command_runner(NNPKG_RUN, model, "--dump-layers", dump_path)
        dump_layers()
        dump_paths.append(dump_path)
    return make_command_runner(NNPKG_RUN, "diff", *dump_paths, "--layers", code=None)


def prepare_failing_diff(directory, output_count):
    rng = np.random.default_rng(0)
    dump_paths = [directory / f"{prefix}{output_count}.h5" for prefix in ("a", "b")]
    for path in dump_paths:
        nnpkg_run.dump(path, {f"y{index}": rng.standard_normal((1, 64), F32) for index in range(output_count)})
    return make_command_runner(NNPKG_RUN, "diff", *dump_paths, code=1)


def prepare_dict_conversion(directory, tensor_count):
    tensors = nnpkg_run.Tensors.from_values({f"y{index}": np.zeros(1) for index in range(tensor_count)})
    return lambda: dict(nnpkg_run.Tensors(tensors.declared, tensors.arrays))


def measure_growth(directory):
    for label, size, prepare_workload in (
        ("test on a flat directory of models", 500, prepare_test_suite),
        ("diff --layers of models, by nodes", 600, prepare_model_diff),
        ("diff --layers of their dumps", 600, prepare_layer_dump_diff),
        ("diff with failing outputs", 100, prepare_failing_diff),
        ("dict(Tensors)", 1000, prepare_dict_conversion),
    ):
        run_small = prepare_workload(directory, size)
        run_large = prepare_workload(directory, 10 * size)
        small_seconds, large_seconds = time_interleaved(run_small, run_large, rounds=1)
        durations = f"{format_duration(small_seconds)} and {format_duration(large_seconds)}"
        yield f"{label}, {size} and {10 * size}: {durations}: {large_seconds / small_seconds:.1f} times"
