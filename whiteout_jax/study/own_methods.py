"""What `methods=` means, in `compare` and in `run_experiment` alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from whiteout_jax.noise.base import Noise


@runtime_checkable
class SklearnEstimator(Protocol):
    """A scikit-learn classifier or regressor."""

    def fit(self, x: np.ndarray, y: np.ndarray, /) -> Self: ...
    def predict(self, x: np.ndarray, /) -> np.ndarray: ...


# From a variance, relative to that of the signal, to a noise of that strength.
NoiseOfVariance: TypeAlias = Callable[[float], Noise]
OwnMethod: TypeAlias = Noise | Iterable[Noise] | NoiseOfVariance | SklearnEstimator
CheckedMethod: TypeAlias = list[Noise] | NoiseOfVariance | SklearnEstimator


def check_methods(methods: Mapping[str, OwnMethod] | None) -> dict[str, CheckedMethod]:
    """A user's methods by name, with each noise or grid as a list. Anything else is refused."""
    if methods is None:
        return {}
    if not isinstance(methods, Mapping):
        raise TypeError(f"methods must map a name to each method of your own, not be {methods!r}.")
    return {name: _checked(name, method) for name, method in methods.items()}


def _checked(name: str, method: OwnMethod) -> CheckedMethod:
    if isinstance(method, Noise):
        return [method]
    if isinstance(method, SklearnEstimator):  # A pipeline is iterable too, so this comes first.
        return method
    if isinstance(method, Iterable):
        noises = list(method)
        if noises and all(isinstance(noise, Noise) for noise in noises):
            return noises
    elif callable(method) and isinstance(method(0.1), Noise):
        return method
    raise TypeError(
        f"The method {name!r} must be a noise, a list or grid of noises, a function from a "
        f"variance to a noise, or a scikit-learn estimator, not {method!r}."
    )
