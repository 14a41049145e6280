"""Switches a model into training and back, without thawing a BatchNorm that was frozen."""

import enum

from flax import nnx

Path = tuple[object, ...]


class _RunningAverage(enum.IntEnum):
    """Is true, and tells a layer that `fit` left in evaluation from one that the user pinned."""

    UNTIL_TRAINED = 1


def start_training(model: nnx.Module, trainable: nnx.filterlib.Filter) -> None:
    """Calls `train()`, except that a layer that was pinned to its statistics stays so.

    `eval()` pins them all, which shows in the noise and dropout being off too. Then only those
    stay pinned whose own parameters are frozen.
    """
    modules = dict(nnx.iter_modules(model))
    switches = [m.deterministic for m in modules.values() if hasattr(m, "deterministic")]
    is_evaluating = bool(switches) and all(switch is True for switch in switches)
    pinned, evaluated = [], []  # The layers that use their statistics on purpose, and the others.
    for path, module in modules.items():
        flag = getattr(module, "use_running_average", None)
        if flag is True and not is_evaluating:
            pinned.append(path)
        elif flag:
            evaluated.append(path)
    if evaluated:
        trained, frozen = map(_owners, nnx.state(model, trainable, nnx.Param))
        pinned += [path for path in evaluated if path in frozen and path not in trained]
    model.train()
    for path in pinned:
        modules[path].use_running_average = True  # type: ignore[attr-defined]


def end_training(model: nnx.Module) -> None:
    """Calls `eval()`, in a way that `start_training` undoes even after a new `convert`."""
    modules = [module for _, module in nnx.iter_modules(model)]
    moving = [module for module in modules if getattr(module, "use_running_average", None) is False]
    model.eval()
    for module in moving:
        module.use_running_average = _RunningAverage.UNTIL_TRAINED  # type: ignore[attr-defined]


def _owners(state: nnx.State) -> set[Path]:
    """The paths of the modules that hold these variables, at any depth."""
    owners: set[Path] = set()
    for path, _ in nnx.to_flat_state(state):
        owners.update(path[:depth] for depth in range(len(path)))
    return owners
