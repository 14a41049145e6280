"""How strong a noise is in a given model, and settings that match a dropout rate."""

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state

from whiteout_jax.data import storage
from whiteout_jax.nn.convert import convert, unconvert
from whiteout_jax.nn.hook import Tap
from whiteout_jax.nn.host import send_to_host
from whiteout_jax.nn.linen import NoisyLinen, convert_linen
from whiteout_jax.nn.selection import Layer, Selector
from whiteout_jax.nn.taps import noisy_copy, traced_leaves
from whiteout_jax.noise.base import Mode, Noise, widen
from whiteout_jax.noise.ops import Op
from whiteout_jax.noise.whiteout import Whiteout

if TYPE_CHECKING:
    import pandas as pd


Measured = tuple[np.ndarray, ...]


class _Calls:
    """What was measured in the calls of one layer.

    Each device reports every call. A report that has been seen before is counted, and not kept.
    """

    def __init__(self) -> None:
        self._reports: dict[str, Measured] = {}
        self._digests: list[str] = []

    def add(self, *measured: np.ndarray) -> None:
        digest = storage.digest(*measured)
        self._reports.setdefault(digest, measured)
        self._digests.append(digest)

    def __bool__(self) -> bool:
        return bool(self._digests)

    def stacked(self) -> Measured:
        """Each distinct report's share of the calls, and then each measured value, stacked."""
        counts = collections.Counter(self._digests)
        shares = np.array([counts[digest] / len(self._digests) for digest in self._reports])
        return shares, *map(np.stack, zip(*self._reports.values(), strict=True))


def _observe(
    model: Any, args: Any, kwargs: Any, measure: Callable[..., tuple[Array, ...]]
) -> dict[str, Measured]:
    """`measure(noise, key, x, w, op)` at each call of each noisy layer, given clean inputs."""
    calls: dict[str, _Calls] = collections.defaultdict(_Calls)
    zeros: list[tuple[object, Array]] = []  # Each with the trace that it belongs to.

    def tap(path: str) -> Tap:
        def record(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> Array:
            # A callback also reaches the layers that run inside a scan.
            zero = send_to_host(calls[path].add, *measure(noise, key, x, w, op))
            zeros.append((get_opaque_trace_state(), zero))
            out = op(x, w)
            return out + zero.astype(out.dtype)

        return record

    is_linen = isinstance(model, NoisyLinen)
    graph, state = (None, None) if is_linen else nnx.split(model)
    arrays, rebuild = traced_leaves((state, args, kwargs))

    def run(arrays: list[Array]) -> list[Array]:
        state, args, kwargs = rebuild(arrays)
        if graph is None:
            outputs = model.run(args[0], args[1:], kwargs, jax.random.key(0), 0, tap)[0]
        else:
            copy = noisy_copy(nnx.merge(graph, state, copy=True), jax.random.key(0), tap)
            copy.train()  # Normalisation layers scale the signal as they will in training.
            outputs = copy(*args, **kwargs), nnx.state(copy, nnx.Not(nnx.Param))
        # A layer inside a scan is measured if an output or a later layer needs it.
        here = get_opaque_trace_state()
        return traced_leaves(outputs)[0] + [zero for trace, zero in zeros if trace == here]

    jax.block_until_ready(jax.jit(run)(arrays))
    records = {path: reports.stacked() for path, reports in calls.items() if reports}
    for path, measured in records.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(measured)):
            raise ValueError(f"The layer {path} met NaN or infinity. Check the sample batch.")
    return records


