"""Creating the comparator of a `diff` from its options."""

from collections.abc import Mapping

from ...comparison.comparator import Comparator
from ...execution.tolerances import make_tolerance_spec
from ...options.commands import DiffOptions
from ...tensor.matching import resolve_explicit_matches
from ...tensor.tensors import Tensors


def create_comparator(
    options: DiffOptions,
    explicit_matches: Mapping[int, int],
    *,
    is_other_model: bool,
    assumed_layout: str | None = None,
) -> Comparator:
    """Return a comparator. `explicit_matches` maps the index of a target's tensor to that of the reference's."""
    comparator = Comparator(
        make_tolerance_spec(options.tolerances),
        is_other_model=is_other_model,
        assumed_layout=assumed_layout or options.model.assumed_layout,
        explicit_matches=explicit_matches,
    )
    comparator.result.allows_nan = options.nonfinite.allow_nonfinite
    return comparator


def resolve_pair_option(options: DiffOptions, expected: Tensors, actual: Tensors) -> dict[int, int]:
    """Return the matches that `--pair` gives, from an index in `actual` to an index in `expected`."""
    (matches,) = resolve_explicit_matches(options.matching.pair, (expected.declared, actual.declared))
    return {actual_index: expected_index for expected_index, actual_index in matches.items()}
