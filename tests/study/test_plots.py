"""A sweep's figures stay legible and truthful on grids that are large, close or unfinished."""

import numpy as np
import pytest
import xarray as xr

from whiteout_jax.report import plots


def losses(values, **axes):
    return xr.DataArray(np.asarray(values, float)[..., None], {**axes, "seed": [0]}, name="loss")


def test_close_settings_keep_their_own_rows_and_labels():
    scores = losses([[1, 2, 3], [4, 5, np.nan]], rate=[0.1, 0.2], beta=[0.9991, 0.9992, 0.5])
    (ax,) = plots.score_surface(scores).axes
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == ["beta 0.9991", "beta 0.9992", "beta 0.5"] and "no score" in ax.get_title()
    np.testing.assert_array_equal(ax.images[0].get_array().data, scores[..., 0].T)


def test_a_large_grid_gets_a_colour_bar_and_few_labels(rng):
    scores = losses(rng.random((50, 400)), a=np.geomspace(1, 9, 50), b=np.arange(400))
    figure = plots.score_surface(scores)
    ax, _ = figure.axes
    assert figure.get_figheight() <= 10 and not ax.texts
    assert len(ax.get_xticks()) <= 20 and len(ax.get_yticks()) <= 40
    star = ax.lines[0].get_xydata()[0].astype(int)
    assert scores[*star] == scores.min()


def test_a_list_says_what_it_leaves_out():
    (ax,) = plots.score_surface(losses(np.arange(40), width=np.arange(40))).axes
    assert ax.get_title() == "the best 30 of 40 settings; lower is better"
    with pytest.raises(ValueError, match="diverged"):
        plots.score_surface(losses([np.nan], width=[1]))
    with pytest.raises(TypeError, match="tune or compare"):
        plots.feature_ranking(losses([1], width=[1]))
