"""The commands' cache of compiled programs: bounded, and never a reason to fail.

JAX can bound its cache too, but only under a file lock, which a cluster's home folder may lack.
Nor does it ever replace an entry that a kill cut short. Here nothing is locked: any entry may be
deleted at any time, since JAX compiles a program that it cannot read.
"""

import contextlib
import os
import warnings
from pathlib import Path
from typing import TextIO

import jax

MOST_BYTES = 256 * 2**20
# How JAX's warnings begin, in `jax/_src/compiler.py`.
_READ_FAILED = "Error reading persistent compilation cache"
_WRITE_FAILED = "Error writing persistent compilation cache"


def keep_programs_in(folder: Path) -> None:
    """Turns JAX's cache on. A folder that the user has given to JAX is used, and never tidied."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", -1)
    trim(folder, MOST_BYTES)
    _empty_when_damaged(folder)


def trim(folder: Path, most_bytes: int) -> None:
    """Keeps the most recently used files that fit, and deletes the others."""
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            with contextlib.suppress(OSError):  # Another process may just have deleted it.
                status = path.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    kept_bytes = 0
    for _, size, path in sorted(files, reverse=True):
        kept_bytes += max(size, 1)  # An empty file must not stay for ever either.
        if kept_bytes > most_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def _empty_when_damaged(folder: Path) -> None:
    """JAX tells of a damaged entry only by a warning, which does not name its file."""
    show_other = warnings.showwarning

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if str(message).startswith(_READ_FAILED):
            trim(folder, 0)
        else:
            show_other(message, category, filename, lineno, file, line)

    warnings.showwarning = show
    warnings.filterwarnings("always", _READ_FAILED)
    warnings.filterwarnings("ignore", _WRITE_FAILED)
