"""`fit` and a prepared fit of 100 epochs, against the `nnx.jit` loop of `bench_api.py`.

    python scripts/bench_fit.py [ROWS ...]

The loop trains the same network without noise. "Cold" starts with no compiled program, and counts
the programs that are then compiled. The warm calls take turns, and each has the median of its 15.
"""

import argparse

import jax
import numpy as np
import optax
from bench_api import EPOCHS, NOISE, SIZES, flax_loop, flax_model, seconds
from flax import nnx

import whiteout_jax as wj
from whiteout_jax.programs.program import clear_programs

compilations = []


def note_compilation(event, duration, **_):
    if event.endswith("backend_compile_duration"):
        compilations.append(duration)


def compare(rows):
    x, y = wj.make_teacher(SIZES, seed=0).sample(rows, 1)
    model, adam = wj.convert(flax_model(), NOISE, rngs=nnx.Rngs(1)), optax.adam(0.01)
    prepared = wj.prepare_fit(optimizer=adam)
    calls = {
        "nnx.jit loop": lambda: flax_loop(x, y),
        "fit": lambda: wj.fit(model, x, y, optimizer=adam, epochs=EPOCHS, key=0),
        "prepared fit": lambda: prepared(model, x, y, epochs=EPOCHS, key=0),
    }
    cold = {}
    for name, call in calls.items():
        clear_programs()
        compilations.clear()
        cold[name] = f"cold {seconds(call):.2f} s, {len(compilations)} programs"
    turns = [[seconds(call) for call in calls.values()] for _ in range(16)]
    warm = np.median(turns[1:], 0)
    for name, time in zip(calls, warm, strict=True):
        print(f"{rows} rows, {name}: {cold[name]}; warm {time:.4f} s, {time / warm[0]:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[430, 4300])
    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    for rows in parser.parse_args().rows:
        compare(rows)
