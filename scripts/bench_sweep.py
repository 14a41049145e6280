"""Sweep throughput beside its PyTorch peers, in microseconds per network and step.

    python scripts/bench_sweep.py [WORKLOAD ...] [--networks N]

PyTorch is optional (`pip install ".[bench]"`). Both run on a GPU where they find one.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import time

import jax
import numpy as np
import optax

import whiteout_jax as wj

SECONDS, REPEATS = 1.5, 3


@dataclasses.dataclass(frozen=True)
class Workload:
    sizes: tuple
    rows: int
    batch_size: int | None = None
    mode: str = "additive"
    varies_gamma: bool = False
    networks: int = 128

    def columns(self):
        ramp = np.linspace(0, 1, self.networks)
        return 0.05 + ramp, ramp[::-1].copy(), 0.5 + ramp if self.varies_gamma else 1 + 0 * ramp

    def data(self):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(self.rows + 100, self.sizes[0])).astype(np.float32)
        return x, (x @ rng.normal(size=(self.sizes[0], self.sizes[-1]))).argmax(1)

    @property
    def steps_per_epoch(self):
        return -(-self.rows // (self.batch_size or self.rows))

    @property
    def flops_per_step(self):
        first, *rest = (a * b for a, b in itertools.pairwise(self.sizes))
        products = first * (4 if self.mode == "multiplicative" else 2) + 3 * sum(rest)
        return 2 * products * self.rows / self.steps_per_epoch


WORKLOADS = {
    "paper": Workload((50, 20, 5), 100),
    "gamma": Workload((50, 20, 5), 100, varies_gamma=True),
    "multiplicative": Workload((50, 20, 5), 100, mode="multiplicative"),
    "wide": Workload((2000, 32, 2), 60),
    "long": Workload((20, 128, 128, 2), 5000, batch_size=128),
}


def seconds(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def per_step(advance, unit):
    """The best of several runs, less the cost of a run of one epoch."""
    advance(unit)
    fixed, steps = min(seconds(advance, unit) for _ in range(2)), 2 * unit
    while (spent := seconds(advance, unit + steps) - fixed) < SECONDS / 4:
        steps *= 4
    steps = max(int(steps * SECONDS / spent / unit), 1) * unit
    return (min(seconds(advance, unit + steps) for _ in range(REPEATS)) - fixed) / steps


def whiteout(work):
    x, y = work.data()
    grid = [wj.Whiteout(*setting, mode=work.mode) for setting in zip(*work.columns(), strict=True)]

    def build(noise, rngs):
        return wj.MLP(work.sizes, activation=jax.nn.sigmoid, noise={0: noise}, rngs=rngs)

    return lambda steps: wj.sweep(
        build,
        grid,
        x[: work.rows],
        y[: work.rows],
        validation=(x[work.rows :], y[work.rows :]),
        optimizer=optax.sgd(0.2, momentum=0.5),
        epochs=steps // work.steps_per_epoch,
        batch_size=work.batch_size,
        key=0,
        progress=False,
    )


def peers(work):
    """Yields each peer's name, its number of networks and its `advance`."""
    if not importlib.util.find_spec("torch"):
        return
    import torch
    import torch_peers

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def waiting(advance):
        return lambda steps: (advance(steps), device == "cuda" and torch.cuda.synchronize())

    yield "literal", 1, waiting(torch_peers.literal(work, device))
    yield "batched", work.networks, waiting(torch_peers.batched(work, device))
    splits = (1, torch.get_num_threads()) if device == "cpu" else (1,)
    for by_hand, compiled, chunks in itertools.product((False, True), (False, True), splits):
        name = f"tuned: {'by hand' if by_hand else 'autograd'}, "
        name += f"{'compiled' if compiled else 'eager'}, {chunks} chunk(s)"
        advance = torch_peers.tuned(work, device, by_hand=by_hand, compiled=compiled, chunks=chunks)
        yield name, work.networks, waiting(advance)


@functools.cache
def peak_flops():
    """The rate of one large float32 matrix product."""
    a = (
        jax.numpy.ones((2048, 2048))
        if jax.default_backend() == "cpu"
        else jax.numpy.ones((8192,) * 2)
    )
    return 2 * len(a) ** 3 / min(seconds(lambda: (a @ a).block_until_ready()) for _ in range(6))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--networks", type=int, default=128)
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()}, peak {peak_flops() / 1e9:.0f} GFLOP/s")
    for name in args.workloads:
        work = dataclasses.replace(WORKLOADS[name], networks=args.networks)
        advance = whiteout(work)
        cold = seconds(advance, work.steps_per_epoch)
        ours = per_step(advance, work.steps_per_epoch) / work.networks
        share = work.flops_per_step / ours / peak_flops()
        print(f"\n{name}: {ours * 1e6:.3f} us, {share:.0%} of peak, first call {cold:.1f} s")
        for peer, networks, advance in peers(work):
            theirs = per_step(advance, work.steps_per_epoch) / networks
            print(f"  {peer:<40} {theirs * 1e6:9.2f} us {theirs / ours:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
