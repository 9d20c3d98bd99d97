import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qat.grid import activation_grids


@given(st.floats(-1e6, 0), st.floats(0, 1e6), st.integers(2, 8))
def test_a_grid_holds_zero_and_covers_its_range_to_half_a_step(low, high, bits):
    low, high = np.float32([low, high])
    scale, zero_point, top, _ = np.float64(activation_grids([low], [high], [bits])[0])
    assert scale > 0
    assert top == 2**bits - 1
    assert zero_point == round(zero_point)
    assert 0 <= zero_point <= top
    assert -zero_point * scale <= low + 0.501 * scale
    assert (top - zero_point) * scale >= high - 0.501 * scale