def noise_report(model: nnx.Module | NoisyLinen, *args: object, **kwargs: object) -> "pd.DataFrame":
    """How loud each layer's noise is on a sample batch, as a data frame.

    Args:
        model: A converted model.
        *args: What the model is called with; for Linen, what `apply` is, variables first.
        **kwargs: Likewise.

    Returns:
        For each noisy layer that ran: the root mean squares of its clean output ("signal") and of
        the "noise" in it, their "ratio", and the "dropout" rate that would be as loud.
    """
    import pandas as pd

    def powers(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> tuple[Array]:
        clean = widen(op(x, w))
        terms = (
            clean**2,
            (noise(key, x, w, op) - clean) ** 2,
            op.precise(widen(x) ** 2, widen(w) ** 2),
        )
        return (jnp.stack([term.mean() for term in terms]),)

    records = _observe(model, args, kwargs, powers)
    means = {path: shares @ values for path, (shares, values) in records.items()}
    power = pd.DataFrame(means, index=["signal", "noise", "per_odds"]).T.rename_axis("layer")
    return (power[["signal", "noise"]] ** 0.5).assign(
        ratio=(power.noise / power.signal) ** 0.5,
        dropout=power.noise / (power.noise + power.per_odds),
    )


@dataclasses.dataclass(frozen=True)
class _Reach:
    """A layer's weights, and how much each one's `phi` adds to the mean output variance."""

    shares: np.ndarray
    w: np.ndarray
    additive: np.ndarray
    multiplicative: np.ndarray


class Calibration:
    """See `calibrate`."""

    def __init__(self, layers: dict[str, _Reach]) -> None:
        self._layers = layers
        self._unit_variances: dict[tuple[object, ...], float] = {}

    def _variance(self, path: str, noise: Whiteout) -> float:
        if (
            key := (path, noise.mode, noise.lam, noise.gamma, noise.relative)
        ) not in self._unit_variances:
            reach = self._layers[path]
            totals = _weighted_phi(noise, reach.w, getattr(reach, noise.mode))
            self._unit_variances[key] = float(reach.shares @ np.asarray(totals))
        return self._unit_variances[key]

    def __call__(
        self,
        strength: float,
        share: float = 0.5,
        gamma: float = 1.0,
        mode: Mode = "multiplicative",
        *,
        relative: bool = True,
    ) -> dict[str, Whiteout]:
        """A noise for each layer, to pass to `convert`.

        Args:
            strength: The dropout rate whose variance each layer's noise is to match.
            share: The part of that variance that comes from the sparsity term σ², not from λ.
            gamma: γ, which here changes the shape of the penalty and not its strength.
            mode: Whiteout's mode. Additive noise costs less, but a ReLU network can outgrow it.
            relative: Whether weights are measured against their layer's typical size. With the
                default mode, no rescaling of the layers then changes how loud the noise is.
        """
        if isinstance(strength, Layer):
            raise TypeError("Call the calibration with a dropout rate: calibrate(model, x)(0.1).")
        if not (0 <= strength < 1 and 0 <= share <= 1):
            raise ValueError(
                f"Need 0 <= strength < 1 and 0 <= share <= 1, not {strength}, {share}."
            )
        noises = {}
        for path in self._layers:
            target = strength / (1 - strength) * self._variance(path, Whiteout.fast_dropout(0.5))
            sparse = (
                self._variance(path, Whiteout.bridge(1.0, gamma, mode=mode, relative=relative))
                or 1.0
            )
            ridge = self._variance(path, Whiteout.ridge(1.0, mode=mode)) or 1.0
            sigma2, lam = share * target / sparse, (1 - share) * target / ridge
            noises[path] = Whiteout(sigma2, lam, gamma, mode=mode, relative=relative)
        return noises


@jax.jit
def _weighted_phi(noise: Noise, w: Array, reach: Array) -> Array:
    return (reach * jax.vmap(noise.phi)(w)).reshape(len(w), -1).sum(1)


def calibrate(
    model: nnx.Module | nn.Module, *args: object, layers: Selector | None = None, **kwargs: object
) -> Calibration:
    """Measures a model on a sample batch, to set whiteout by the dropout rate that it equals.

    Args:
        model: An NNX or a Linen model.
        *args: What the model is called with; for Linen, what `apply` is, variables first.
        layers: Which layers to calibrate, as for `convert`.
        **kwargs: More arguments for the model.

    Examples:
        >>> import whiteout_jax as wj
        >>> model = wj.MLP((8, 16, 2), rngs=nnx.Rngs(0))
        >>> like_dropout = wj.calibrate(model, jnp.ones((32, 8)))
        >>> noisy = wj.convert(model, like_dropout(0.1, share=0.5, gamma=1.0), rngs=nnx.Rngs(1))
        >>> wj.grid(like_dropout, strength=[0.1, 0.3], share=[0.0, 1.0], gamma=[0.5, 1.0, 1.5])
        Grid(strength: 2, share: 2, gamma: 3)
    """

    def reach(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> tuple[Array, ...]:
        x, w = widen(x), widen(w)
        additive = jax.grad(lambda phi: op.total(x, phi).mean())(w)
        multiplicative = jax.grad(lambda phi: op.precise(x * x, phi).mean())(w)
        # A kernel that starts at zero is measured at the size that it will grow to.
        return jnp.where(w.any(), w, additive.sum() ** -0.5), additive, multiplicative

    probe: nnx.Module | NoisyLinen
    if isinstance(model, nnx.Module):
        probe = convert(unconvert(model), Whiteout(), rngs=nnx.Rngs(0), layers=layers)
    else:
        probe = convert_linen(model, Whiteout(), layers=layers)
    records = _observe(probe, args, kwargs, reach)
    return Calibration({path: _Reach(*record) for path, record in records.items()})
