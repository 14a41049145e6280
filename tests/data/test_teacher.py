import numpy as np
import pytest

import whiteout_jax as wj


@pytest.mark.parametrize(("sizes", "dead"), [((50, 15, 10, 5), 0), ((70, 10, 5), 20), ((6, 3), 2)])
def test_classes_are_even_and_dead_inputs_change_no_label(sizes, dead):
    teacher = wj.make_teacher(sizes, seed=3, dead_inputs=dead)
    x, y = teacher.sample(20_000, 1)
    np.testing.assert_allclose(np.bincount(y) / len(y), 1 / sizes[-1], atol=0.035)
    np.testing.assert_array_equal(teacher.sample(10, 1)[0], x[:10])
    h = x.copy()
    h[:, sizes[0] - dead :] = 9
    for kernel in teacher.kernels[:-1]:
        h = 1 / (1 + np.exp(-h @ kernel))
    np.testing.assert_array_equal((h @ teacher.kernels[-1]).argmax(1), y)


def test_an_impossible_teacher_is_refused():
    with pytest.raises(ValueError, match="live input"):
        wj.make_teacher((5, 3), seed=0, dead_inputs=5)
