"""Measures something at each call of each noisy layer, while a model runs on a sample batch."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state

from whiteout_jax.aliases import PyTree
from whiteout_jax.data import storage
from whiteout_jax.nn.hook import Tap
from whiteout_jax.nn.host import send_to_host
from whiteout_jax.nn.linen import NoisyLinen
from whiteout_jax.nn.taps import noisy_copy, traced_leaves
from whiteout_jax.noise.base import Noise
from whiteout_jax.noise.ops import Op
from whiteout_jax.programs.program import Program, compiling_quickly

# probe(noise, key, x, w, op) gives the arrays to record for one call of a layer.
Probe = Callable[[Noise, Array, Array, Array, Op], tuple[Array, ...]]


class Measurements(NamedTuple):
    """What a probe gave in the calls of one layer. Calls with equal results are listed once.

    Attributes:
        shares: The share of the calls that gave each result.
        values: The probe's arrays, each with a leading axis over those results.
    """

    shares: np.ndarray
    values: list[np.ndarray]


class _Calls:
    """Collects one layer's results. Every device reports every call, so repeats are not kept."""

    def __init__(self) -> None:
        self._results: dict[str, Sequence[np.ndarray]] = {}
        self._digests: list[str] = []

    def add(self, result: Sequence[np.ndarray]) -> None:
        digest = storage.digest(*result)
        self._results.setdefault(digest, result)
        self._digests.append(digest)

    def __bool__(self) -> bool:
        return bool(self._digests)

    def measurements(self) -> Measurements:
        counts = collections.Counter(self._digests)
        shares = np.array([counts[digest] / len(self._digests) for digest in self._results])
        values = [np.stack(arrays) for arrays in zip(*self._results.values(), strict=True)]
        return Measurements(shares, values)


# A compiled program keeps the receivers that it was traced with. So that a later call can reuse
# it, they all deliver to this one place, which one measurement at a time may use.
_received: dict[str, _Calls] = {}
_in_use = threading.Lock()


@dataclasses.dataclass(frozen=True)
class _Receiver:
    path: str

    def __call__(self, *result: np.ndarray) -> None:
        _received[self.path].add(result)


def measure_layers(
    model: nnx.Module | NoisyLinen,
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    probe: Probe,
) -> dict[str, Measurements]:
    """Runs the model without its noise, and probes the noisy layers. Returns results by path."""
    zeros: list[tuple[object, Array]] = []  # Each with the trace that it belongs to.

    def tap(path: str) -> Tap:
        def record(noise: Noise, key: Array, x: Array, w: Array, op: Op) -> Array:
            _received.setdefault(path, _Calls())  # So the layers are listed as they are called.
            # Unlike a returned value, a callback also leaves the layers that run inside a scan.
            zero = send_to_host(_Receiver(path), *probe(noise, key, x, w, op))
            zeros.append((get_opaque_trace_state(), zero))
            out = op(x, w)
            return out + zero.astype(out.dtype)

        return record

    graph, state = (None, None) if isinstance(model, NoisyLinen) else nnx.split(model)
    arrays, rebuild = traced_leaves((state, args, kwargs))

    def run(arrays: list[Array]) -> list[Array]:
        state, args, kwargs = rebuild(arrays)
        key = jax.random.key(0)
        if graph is None:
            variables, *inputs = args
            outputs, _ = model.run(variables, inputs, kwargs, key, 0, tap)  # type: ignore[union-attr]
        else:
            copy = noisy_copy(nnx.merge(graph, state, copy=True), key, tap)
            copy.train()  # Normalisation layers scale the signal as they will in training.
            outputs = copy(*args, **kwargs), nnx.state(copy, nnx.Not(nnx.Param))
        # A layer inside a scan is measured if an output or a later layer needs it.
        here = get_opaque_trace_state()
        output_arrays, _ = traced_leaves(outputs)
        return output_arrays + [zero for trace, zero in zeros if trace == here]

    with _in_use, compiling_quickly():
        try:
            jax.block_until_ready(Program(run)(arrays))
            found = {path: calls.measurements() for path, calls in _received.items() if calls}
        finally:
            _received.clear()
    for path, measured in found.items():
        if not all(np.isfinite(values).all() for values in measured.values):
            raise ValueError(f"The layer {path} met NaN or infinity. Check the sample batch.")
    return found
