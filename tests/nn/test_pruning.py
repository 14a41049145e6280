import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import whiteout_jax as wj

X = np.random.default_rng(0).normal(size=(16, 5)).astype(np.float32)
Y = np.arange(16) % 2


def sequential(*between, use_bias=True):
    rngs, shifted = nnx.Rngs(0), nnx.initializers.constant(0.3)
    layers = [
        nnx.Linear(a, b, bias_init=shifted, use_bias=use_bias, rngs=rngs)
        for a, b in ((5, 4), (4, 4), (4, 2))
    ]
    return nnx.Sequential(layers[0], *between, layers[1], *between, layers[2])


def zeros(model):
    return [np.asarray(layer.kernel == 0) for layer in wj.list_layers(model)]


def test_the_ranking_is_by_size_within_a_layer_and_ignores_the_layers_scales():
    model = wj.MLP((5, 4, 2), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
    squares = [np.asarray(layer.kernel) ** 2 for layer in model.layers]
    scores = [np.vectorize(lambda s, a=a: s / a[a >= s].sum())(a) for a in squares]
    cut = np.median(np.concatenate([score.ravel() for score in scores]))
    model.layers[1].weight[...] *= 1e-3
    for removed, score in zip(zeros(wj.prune(model, fraction=0.5)), scores, strict=True):
        np.testing.assert_array_equal(removed, score < cut)


def test_only_noisy_layers_are_pruned_and_below_reads_the_noise():
    model = wj.MLP((5, 4, 2), noise={0: wj.Whiteout.lasso(1.0)}, rngs=nnx.Rngs(0))
    weak = wj.prune(model, below=0.5)
    np.testing.assert_array_equal(zeros(weak)[0], np.abs(model.layers[0].kernel) ** 0.5 < 0.5)
    assert wj.sparsity(wj.prune(model, fraction=0.5)) == {"layers/0": 0.5, "layers/1": 0}
    assert model.layers[0].kernel.all()
    assert wj.sparsity(wj.prune(weak, fraction=0.0)) == wj.sparsity(weak)


def test_zeros_stay_through_fit_and_a_new_conversion():
    pruned = wj.prune(wj.MLP((5, 4, 2), rngs=nnx.Rngs(0)), fraction=0.5)
    noisy = wj.convert(pruned, wj.GroupLasso(0.1, whole=True), rngs=nnx.Rngs(0))
    trained = wj.fit(noisy, X, Y, optimizer=optax.adamw(0.1), epochs=3, key=0).model
    for layer, removed in zip(trained.layers, zeros(pruned), strict=True):
        np.testing.assert_array_equal(layer.weight[...].T == 0, removed)


def test_zeros_stay_in_a_loop_whose_optimizer_moves_every_weight():
    model = wj.prune(sequential(nnx.relu), fraction=0.5)
    before = zeros(model)
    optimizer = nnx.Optimizer(model, optax.noisy_sgd(0.1, key=0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))

    step(model, optimizer)
    model.eval()
    plain = wj.unconvert(model)
    np.testing.assert_array_equal(model(X), plain(X))
    for ours, theirs, removed in zip(zeros(model), zeros(plain), before, strict=True):
        np.testing.assert_array_equal([ours, theirs], [removed, removed])


def test_a_pruned_weight_carries_no_noise():
    noise = wj.GroupLasso(1.0, whole=True)  # Its phi is the same for all weights of an input.
    model = wj.prune(wj.NoisyLinear(5, 3, noise=noise, rngs=nnx.Rngs(0)), fraction=0.6)
    kernel, x = model.kernel[...], np.ones((20_000, 5))
    expected = (noise.phi(kernel) * (kernel != 0)).sum(0)
    np.testing.assert_allclose(model(x).var(0), expected, rtol=0.05)
    np.testing.assert_allclose(wj.theory.output_moments(model, x[:1])[1][0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sequential(nnx.sigmoid, use_bias=False),
        lambda: sequential(nnx.relu, jnp.tanh, nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
        lambda: wj.MLP((5, 4, 4, 2), activation=jnp.cos, noise=wj.Whiteout(1), rngs=nnx.Rngs(0)),
    ],
)
def test_compact_removes_what_is_dead_and_keeps_the_outputs(make):
    model = make()
    model.eval()
    first, second, last = (np.ones(shape) for shape in ((5, 4), (4, 4), (4, 2)))
    first[:, 0] = 0  # A constant unit, which is all that the next layer's unit 0 reads.
    second[1:, 0] = 0
    last[3] = 0  # An unused unit, which alone reads unit 3 before it, which alone reads input 4.
    second[3, :3] = first[4, :3] = 0
    for layer, mask in zip(wj.list_layers(model), (first, second, last), strict=True):
        layer.parameter[...] *= layer.transpose_if_needed(mask)
    small = wj.compact(model)
    assert [layer.kernel.shape for layer in wj.list_layers(small)] == [(4, 2), (2, 2), (2, 2)]
    np.testing.assert_allclose(small(X), model(X), atol=1e-5)
    np.testing.assert_allclose(wj.compact(small)(X), model(X), atol=1e-5)


def test_compact_keeps_masks_survives_an_empty_model_and_refuses_mixing():
    pruned = wj.prune(sequential(nnx.relu), fraction=0.3)
    small = wj.compact(pruned)
    slopes = nnx.jit(nnx.grad(lambda model: model(X).sum()))(small)
    kernels = [leaf for leaf in jax.tree.leaves(slopes) if leaf.ndim == 2]
    assert not any(slope[gone].any() for slope, gone in zip(kernels, zeros(small), strict=True))
    empty = wj.prune(pruned, fraction=1.0)
    np.testing.assert_allclose(wj.compact(empty)(X), empty(X), atol=1e-6)
    with pytest.raises(TypeError, match="each unit alone"):
        wj.compact(sequential(nnx.softmax))


def test_a_fitted_linen_model_is_pruned_as_its_nnx_twin_and_its_zeros_stay():
    twin = nnx.Sequential(*sequential().layers[::2])
    params = {f"layers_{i}": nnx.to_pure_dict(nnx.state(a)) for i, a in enumerate(twin.layers)}
    linen = nn.Sequential([nn.Dense(4), nn.Dense(2)])
    shaking = optax.chain(optax.sgd(0.1), optax.add_noise(0.01, 0.0, key=0))
    start = wj.fit((linen, {"params": params}), X, Y, optimizer=optax.sgd(0.0), epochs=1, key=0)
    pruned = wj.prune(start.model, fraction=0.5)
    trained = wj.fit(pruned, X, Y, optimizer=shaking, epochs=2, key=0).model
    expected = zeros(wj.prune(twin, fraction=0.5))
    for layer, is_zero in zip(trained.variables["params"].values(), expected, strict=True):
        np.testing.assert_array_equal(layer["kernel"] == 0, is_zero)
    assert list(wj.sparsity(trained).values()) == [is_zero.mean() for is_zero in expected]
    assert not any(wj.sparsity(start.model).values())
    with pytest.raises(ValueError, match="Give `fraction`"):
        wj.prune(start.model, below=1.0)
