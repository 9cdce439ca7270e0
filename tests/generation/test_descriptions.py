"""The text that reports print for an input's distribution."""

import numpy as np
import pytest

from nnpkg_run import DType
from nnpkg_run.generation.constraints.value_constraint import UNCONSTRAINED, BoundaryValues, ValueConstraint
from nnpkg_run.generation.descriptions import describe_distribution
from nnpkg_run.generation.sampling import Distribution
from tests.generation.single_input_models import I64, ML_DOMAIN, build_model, describe_input
from tests.harness import F32

CATEGORIES = ValueConstraint(boundary_values=BoundaryValues("the categories"))


def make_distribution(low=0, high=9, constraint=UNCONSTRAINED, dtype=DType.FLOAT32, **fields):
    return Distribution(dtype, low, high, constraint, **fields)


def make_columns(*highs):
    return {index: make_distribution(high=high) for index, high in enumerate(highs)}


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (make_distribution(-8, 8, sigma=2.5), "random -8..8, sigma 2.5"),
        (make_distribution(1 / 3, 1e30, is_smooth=True), "smooth 0.3333..1e+30"),
        (make_distribution(3, 3), "all 3"),
        (make_distribution(0, 1, dtype=DType.BOOL), "random true or false"),
        (make_distribution(0, 99, dtype=DType.STRING), "random words"),
        (make_distribution(0, 9, dtype=DType.STRING), "numeric strings"),
        (make_distribution(constraint=ValueConstraint("offsets", is_sorted=True)), "ascending 0..9, offsets"),
        (make_distribution(constraint=ValueConstraint(excluded=(5, 77))), "random 0..9 without 5"),
        (make_distribution(constraint=ValueConstraint(exact_values=np.array([2.0, 3.0]))), "[2, 3]"),
        (make_distribution(constraint=ValueConstraint(exact_values=np.ones(9))), "random"),
        (
            make_distribution(constraint=CATEGORIES, boundary_values=(1,), boundary_fraction=0.9),
            "random, the categories",
        ),
        (
            make_distribution(constraint=CATEGORIES, boundary_values=("a", 2, 3, 4, 5), boundary_fraction=0.5),
            "random 0..9, with 'a', 2, 3, 4, ..., the categories",
        ),
        (make_distribution(columns=make_columns(5, 5)), "random 0..5"),
        (make_distribution(columns=make_columns(5, 5, 6, 7)), "column 0: random 0..5; column 2: random 0..6; ..."),
        (
            make_distribution(constraint=ValueConstraint(low=0), columns=make_columns(5)),
            "random 0..9; column 0: random 0..5",
        ),
    ],
)
def test_description_gives_range_and_reasons(distribution, expected):
    assert describe_distribution(distribution) == expected


def test_description_names_indexed_axis():
    path = build_model([("Gather", "table,x", "y", {"axis": 1})], I64, [9], {"table": np.ones((2, 5), F32)})
    assert describe_input(path) == "random 0..4, axis 1 of 'table'"


def test_description_of_single_coordinate_has_no_columns():
    path = build_model([("GatherND", "table,x", "y")], I64, [9, 1], {"table": np.ones(5, F32)})
    assert describe_input(path) == "random 0..4, coordinates for GatherND 'gathernd0'"


def test_description_names_operator_that_has_boundary_values():
    nodes = [("Max", "x,zero", "clamped"), ("Equal", "x,seven", "y")]
    path = build_model(nodes, I64, [9], {"zero": I64(0), "seven": I64(7)}, bool)
    assert describe_input(path) == "random 0..99, with 7, the constants compared in Equal 'equal1'"


def test_description_names_categories_of_encoder():
    path = build_model([("OneHotEncoder", "x", "y", {"cats_int64s": [7], **ML_DOMAIN})], I64, [9])
    assert describe_input(path) == "random, the categories of OneHotEncoder 'onehotencoder0'"
