"""Adaptive rounds: train, measure each input's relevance, give the irrelevant more noise, repeat.

This is the paper's adaptive group noise, with each round the pilot of the next. An input of
relevance r is multiplied by √r before noise of one variance is added to all inputs. The model can
undo the scaling with its weights, so in effect that input's noise has a variance that falls with r.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.aliases import Data, PyTree
from whiteout_jax.nn.hook import Setting
from whiteout_jax.noise import sampling
from whiteout_jax.train import losses
from whiteout_jax.train.batches import Batch, as_arrays, require_count
from whiteout_jax.train.functional import as_module
from whiteout_jax.train.importance import squared_slopes
from whiteout_jax.train.streams import as_stream, peek
from whiteout_jax.tuning import grids, trees
from whiteout_jax.tuning.grid_run import GridRun
from whiteout_jax.tuning.relevance import reweigh, spread_rows
from whiteout_jax.tuning.result import SweepResult
from whiteout_jax.tuning.search import Criterion
from whiteout_jax.tuning.sweep import sweep
from whiteout_jax.tuning.training import Build, Optimizer

_MEASURED_ROWS = 1024
SweepOption: TypeAlias = Any  # Any keyword argument of `sweep`, where each has its own type.


def _is_float(leaf: Array | np.ndarray) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _float_inputs(x: PyTree) -> Array:
    """Rows x inputs: the floating-point leaves, side by side."""
    floats = filter(_is_float, jax.tree.leaves(x))
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in floats], 1)


def _with_float_inputs(x: PyTree, inputs: Array) -> PyTree:
    """Undoes `_float_inputs`."""
    leaves, structure = jax.tree.flatten(x)
    for position, leaf in enumerate(leaves):
        if _is_float(leaf):
            own, inputs = jnp.split(inputs, [leaf[0].size], 1)
            leaves[position] = own.reshape(leaf.shape).astype(leaf.dtype)
    return jax.tree.unflatten(structure, leaves)


class Reweighted(nnx.Module):
    """A model behind scaled inputs, to which training adds one normal for each row and input."""

    def __init__(
        self, model: nnx.Module, scale: ArrayLike, variance: ArrayLike, rngs: nnx.Rngs
    ) -> None:
        self.model = model
        self.scale = nnx.Variable(jnp.asarray(scale))  # It is stored with the weights.
        self.variance = Setting(jnp.asarray(variance))
        self.deterministic = False
        self.rngs = nnx.RngStream(rngs.params(), tag="noise")
        self.rows_are_independent = getattr(model, "rows_are_independent", False)

    def __call__(self, x: Data) -> PyTree:
        x = jax.tree.map(jnp.asarray, x)
        inputs = _float_inputs(x) * self.scale[...]
        if not self.deterministic:
            inputs += jnp.sqrt(self.variance[...]) * sampling.normal(self.rngs(), inputs.shape)
        return self.model(_with_float_inputs(x, inputs))  # type: ignore[operator]


class _RoundSetting(TypedDict):
    """One round of one of the user's settings, with each input's scale and the noise's variance."""

    setting: PyTree
    strength: float
    round: float
    scale: np.ndarray
    variance: float


def _build(build: Build, row: Data, setting: _RoundSetting, rngs: nnx.Rngs) -> Reweighted:
    model = build(setting["setting"], rngs)
    model = as_module(model, rngs.params(), row, tracing=True, setting=setting["setting"])
    return Reweighted(model, setting["scale"], setting["variance"], rngs)


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """The search of `adaptive_rounds`. The last axis of the grid counts the rounds."""

    logits: bool

    def stops(self, epochs: int) -> list[int]:
        return []

    def observe(self, model: Reweighted, train: Batch) -> dict[str, Array]:
        x, _, weight = spread_rows(train, _MEASURED_ROWS)
        inputs = _float_inputs(x)
        weight = weight.reshape(len(weight), -1).sum(1)  # A mask has one for each token.

        def outputs(row: tuple[Array, PyTree]) -> Array:
            floats, whole_row = jax.tree.map(lambda leaf: leaf[None], row)
            return nnx.clone(model)(_with_float_inputs(whole_row, floats))

        squares = squared_slopes(outputs, (inputs, x), weight, logits=self.logits)
        mean = weight @ inputs / weight.sum()
        spread = weight @ (inputs - mean) ** 2
        relevance = squares * spread
        return {"relevance": relevance / relevance.sum()}

    def run(self, fits: GridRun, positions: np.ndarray, criterion: Criterion, keep: bool) -> None:
        def setting_at(position: int, replica: int) -> _RoundSetting:
            setting: _RoundSetting = fits.grid[position]
            relevance = fits.scores.arrays["relevance"][-1, position - 1, replica].astype(float)
            if not np.isfinite(relevance).all():  # The round before diverged, or learnt nothing.
                return setting
            scale, variance = reweigh(relevance, setting["strength"])
            return {**setting, "scale": scale, "variance": variance}

        first, *later = positions.reshape(-1, positions.shape[-1]).T
        fits.run(first, keep=keep)
        for round_ in later:
            fits.run(round_, keep=keep, setting_at=setting_at)


