import numpy as np
import pytest
import tensorflow as tf

from qat.ranges import summarized, updated


def after(widths):
    table = tf.zeros([1, 4])
    for width in widths:
        table = updated(table, tf.constant([[-width, width]], tf.float32))
    return table.numpy()[0]


def test_early_ranges_are_plain_means():
    np.testing.assert_allclose(after([0.01])[:3], [-0.01, 0.01, 1])
    np.testing.assert_allclose(after([1, 2, 6])[:3], [-3, 3, 3], rtol=1e-6)


def test_later_ranges_follow_a_drift():
    assert after([1] * 100 + [3] * 100)[1] == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("outlier", [1e30, 1e6, 20, 1e-6, 0])
@pytest.mark.parametrize("position", [0, 1, 4])
def test_one_outlier_is_gone_two_steps_later(outlier, position):
    assert after([1] * position + [outlier, 1, 1])[1] == pytest.approx(1)


def test_a_lasting_jump_is_adopted_on_its_second_step():
    assert after([1] * 50 + [100, 100])[1] == 100


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_value_that_is_not_finite_changes_no_row(value):
    table = tf.constant([[-1.0, 1, 3, 0], [0, 2, 3, 0]])
    np.testing.assert_array_equal(updated(table, tf.constant([[-2, 2], [0, value]])), table)


def test_blank_batches_do_not_overturn_a_settled_range():
    assert after([1] * 50 + [0, 0])[1] > 0.9


@pytest.mark.parametrize("outliers", [[], [0] * 20, [0.01, 0.01], [1e9, 1e9]])
def test_calibration_leaves_out_outliers_in_any_order(outliers):
    for widths in ([1, 2, 3, *outliers], [*outliers, 3, 2, 1]):
        observed = np.float32([[[-width, width], [0, 0]] for width in widths])
        for beyond, end in ((0, 3), (1, 2), (9, 2)):
            table = summarized(observed, np.array([beyond, 0]))
            np.testing.assert_array_equal(table, [[-end, end, 3, 0], [0, 0, 1, 0]])
