"""Which layers get which noise, for NNX and Linen alike."""

import dataclasses
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from flax import nnx
from jax import Array

from whiteout_jax.nn.hook import NoisyMap
from whiteout_jax.nn.stock_layers import KernelSpec
from whiteout_jax.noise.base import Noise

BYPASSED = "its __call__ does not use the linear map of the layer that it extends"
OUTSIDE_LAYERS = "it is used outside any layer that takes noise; see NoisyMap and noisy_weights"
_NOT_KERNELS = ("b", "scale", "offset", "mean", "var", "mask")


def is_kernel(path: str, ndim: int) -> bool:
    """Whether an array is a weight matrix. A bias can have several axes too, as in a stack."""
    name = path.rpartition("/")[2]
    return ndim >= 2 and "bias" not in name and name not in _NOT_KERNELS


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer with weights, as conversion sees it.

    Attributes:
        path: Its place in the model, such as "blocks/0/attention/query".
        module: The Flax module; or the array itself, where no module is known.
        input_axes: The axes of its kernel that hold inputs, counted from the end.
        unit_axes: The axes of its kernel that hold units, counted from the end.
        rank: For a convolution, the number of axes of its kernel.
        obstacle: The reason why it cannot be converted, if there is one.
        noise: Its noise, if it has been converted.
        hook: In NNX, the `NoisyMap` that holds that noise.
        weights: In NNX, the parameter that holds its kernel.
        transposed: Whether that parameter is stored as units x inputs.
        spec: For one of Flax's own NNX layers, where its kernel and its noise are kept.
        host: For an adapter, the `LoRALinear` that it is part of.
    """

    path: str
    module: object = dataclasses.field(repr=False)
    input_axes: tuple[int, ...] = (-2,)
    unit_axes: tuple[int, ...] = (-1,)
    rank: int = 0
    obstacle: str | None = None
    noise: Noise | None = None
    hook: NoisyMap | None = dataclasses.field(default=None, repr=False)
    weights: nnx.Variable | None = dataclasses.field(default=None, repr=False, compare=False)
    transposed: bool = False
    spec: KernelSpec | None = dataclasses.field(default=None, repr=False)
    host: nnx.Module | None = dataclasses.field(default=None, repr=False)

    @property
    def parameter(self) -> nnx.Variable:
        """`weights`, for a tool that cannot do without them."""
        if self.weights is None:
            raise ValueError(
                f"The weights of {self.path!r} are not known. Name their attribute, as in "
                'NoisyMap(noise, key, weights="w").'
            )
        return self.weights

    @property
    def kernel(self) -> Array:
        """Its weights as Flax lays them out, with the inputs before the units."""
        return self.masked(self.transpose_if_needed(self.parameter[...]))

    @property
    def bias(self) -> nnx.Variable | None:
        """In NNX, the parameter that holds its bias, if it has one."""
        return getattr(self.module, "bias", None)

    @property
    def pruned(self) -> bool:
        """Whether it has a mask from `prune`."""
        return self.hook is not None and self.hook.kept is not None

    def masked(self, like_kernel: Array) -> Array:
        """These values, with zeros in the places of pruned weights."""
        return like_kernel if self.hook is None else self.hook.masked(like_kernel)

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading shape of its weights, if it is a stack of scanned layers."""
        if self.spec is not None:
            return self.parameter.shape[: -len(self.spec.shape)]
        if self.transposed:
            return self.parameter.shape[:-2]
        return () if self.hook is None else self.hook.stack

    def transpose_if_needed(self, like_weights: Array) -> Array:
        """From the layout of the stored weights to that of the kernel, or back."""
        return like_weights.mT if self.transposed else like_weights

    @property
    def incoming_axes(self) -> tuple[int, ...]:
        """The axes along which one unit's weights lie: its inputs, and a convolution's window."""
        return (*range(-self.rank, -2), *self.input_axes)

    def __str__(self) -> str:
        if self.noise is not None:
            status = f"converted: {type(self.noise).__name__}"
        else:
            status = f"skipped: {self.obstacle or 'not selected'}"
        return f"{self.path or '(root)':<40} {type(self.module).__name__:<16} {status}"


