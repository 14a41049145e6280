"""Spreads NumPy work over the cores."""

import concurrent.futures
from collections.abc import Callable, Iterable
from typing import TypeVar

import joblib
import threadpoolctl

Item = TypeVar("Item")
Result = TypeVar("Result")

_LIBRARIES = threadpoolctl.ThreadpoolController()


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Maps a function over threads, which serves small products better than a parallel BLAS."""
    pool = concurrent.futures.ThreadPoolExecutor(joblib.cpu_count())
    try:
        with _LIBRARIES.limit(limits=1, user_api="blas"):
            return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
