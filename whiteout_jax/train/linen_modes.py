"""Switches a Linen model between training and evaluation, for which Linen has no one way."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import flax.errors
import flax.linen as nn
from flax.linen.module import InterceptorContext

from whiteout_jax.aliases import Data

# The names by which a Linen model is told that it trains, and their values when it does.
_TRAINING_FLAGS = {
    **dict.fromkeys(["train", "training", "is_train", "is_training"], True),
    "deterministic": False,
}


def in_mode(module: nn.Module, *, training: bool) -> tuple[nn.Module, dict[str, Data]]:
    """Sets the flags that are fields of the module, and returns those that are arguments."""
    flags: dict[str, Data] = {name: value == training for name, value in _TRAINING_FLAGS.items()}
    fields = {field.name for field in dataclasses.fields(module)}
    as_fields = {name: flags[name] for name in fields & set(flags)}
    if as_fields:
        module = module.clone(**as_fields)
    # As a field, this one pins a BatchNorm for good, so it is set only as an argument.
    flags["use_running_average"] = not training
    arguments = set(inspect.signature(module.__call__).parameters) - fields
    return module, {name: flags[name] for name in arguments & set(flags)}


def _skip_dropout(
    method: Callable[..., Data],
    args: Sequence[Data],
    kwargs: Mapping[str, Data],
    context: InterceptorContext,
) -> Data:
    if isinstance(context.module, nn.Dropout) and context.method_name == "__call__":
        return args[0] if args else kwargs["inputs"]
    return method(*args, **kwargs)


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """With no random stream and nothing mutable, a layer that is still training cannot hide."""
    try:
        with nn.intercept_methods(_skip_dropout):
            yield
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ValueError(
            f"{type(module).__name__} draws random numbers or updates its statistics even when it "
            f"is evaluated. Give its __call__ an argument, one of {list(_TRAINING_FLAGS)}, that "
            "switches those layers. Or pass an (init, apply) pair."
        ) from error
