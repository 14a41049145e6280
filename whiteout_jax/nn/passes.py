"""Makes one call of a model count as one step, however often it calls each of its layers.

A layer cannot tell the next time step of a sequence from the next batch. So the modules around it
mark where a pass begins and ends. Within a pass, a schedule stands still and `PerWeight` keeps its
draw.
"""

import contextlib
from collections.abc import Iterator

from flax import nnx

from whiteout_jax.nn.hook import NoisyMap
from whiteout_jax.nn.subclass import Method, extend


@contextlib.contextmanager
def one_pass(model: nnx.Module) -> Iterator[None]:
    """Everything that `model` does inside this block is one step. The outermost block counts."""
    hooks = []
    for _, node in nnx.iter_graph(model):
        if isinstance(node, NoisyMap) and node.counts_passes and not node.plain_now:
            is_within_pass = node.pass_start is not None
            if not is_within_pass:
                hooks.append(node)
    for hook in hooks:
        hook.begin_pass()
    try:
        yield
    finally:
        for hook in hooks:
            hook.end_pass()


def _as_one_pass(call: Method) -> Method:
    def __call__(self: nnx.Module, *args: object, **kwargs: object) -> object:
        with one_pass(self):
            return call(self, *args, **kwargs)

    return __call__


def mark_passes(model: nnx.Module) -> None:
    """Makes a pass of each call of a module that has a scheduled or per-weight noise under it."""
    nodes = dict(nnx.iter_graph(model))
    for path, node in nodes.items():
        if isinstance(node, NoisyMap) and node.counts_passes:
            # The layer itself is left out, unless it is the whole model.
            for depth in range(max(len(path) - 1, 1)):
                around = nodes.get(path[:depth])
                if isinstance(around, nnx.Module) and callable(around):
                    extend(around, _as_one_pass)
