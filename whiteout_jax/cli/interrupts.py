"""Ends a command within two seconds of Ctrl-C or SIGTERM, whatever it is doing."""

import os
import signal
import socket
import sys
import threading
import time

_GRACE_SECONDS = 1.3
_received = [int(signal.SIGINT)]
_said = threading.Lock()


def say_interrupted() -> int:
    """Returns the exit code."""
    if _said.acquire(blocking=False):
        message = "\nwhiteout: interrupted. The same command carries on from here."
        print(message, file=sys.stderr, flush=True)
    return 128 + _received[-1]


def exit_soon_after_a_signal() -> None:
    """Running fits get a moment to store their states.

    Python runs a signal's handler only when the main thread is between statements, which it may
    not be for as long as a compilation or a large product takes. So a thread watches for signals
    too. Every file is written so that it survives a kill.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def watch() -> None:
        number = 0
        while number not in (signal.SIGINT, signal.SIGTERM):
            number = reader.recv(1)[0]
        _received.append(number)
        time.sleep(_GRACE_SECONDS)
        os._exit(say_interrupted())

    threading.Thread(target=watch, daemon=True).start()
