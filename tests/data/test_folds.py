import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler

from whiteout_jax.data import folds
from whiteout_jax.data.scaling import Scaler


@given(st.integers(0, 10**6), st.integers(2, 5), st.booleans())
def test_folds_partition_the_rows_and_part_no_group_or_duplicate(seed, count, grouped):
    rng = np.random.default_rng(seed)
    # Distinct rows, but for one copy. Many equal rows would rightly be put down to chance.
    x, y = rng.permutation(60)[:, None], rng.choice(3, 60, p=[0.6, 0.37, 0.03])
    x[-1], y[-1] = x[0], y[0]
    groups = np.arange(60) // 3 if grouped else None
    splits = folds.make_folds(folds.join_groups(folds.copies([x], [y]), groups), y, count, seed)
    assert sorted(np.concatenate([held for _, held in splits])) == list(range(60))
    for train, held in splits:
        assert len(held) and (0 in held) == (59 in held)
        assert not grouped or not set(groups[train]) & set(groups[held])


def test_folds_are_stratified():
    y = np.repeat([0, 1], [40, 8])
    assert [y[held].sum() for _, held in folds.make_folds(np.arange(48), y, 4, 0)] == [2] * 4


def test_scaling_equals_scikit_learn_at_any_scale(rng):
    x = rng.normal(size=(30, 4)) * [1e-9, 1, 1e10, 0] + [0, 1e10, 0, 0.1]
    x[3, 0], weight = np.nan, rng.uniform(size=30)
    expected = np.nan_to_num(StandardScaler().fit(x, sample_weight=weight).transform(x))
    np.testing.assert_allclose(Scaler.fit(x, weight)(x), expected, atol=1e-4)
    assert not Scaler.fit(x)(x + 5)[:, 3].any()
