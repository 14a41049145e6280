import numpy as np
import pandas as pd
import pytest
from scipy import stats

from whiteout_jax.study import verdict


def test_the_interval_is_nadeau_and_bengios_with_holms_steps(rng):
    gains = pd.DataFrame({"a": rng.normal(0.5, 1, 10), "b": rng.normal(3, 1, 10)})
    table = verdict.paired(gains, 0.25, 0.05)
    widened = stats.ttest_1samp(gains, 0).statistic / np.sqrt(1 + 10 * 0.25)
    np.testing.assert_allclose(table.p, 2 * stats.t.sf(np.abs(widened), 9) * [1, 2])
    half = gains.mean() / widened * stats.t.ppf([0.975, 0.9875], 9)
    np.testing.assert_allclose(table.high - table.difference, half)


def test_an_interval_leaves_zero_out_exactly_where_holms_test_rejects(rng):
    for _ in range(50):
        table = verdict.paired(pd.DataFrame(rng.normal(0.8, 1, (10, 3))), 0, 0.05)
        assert list(table.low * table.high > 0) == list(table.p < 0.05)


@pytest.mark.parametrize(
    ("means", "metric", "winner", "words"),
    [
        ([0.9, 0.7, 0.7, 0.5], "accuracy", "whiteout", "wins. It does better than a and b"),
        ([0.9, 0.9, 0.7, 0.5], "accuracy", None, "better or worse than a. It does better than b"),
        ([0.7, 0.7, 0.9, 0.5], "accuracy", "b", "worse than b"),
        ([0.7, 0.7, 0.5, 0.9], "rmse", "b", "worse than b"),
        ([0.5, 0.3, 0.3, 0.5], "accuracy", None, "no method does reliably better than chance"),
    ],
)
def test_verdicts(means, metric, winner, words, rng):
    scores = pd.DataFrame(
        rng.normal(means, 0.02, (10, 4)), columns=["whiteout", "a", "b", "baseline"]
    )
    sentence, named, _ = verdict.conclude(scores, metric, 0.25, 0.05)
    assert named == winner and words in sentence
