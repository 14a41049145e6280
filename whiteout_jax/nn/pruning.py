"""Sets a model's least important weights to zero, for good."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from whiteout_jax.nn.convert import Model, ensure_hook
from whiteout_jax.nn.hook import Mask
from whiteout_jax.nn.listing import list_layers, noisy_layers
from whiteout_jax.nn.pytree import arrays_of
from whiteout_jax.nn.selection import Layer, is_kernel
from whiteout_jax.noise import meshes
from whiteout_jax.noise.base import Noise, widen


def sparsity(model: nnx.Module) -> dict[str, float]:
    """The fraction of each layer's weights that are exactly zero, by the layer's path.

    Args:
        model: An NNX model, converted or not, or any model that `fit` has returned.

    Returns:
        A number between 0 and 1 for each weight matrix.

    Examples:
        >>> sparsity(nnx.Linear(3, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)))
        {'': 1.0}
    """
    if _is_functional(model):
        model = nnx.clone(model)
        _zero_functional(model)
        layers = _functional_kernels(model)
    else:
        layers = [layer for layer in list_layers(model) if layer.weights is not None]
    return {layer.path: float(np.mean(np.asarray(layer.kernel) == 0)) for layer in layers}


def prune(model: Model, *, fraction: float | None = None, below: float | None = None) -> Model:
    """A copy with the least important weights removed. Give one of the two arguments.

    It prunes the noisy layers, or every layer of a model that has no noise. Each keeps a mask, so
    the removed weights stay at zero in any further training, until `unconvert` drops the masks.

    Args:
        model: An NNX model; or what `fit` returned for a Linen model or an `(init, apply)` pair.
            In those two, every kernel is ranked, and `below` cannot be used.
        fraction: The part of those layers' weights that ends at zero. Each weight is ranked by its
            square over the sum of the squares in its layer that are at least as large (the LAMP
            score of Lee et al., 2021). So no layer is emptied because its scale is small.
        below: Removes each weight whose signal-to-noise ratio, |w| / sqrt(phi(w)), is below this.

    Returns:
        The pruned copy. Its arrays keep their shapes, which `compact` can then shrink.

    Examples:
        >>> import whiteout_jax as wj
        >>> wj.sparsity(wj.prune(wj.MLP((10, 2), rngs=nnx.Rngs(0)), fraction=0.75))
        {'layers/0': 0.75}
    """
    if (fraction is None) == (below is None) or not 0 <= (fraction or 0) <= 1:
        raise ValueError("Give either `fraction`, between 0 and 1, or `below`.")
    pruned = nnx.clone(model)
    if _is_functional(pruned):
        _prune_functional(pruned, fraction)
        return pruned
    candidates = _prunable(pruned) if below is None else noisy_layers(pruned)
    # Tied weights are ranked once.
    layers = list({id(layer.parameter): layer for layer in candidates}.values())
    if fraction is not None:
        masks = _keep_highest([_lamp_scores(layer) for layer in layers], fraction)
    else:
        masks = [_signal_to_noise(layer) >= below for layer in layers]
    # Layers with tied weights may lay them out differently, so the masks follow the parameters.
    mask_of_parameter = {}
    for layer, mask in zip(layers, masks, strict=True):
        mask_of_parameter[id(layer.parameter)] = layer.transpose_if_needed(
            _placed_like(layer.kernel, mask)
        )
    for layer in list_layers(pruned):
        if id(layer.weights) in mask_of_parameter and not layer.obstacle:
            restrict(layer, layer.transpose_if_needed(mask_of_parameter[id(layer.weights)]))
    return pruned


def _is_functional(model: object) -> bool:
    """Whether `fit` made the model from Linen or from a pair, so that it has only parameters."""
    return hasattr(model, "hides_layers")


def _functional_kernels(model: nnx.Module) -> list[Layer]:
    """Its weight matrices, by their paths within its parameters."""
    arrays = arrays_of(vars(model)["params"]).values()
    return [array for array in arrays if is_kernel(array.path, array.parameter.ndim)]


def _functional_masks(model: nnx.Module) -> dict[str, Mask]:
    return dict(vars(model).get("kept") or {})


def _zero_functional(model: nnx.Module) -> None:
    masks = _functional_masks(model)
    for layer in _functional_kernels(model):
        if layer.path in masks:
            layer.parameter[...] = jnp.where(masks[layer.path][...], layer.kernel, 0)


def _prune_functional(model: nnx.Module, fraction: float | None) -> None:
    if fraction is None:
        raise ValueError("`below` needs NNX layers, which know their noise. Give `fraction`.")
    _zero_functional(model)
    layers = _functional_kernels(model)
    if not layers:
        raise ValueError("The model has no weight matrix that can be pruned.")
    masks = _functional_masks(model)
    highest = _keep_highest([_lamp_scores(layer) for layer in layers], fraction)
    for layer, mask in zip(layers, highest, strict=True):
        kept = _placed_like(layer.kernel, mask)
        if layer.path in masks:
            kept = kept & masks[layer.path][...]
        masks[layer.path] = Mask(kept)
    model.kept = nnx.data(masks)  # type: ignore[attr-defined]
    _zero_functional(model)


def _placed_like(kernel: Array, mask: np.ndarray) -> Array:
    """A mask is as large as its kernel, so it is sharded as that is."""
    sharding = getattr(kernel, "sharding", None)
    return jax.device_put(mask, sharding if isinstance(sharding, NamedSharding) else None)


def restrict(layer: Layer, kept: Array) -> None:
    """Removes the weights outside `kept`, in place, as well as any that were removed before."""
    hook = ensure_hook(layer)
    if hook.kept is not None:
        kept = kept & hook.kept[...]
    hook.kept = Mask(kept)
    layer.parameter[...] = layer.transpose_if_needed(jnp.where(kept, layer.kernel, 0))


def restore_zeros(model: nnx.Module) -> None:
    """Sets the stored values of pruned weights back to zero, in place.

    They get no gradient and never reach an output, but an optimizer that mixes weights or adds
    noise of its own can still move them.
    """
    if _is_functional(model):
        _zero_functional(model)
        return
    for layer in list_layers(model):
        if layer.pruned:
            layer.parameter[...] = layer.transpose_if_needed(layer.kernel)


def _prunable(model: nnx.Module) -> list[Layer]:
    layers = [layer for layer in list_layers(model) if not layer.obstacle]
    if not layers:
        raise ValueError("The model has no layer that can be pruned. See `list_layers`.")
    return [layer for layer in layers if layer.noise is not None] or layers


def _lamp_scores(layer: Layer) -> np.ndarray:
    """Each weight's square, over the sum of the squares in its layer that are at least as large."""
    kernel = np.asarray(layer.kernel, np.float64)
    if not np.isfinite(kernel).all():
        raise ValueError(f"The layer {layer.path!r} has NaN or infinite weights to rank.")
    squares = kernel.reshape(math.prod(layer.stack), -1) ** 2
    largest_first = np.argsort(-squares, axis=1, kind="stable")
    ordered = np.take_along_axis(squares, largest_first, axis=1)
    totals = np.maximum(ordered.cumsum(axis=1), np.finfo(float).tiny)
    scores = np.empty_like(squares)
    np.put_along_axis(scores, largest_first, ordered / totals, axis=1)
    return scores.reshape(kernel.shape)


def _keep_highest(scores: list[np.ndarray], fraction: float) -> list[np.ndarray]:
    """A mask for each layer. Together they drop this fraction of all weights, lowest first."""
    together = np.concatenate([score.ravel() for score in scores])
    kept = np.ones(len(together), bool)
    lowest_first = np.argsort(together, kind="stable")
    kept[lowest_first[: round(fraction * len(together))]] = False
    parts = np.split(kept, np.cumsum([score.size for score in scores])[:-1])
    return [part.reshape(score.shape) for part, score in zip(parts, scores, strict=True)]


def _signal_to_noise(layer: Layer) -> np.ndarray:
    def phi(noise: Noise, w: Array) -> Array:
        return noise.phi(w)

    for _ in layer.stack:
        phi = jax.vmap(phi)
    assert layer.noise is not None
    kernel = widen(layer.kernel)
    variance = meshes.automatically(phi, layer.noise, kernel, like=kernel)
    return np.abs(kernel) / np.sqrt(np.maximum(variance, 1e-30))