class Layers(list[Layer]):
    """A list of layers that prints as a table."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


Selector: TypeAlias = type | str | Callable[[Layer], bool] | Sequence["Selector"]
# A mapping is invariant in its keys, so that of strings, which is the commonest, is named apart.
NoiseMapping = Mapping[str, Noise | None] | Mapping[Selector, Noise | None]
NoiseChoice = Noise | NoiseMapping | Callable[[Layer], Noise | None]


def matches(selector: Selector, layer: Layer) -> bool:
    """Whether a selector picks the layer.

    A selector is a type, a predicate, a path, or a list of those. A path may be a glob, and also
    picks everything that lies under it.
    """
    if isinstance(selector, type):
        return isinstance(layer.module, selector) or isinstance(layer.host, selector)
    if isinstance(selector, str):
        return any(fnmatch.fnmatchcase(layer.path, glob) for glob in (selector, f"{selector}/*"))
    if callable(selector):
        _require_one_argument(selector)
        return bool(selector(layer))
    if not isinstance(selector, list | tuple):
        raise TypeError(f"Select layers by type, path or predicate, not by {selector!r}.")
    return any(matches(part, layer) for part in selector)


def _require_one_argument(predicate: Callable[..., object]) -> None:
    try:
        inspect.signature(predicate).bind(None)
    except TypeError:
        raise TypeError(
            f"{predicate!r} cannot select layers, and nor can any NNX filter. Give a type, a path "
            'such as "blocks/*/mlp", or a function of one Layer.'
        ) from None


def _first_match(noises: NoiseMapping, layer: Layer) -> tuple[Selector | None, Noise | None]:
    for selector, noise in noises.items():
        if matches(selector, layer):
            return selector, noise
    return None, None


def selectors_of(noise: NoiseChoice, layers: Selector | None) -> list[Selector]:
    """Each selector in `layers`, and each key of a mapping of noises."""
    selectors: list[Selector] = []
    if isinstance(layers, list | tuple):
        selectors += layers
    elif layers is not None:
        selectors.append(layers)
    if isinstance(noise, Mapping):
        selectors += noise.keys()
    return selectors


def choose(noise: NoiseChoice, layers: Selector | None, layer: Layer) -> Noise | None:
    """The noise for `layer`, or None to leave it plain."""
    if layer.obstacle or (layers is not None and not matches(layers, layer)):
        return None
    if isinstance(noise, Noise):
        return noise
    if isinstance(noise, Mapping):
        _, chosen = _first_match(noise, layer)
        return chosen
    if isinstance(noise, type) or not callable(noise):
        raise TypeError(f"Expected a noise, such as Whiteout(...), not {noise!r}.")
    return noise(layer)


def require_effect(noise: NoiseChoice, layers: Selector | None, found: Iterable[Layer]) -> None:
    """Refuses a conversion that does nothing, and a selector that does not get what it asks for."""
    table = Layers(found)
    for selector in selectors_of(noise, layers):
        if not any(not layer.obstacle and matches(selector, layer) for layer in table):
            raise ValueError(f"{selector!r} selects no layer that takes noise. Layers:\n{table}")
    for layer in table:
        if layer.obstacle and layer.obstacle != OUTSIDE_LAYERS and _asked_for(noise, layers, layer):
            raise ValueError(
                f"{layer.path!r} was selected, but can take no noise: {layer.obstacle}. "
                "Leave it out, or give it noise with NoisyMap or noisy_weights."
            )
    if all(choose(noise, layers, layer) is None for layer in table):
        raise ValueError(f"No layer was converted. Layers:\n{table or '(none with a kernel)'}")


def _asked_for(noise: NoiseChoice, layers: Selector | None, layer: Layer) -> bool:
    """Whether a selector other than "everything" would give the layer a noise."""
    if layers is not None and not matches(layers, layer):
        return False
    named_in_layers = layers is not None and layers != "*"
    if not isinstance(noise, Mapping):
        return named_in_layers
    selector, chosen = _first_match(noise, layer)
    return chosen is not None and (named_in_layers or selector != "*")
