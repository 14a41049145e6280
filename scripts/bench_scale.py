"""What a sweep costs beside its training steps: in time, in memory and across processes.

python scripts/bench_scale.py calls      a first call, a later one and a prepared one
python scripts/bench_scale.py settings   Python's time for each of 86,000 settings
python scripts/bench_scale.py memory     the estimate that sizes a chunk, beside the compiler's
python scripts/bench_scale.py size       time and peak memory as a sweep grows
python scripts/bench_scale.py grow       one more value in a stored sweep
python scripts/bench_scale.py halving [DATA_DIR]

`calls`, `settings` and `size` also run with an earlier release on PYTHONPATH.
"""

import gc
import resource
import subprocess
import sys
import tempfile
import time
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx

import whiteout_jax as wj


def clear_programs():
    from whiteout_jax.programs import program as programs

    programs.clear_programs()


def timed(*args, **options):
    began = time.perf_counter()
    result = wj.sweep(*args, key=0, progress=False, **options)
    return result, time.perf_counter() - began


def sigmoid_network(*sizes):
    return lambda noise, rngs: wj.MLP(sizes, activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)


def clocked(call):
    """The seconds on the clock, and those of all cores together."""
    gc.collect()
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - wall, time.process_time() - cpu


def calls():
    """One epoch of 8 settings on 4 folds of 430 rows. Every call brings new closures."""
    x, y = wj.make_teacher((50, 20, 5), seed=0).sample(430, 1)
    grid = wj.grid(wj.Whiteout, sigma2=[0.1, 0.2, 0.4, 0.8], lam=[0.0, 0.1])
    options = {"epochs": 1, "key": 0, "progress": False}
    traces, programs = [], []

    def count_programs(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            programs.append(duration)

    jax.monitoring.register_event_duration_secs_listener(count_programs)

    def mlp(noise, rngs):
        traces.append(None)
        return sigmoid_network(50, 20, 5)(noise, rngs)

    def converted(noise, rngs):
        traces.append(None)
        layers = (nnx.Linear(50, 20, rngs=rngs), jax.nn.sigmoid, nnx.Linear(20, 5, rngs=rngs))
        return wj.convert(nnx.Sequential(*layers), noise, rngs=rngs)

    def trial(noise, key):
        traces.append(None)

        def step(w, key):
            return w - 0.05 * jax.grad(lambda w: ((noise(key, x, w) - x[:, 0]) ** 2).mean())(w), 0

        return jax.lax.scan(step, jax.numpy.zeros(50), jax.random.split(key, 2))[0]

    def sweep(build):
        return wj.sweep(lambda *args: build(*args), grid, x, y, optimizer=optax.sgd(0.1), **options)

    def report(name, call):
        programs.clear()
        first, compiled = clocked(call), len(programs)
        traces.clear()
        later = np.median([clocked(call) for _ in range(7)], axis=0)
        print(
            f"{name}: first {first[0]:.2f} s (CPU {first[1]:.2f}, {compiled} programs), later "
            f"{later[0]:.3f} s (CPU {later[1]:.3f}, {len(traces) // 7} traces)",
            flush=True,
        )

    report("sweep of wj.MLP", lambda: sweep(mlp))
    report("sweep of a converted Sequential", lambda: sweep(converted))
    report("map_trials", lambda: wj.map_trials(lambda *a: trial(*a), grid, seeds=4, key=0))
    if hasattr(wj, "prepare_sweep"):
        prepared = wj.prepare_sweep(mlp, optimizer=optax.sgd(0.1))
        report("prepared sweep of wj.MLP", lambda: prepared(grid, x, y, **options))


def settings():
    """One epoch of a model so small that nearly all the time is Python's. The grid is not timed."""
    x = np.random.default_rng(0).normal(size=(16, 2))
    y = (x[:, 0] > 0).astype(int)
    values = np.linspace(0.01, 1, 43)
    grid = wj.grid(wj.Whiteout, sigma2=values, lam=values[:40], gamma=np.linspace(0.1, 1, 50))
    options = {"optimizer": optax.sgd(0.1), "epochs": 1, "validation": (x, y)}

    def run(**more):
        return timed(sigmoid_network(2, 2), grid, x, y, **options, **more)[0].best

    run()  # Compiles.
    with tempfile.TemporaryDirectory() as folder:
        for name, call in [("in memory", run), ("stored", lambda: run(directory=folder))]:
            wall, cpu = clocked(call)
            each = 1e6 * cpu / len(grid)
            print(f"{len(grid)} settings {name}: {wall:.1f} s (CPU {each:.0f} µs each)", flush=True)


def memory():
    """Sizes chunks by an accelerator's rules, on this machine's compiler. Nothing is trained."""
    from whiteout_jax.tuning import hardware, scheduler, sizing

    rng, adjust, seen = np.random.default_rng(0), sizing.Sizer.adjust, []

    def watch(sizer, kind, shape, needed):
        seen.append((shape.fits, needed, kind.plan.outline.total_bytes))
        return adjust(sizer, kind, shape, needed)

    for sizes, rows, held_out, batch_size, multiplicative, limit in [
        ((50, 20, 5), 100, 25, None, False, 2**27),
        ((50, 20, 5), 100, 25, None, True, 2**27),
        ((2000, 32, 2), 60, 20, None, False, 2**30),
        ((20, 128, 128, 2), 5000, 1000, 128, False, 2**30),
        ((784, 256, 10), 512, 10_000, 64, False, 2**32),
    ]:
        x, y = rng.normal(size=(rows + held_out, sizes[0])), rng.integers(0, 2, rows + held_out)
        mode = "multiplicative" if multiplicative else "additive"
        grid = wj.grid(wj.Whiteout, sigma2=np.linspace(0.01, 1, 20_000), mode=mode)
        seen.clear()
        with (
            mock.patch.object(hardware.Hardware, "is_cpu", False),
            mock.patch.object(hardware, "allowed_cores", lambda: 1),
            mock.patch.object(sizing.Sizer, "adjust", watch),
            mock.patch.object(scheduler.Scheduler, "_run"),
        ):
            wj.sweep(
                sigmoid_network(*sizes), grid, x[:rows], y[:rows], validation=(x[rows:], y[rows:]),
                optimizer=optax.adam(0.01), batch_size=batch_size, epochs=1, key=0,
                memory_limit=limit,
            )  # fmt: skip
        (first_fits, first_bytes, outline), (fits, needed, _) = seen[0], seen[-1]
        print(
            f"{'-'.join(map(str, sizes))} {mode}, {rows} + {held_out} rows: chunks of "
            f"{[one[0] for one in seen]} fits; the last needs {needed / limit:.2f} of the limit. "
            f"Estimate from the first: {first_bytes / first_fits * fits / needed:.2f}x; from the "
            f"forward pass alone: {outline * fits / needed:.2f}x",
            flush=True,
        )


def size(fits=None):
    if fits is None:  # Each size in its own process, for its own peak memory.
        for count in (1000, 10_000, 100_000):
            subprocess.run([sys.executable, __file__, "size", str(count)], check=True)
        return
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(125, 50)), rng.integers(0, 5, 125)
    options = {"optimizer": optax.sgd(0.2, 0.5), "folds": 5, "seeds": 2}

    def run(count, epochs):
        grid = wj.random_grid(wj.Whiteout, count // 10, key=0, sigma2=(0.01, 1), lam=(0.01, 1))
        return timed(sigmoid_network(50, 20, 5), grid, x, y, epochs=epochs, **options)[1]

    cold = run(1000, 1)
    fixed, spent = run(10, 1) and run(10, 1), run(int(fits), 200)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    each = f"{1e3 * spent / int(fits):.3f} ms a fit ({1e3 * (spent - fixed) / int(fits):.3f} net)"
    print(f"{fits:>7} fits: {each}, peak {peak:.0f} MiB, first call {cold:.1f} s")


def grow():
    """A stored grid of 16, and then the same with one more value. Each call compiles anew."""
    x, y = wj.make_teacher((50, 20, 5), seed=0).sample(125, 1)
    values, build = np.geomspace(0.01, 1, 17), sigmoid_network(50, 20, 5)
    for epochs in (2_000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            options = {"optimizer": optax.sgd(0.2, 0.5), "folds": 5, "seeds": 2, "epochs": epochs}
            seconds = []
            for count in (16, 17):
                clear_programs()
                grid = wj.grid(wj.Whiteout, sigma2=values[:count])
                seconds.append(timed(build, grid, x, y, directory=folder, **options)[1])
        whole, more = seconds
        print(f"{epochs} epochs: {whole:.1f} s, then {more:.1f} s ({more / whole:.2f})", flush=True)


def halving(data_dir=None):
    for name, hidden, rate in (("libras", (20, 10), 0.2), ("lsvt", (9, 6), 0.15)):
        x, y, groups, *_ = getattr(wj, f"load_{name}")(data_dir)
        strengths = np.geomspace(1e-3, 1, 6)
        grid = wj.grid(wj.Whiteout, sigma2=strengths, lam=strengths, gamma=[0.5, 1.0, 1.5])
        build = sigmoid_network(x.shape[1], *hidden, y.max() + 1)
        options = {"optimizer": optax.sgd(rate, rate), "groups": groups, "standardize": True}
        timed(build, grid, x, y, epochs=9, search=wj.Halving(), **options)  # Compiles.
        timed(build, grid, x, y, epochs=1, **options)
        full, full_time = timed(build, grid, x, y, epochs=5400, **options)
        table = full.table()
        for search in (wj.Halving(), wj.Halving(3), wj.Halving(6, 2)):
            result, spent = timed(build, grid, x, y, epochs=5400, search=search, **options)
            print(
                f"{name} {search}: {table['mean'][result.best_index]:.4f} against "
                f"{full.best_score:.4f} (se {table.se.iloc[0]:.4f}), in {spent:.1f} s against "
                f"{full_time:.1f} s ({spent / full_time:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    benchmarks = {one.__name__: one for one in (calls, settings, memory, size, grow, halving)}
    benchmarks[sys.argv[1]](*sys.argv[2:])
