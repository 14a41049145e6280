"""Lets a scheduler's SIGTERM end training as Ctrl-C does."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_RETRY_SECONDS = 0.01


class _Terminated(SystemExit):
    """Tells the exit that SIGTERM caused from any other."""


def _exit(number: int, _: FrameType | None) -> None:
    raise _Terminated(128 + number)


@contextlib.contextmanager
def termination_raises() -> Iterator[None]:
    """Within this, SIGTERM raises `SystemExit`. A handler of the program's own is left alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    report = sys.unraisablehook

    def retry(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception raised in a finaliser, and a scheduler signals only once."""
        if dropped.exc_type is _Terminated:
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, [signal.SIGTERM]).start()
        else:
            report(dropped)

    sys.unraisablehook = retry
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.unraisablehook = report
