"""Grids that are made in bulk, against calling the constructor for each combination."""

import itertools
import pickle

import numpy as np
import pytest

import whiteout_jax as wj

MODES = ["additive", "multiplicative"]


@pytest.mark.parametrize(
    ("make", "axes", "fixed"),
    [
        (wj.Whiteout, {"sigma2": [0, 1], "mode": MODES, "gamma": [1.5, 0.0, 1]}, {"lam": 1}),
        (wj.Whiteout, {"relative": [True, False], "lam": [0.1, 0.1], "mode": MODES}, {}),
        (wj.GroupLasso, {"groups": [["b", "a"], None], "sigma2": [1, 2], "axis": [0, 1]}, {}),
        (wj.Shakeout, {"rate": [0.5, 0.1], "c": [0, 2]}, {}),
        (wj.PerConnection, {"noise": wj.grid(wj.Whiteout, lam=[0.1, 0.2])}, {}),
        (dict, {"noise": wj.grid(wj.Dropout, rate=[0.1, 0.2]), "width": [4, 8]}, {"name": "a"}),
    ],
)
def test_a_grid_holds_what_the_constructor_gives(make, axes, fixed):
    rows = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    expected = [make(**row, **fixed) for row in rows]
    grid = wj.grid(make, **axes, **fixed)
    assert list(pickle.loads(pickle.dumps(grid))) == expected
    assert grid[-1] == expected[-1] and grid[1::2] == expected[1::2] and grid[0] is grid[0]
    assert repr(list(grid)) == repr(expected)  # Equality would take 1 for 1.0.
    with pytest.raises(IndexError):
        grid[len(expected)]


@pytest.mark.parametrize("bad", [-0.1, 2.0, np.nan, np.inf])
def test_one_bad_value_among_good_ones_is_refused_at_once(bad):
    with pytest.raises(ValueError, match=f"gamma of Whiteout .* not {bad}"):
        wj.grid(wj.Whiteout, sigma2=[0.1, 0.2], gamma=[0.5, bad, 1.0])
    with pytest.raises(ValueError, match="gamma of Whiteout"):
        wj.random_grid(wj.Whiteout, 50, key=0, gamma=[0.5, bad, 1.0])


def test_bad_combinations_are_refused_at_once():
    class Band(wj.Whiteout):
        def validate(self):
            if isinstance(self.lam, float) and (self.sigma2, self.lam) == (2, 1):
                raise ValueError("not these two together")

    with pytest.raises(ValueError, match="together"):
        wj.grid(Band, sigma2=[1, 2, 3], lam=[0, 1, 2])
    with pytest.raises(ValueError, match="K must hold"):
        wj.grid(wj.GroupLasso, sigma2=[1, 2], groups=[[0, 0], [0, 1]], K=[np.eye(2)])
    with pytest.raises(ValueError, match="mode must be"):
        wj.grid(wj.Whiteout, sigma2=[1, 2], mode=["additive", "loud"])
    with pytest.raises(TypeError, match="must be a number"):
        wj.grid(wj.Whiteout, sigma2=[1, "2"])


def test_later_changes_to_the_arguments_do_not_reach_a_grid():
    strengths, groups = [0.1, 0.2], [0, 0, 1]
    grid = wj.grid(wj.GroupLasso, sigma2=strengths, groups=groups)
    dicts = wj.grid(dict, strength=strengths)
    strengths[1], groups[0] = -1, 1
    grid.settings.sigma2[1] = -1
    assert grid[1] == wj.GroupLasso(0.2, groups=[0, 0, 1]) and dicts[1] == {"strength": 0.2}


def test_stacking_in_bulk_equals_stacking_the_list():
    grid = wj.grid(wj.AdaptiveLasso, sigma2=[1, 2], gamma=[0.5, 1], pilot=np.ones((3, 2), "f"))
    assert grid.settings == wj.grid(list(grid)).settings
    assert grid.settings.pilot.shape == (4, 3, 2)
