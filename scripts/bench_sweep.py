"""Sweep throughput beside its PyTorch peers, in microseconds per network and step.

    python scripts/bench_sweep.py [WORKLOAD ...] [--networks N] [--peers PREFIX ...]

PyTorch is optional (`pip install ".[bench]"`). Both run on a GPU where they find one.
"""

import argparse
import dataclasses
import importlib.util
import time

import jax
from workloads import WORKLOADS

SECONDS, REPEATS = 1.5, 3


def seconds(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def per_step(advance, unit, duration=SECONDS, repeats=REPEATS):
    """The best of several runs of about `duration`, less the cost of a run of one epoch."""
    advance(unit)
    fixed, steps = min(seconds(advance, unit) for _ in range(2)), 2 * unit
    duration = max(duration, 3 * fixed)  # Or the fixed cost's jitter would hide the steps.
    while (spent := seconds(advance, unit + steps) - fixed) < duration / 4:
        steps *= 8
    steps = max(int(steps * duration / spent / unit), 1) * unit
    return (min(seconds(advance, unit + steps) for _ in range(repeats)) - fixed) / steps


def peers(work):
    """Each PyTorch peer by name, as a function that gives its networks and its `advance`."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch_peers

    return torch_peers.peers_of(work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--networks", type=int)
    parser.add_argument("--peers", nargs="*", default=[""], help="only those that start so")
    args = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()}")
    for name in args.workloads:
        work = WORKLOADS[name]
        work = dataclasses.replace(work, networks=args.networks or work.networks)
        advance = work.sweeper()
        cold = seconds(advance, work.steps_per_epoch)
        ours = per_step(advance, work.steps_per_epoch) / work.networks
        print(f"\n{name}: {ours * 1e6:.3f} us, first call {cold:.1f} s", flush=True)
        for peer, prepare in peers(work).items():
            if peer.startswith(tuple(args.peers)):
                networks, advance = prepare()
                theirs = per_step(advance, work.steps_per_epoch) / networks
                print(f"  {peer:<40} {theirs * 1e6:9.2f} us {theirs / ours:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
