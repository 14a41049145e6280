"""What a single fit returns."""

import dataclasses
from typing import Generic, TypeVar

import numpy as np
import optax
from flax import nnx

Trained = TypeVar("Trained", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class FitResult(Generic[Trained]):
    """The outcome of `fit`.

    Attributes:
        model: The trained copy, in evaluation mode. For a Linen model or a pair it is a module
            that is called as `model(x)`, and whose `variables` are what your own `apply` takes.
        history: Arrays with one entry for each epoch. "loss" is the objective, and so includes the
            noise. Given validation data, there are also "val_loss" and "val_" plus the name of
            each metric.
        epoch: How many epochs `model` was trained for. Early stopping makes it the best one.
        optimizer_state: The optimizer's state after that epoch.
        step: How many batches those epochs had.
    """

    model: Trained
    history: dict[str, np.ndarray]
    epoch: int
    optimizer_state: optax.OptState
    step: int

    def __repr__(self) -> str:
        scores = [f"{name}={values[self.epoch - 1]:.4g}" for name, values in self.history.items()]
        parts = [type(self.model).__name__, f"epoch={self.epoch}", *scores]
        return f"FitResult({', '.join(parts)})"
