"""Combining constraints, and drawing values that satisfy them, without a model."""

import tracemalloc

import numpy as np
import pytest

from nnpkg_run import DType, Quantization, TensorInfo
from nnpkg_run.generation.constraints.value_constraint import UNCONSTRAINED, BoundaryValues, ValueConstraint
from nnpkg_run.generation.distributions import choose_distribution, quantize_constraint
from nnpkg_run.generation.sampling import Distribution


def draw_values(constraint, dtype, shape, sample=0, seed=0):
    distribution = choose_distribution(TensorInfo("x", dtype, shape), shape, constraint, sample, 0, None)
    return distribution.draw_array(shape, np.random.default_rng(seed), sample)


def make_point_constraint(point):
    return ValueConstraint(boundary_values=BoundaryValues(points=(point,), fraction=0.5))


def test_required_categories_are_not_mixed_with_other_boundary_values():
    categories = BoundaryValues(points=(1, 2), fraction=1)
    assert (categories | BoundaryValues(points=(3,), fraction=0.5)).points == (1, 2)


def test_union_keeps_missing_value_of_either_operand():
    imputed = BoundaryValues(fraction=0.2, missing_value=-1)
    assert (imputed | BoundaryValues(points=(3,), fraction=0.2)).missing_value == -1
    assert (imputed | BoundaryValues(points=(3,), fraction=0.5)).missing_value == -1


def test_bounded_range_overrides_heuristic_range_in_either_order():
    token_ids = ValueConstraint(low=0, high=499)
    guessed_mask = ValueConstraint(low=0, high=1, is_heuristic=True)
    assert (token_ids & guessed_mask).high == 499
    assert (guessed_mask & token_ids).high == 499


def test_intersection_keeps_mask_value_and_valid_exact_values_in_either_order():
    exact = ValueConstraint(low=1, high=8, exact_values=np.array([2, 20]), mask_value=1)
    positive = ValueConstraint(low=1)
    for intersection in (exact & positive, positive & exact):
        assert intersection.exact_values.tolist() == [2, 20]
        assert intersection.mask_value == 1
    assert (exact & ValueConstraint(high=5)).exact_values is None


def test_single_exact_value_survives_reordering():
    constraint = ValueConstraint(low=1, high=8, exact_values=np.array([20])).merge_positional_constraints()
    assert (constraint.low, constraint.high) == (20, 20)


def test_exact_values_and_mask_value_are_quantized():
    info = TensorInfo("x", DType.INT8, (2,), Quantization(0.3, 1))
    constraint = quantize_constraint(ValueConstraint(exact_values=np.array([0.0, 3.0]), mask_value=1), info, (2,))
    assert constraint.exact_values.tolist() == [1, 11]
    assert constraint.mask_value == 4


def test_column_beyond_last_axis_constrains_whole_input():
    constraint = ValueConstraint(columns={5: ValueConstraint(low=0, high=2)})
    assert draw_values(constraint, DType.INT64, (20, 1)).max() == 2


def test_integer_bounds_tolerate_rounding_error():
    assert set(draw_values(ValueConstraint(low=1 + 1e-9, high=3 - 1e-9), DType.INT64, (20,))) == {1, 2, 3}
    assert set(draw_values(ValueConstraint(low=0.5, high=2.5), DType.INT64, (20,))) == {1, 2}


def test_boundary_value_of_integer_input_is_rounded():
    assert draw_values(make_point_constraint(999.9999), DType.INT64, ()) == 1000


def test_excluded_upper_bound_is_replaced_by_smaller_value():
    assert set(draw_values(ValueConstraint(low=-2, high=0, excluded=(0,)), DType.INT64, (20,))) == {-2, -1}


def test_padding_id_is_sparse_and_never_starts_row():
    values = draw_values(make_point_constraint(-1), DType.INT64, (200, 5))
    assert 0.05 < (values == -1).mean() < 0.2
    assert -1 not in values[:, 0]


@pytest.mark.parametrize("seed", range(8))
def test_small_tensors_contain_edge_cases(seed):
    assert set(draw_values(UNCONSTRAINED, DType.BOOL, (2,), seed=seed)) == {False, True}
    assert set(np.sign(draw_values(UNCONSTRAINED, DType.FLOAT32, (2,), seed=seed))) == {-1, 1}
    assert {-99, 99} <= set(draw_values(UNCONSTRAINED, DType.INT64, (3,), sample=1, seed=seed))


def test_unconstrained_strings_are_lowercase_words():
    assert all(word.isalpha() and word.islower() for word in draw_values(UNCONSTRAINED, DType.STRING, (20,)))


def test_smooth_integers_are_rounded_to_nearest():
    distribution = Distribution(DType.UINT8, 0, 1, UNCONSTRAINED, is_smooth=True)
    assert 0.3 < distribution.draw_array((2000,), np.random.default_rng(0), 0).mean() < 0.7


def test_constant_input_allocates_no_temporary_arrays():
    distribution = Distribution(DType.FLOAT32, 1, 1, UNCONSTRAINED)
    rng = np.random.default_rng(0)
    tracemalloc.start()
    try:
        values = distribution.draw_array((1_000_000,), rng, 0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * values.nbytes
