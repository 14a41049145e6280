"""Each closed form against simulation, quadrature or enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from scipy import special

import whiteout_jax as wj
from whiteout_jax import theory
from whiteout_jax.train.batches import make_rows

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(3, 4)).astype("f"), (0.6 * RNG.normal(size=(4, 3))).astype("f")
MODES = ["additive", "multiplicative"]
CUMULANTS = {
    "gaussian": (lambda u: (u * u).sum(-1) / 2, lambda u: u),
    "bernoulli": (lambda u: np.logaddexp(0, u).sum(-1), special.expit),
    "poisson": (lambda u: np.exp(u).sum(-1), np.exp),
    "softmax": (lambda u: special.logsumexp(u, -1), lambda u: special.softmax(u, -1)),
}


def assert_agrees(formula, effects):
    """Within four standard errors, each of which is under 1% of the effect."""
    mean, error = np.mean(effects), np.std(effects) / np.sqrt(len(effects))
    assert error < 0.01 * abs(mean)
    assert abs(float(formula) - mean) < 4 * error


def draw(noise, w=W, draws=20_000):
    return np.asarray(noise(KEY, np.tile(X, (draws, 1, 1)), w), float)


def penalties(u, family, w=W):
    cumulant, slope = CUMULANTS[family]
    eta = X.astype(float) @ w  # The linear term has mean zero, and would only add variance.
    return (cumulant(u) - cumulant(eta) - (slope(eta) * (u - eta)).sum(-1)).sum(-1)


def table_i(strength, mode):
    return [
        wj.Whiteout.bridge(strength, 0.5, mode=mode),
        wj.Whiteout.lasso(strength, mode=mode),
        wj.Whiteout.ridge(strength, mode=mode),
        wj.Whiteout.elastic_net(strength, strength, mode=mode),
        wj.AdaptiveLasso(strength, W + 2, mode=mode),
        wj.GroupLasso(strength, groups=[0, 0, 1, 1], mode=mode),
    ]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", CUMULANTS)
def test_glm_penalties(family, mode):
    for noise in table_i(1e-3, mode):
        assert_agrees(
            theory.glm_penalty(noise, X, W, family=family), penalties(draw(noise), family)
        )
    for noise in table_i(0.3, mode)[: 4 if family == "softmax" else None]:
        w = W[:, :2] if family == "softmax" else W
        exact = theory.glm_penalty(noise, X, w, family=family, exact=True)
        assert_agrees(exact, penalties(draw(noise, w, 100_000), family, w))


@pytest.mark.parametrize("family", CUMULANTS)
@pytest.mark.parametrize(
    "noise", [wj.Dropout(0.3), wj.Shakeout(0.3), wj.Jitter(0.5), wj.GaussianDropout(0.3)]
)
def test_glm_penalties_of_correlated_noises(family, noise):
    eta = X.astype(float) @ W  # A rare drop is not a small one, so the deviations are scaled down.
    effects = penalties(eta + 1e-3 * (draw(noise, draws=50_000) - eta), family) * 1e6
    assert_agrees(theory.glm_penalty(noise, X, W, family=family), effects)


def test_the_exact_logistic_penalty_holds_for_large_weights():
    penalty = theory.glm_penalty(
        wj.Whiteout.ridge(1.0), [[1.0]], [10.0], family="bernoulli", exact=True
    )
    z = np.linspace(-9, 9, 20_001)
    expected = np.average(np.logaddexp(0, 10 + 10 * z), weights=np.exp(-z * z / 2)) - np.logaddexp(
        0, 10
    )
    assert penalty == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("activation", "tolerance"),
    [
        (jax.nn.relu, 1e-5),
        (theory.gaussian_cdf, 1e-5),
        (jax.nn.sigmoid, 1e-5),
        (jnp.tanh, 3e-5),
        (jax.nn.softplus, 2e-2),
    ],
)
def test_activation_moments_and_their_slopes(activation, tolerance):
    mean, variance = np.array(list(itertools.product([-3, -0.4, 0, 1, 5], [0.01, 1, 9])), "f").T
    z = np.linspace(-9, 9, 20_001)
    weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()

    def numerically(mean, variance):
        values = activation(mean[:, None] + jnp.sqrt(variance)[:, None] * z)
        return values @ weights, (values - (values @ weights)[:, None]) ** 2 @ weights

    with jax.enable_x64():
        points = (mean.astype(float), variance.astype(float))
        expected, slopes = jax.jvp(numerically, points, (1 + 0 * points[0], points[1]))
    ours = jax.jvp(
        lambda *m: theory.activation_moments(activation, *m),
        (mean, variance),
        (1 + 0 * mean, variance),
    )
    np.testing.assert_allclose(ours[0], expected, atol=tolerance, rtol=1e-5)
    np.testing.assert_allclose(ours[1], slopes, atol=100 * tolerance)


def outputs(model, x, draws):
    return np.asarray(nnx.jit(lambda m, x: m(x))(model, np.tile(x, (draws, 1, 1))), float)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("activation", [theory.gaussian_cdf, jax.nn.relu, jax.nn.sigmoid])
def test_one_hidden_layer_has_exact_moments(activation, mode):
    noise, x = wj.Whiteout(1.0, 1.0, mode=mode), 2 * X[:1]
    model = wj.MLP(
        (4, 3, 1),
        activation=activation,
        noise={0: noise, 1: wj.Whiteout(0.02, mode=mode)},
        rngs=nnx.Rngs(1),
    )
    sampled, plain = outputs(model, x, 3_000_000).ravel(), wj.unconvert(model)(x).item()
    mean, variance = theory.output_moments(model, x)
    assert_agrees(mean.item() - plain, sampled - plain)
    assert_agrees(variance.item(), (sampled - mean.item()) ** 2)


def test_the_jitter_sections_example():
    model = wj.MLP(
        (2, 3, 1), activation=theory.gaussian_cdf, noise={0: wj.Jitter(0.5)}, rngs=nnx.Rngs(0)
    )
    model.layers[0].weight[...] *= 4
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 64)] * 2), -1).reshape(-1, 2).astype("f")
    sampled, expected = outputs(model, grid, 2000), theory.expected_response(model, grid)
    floor = np.sqrt(sampled.var(0).mean() / 2000)
    assert np.sqrt(np.mean((sampled.mean(0) - expected) ** 2)) == pytest.approx(floor, rel=0.05)
    np.testing.assert_allclose(theory.shrunken(model)(grid), expected, atol=1e-5)
    with pytest.raises(TypeError, match="Jitter"):
        theory.output_moments(model, grid)


class Convolutional(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.head = nnx.Conv(1, 2, 2, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.head(jnp.tanh(self.conv(x[..., None])).reshape(*x.shape[:-1], 8)))


@pytest.mark.parametrize("mode", MODES)
def test_sensitivity_and_its_curvature_term(mode, rng):
    model, omega2, draws = Convolutional(nnx.Rngs(0)), 1e-3, 20_000
    noisy = wj.convert(model, wj.Whiteout(omega2, omega2, mode=mode), rngs=nnx.Rngs(0))
    plain = np.asarray(model(X), float)
    y = plain + 2 * np.sign(plain)
    result = theory.sensitivity(noisy, X, y, omega2=omega2, draws=4000)
    moved = np.asarray(noisy(X + np.sqrt(omega2) * rng.normal(size=(draws, *X.shape))), float)
    assert_agrees(result.total, ((moved - plain) ** 2).sum((1, 2)) / (4 * omega2))

    def loss(x, u1, u2):  # C is half the loss's curvature, less the part that S accounts for.
        hidden = jnp.tanh(model.conv(x[..., None]) + u1).reshape(3, 8)
        return (jnp.tanh(model.head(hidden) + u2) * (plain - y)).sum()

    point = (X, jnp.zeros((3, 4, 2)), jnp.zeros((3, 2)))
    noise, hidden = (
        wj.Whiteout(1.0, 1.0, mode=mode),
        jnp.tanh(model.conv(X[..., None])).reshape(3, 8),
    )
    formula = nnx.clone(model.conv)
    formula.kernel[...] = noise.phi(formula.kernel[...])
    variances = (
        1,
        formula(X[..., None] ** (2 * noise.multiplicative)),
        noise.variance(hidden, model.head.kernel[...]),
    )
    exact = sum(
        (jax.hessian(loss, i)(*point).reshape(p.size, -1).diagonal().reshape(p.shape) * v).sum()
        for i, (p, v) in enumerate(zip(point, variances, strict=True))
    )
    assert result.curvature_error < 0.01 * abs(exact / 4)
    assert abs(result.curvature - exact / 4) < 4 * result.curvature_error
    with pytest.raises(TypeError, match="Dropout"):
        theory.sensitivity(wj.convert(model, wj.Dropout(0.1), rngs=nnx.Rngs(0)), X)


def test_the_losses_converge_at_the_square_root_rate():
    model = wj.MLP(
        (3, 4, 1), activation=theory.gaussian_cdf, noise=wj.Whiteout(0.3), rngs=nnx.Rngs(0)
    )

    def sample(key, n):
        x = jax.random.normal(key, (n, 3))
        return x, jnp.sin(x[:, 0])

    population = sample(jax.random.key(9), 400_000)

    def gaps(n, k):
        def one(key):
            five = theory.five_losses(model, *sample(key, n), population=population, key=key, k=k)
            return jnp.stack(
                [five.pelf - five.nm_pelf, five.nm_pelf - five.fm_pelf, five.elf - five.ilf]
            )

        return np.log(jnp.mean(jax.jit(jax.vmap(one))(jax.random.split(KEY, 1000)) ** 2, 0)) / 2

    base = gaps(10, 1)
    np.testing.assert_allclose((gaps(1000, 1) - base) / np.log(100), -0.5, atol=0.03)
    assert (gaps(10, 100) - base)[0] / np.log(100) == pytest.approx(-0.5, abs=0.03)


def test_the_tail_bound_holds():
    z = np.random.default_rng(0).normal(size=(100_000, 6))
    gap = special.expit(z).mean(1) - 0.5  # A loss whose slope in z is at most 1/4.
    for delta in (0.15, 0.25):
        bound = theory.tail_bound(delta, k=2, n=3, lipschitz=0.25)
        assert np.mean(np.abs(gap) > delta) < bound < 1
        assert bound == pytest.approx(2 * np.exp(-48 * delta**2), rel=1e-5)


def test_only_vanishing_noise_is_consistent(rng):
    x, truth, noise = rng.normal(size=(50_000, 2)), np.array([1.0, -0.5]), wj.Whiteout(0.4, 0.4)
    y = x @ truth + rng.normal(size=len(x))
    assert np.abs(wj.fit_glm(x, y, noise).coef - truth).max() > 0.3
    assert np.abs(wj.fit_glm(x, y, theory.vanishing(noise, len(x))).coef - truth).max() < 0.02


VISIBLE = np.array(list(itertools.product([0.0, 1.0], repeat=4)), "f")
DATA = VISIBLE[[1, 3, 3, 12, 14]]


def small_rbm(noise, **options):
    rbm = wj.RBM(4, 2, noise=noise, rngs=nnx.Rngs(0), **options)
    rbm.weights[...], rbm.hidden_bias[...] = jnp.asarray(2 * W[:, :2]), jnp.array([0.5, -1.0])
    return rbm


def enumerated_loss(w, a, b):
    def minus_energy(v):
        return v @ b + jnp.logaddexp(0, v @ w + a).sum(-1)

    return jax.nn.logsumexp(minus_energy(VISIBLE)) - minus_energy(DATA).mean()


@pytest.mark.parametrize("mode", MODES)
def test_rbm_penalty_against_enumeration(mode):
    rbm = small_rbm(wj.Whiteout(1e-4, 1e-4, mode=mode))
    with jax.enable_x64():
        w, a, b = (jnp.asarray(part, float) for part in rbm.energy)
        phi = 1e-4 * (jnp.abs(w) + w**2)
        if mode == "additive":  # Two points per normal integrate it to third order.
            signs = jnp.array(list(itertools.product([-1, 1], repeat=2)))
            noisy = jax.vmap(lambda z: enumerated_loss(w, a + z * jnp.sqrt(phi.sum(0)), b))(signs)
        else:
            signs = jnp.array(list(itertools.product([-1, 1], repeat=8))).reshape(-1, 4, 2)
            noisy = jax.vmap(lambda z: enumerated_loss(w + z * jnp.sqrt(phi), a, b))(signs)
        expected = float(noisy.mean() - enumerated_loss(w, a, b))
    assert theory.rbm_penalty(rbm, DATA) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_long_chains_give_the_exact_gradient(mode):
    noise = wj.Whiteout(0.5, 0.5, mode=mode)
    rbm, batch = small_rbm(noise), make_rows(np.tile(DATA, (20_000, 1))).whole()
    ours = nnx.jit(nnx.grad(lambda rbm: wj.ContrastiveDivergence(k=20)(rbm, batch, KEY)))(rbm)

    def expected_loss(w, a, b):
        e = jnp.sqrt(noise.phi(w)) * jax.random.normal(KEY, (100_000, 4, 2))
        if mode == "additive":
            return jax.vmap(lambda e: enumerated_loss(w, a + e.sum(0), b))(e).mean()
        return jax.vmap(lambda e: enumerated_loss(w + e, a, b))(e).mean()

    exact = jax.jit(jax.grad(expected_loss, (0, 1, 2)))(*rbm.energy)
    for name, slope in zip(("weights", "hidden_bias", "visible_bias"), exact, strict=True):
        np.testing.assert_allclose(ours[name][...], slope, atol=0.01)


@pytest.mark.parametrize("chains", [0, 50])
def test_an_rbm_learns_can_be_swept_and_starts_an_mlp(chains):
    result = wj.sweep(
        lambda noise, rngs: small_rbm(noise, chains=chains),
        wj.grid(wj.Whiteout, sigma2=[0.0, 0.05]),
        np.tile(DATA, (10, 1)), validation=(DATA,), objective=wj.ContrastiveDivergence(),
        optimizer=optax.adam(0.02), epochs=400, key=0, keep_models=True,
    )  # fmt: skip
    rbm = result.model(1)
    assert enumerated_loss(*rbm.energy) < 1.8 < enumerated_loss(*small_rbm(None).energy)
    assert (result.scores < 0.4).all()
    mlp = rbm.initialize(wj.MLP((4, 2), rngs=nnx.Rngs(0)))
    np.testing.assert_allclose(jax.nn.sigmoid(mlp(DATA)), rbm(DATA), atol=1e-6)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("place", ["input_noise", "hidden_noise"])
def test_autoencoder_penalty(place, tied):
    def model(scale):
        noise = wj.Whiteout(scale, scale, mode="multiplicative")
        return wj.AutoEncoder(4, 3, tied=tied, **{place: noise}, rngs=nnx.Rngs(0))

    with jax.enable_x64():
        x = special.expit(X.astype(float))
        # The same draws at two sizes cancel the first-order term, whose mean is zero.
        small, large, plain = (
            ((outputs(model(s), x, 300_000) - x) ** 2).sum((1, 2)) for s in (2.0**-14, 2.0**-12, 0)
        )
        assert_agrees(
            theory.autoencoder_penalty(model(2.0**-14), x), (large - 2 * small + plain) / 2
        )


def test_a_closure_inside_a_linen_module_is_read_afresh():
    gain = [1.0]
    scaled = nnx.bridge.ToNNX(linen.Sequential([lambda h: gain[0] * h]), rngs=nnx.Rngs(0))
    layer = wj.NoisyLinear(4, 3, noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, scaled.lazy_init(X @ W))
    before = float(jax.tree.leaves(theory.sensitivity(model, X))[0])
    gain[0] = 5.0
    after = float(jax.tree.leaves(theory.sensitivity(model, X))[0])
    assert after == pytest.approx(25 * before, rel=1e-4)