def adaptive_rounds(
    build: Build,
    grid: grids.Grid | Iterable[PyTree],
    x: Data,
    y: Data = None,
    *,
    optimizer: Optimizer,
    strengths: Sequence[float] = (0.05, 0.4),
    rounds: int = 4,
    **options: SweepOption,
) -> SweepResult:
    """A `sweep` that finds the inputs that matter, by training each setting several times.

    The first round adds noise of variance `strength` to every input. Each later round starts from
    fresh weights, with more noise on the inputs that the round before hardly responded to. Every
    seed and fold measures relevance on its own training rows, so no validation row takes part.

    Args:
        build: As for `sweep`. The model may have noise of its own.
        grid: Its settings, as for `sweep`. Pass `[None]` if it has none.
        x: The inputs, on a common scale; `standardize=True` sees to that. Each floating-point
            value of a row is one input, and any other is passed on as it is.
        y: The targets.
        optimizer: As for `sweep`.
        strengths: The variances to try.
        rounds: How many times each setting is trained.
        **options: The other arguments of `sweep`, but for `search`.

    Returns:
        A sweep's result, with the axes "strength" and "round" after those of the grid. Its
        `metrics["relevance"]` has each input's share of the model's squared response. Its models
        take unscaled inputs, and its settings are dicts that hold yours under "setting".

    Examples:
        >>> import optax, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(200, 12))
        >>> y = (x[:, 3] * x[:, 7] > 0).astype(int)
        >>> result = wj.adaptive_rounds(
        ...     lambda _, rngs: wj.MLP((12, 16, 2), rngs=rngs), [None], x, y,
        ...     optimizer=optax.adam(0.03), epochs=100, strengths=[0.4], folds=2, key=0,
        ... )
        >>> relevance = result.metrics["relevance"].sel(round=4).mean(["seed", "fold"]).squeeze()
        >>> np.flatnonzero(relevance > 0.1).tolist()
        [3, 7]
    """
    require_count("rounds", rounds)
    if "search" in options or min(strengths, default=-1) < 0:
        raise ValueError("adaptive_rounds needs strengths of at least 0, and takes no `search`.")
    row, sample_y = _sample(x, y, bool(options.get("stacked")))
    if options.get("standardize"):
        row = row.astype(np.float32)
    inputs = sum(leaf.size for leaf in jax.tree.leaves(row) if _is_float(leaf))
    if not inputs:
        raise ValueError("Adaptive rounds need inputs that are floats. Tokens have no slope.")
    classifies = options.get("objective") is None and (
        losses.choose_loss(options.get("loss"), sample_y) is losses.cross_entropy
    )
    return sweep(
        functools.partial(_build, build, row),
        _with_rounds(grids.as_grid(grid), strengths, rounds, inputs),
        x,
        y,
        optimizer=_for_inner_setting(optimizer),
        search=_Rounds(classifies),
        **options,
    )


def _sample(x: Data, y: Data, stacked: bool) -> tuple[Data, Data]:
    """One row of zeros in the shape of the inputs, and some of the targets."""
    stream = as_stream(x, y, np.inf)
    if stream:
        x, y = peek(stream)[1][:2]
    else:
        x, y = as_arrays((x, y), "x", missing=True)
    if stacked:
        x = trees.take(x, 0)
    return jax.tree.map(np.zeros_like, trees.take(x, slice(1))), y


def _with_rounds(
    inner: grids.Grid, strengths: Sequence[float], rounds: int, inputs: int
) -> grids.Grid:
    """The user's grid with two more axes. Each round starts out with the first one's scales."""
    axes: dict[str, list[grids.Label]] = {
        "strength": [float(strength) for strength in strengths],
        "round": list(range(1, rounds + 1)),
    }
    clashes = set(axes) & {*inner.dims, *inner.coords}
    if clashes:
        raise ValueError(f"Adaptive rounds use the name {clashes.pop()!r}. Give the grid another.")
    equal, settings = np.ones(inputs), []
    for setting, strength, round_ in itertools.product(inner, strengths, range(1, rounds + 1)):
        settings.append(
            _RoundSetting(
                setting=setting,
                strength=float(strength),
                round=float(round_),
                scale=equal,
                variance=float(strength),
            )
        )
    positions = np.arange(len(settings)).reshape(len(inner), -1, rounds)
    arms = {name: positions[own] for name, own in inner.arms.items()}
    return grids.Grid(settings, {**inner.dims, **axes}, inner.coords, arms)


def _for_inner_setting(optimizer: Optimizer) -> Optimizer:
    if callable(optimizer):
        return lambda setting: optimizer(setting["setting"])
    return optimizer
