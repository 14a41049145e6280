"""The commands' cache of compiled programs, as JAX really reads and writes it."""

import os
import subprocess
import sys

from whiteout_jax.cli import cache

# Each step forgets the compiled program, changes the folder, and runs the program again.
STEPS = """
import sys, pathlib, jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from whiteout_jax.cli import cache

folder, events = pathlib.Path(sys.argv[1]), []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event))

def was_cached():
    jax.clear_caches()
    events.clear()
    assert jax.jit(lambda x: 2 * x + 1)(3.0).item() == 7
    return any(event.endswith("cache_hits") for event in events)

cache.keep_programs_in(folder)
assert not was_cached() and was_cached()
(entry,) = folder.iterdir()  # So there is no lock either.
whole = entry.read_bytes()
for damaged in (b"", whole[: len(whole) // 2], b"garbage" * 100):
    entry.write_bytes(damaged)
    assert not was_cached() and was_cached()

entry.unlink()
folder.rmdir()  # As when another process, or the user, deletes it.
assert not was_cached()
folder.touch()  # Even root cannot write into a file.
reset_cache()
cache.keep_programs_in(folder / "xla")
assert not was_cached() and not was_cached()
"""


def test_a_damaged_or_unwritable_cache_costs_only_a_compilation(tmp_path):
    environment = {**os.environ, "JAX_COMPILATION_CACHE_MAX_SIZE": "1000000"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-c", STEPS, tmp_path / "xla"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "compilation cache" not in done.stderr, done.stderr


def test_the_files_that_were_used_last_are_kept(tmp_path):
    (tmp_path / "autotuning").mkdir()
    times = {"read lately": (40, 1), "written lately": (3, 30), "autotuning/old": (2, 2)}
    for name, read_and_written in times.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, read_and_written)
    (tmp_path / "gone").symlink_to(tmp_path / "deleted by another process")
    cache.trim(tmp_path, 250)
    assert [name for name in times if (tmp_path / name).exists()] == list(times)[:2]
