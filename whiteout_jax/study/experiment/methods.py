"""Turns a method, from a config or from the user, into the candidates that it is tuned over."""

import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from whiteout_jax.noise import baselines
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study.experiment.schema import Method
from whiteout_jax.study.nested import Candidate
from whiteout_jax.study.own_methods import NoiseOfVariance
from whiteout_jax.tuning.grids import label

# A method's candidates, in rows. The first search compares the first candidate of every row. The
# second, which a config asks for with `then`, compares the candidates of the winner's row.
SearchSpace: TypeAlias = list[list[Candidate]]

# What a function from a variance to a noise is tried at. For dropout: rates of 1% to 75%.
_VARIANCES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_NOISES: dict[str, Callable[..., Noise]] = {
    "whiteout": Whiteout,
    "dropout": baselines.Dropout,
    "gaussian_dropout": baselines.GaussianDropout,
    "dropconnect": baselines.DropConnect,
    "shakeout": baselines.Shakeout,
    "jitter": baselines.Jitter,
}


def from_config(name: str, method: Method) -> SearchSpace:
    """The candidates of the config's `[methods.NAME]`."""
    keys = method.model_dump(exclude={"kind", "then"}, exclude_none=True)
    searched = {key: values for key, values in keys.items() if isinstance(values, list)}
    if method.kind == "linear":  # A tie goes to the first, which should be the strongest penalty.
        searched["penalty"] = sorted(searched["penalty"], reverse=True)
    second_search = _combinations(method.then) if method.then else []

    space = []
    try:
        for first in _combinations(searched):
            row = [first, *(first | second for second in second_search)]
            space.append([_candidate(method, values) for values in row])
    except ValueError as error:  # The noise has refused a value.
        raise ValueError(f"methods.{name}: {error}") from None
    return space


def from_noises(noises: list[Noise] | NoiseOfVariance) -> SearchSpace:
    """The candidates of a user's own method."""
    if callable(noises):
        noises = [noises(variance) for variance in _VARIANCES]
    return [[Candidate(noise)] for noise in noises]


def describe(candidate: Candidate, strength_name: str = "decay") -> str:
    """A candidate as the results show it. `strength_name` is what its `decay` is called there."""
    if candidate.noise is not None:
        return str(label(candidate.noise))
    if candidate.decay is not None:
        return f"{strength_name}={candidate.decay:g}"
    return ""


def _combinations(axes: Mapping[str, list[float]]) -> list[dict[str, float]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _candidate(method: Method, values: dict[str, float]) -> Candidate:
    """The method with one value for each of its searched keys."""
    if method.kind == "none":
        return Candidate(decay=0.0)  # So that it shares a compiled program with weight decay.
    if method.kind == "weight_decay":
        return Candidate(decay=values["decay"])
    if method.kind == "linear":
        return Candidate(decay=values["penalty"])
    if method.lam == "sigma2":
        values = {"lam": values["sigma2"], **values}
    options = method.model_dump(include={"mode", "relative"}, exclude_none=True)
    return Candidate(_NOISES[method.kind](**values, **options))
