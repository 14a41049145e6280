"""How strong a noise is in a given model, and settings that match a dropout rate."""

from typing import TYPE_CHECKING, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.nn.convert import convert, unconvert
from whiteout_jax.nn.linen import NoisyLinen, convert_linen
from whiteout_jax.nn.probes import measure_layers
from whiteout_jax.nn.selection import Layer, Selector
from whiteout_jax.noise.base import Mode, Noise, widen
from whiteout_jax.noise.ops import Op
from whiteout_jax.noise.whiteout import Whiteout

if TYPE_CHECKING:
    import pandas as pd


def noise_report(model: nnx.Module | NoisyLinen, *args: object, **kwargs: object) -> "pd.DataFrame":
    """Measures each layer's noise against its signal, on a sample batch.

    Args:
        model: A converted model.
        *args: What the model is called with; for Linen, what `apply` is, variables first.
        **kwargs: More arguments for the model.

    Returns:
        A data frame with a row for each noisy layer that ran. "signal" is the root mean square of
        its output without noise, "noise" is that of the noise in it, and "ratio" is their ratio.
        "dropout" is the dropout rate that would add the same variance.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((8, 16), noise=wj.Whiteout.fast_dropout(0.2), rngs=nnx.Rngs(0))
        >>> noise_report(model, np.ones((500, 8))).dropout.round(1).to_dict()
        {'layers/0': 0.2}
    """
    import pandas as pd

    mean_squares = {}
    for path, measured in measure_layers(model, args, kwargs, _mean_squares).items():
        mean_squares[path] = [measured.shares @ values for values in measured.values]
    power = pd.DataFrame(mean_squares, index=["signal", "noise", "half_dropout"]).T
    report = power[["signal", "noise"]].rename_axis("layer") ** 0.5
    return report.assign(
        ratio=(power.noise / power.signal) ** 0.5,
        dropout=power.noise / (power.noise + power.half_dropout),
    )


