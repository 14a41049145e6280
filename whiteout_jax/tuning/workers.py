"""Threads that see the caller's JAX settings, and stop when the caller does."""

import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

import jax

Submit = Callable[[Callable[[], object]], Future]


def _jax_settings() -> list[Callable[[], contextlib.AbstractContextManager]]:
    """Each of JAX's context managers at its present value. They hold for one thread only."""
    options = [value for value in vars(jax).values() if isinstance(value, type(jax.debug_nans))]
    no_jit = functools.partial(jax.disable_jit, jax.config.values["jax_disable_jit"])
    return [no_jit, *(functools.partial(option, option.value) for option in options)]


@contextlib.contextmanager
def pool(threads: int, stopping: threading.Event) -> Iterator[Submit]:
    """Gives a function that starts a task on one of the threads.

    On leaving, as after Ctrl-C or an error, `stopping` is set, the tasks that have not started are
    dropped, and the running ones are waited for.
    """
    stopping.clear()
    settings, context = _jax_settings(), contextvars.copy_context()

    def work(task: Callable[[], object]) -> object:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            stack.enter_context(jax.set_mesh(None))  # A chunk has a mesh of its own.
            return context.copy().run(task)

    executor = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        yield lambda task: executor.submit(work, task)
    finally:
        stopping.set()
        executor.shutdown(cancel_futures=True)


def wait(futures: Iterable[Future]) -> None:
    """Waits for them all, or raises the first error."""
    pending = set(futures)
    while pending:
        # A signal may be delivered to a worker, and then does not end the wait.
        done, pending = concurrent.futures.wait(pending, 0.2, "FIRST_EXCEPTION")
        for future in done:
            future.result()


def run_all(tasks: Iterator[Callable[[], None]], threads: int, stopping: threading.Event) -> None:
    """Each thread takes the next task when it is free, so thousands never wait in memory."""
    lock = threading.Lock()

    def take_tasks() -> None:
        while not stopping.is_set():
            with lock:
                task = next(tasks, None)
            if task is None:
                return
            task()

    with pool(threads, stopping) as submit:
        wait([submit(take_tasks) for _ in range(threads)])
