import numpy as np
from hypothesis import given

from qat.kernels.portable import Portable
from tests.kernels import reference
from tests.kernels.cases import assert_within_a_step, cases, relative_error


@given(cases())
def test_layer_equals_float64_numpy(case):
    results, gradients = case.run(Portable())
    y, statistics, expected = reference.layer(case, results["cotangent"])

    if case.active:
        assert_within_a_step(results["y"], y, results["step"])
    else:
        np.testing.assert_allclose(results["y"], y, atol=1e-4)
    for name, value in statistics.items():
        np.testing.assert_allclose(results[name], value, rtol=1e-4, atol=1e-5)
    if case.batch_norm == "batch":
        assert not gradients.pop("bias", np.zeros(1)).any()
    for name, gradient in gradients.items():
        assert relative_error(gradient, expected[name]) < 1e-3, name
