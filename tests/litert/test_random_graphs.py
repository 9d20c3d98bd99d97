import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import qat
from qat.litert.export import exported
from tests.helpers import images
from tests.litert.random_graphs import RandomGraph


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([8, 8, 5]), st.sampled_from([8, 8, 4]))
def test_each_op_is_within_a_step_in_litert(seed, per_channel, weight_bits, activation_bits):
    graph, x = RandomGraph(seed), images(16, (10, 10, 3))
    widths = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    quantized = qat.quantize_function(
        graph, x, per_channel=per_channel, strict=True, delay=1, **widths
    )
    np.testing.assert_allclose(
        quantized(x), graph(x), rtol=2e-3, atol=2e-4 * np.abs(graph(x)).max()
    )
    qat.calibrate(quantized, x)
    quantized.qat_step.assign(1)
    differences = exported(quantized.qat_program(), sample=[x]).differences
    assert len(differences) > 3
    assert max(difference.steps for difference in differences) <= 1
