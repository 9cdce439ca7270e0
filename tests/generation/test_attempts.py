"""The series of attempts for a sample, sub-ranges, and the options that affect them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

from nnpkg_run import Session, UsageError
from nnpkg_run.generation.constraints.value_constraint import ValueConstraint
from nnpkg_run.generation.distributions import SubRange
from nnpkg_run.generation.generator import Attempt, InputGenerator
from nnpkg_run.generation.request import GenerationRequest
from testdata.builders import save_onnx_model
from tests.generation.single_input_models import I64, ML_DOMAIN, build_model, create_generator
from tests.harness import F32, build_flat_identity_model, build_image_identity_model, build_unary_model


def list_attempts(path, **options):
    return list(create_generator(path).iter_attempts(GenerationRequest(**options), 0))


def generate_in_sub_range(generator, sub_range, sample=0):
    return next(generator.iter_attempts(GenerationRequest(), sample, Attempt(), sub_range)).arrays[0]


def get_range(values):
    return values.min(), values.max()


@pytest.mark.parametrize(
    ("dtype", "expected_ranges"),
    [
        (F32, [(-8, 8), (-8, 8), (-1, 1), (0, 1), (1, 1), (1, 1)]),
        (I64, [(0, 99), (0, 99), (0, 9), (0, 1), (1, 1), (0, 0)]),
    ],
)
def test_retries_redraw_and_then_narrow_range(dtype, expected_ranges):
    attempts = list_attempts(build_unary_model(dtype=dtype, shape=[20]))
    assert [get_range(attempt.arrays[0]) for attempt in attempts] == expected_ranges


def test_narrowed_integers_start_at_lower_bound():
    nodes = [("Add", "x,ten", "i"), ("Gather", "table,i", "y")]
    attempts = list_attempts(build_model(nodes, I64, [20], {"ten": I64(10), "table": np.ones(50, F32)}))
    assert get_range(attempts[2].arrays[0]) == (-10, -1)


def test_narrowed_strings_are_numeric():
    attempts = list_attempts(build_unary_model(dtype=object, shape=[20]))
    assert all(text.isdigit() for text in attempts[2].arrays[0])


def test_retries_narrow_single_inputs_then_integers_then_all_inputs():
    inputs = {"a": (F32, [2]), "b": (I64, [2]), "c": (I64, [2])}
    path = save_onnx_model("m.onnx", inputs, {"y": (I64, None)}, [("Add", "b,c", "y")])
    single_inputs = [(0, 2, 0), (0, 0, 2), (2, 0, 0)]
    integer_inputs = [(0, 1, 1), (0, 2, 2)]
    all_inputs = [(level,) * 3 for level in (1, 2, 3, 4)]
    actual = [attempt.attempt.narrowing_levels for attempt in list_attempts(path)]
    assert actual == [(), (), *single_inputs, *integer_inputs, *all_inputs]


def test_retries_try_all_shapes_before_combining_shapes_with_narrowing():
    attempts = [attempt.attempt for attempt in list_attempts(build_unary_model(shape=["batch", "length"]))]
    first, second, third = (attempt.plan_index for attempt in attempts[:3])
    assert attempts[3:6] == [(first, ()), (first, (1,)), (first, (2,))]
    assert {attempt.narrowing_levels for attempt in attempts[6:-4]} == {()}
    assert attempts[-4:] == [(second, (2,)), (third, (2,)), (first, (3,)), (first, (4,))]


def test_requested_range_is_never_narrowed():
    attempts = list_attempts(build_unary_model(shape=["batch", "length"]), ranges={0: (2, 3)})
    assert {attempt.attempt.narrowing_levels for attempt in attempts} == {()}


def test_retries_vary_undeclared_rank():
    assert {attempt.arrays[0].ndim for attempt in list_attempts(build_unary_model(shape=None))} == {0, 1, 2, 3, 4}


def test_supplied_values_are_used_unchanged():
    values = np.full((2, 3), 77, F32)
    assert [attempt.arrays[0] is values for attempt in list_attempts(build_unary_model(), values={0: values})] == [True]


def test_extra_constraints_apply():
    pipeline = Session(build_unary_model(shape=[20])).pipeline
    generator = InputGenerator(pipeline, None, lambda shapes, entropy: [ValueConstraint(low=2, high=3)])
    assert get_range(next(generator.iter_attempts(GenerationRequest(), 0)).arrays[0]) == (2, 3)


def test_optional_input_is_omitted_in_odd_samples():
    optional_type = helper.make_optional_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [3]))
    model = onnx.load(build_model([("OptionalHasElement", "x", "y")], F32, [3], output_dtype=bool))
    model.graph.input[0].type.CopyFrom(optional_type)
    onnx.save(model, "m.onnx")
    session = Session("m.onnx")
    assert [session.run(session.random_inputs(sample=sample))[0].item() for sample in range(3)] == [True, False, True]


def test_image_is_identical_in_both_layouts():
    path = build_image_identity_model()
    channels_last = Session(path).random_inputs()[0]
    channels_first = Session(path, layout="model").random_inputs()[0]
    assert np.array_equal(channels_first.transpose(0, 2, 3, 1), channels_last)


def test_constraints_use_graph_layout_of_transposed_image():
    nodes = [
        ("MaxPool", "image", "pooled", {"kernel_shape": [1, 1]}),
        ("Gather", "image,x", "y", {"axis": 3}),
    ]
    inputs = {"x": (I64, [20]), "image": (F32, [1, 3, 4, "width"])}
    path = save_onnx_model("m.onnx", inputs, {"y": (F32, None), "pooled": (F32, None)}, nodes)
    assert Session(path).random_inputs(dims={"width": 9})["x"].max() == 8


def test_range_in_dequantized_values_is_quantized():
    path = build_flat_identity_model(np.int8, [20], 0.5, 3)
    attempts = list_attempts(path, ranges={0: (-1, 1)}, quantize_input=True)
    assert get_range(attempts[0].arrays[0]) == (1, 5)


def test_range_in_dequantized_values_is_rejected_for_per_channel_input():
    path = build_flat_identity_model(np.int8, [2, 3], [0.5, 0.25])
    with pytest.raises(UsageError, match="must be given as quantized values"):
        list_attempts(path, ranges={0: (-1, 1)}, quantize_input=True)


def test_sub_range_attempts_keep_narrowing_of_last_success():
    generator = create_generator(build_unary_model(shape=[20]))
    attempts = generator.iter_attempts(GenerationRequest(), 0, Attempt(0, (2,)), SubRange(7, False))
    assert [get_range(attempt.arrays[0]) for attempt in attempts] == [(0, 1)]


def test_sub_range_enlarges_dynamic_dimension():
    generator = create_generator(build_unary_model(shape=["rows", 2]))
    assert generate_in_sub_range(generator, SubRange(1, False, 256)).shape[0] > 64


def test_float_sub_ranges_vary_in_sign_and_magnitude():
    generator = create_generator(build_unary_model(shape=[20]))
    non_negative = generate_in_sub_range(generator, SubRange(0, False))
    signed = generate_in_sub_range(generator, SubRange(1, False))
    assert non_negative.min() == 0
    assert -8 <= signed.min() < 0
    assert generate_in_sub_range(generator, SubRange(1, True)).max() >= 64


def test_integer_sub_range_is_narrow_but_at_least_eight_steps_wide():
    generator = create_generator(build_model([("Gather", "t,i", "y")], np.uint8, [20], {"t": F32([1]), "i": I64(0)}))
    assert np.ptp(generate_in_sub_range(generator, SubRange(7, False))) == 13

    nodes = [("Cast", "x", "f", {"to": 1}), ("Div", "f,c", "a"), ("Acos", "a", "y")]
    generator = create_generator(build_model(nodes, np.uint8, [20], {"c": F32(40)}))
    assert np.ptp(generate_in_sub_range(generator, SubRange(7, False))) == 8


def test_even_sub_range_is_smooth_along_long_axes_only():
    generator = create_generator(build_unary_model(shape=[500, 4]))
    values = generate_in_sub_range(generator, SubRange(0, False))
    assert np.diff(values, axis=0).std() < values.std() / 4
    assert np.linalg.matrix_rank(np.diff(values, n=2, axis=1)[(values > 0).all(axis=1)], tol=values.std()) == 2


def test_only_sub_ranges_contain_missing_value():
    imputer = {"imputed_value_floats": [0.0], "replaced_value_float": float("nan"), **ML_DOMAIN}
    nodes = [("Greater", "x,limit", "above"), ("Imputer", "x", "y", imputer)]
    generator = create_generator(build_model(nodes, F32, [40, 1], {"limit": F32(300)}))
    assert np.isnan(generate_in_sub_range(generator, SubRange(1, False))).any()
    assert not np.isnan(generate_in_sub_range(generator, None)).any()


def test_extreme_sub_range_sets_all_elements_to_one_boundary_value():
    nodes = [("ReduceMean", "x", "mean"), ("Greater", "mean,limit", "y")]
    generator = create_generator(build_model(nodes, F32, [99], {"limit": F32(300)}, bool))
    values = generate_in_sub_range(generator, SubRange(1, True))
    assert 150 < values.min() == values.max() < 450


def test_input_descriptions_override_those_of_pipeline():
    pipeline = Session(build_unary_model(shape=["rows", 2])).pipeline
    generator = InputGenerator(pipeline, [replace(pipeline.inputs[0], shape=(7, 2))])
    assert generate_in_sub_range(generator, None).shape == (7, 2)


def test_constraints_without_random_choices_are_cached():
    generator = create_generator(build_unary_model())
    assert generator.compute_constraints([(2, 3)], [1, 0, 0]) is generator.compute_constraints([(2, 3)], [1, 1, 0])


def test_fill_does_not_apply_to_supplied_per_channel_input():
    path = build_flat_identity_model(np.int8, [2, 3], [0.5, 0.25])
    values = np.zeros((2, 3), np.int8)
    assert list_attempts(path, values={0: values}, fill="ones", quantize_input=True)[0].arrays[0] is values
