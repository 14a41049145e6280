"""Lets a call use the traces of an earlier call, where the two are known to compute the same.

JAX keeps a function's traces for as long as that function object lives. Each call of a sweep makes
new closures, so a `Proxy` that outlives the call is traced in their place. Which proxies a call
gets is decided by what its code computes, so a changed closure never finds an old trace.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Hashable, Iterator

import jax.extend.backend

from whiteout_jax.aliases import PyTree
from whiteout_jax.tuning.chunks import ArrayFunction

_target: contextvars.ContextVar[ArrayFunction] = contextvars.ContextVar("target")


class Proxy:
    """Calls the function of the innermost `standing_for`. It keeps no user's code or data alive."""

    def __call__(self, *args: PyTree) -> PyTree:
        return _target.get()(*args)


@contextlib.contextmanager
def standing_for(function: ArrayFunction) -> Iterator[None]:
    """Within this, a proxy that JAX has no trace of yet is traced as `function`."""
    token = _target.set(function)
    try:
        yield
    finally:
        _target.reset(token)


@dataclasses.dataclass(eq=False)
class Cache:
    """What is kept of one computation.

    Attributes:
        proxies: One for each of its programs.
        digests: Its name in a folder, by the shapes that it was traced with.
        sizes: The bytes that each chunk of it needs.
        sources: The computations of the calls that were traced for it, by their `id`.
    """

    proxies: dict[Hashable, Proxy] = dataclasses.field(default_factory=dict)
    digests: dict[Hashable, str] = dataclasses.field(default_factory=dict)
    sizes: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    sources: dict[int, Hashable] = dataclasses.field(default_factory=dict)

    def proxy(self, program: Hashable) -> Proxy:
        return self.proxies.setdefault(program, Proxy())

    def note_source(self, computation: Hashable) -> None:
        self.sources[id(computation)] = computation


@functools.lru_cache(64)
def _cache_of(computation: Hashable) -> Cache:
    return Cache()


def cache_of(computation: Hashable) -> Cache:
    """The same cache for equal computations."""
    cache = _cache_of(computation)
    # A trace holds a closure's NumPy arrays without copying them. If their owner has written to
    # them since, its computation no longer equals this one.
    if any(source != computation for source in list(cache.sources.values())):
        cache.proxies, cache.sizes, cache.sources = {}, {}, {}
    return cache


# So that `jax.clear_caches()` empties it too.
jax.extend.backend.register_backend_cache(_cache_of, "whiteout_jax sweeps")
