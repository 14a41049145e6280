"""Trains one model."""

from collections.abc import Mapping, Sequence

import jax
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data
from whiteout_jax.train.functional import Model
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.objectives import ObjectiveChoice
from whiteout_jax.train.optimizers import Optimizer
from whiteout_jax.train.prepared import PreparedFit
from whiteout_jax.train.result import FitResult


def fit(
    model: Model,
    x: Data,
    y: Data = None,
    *,
    optimizer: Optimizer,
    epochs: int,
    key: Array | int,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    objective: ObjectiveChoice = None,
    sample_weight: Data = None,
    validation: Data = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    trainable: nnx.filterlib.Filter = nnx.Param,
    resume: FitResult | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Trains a copy of a model with an optax optimizer.

    Each call traces the model again. To train many times, `prepare_fit` is quicker.

    Args:
        model: An NNX model, called as `model(x)`. Or a Linen model or its `convert_linen` wrapper,
            alone or as `(model, variables)`. Or a pair of `init(key, x)` and
            `apply(params, key, x)`, whose key is None in evaluation. It is not changed.
        x: The inputs, as an array or a dict or tuple of arrays. With no `y` it may instead be a
            stream of `(x, y)` or `(x, y, weight)` batches: an iterable, or a function from the
            epoch to one.
        y: Integer labels or one-hot rows for classification, or floats for regression. Where
            a row has a label for each token, those of -100 are ignored.
        optimizer: An optax optimizer.
        epochs: Passes over the data.
        key: Decides the shuffling and every random stream in the model.
        batch_size: Rows per step, or None for all. Each row is used once an epoch.
        loss: "cross_entropy", "squared_error", or `loss(outputs, y)` giving a value per row or
            a scalar. By default it follows from `y`.
        objective: Instead of `loss`: `objective(model, batch, key)`, or `NoiseFree`.
        sample_weight: A weight for each row, or a mask or weight for each token.
        validation: `(x, y)` or `(x, y, weight)`, or a stream of such batches. It is scored
            without noise after each epoch.
        metrics: More functions like `loss` to score on it, by name.
        patience: Stop after this many epochs with no better validation loss, and keep the best.
        trainable: An NNX filter for what the optimizer changes.
        resume: The result of an earlier call, to carry on from until there are `epochs` in all.
        devices: The devices over which to split each batch. By default a large model takes all of
            this process's accelerators, and a small one takes one. A model or data that you have
            sharded stay on their own mesh.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        A `FitResult`, with the trained `model`, and a `history` of arrays of shape (epochs,).

    Raises:
        FloatingPointError: If training diverges, unless `patience` has a best epoch to return.
            This and any other exception during training, such as Ctrl-C's, has an attribute
            `result`: the `FitResult` of the last good epoch, or None if there was none.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> import whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(40, 3))
        >>> model = wj.MLP((3, 2), noise=wj.Whiteout(0.01), rngs=nnx.Rngs(0))
        >>> run = wj.fit(model, x, x[:, 0] > 0, optimizer=optax.sgd(0.5), epochs=50, key=0)
        >>> run.model(np.array([[2.0, 0, 0], [-2.0, 0, 0]])).argmax(1).tolist()
        [1, 0]
    """
    train = PreparedFit(
        optimizer, batch_size, loss, objective, metrics, patience, trainable, devices, once=True
    )
    return train(
        model,
        x,
        y,
        epochs=epochs,
        key=key,
        sample_weight=sample_weight,
        validation=validation,
        resume=resume,
        progress=progress,
    )


def prepare_fit(
    *,
    optimizer: Optimizer,
    batch_size: int | None = None,
    loss: str | Loss | None = None,
    objective: ObjectiveChoice = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    trainable: nnx.filterlib.Filter = nnx.Param,
    devices: Sequence[jax.Device] | None = None,
) -> PreparedFit:
    """A `fit` that traces on its first call, and on later calls only trains.

    A later call may bring another key, other weights, other values of the noise, other data of the
    same shapes and another number of epochs. Any other change is noticed and traced again: another
    kind of model or noise, other shapes, JAX's settings, or a new value of a variable that your
    functions or your model read. What they read from a file, the environment, the clock or a
    random generator keeps the value that it had in the trace. The manual has the whole list.

    Args:
        optimizer: An optax optimizer.
        batch_size: Rows per step, or None for all.
        loss: As for `fit`.
        objective: As for `fit`.
        metrics: As for `fit`.
        patience: As for `fit`.
        trainable: As for `fit`.
        devices: As for `fit`.

    Returns:
        A function that takes the other arguments of `fit`, and returns what `fit` would:
        `train(model, x, y, epochs=, key=, sample_weight=, validation=, resume=, progress=)`.

    Examples:
        >>> import numpy as np
        >>> import optax
        >>> import whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(40, 3))
        >>> train = wj.prepare_fit(optimizer=optax.sgd(0.5))
        >>> for seed in range(2):
        ...     model = wj.MLP((3, 2), noise=wj.Whiteout(0.01), rngs=nnx.Rngs(seed))
        ...     run = train(model, x, x[:, 0] > 0, epochs=50, key=seed)
        ...     print(run.history["loss"][-1] < 0.3)
        True
        True
    """
    return PreparedFit(
        optimizer, batch_size, loss, objective, metrics, patience, trainable, devices
    )
