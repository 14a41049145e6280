import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special
from sklearn.linear_model import ElasticNet, Lasso, Ridge

import whiteout_jax as wj

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def problem(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) * rng.uniform(0.5, 3, columns) + 2
    return x, x[:, :3] @ [2.0, -1.0, 0.5] + 0.5 * rng.normal(size=rows) + 100


@pytest.mark.parametrize("shape", [(80, 12), (30, 100)])
def test_gaussian_fits_equal_scikit_learn(shape):
    x, y = problem(*shape)
    exact = {"tol": 1e-12, "max_iter": 10**6}
    for noise, peer in [
        (wj.Whiteout.lasso(0.4), Lasso(0.2, **exact)),
        (wj.Whiteout.lasso(0.04), Lasso(0.02, **exact)),
        (wj.Whiteout.ridge(0.3), Ridge(0.3 * len(x))),
        (wj.Whiteout.elastic_net(0.4, 0.3), ElasticNet(0.5, l1_ratio=0.4, **exact)),
    ]:
        glm, expected = wj.fit_glm(x, y, noise), peer.fit(x, y)
        np.testing.assert_allclose(glm.coef, expected.coef_, atol=1e-3)
        np.testing.assert_array_equal(glm.coef == 0, expected.coef_ == 0)
        assert glm.intercept == pytest.approx(expected.intercept_, abs=1e-2)


def test_a_path_under_vmap_equals_single_fits():
    x, y = problem(80, 12)
    strengths = [0.01, 0.5, 100.0]
    path = wj.fit_glm(x, y, wj.grid(wj.Whiteout, sigma2=strengths))
    mapped = jax.vmap(lambda s: wj.fit_glm(x, y, wj.Whiteout(s)))(jnp.array(strengths))
    singles = [wj.fit_glm(x, y, wj.Whiteout(s)).coef for s in strengths]
    np.testing.assert_allclose(path.coef, singles, atol=1e-4)
    np.testing.assert_allclose(mapped.coef, singles, atol=1e-4)
    assert not path.coef[-1].any()


def pull(x, y, glm):
    """Minus the gradient of half the mean squared error."""
    return x.T @ (y - x @ np.asarray(glm.coef, float) - float(glm.intercept)) / len(x)


def test_adaptive_lasso_is_optimal():
    x, y = problem(80, 12)
    pilot = wj.fit_glm(x, y, wj.Whiteout.ridge(0.01)).coef
    glm = wj.fit_glm(x, y, wj.AdaptiveLasso(0.1, pilot))
    limit, active = 0.05 / np.maximum(np.abs(pilot), 1e-3), np.asarray(glm.coef != 0)
    assert active.tolist() == [True] * 3 + [False] * 9
    np.testing.assert_allclose(
        pull(x, y, glm)[active], (limit * np.sign(glm.coef))[active], atol=1e-3
    )
    assert (np.abs(pull(x, y, glm)) <= limit)[~active].all()


@pytest.mark.parametrize("k", [None, np.eye(3) + 0.5])
def test_group_lasso_is_optimal(k):
    x, y = problem(80, 12)
    groups = np.arange(12) % 4
    glm = wj.fit_glm(x, y, wj.GroupLasso(1.0, groups, None if k is None else [k] * 4))
    k = np.eye(3) if k is None else k
    assert not glm.coef[groups == 3].any() and glm.coef[groups == 0].all()
    for group in range(4):
        w, g = np.asarray(glm.coef)[groups == group], pull(x, y, glm)[groups == group]
        if w.any():
            np.testing.assert_allclose(g, 0.5 * k @ w / np.sqrt(w @ k @ w), atol=2e-3)
        else:
            assert g @ np.linalg.solve(k, g) <= 0.25


@pytest.mark.parametrize("gamma", [0.5, 1.5])
def test_bridge_fits_are_stationary(gamma):
    x, y = problem(80, 12)
    glm = wj.fit_glm(x, y, wj.Whiteout.bridge(0.4, gamma))
    w, active = np.asarray(glm.coef), np.asarray(glm.coef != 0)
    assert active.all() if gamma < 1 else active.sum() == 3
    slope = 0.2 * (2 - gamma) * np.sign(w[active]) * np.abs(w[active]) ** (1 - gamma)
    np.testing.assert_allclose(pull(x, y, glm)[active], slope, atol=1e-3)


@pytest.mark.parametrize("mode", ["additive", "multiplicative"])
@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_other_families_minimise_the_integrated_loss(family, mode, rng):
    x = rng.normal(size=(100, 3)) + 0.5
    y = (
        rng.poisson(np.exp(0.7 * x[:, 0]))
        if family == "poisson"
        else rng.random(100) < special.expit(2 * x[:, 0])
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def loss(point):
        w, eta = point[1:], x @ point[1:] + point[0]
        spread = np.sqrt(
            (x**2 if mode == "multiplicative" else x**0) @ (0.2 * np.abs(w) + 0.1 * w**2)
        )
        noisy = eta[:, None] + spread[:, None] * nodes
        cumulant = np.exp(noisy) if family == "poisson" else np.logaddexp(0, noisy)
        return np.mean(cumulant @ weights / weights.sum() - y * eta)

    glm = wj.fit_glm(x, y, wj.Whiteout(0.2, 0.1, mode=mode), family=family)
    rough = optimize.minimize(loss, np.full(4, 0.1), method="Powell")
    best = optimize.minimize(loss, rough.x.round(1), method="Nelder-Mead", tol=1e-9)
    np.testing.assert_allclose([glm.intercept, *glm.coef], best.x, atol=2e-3)


def test_softmax_finds_the_classes(rng):
    x = rng.normal(size=(400, 23))
    y = (2 * x[:, :3] + rng.gumbel(size=(400, 3))).argmax(1)
    glm = wj.fit_glm(x, y, wj.Whiteout.lasso(0.5), family="softmax")
    assert ((x @ glm.coef + glm.intercept).argmax(1) == x[:, :3].argmax(1)).mean() > 0.9
    assert (glm.coef[3:] == 0).mean() > 0.6


def test_refusals():
    x, y = problem(10, 3)
    with pytest.raises(TypeError, match="Dropout"):
        wj.fit_glm(x, y, wj.Dropout(0.1))
    with pytest.raises(ValueError, match="between 0 and 1"):
        wj.fit_glm(x, y, wj.Whiteout(0.1), family="bernoulli")
