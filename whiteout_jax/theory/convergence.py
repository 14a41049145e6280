"""The five losses of Definition 1, and what Section IV proves about them."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data
from whiteout_jax.nn.compiled import call_compiled
from whiteout_jax.nn.listing import noisy_layers
from whiteout_jax.nn.taps import noisy_copy
from whiteout_jax.noise.base import GaussianNoise, Number
from whiteout_jax.noise.sampling import as_key, derive
from whiteout_jax.theory.response import has_exact_moments, output_moments

AnyGaussian = TypeVar("AnyGaussian", bound=GaussianNoise)


class FiveLosses(NamedTuple):
    """Means over rows of the squared error |f(x) - y|², each a scalar.

    Attributes:
        ilf: Ideal: over the population, with no noise.
        elf: Empirical: over the sample, with no noise.
        pelf: Perturbed: over the sample, with k draws of noise for each row.
        nm_pelf: Noise-marginalised: over the sample, with the noise integrated out.
        fm_pelf: Fully marginalised: over the population, with the noise integrated out.
    """

    ilf: Array
    elf: Array
    pelf: Array
    nm_pelf: Array
    fm_pelf: Array


def require_like_outputs(y: Array, shape: tuple[int, ...]) -> None:
    if len(y) != shape[0] or jnp.size(y) != math.prod(shape):
        raise ValueError(
            f"The targets have shape {jnp.shape(y)}, and the outputs {shape}. Give a target for "
            "each output: for classes, one-hot rows."
        )


def five_losses(
    model: nnx.Module,
    x: ArrayLike,
    y: ArrayLike,
    *,
    population: tuple[ArrayLike, ArrayLike],
    key: Array | int,
    k: int = 1,
    marginal_draws: int = 256,
) -> FiveLosses:
    """The five losses of Definition 1, at the model's present weights.

    With L(x, y, e) = |f(x, e) - y|² for the noise e, and a sample of n rows:

        ilf     = E_(x, y) L(x, y, 0)
        elf     = (1/n) Σ_i L(x_i, y_i, 0)
        pelf    = (1/kn) Σ_i Σ_j L(x_i, y_i, e_ij)
        nm-pelf = (1/n) Σ_i E_e L(x_i, y_i, e)
        fm-pelf = E_(x, y) E_e L(x, y, e)

    By Lemma 2, pelf - nm-pelf shrinks as 1/sqrt(kn). By Lemma 3, nm-pelf - fm-pelf shrinks as
    1/sqrt(n). The function works under `jit` and `vmap`.

    Args:
        model: A converted NNX model.
        x: The sample's inputs, with one example in each row.
        y: Its targets, shaped like the outputs.
        population: A large `(x, y)` that stands for the population.
        key: Seeds the noise.
        k: The number of draws for each row, in the pelf.
        marginal_draws: The number of draws that integrate the noise out. A dense network with
            Gaussian noise and at most one hidden layer needs none, as it has a closed form.

    Returns:
        A named tuple of five scalars: `ilf`, `elf`, `pelf`, `nm_pelf` and `fm_pelf`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((4, 2), noise=wj.Whiteout(0.1), rngs=nnx.Rngs(0))
        >>> x, y = jnp.zeros((1, 4)), jnp.ones((1, 2))
        >>> losses = five_losses(model, x, y, population=(x, y), key=0)
        >>> float(losses.elf), bool(losses.nm_pelf > losses.elf)
        (2.0, True)
    """
    is_gaussian = all(isinstance(layer.noise, GaussianNoise) for layer in noisy_layers(model))
    return call_compiled(
        _five_losses,
        model,
        _as_arrays(x, y),
        _as_arrays(*population),
        as_key(key),
        k=k,
        marginal_draws=marginal_draws,
        closed_form=is_gaussian and has_exact_moments(model),
    )


def _as_arrays(x: Data, y: Data) -> tuple[Data, Data]:
    """A list is one array. A tuple or a dict holds several."""
    return jax.tree.map(jnp.asarray, (x, y), is_leaf=lambda node: isinstance(node, list))


def _five_losses(
    model: nnx.Module,
    sample: tuple[Array, Array],
    population: tuple[Array, Array],
    key: Array,
    *,
    k: int,
    marginal_draws: int,
    closed_form: bool,
) -> FiveLosses:
    graph, state = nnx.split(model)

    def fresh_copy() -> nnx.Module:
        return nnx.merge(graph, state, copy=True)

    def squared_error(outputs: Array, y: Array) -> Array:
        require_like_outputs(y, outputs.shape)
        errors = outputs - jnp.reshape(y, outputs.shape)
        return (errors**2).sum() / len(outputs)

    def without_noise(x: Array, y: Array) -> Array:
        copy = fresh_copy()
        copy.eval()
        return squared_error(copy(x), y)

    def with_noise(x: Array, y: Array, key: Array, draws: int) -> Array:
        def one_draw(index: Array) -> Array:
            noisy = noisy_copy(fresh_copy(), derive(key, index))
            return squared_error(noisy(x), y)

        return lax.map(one_draw, jnp.arange(draws)).mean()

    def expected(x: Array, y: Array) -> Array:
        if not closed_form:
            return with_noise(x, y, derive(key, 1), marginal_draws)
        mean, variance = output_moments(fresh_copy(), x)
        return squared_error(mean, y) + variance.sum() / len(mean)

    return FiveLosses(
        ilf=without_noise(*population),
        elf=without_noise(*sample),
        pelf=with_noise(*sample, derive(key, 0), k),
        nm_pelf=expected(*sample),
        fm_pelf=expected(*population),
    )


def tail_bound(delta: ArrayLike, *, k: int, n: int, lipschitz: ArrayLike) -> Array:
    """Bounds the chance that the sampled loss is far from its expectation (Corollary 3).

        P(|pelf - nm-pelf| > δ) <= 2 exp(-k n δ² / (2 B²))

    It holds at frozen weights. B bounds the norm of the gradient of one row's loss with respect to
    that row's standard normals. Squared error on a noisy linear output has no such bound.

    Args:
        delta: δ, the gap between the two losses.
        k: Draws of noise for each row.
        n: The number of rows.
        lipschitz: B.

    Returns:
        The bound, at most 1, in the broadcast shape of `delta` and `lipschitz`.

    Examples:
        >>> round(float(tail_bound(0.1, k=10, n=100, lipschitz=1.0)), 4)
        0.0135
    """
    exponent = -k * n * jnp.square(jnp.divide(delta, lipschitz)) / 2
    return jnp.minimum(2 * jnp.exp(exponent), 1)


def vanishing(noise: AnyGaussian, n: Number, *, at: int = 1, power: float = 0.5) -> AnyGaussian:
    """Weakens a noise as the sample grows, which Theorems 3 and 4 need for consistency.

        σ²(n) = σ² (n / at)^-power,    λ(n) = λ (n / at)^-power

    Args:
        noise: The setting that suits `at` rows.
        n: The size of the sample.
        at: The size at which `noise` is returned unchanged.
        power: Any positive rate gives consistency.

    Returns:
        A noise of the same kind, for `n` rows.

    Examples:
        >>> from whiteout_jax import Whiteout
        >>> vanishing(Whiteout(0.5), 400, at=100).sigma2
        0.25
    """
    names = [name for name in ("sigma2", "lam") if hasattr(noise, name)]
    if not names or power <= 0:
        raise ValueError(f"Need power > 0, and a noise with sigma2 or lam, not {noise!r}.")
    factor = (n / at) ** -power
    return noise.replace(**{name: getattr(noise, name) * factor for name in names})
