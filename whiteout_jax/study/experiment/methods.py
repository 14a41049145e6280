"""The candidates that a method chooses among."""

import itertools
from typing import Any

from whiteout_jax.noise import baselines
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study.experiment.schema import Method
from whiteout_jax.study.nested import Candidate
from whiteout_jax.study.own_methods import NoiseOfVariance
from whiteout_jax.tuning.grids import label

# What a function from a variance to a noise is tried at. For dropout: rates of 1% to 75%.
_VARIANCES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_NOISES: dict[str, Any] = {
    "whiteout": Whiteout,
    "dropout": baselines.Dropout,
    "gaussian_dropout": baselines.GaussianDropout,
    "dropconnect": baselines.DropConnect,
    "shakeout": baselines.Shakeout,
    "jitter": baselines.Jitter,
}


def describe(candidate: Candidate, kind: str = "decay") -> str:
    if candidate.noise is not None:
        return str(label(candidate.noise))
    return "" if candidate.decay is None else f"{kind}={candidate.decay:g}"


# The search first picks a row by its first entry, and then an entry of that row.
Ladder = list[list[Candidate]]


def _product(axes: dict[str, list[float]]) -> list[dict[str, float]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def from_config(name: str, method: Method) -> Ladder:
    given = method.model_dump(exclude={"kind", "then"}, exclude_none=True)
    axes = {key: values for key, values in given.items() if isinstance(values, list)}

    def candidate(values: dict[str, Any]) -> Candidate:
        values = given | values
        if values.get("lam") == "sigma2":
            values["lam"] = values["sigma2"]
        if method.kind in _NOISES:
            return Candidate(_NOISES[method.kind](**values))
        return Candidate(decay=values.get("decay", values.get("penalty", 0.0)))

    if method.kind == "linear":  # A tie goes to the strongest penalty.
        axes["penalty"] = sorted(axes["penalty"], reverse=True)
    later = _product(method.then) if method.then else []
    try:
        return [[candidate(first | step) for step in [{}, *later]] for first in _product(axes)]
    except ValueError as error:
        raise ValueError(f"methods.{name}: {error}") from None


def from_noises(noises: list[Noise] | NoiseOfVariance) -> Ladder:
    """The candidates of a user's own method."""
    if callable(noises):
        noises = [noises(variance) for variance in _VARIANCES]
    return [[Candidate(noise)] for noise in noises]
