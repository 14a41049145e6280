"""Where each of Flax's own NNX layers keeps its weights, and where its noise goes."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from whiteout_jax.nn import adapters, hookless
from whiteout_jax.nn.subclass import own_call


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """Describes one weight matrix of a stock layer, which is one that Flax itself defines.

    Attributes:
        slot: The attribute that is to hold its noise.
        shape: The shape of one kernel, without the axes of a stack of layers.
        input_axes: The axes of the kernel that hold inputs, counted from the end.
        unit_axes: The axes that hold units, likewise.
        rank: For a convolution, the number of axes of its kernel.
        weights: The attribute that holds the kernel.
        adapter: If `slot` holds the layer's linear map, this reads the calls to that map.
        noisy_class: If not, this subclass of the layer uses the noise in `slot`.
        example: The shape of an input that the layer takes, if one is known.
    """

    slot: str
    shape: tuple[int, ...]
    input_axes: tuple[int, ...] = (-2,)
    unit_axes: tuple[int, ...] = (-1,)
    rank: int = 0
    weights: str = "kernel"
    adapter: adapters.Adapter | None = None
    noisy_class: type | None = None
    example: tuple[int, ...] | None = None


def kernel_specs(module: object) -> list[KernelSpec]:
    """A description of each weight matrix of a stock layer, and none for anything else."""
    if isinstance(module, nnx.LoRA):
        return [_lora_spec(module, "lora_a"), _lora_spec(module, "lora_b")]
    spec = _spec_with_hook(module) or _spec_without_hook(module)
    return [] if spec is None else [spec]


def _lora_spec(module: nnx.LoRA, factor: str) -> KernelSpec:
    shape = getattr(module, factor).shape[-2:]
    return KernelSpec(f"{factor}_noise", shape, weights=factor, noisy_class=hookless.NoisyLoRA)


def _spec_with_hook(module: object) -> KernelSpec | None:
    """For the layers whose linear map Flax lets a user replace."""
    if isinstance(module, nnx.Linear):
        shape = (module.in_features, module.out_features)
        return KernelSpec("dot_general", shape, adapter=adapters.dot_general, example=(1, shape[0]))
    if isinstance(module, nnx.LinearGeneral) and module.dot_general_cls is None:
        return KernelSpec(
            "dot_general",
            (*module.batch_axis.values(), *module.in_features, *module.out_features),
            *adapters.general_axes(len(module.in_features), len(module.out_features)),
            adapter=adapters.dot_general,
            example=(1, *module.in_features),
        )
    if isinstance(module, nnx.Einsum):
        axes = adapters.einsum_axes(module.einsum_str)
        return KernelSpec("einsum_op", tuple(module.kernel_shape), *axes, adapter=adapters.einsum)
    if isinstance(module, nnx.Conv):
        return KernelSpec(
            "conv_general_dilated",
            module.kernel_shape,
            rank=len(module.kernel_shape),
            adapter=adapters.Convolution.of(module),
            example=(1, *module.kernel_size, module.in_features),
        )
    return None


def _spec_without_hook(module: object) -> KernelSpec | None:
    """For the layers that need a subclass to take noise."""
    if isinstance(module, nnx.Embed):
        shape = (module.num_embeddings, module.features)
        return KernelSpec(
            "embedding_noise", shape, weights="embedding", noisy_class=hookless.NoisyEmbed
        )
    if isinstance(module, nnx.ConvTranspose):
        return KernelSpec(
            "kernel_noise",
            module.kernel_shape,
            *adapters.transposed_axes(module),
            rank=len(module.kernel_shape),
            noisy_class=hookless.NoisyConvTranspose,
        )
    return None


def has_custom_call(module: object) -> bool:
    """Whether a subclass has replaced the `__call__` that Flax wrote."""
    return not own_call(module).__module__.startswith("flax.")


def bypasses_hook(module: nnx.Module, spec: KernelSpec) -> bool:
    """Whether a trial call shows that a subclass never uses the linear map in its hook."""
    if spec.example is None or not has_custom_call(module):
        return False
    calls = []
    linear_map: Callable[..., Array] = getattr(module, spec.slot) or jax.lax.dot_general

    def record(*args: object, **options: object) -> Array:
        calls.append(args)
        return linear_map(*args, **options)

    def trial() -> None:
        copy = nnx.clone(module)
        copy.train()
        setattr(copy, spec.slot, nnx.static(record))
        copy(jnp.ones(spec.example))

    # A subclass may take other arguments. It is then checked when it is really called.
    with contextlib.suppress(Exception):
        jax.eval_shape(trial)
        return not calls
    return False