def _mean_squares(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> tuple[Array, ...]:
    """Of the plain output, of the noise in it, and of the noise that dropout 0.5 would add."""
    plain = widen(op(x, w))
    added = noise(key, x, w, op) - plain
    half_dropout = op.precise(widen(x) ** 2, widen(w) ** 2)
    return (plain**2).mean(), (added**2).mean(), half_dropout.mean()


class _LayerSample(NamedTuple):
    """What decides the variance of one layer's noise. Each array has a leading axis over calls.

    Attributes:
        shares: How much each call counts.
        w: The weights.
        additive: How much a unit of each weight's `phi` adds to the mean variance of the outputs.
        multiplicative: The same in multiplicative mode.
    """

    shares: np.ndarray
    w: np.ndarray
    additive: np.ndarray
    multiplicative: np.ndarray

    def variance(self, phi: np.ndarray, mode: Mode) -> float:
        """The mean variance of the layer's outputs, for a `phi` that is shaped like `w`."""
        terms = getattr(self, mode) * phi
        return float(self.shares @ terms.reshape(len(terms), -1).sum(1))


def _sample_layer(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> tuple[Array, ...]:
    x, w = widen(x), widen(w)
    # The variance is linear in phi, so its gradient holds each weight's coefficient.
    additive = jax.grad(lambda phi: op.total(x, phi).mean())(w)
    multiplicative = jax.grad(lambda phi: op.precise(x * x, phi).mean())(w)
    # A kernel that starts at zero is measured at the size that it will grow to.
    fan_in = additive.sum()
    return jnp.where(w.any(), w, fan_in**-0.5), additive, multiplicative


@jax.jit
def _phi_of_each(noise: Whiteout, kernels: Array) -> Array:
    return jax.vmap(noise.phi)(kernels)


class Calibration:
    """Turns a dropout rate into whiteout for each layer of one model. Make one with `calibrate`."""

    def __init__(self, layers: dict[str, _LayerSample]) -> None:
        self._layers = layers
        # A grid calls this many times, and each of these costs a pass over a layer's weights.
        self._ridge_variances: dict[tuple[str, Mode], float] = {}
        self._sparse_variances: dict[tuple[str, Mode, float, bool], float] = {}

    def _ridge_variance(self, path: str, mode: Mode) -> float:
        """The variance that λ = 1 gives the layer's outputs."""
        key = (path, mode)
        if key not in self._ridge_variances:
            layer = self._layers[path]
            self._ridge_variances[key] = layer.variance(layer.w**2, mode)
        return self._ridge_variances[key]

    def _sparse_variance(self, path: str, mode: Mode, gamma: float, relative: bool) -> float:
        """The variance that σ² = 1 gives the layer's outputs."""
        noise = Whiteout.bridge(1.0, gamma, mode=mode, relative=relative)
        key = (path, mode, gamma, relative)
        if key not in self._sparse_variances:
            layer = self._layers[path]
            phi = np.asarray(_phi_of_each(noise, layer.w))
            self._sparse_variances[key] = layer.variance(phi, mode)
        return self._sparse_variances[key]

    def __call__(
        self,
        strength: float,
        share: float = 0.5,
        gamma: float = 1.0,
        mode: Mode = "multiplicative",
        *,
        relative: bool = True,
    ) -> dict[str, Whiteout]:
        """Whiteout that adds as much variance to each layer as a dropout rate would.

        Args:
            strength: The dropout rate, in [0, 1).
            share: The part of that variance that comes from the sparsity term σ², not from λ.
            gamma: γ, which here changes the shape of the penalty and not its strength.
            mode: Whiteout's mode. Additive noise costs less, but a ReLU network can make it
                negligible by growing its weights.
            relative: Whether weights are measured against their layer's typical size. With the
                default mode, rescaling a layer then changes its noise and its signal alike.

        Returns:
            A noise for each layer's path, to pass to `convert` or `convert_linen`.
        """
        if isinstance(strength, Layer):
            raise TypeError("Call the calibration with a dropout rate: calibrate(model, x)(0.1).")
        if not (0 <= strength < 1 and 0 <= share <= 1):
            raise ValueError(
                f"Need 0 <= strength < 1 and 0 <= share <= 1, not {strength}, {share}."
            )
        odds = strength / (1 - strength)  # Dropout has the variance of multiplicative λ = odds.
        noises = {}
        for path in self._layers:
            target = odds * self._ridge_variance(path, "multiplicative")
            # A variance is zero only if all the inputs were, and then so is the target.
            sigma2 = share * target / (self._sparse_variance(path, mode, gamma, relative) or 1.0)
            lam = (1 - share) * target / (self._ridge_variance(path, mode) or 1.0)
            noises[path] = Whiteout(sigma2, lam, gamma, mode=mode, relative=relative)
        return noises


def calibrate(
    model: nnx.Module | nn.Module, *args: object, layers: Selector | None = None, **kwargs: object
) -> Calibration:
    """Measures a model on a sample batch, so that whiteout can be set by a dropout rate.

    Args:
        model: An NNX or a Linen model.
        *args: What the model is called with; for Linen, what `apply` is, variables first.
        layers: Which layers to calibrate, as for `convert`.
        **kwargs: More arguments for the model.

    Returns:
        A function of `(strength, share, gamma, mode)`. It gives each layer the whiteout that adds
        as much variance as dropout at the rate `strength`.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((8, 16, 2), rngs=nnx.Rngs(0))
        >>> like_dropout = wj.calibrate(model, jnp.ones((32, 8)))
        >>> noisy = wj.convert(model, like_dropout(0.1, share=0.5, gamma=1.0), rngs=nnx.Rngs(1))
        >>> wj.grid(like_dropout, strength=[0.1, 0.3], share=[0.0, 1.0], gamma=[0.5, 1.0, 1.5])
        Grid(strength: 2, share: 2, gamma: 3)
    """
    converted: nnx.Module | NoisyLinen
    if isinstance(model, nnx.Module):
        converted = convert(unconvert(model), Whiteout(), rngs=nnx.Rngs(0), layers=layers)
    else:
        converted = convert_linen(model, Whiteout(), layers=layers)
    samples = {}
    for path, measured in measure_layers(converted, args, kwargs, _sample_layer).items():
        samples[path] = _LayerSample(measured.shares, *measured.values)
    return Calibration(samples)
