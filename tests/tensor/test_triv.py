import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nnpkg_run import from_triv, to_triv

SMALL_SIZES = st.integers(1, 3)
CHANNEL_COUNTS = st.sampled_from([1, 2, 3, 63, 64, 65, 128, 130])


def is_unpadded(channel_count, layout, is_input):
    if layout == "triv":
        return channel_count in (3, 64)
    return channel_count in ((1, 3, 64) if is_input else (64,))


def build_padded_buffer(array):
    """Build the NPU buffer from the offset formula of each element, as an independent reference."""
    batch_size, height, width, channel_count = array.shape
    buffer = np.zeros((batch_size, 64 * width * height * math.ceil(channel_count / 64)), array.dtype)
    for (batch_index, row, column, channel), value in np.ndenumerate(array):
        offset = channel % 64 + 64 * (column + width * (row + height * (channel // 64)))
        buffer[batch_index, offset] = value
    return buffer.ravel()


@settings(max_examples=150)
@given(
    shape=st.tuples(SMALL_SIZES, SMALL_SIZES, SMALL_SIZES, CHANNEL_COUNTS),
    layout=st.sampled_from(["triv", "triv2"]),
    is_input=st.booleans(),
)
def test_triv_conversion_matches_offset_formula(shape, layout, is_input):
    array = np.arange(1, np.prod(shape) + 1, dtype=np.int16).reshape(shape)
    expected = array.ravel() if is_unpadded(shape[-1], layout, is_input) else build_padded_buffer(array)
    buffer = to_triv(array, layout, is_input=is_input)
    np.testing.assert_array_equal(buffer, expected, strict=True)
    buffer[buffer == 0] = -1  # from_triv must ignore the padding
    np.testing.assert_array_equal(from_triv(buffer, shape, layout, is_input=is_input), array, strict=True)
