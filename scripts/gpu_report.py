"""Tests and times the package on a GPU within eight minutes, and writes the manual's table.

    make gpu-report
    python scripts/gpu_report.py [--toy] [--out FILE]

The tests, our sweeps and those of PyTorch each get a process and a share of the time. So each has
the whole GPU, and a failure or a slow compiler costs only its own cells. `--toy` suits a CPU.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import jax
from bench_sweep import peers, per_step
from workloads import WORKLOADS

from whiteout_jax.programs.program import clear_programs
from whiteout_jax.train import loop

ROOT = Path(__file__).parents[1]
# When each part must have ended, in seconds from the start.
DEADLINES = {"tests": 70, "whiteout": 280, "torch": 465}


@dataclasses.dataclass(frozen=True)
class Size:
    """How much to measure.

    Attributes:
        networks: For each workload, in the order in which they are timed.
        widths: The networks in a chunk that are tried on the first workload.
        unrolls: The steps in a pass of the loop that are tried at the best of those.
        peers: The best are tried first, in case the time runs out.
        seconds: The length of one timed run.
    """

    networks: dict
    widths: tuple
    unrolls: tuple
    peers: tuple
    seconds: float


FULL = Size(
    networks={
        **dict.fromkeys(["paper", "sequential", "multiplicative"], 16_384),
        **dict.fromkeys(["cnn", "transformer"], 256),
        **dict.fromkeys(["wide", "long"], 1024),
        **dict.fromkeys(["gamma", "per-weight"], 16_384),
    },
    widths=(1024, 2048, 4096, 8192, 16_384),
    unrolls=(2, 8),
    peers=("by hand, compiled", "vmap, compiled", "vmap, eager", "autograd, compiled"),
    seconds=0.5,
)
TOY = Size({"paper": 4}, widths=(4,), unrolls=(2,), peers=("by hand, eager",), seconds=0.02)


def record(log, label, measure):
    """Appends a measurement to the log, and returns it. One that fails is reported and skipped."""
    try:
        value = measure()
    except Exception:
        traceback.print_exc()
        return float("inf")
    print(*label, value, flush=True)
    with open(log, "a") as lines:
        print(json.dumps([label, value]), file=lines)
    return value


def workload(size, name):
    return dataclasses.replace(WORKLOADS[name], networks=size.networks[name])


def time_whiteout(size, log):
    def nanoseconds(name, width=None, unroll=1):
        work = workload(size, name)
        # A chunk at a time, so that a narrow one is not charged for a long list of fits.
        work = dataclasses.replace(work, networks=width or work.networks)
        clear_programs()
        with mock.patch.object(loop, "UNROLL", unroll):
            advance = work.sweeper(chunk_size=width)
            step = per_step(advance, work.steps_per_epoch, size.seconds, repeats=2)
        return step / work.networks * 1e9

    record(log, ["device"], lambda: f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    for name in size.networks:
        record(log, ["whiteout", name], lambda name=name: nanoseconds(name))
    first, by_width = next(iter(size.networks)), {}
    for width in size.widths:
        by_width[width] = record(log, ["search", width, 1], lambda w=width: nanoseconds(first, w))
    best = min(by_width, key=by_width.get)
    for unroll in size.unrolls:
        record(log, ["search", best, unroll], lambda u=unroll: nanoseconds(first, best, u))


def time_torch(size, log):
    def nanoseconds(work, prepare):
        networks, advance = prepare()
        return per_step(advance, work.steps_per_epoch, size.seconds, repeats=2) / networks * 1e9

    if not importlib.util.find_spec("torch"):
        sys.exit("PyTorch is not installed.")
    import torch

    if size is FULL and not torch.cuda.is_available():
        sys.exit("PyTorch found no GPU, and its time on a CPU would be no comparison.")
    record(log, ["peer"], lambda: f"PyTorch {torch.__version__}")
    every = [(name, workload(size, name)) for name in size.networks]
    # A narrower chunk may stay in the cache, so the peers get to try one too.
    first, narrower = every[0][0], size.widths[len(size.widths) // 2]
    every.insert(1, (first, dataclasses.replace(WORKLOADS[first], networks=narrower)))
    for prefixes in (size.peers[:2], size.peers[2:]):
        for name, work in every:
            for peer, prepare in peers(work).items():
                if peer.startswith(prefixes):
                    label = ["torch", name, f"{peer.rsplit(', ', 1)[0]}, {work.networks:,} wide"]
                    record(log, label, lambda w=work, p=prepare: nanoseconds(w, p))


def run_part(command, deadline, **environment):
    """Whether a process ended well, and in time."""
    try:
        done = subprocess.run(
            [sys.executable, *map(str, command)],
            env=os.environ | environment,
            timeout=deadline - time.monotonic(),
            cwd=ROOT,
        )
    except subprocess.TimeoutExpired:
        return "ran out of time"
    return "succeeded" if done.returncode == 0 else "FAILED"


def tables(size, measured, outcomes):
    """The report, as Markdown."""
    device, peer = measured.get(("device",), "no device"), measured.get(("peer",), "no peer")
    lines = [f"Measured on {device}, against {peer}."]
    lines += [f"Part `{part}` {outcome}." for part, outcome in outcomes.items()]
    lines += ["", "Nanoseconds per network and step, with the default chunks:", ""]
    lines += ["| Workload | Networks | whiteout_jax | Best PyTorch | Speed-up | That peer |"]
    lines += ["|---|---|---|---|---|---|"]
    for name, networks in size.networks.items():
        ours = measured.get(("whiteout", name))
        rivals = {label[2]: ns for label, ns in measured.items() if label[:2] == ("torch", name)}
        peer = min(rivals, key=rivals.get, default="")
        cells = [f"{ns:,.1f}" if ns else "not measured" for ns in (ours, rivals.get(peer))]
        cells.append(f"{rivals[peer] / ours:.2f}x" if ours and peer else "")
        lines.append(f"| {name} | {networks:,} | {' | '.join(cells)} | {peer} |")
    lines += [
        "",
        "The first workload, by the width of a chunk and the steps in a pass of the loop:",
    ]
    lines += ["", "| Width | Unrolled | ns |", "|---|---|---|"]
    for (kind, *choice), ns in measured.items():
        if kind == "search":
            lines.append(f"| {choice[0]:,} | {choice[1]} | {ns:,.1f} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--part", nargs=2, metavar=("NAME", "LOG"), help=argparse.SUPPRESS)
    args, began = parser.parse_args(), time.monotonic()
    size = TOY if args.toy else FULL
    if args.part:
        return {"whiteout": time_whiteout, "torch": time_torch}[args.part[0]](size, args.part[1])

    # With no CPU backend, as on many clusters. With one GPU, since the peers use only one.
    one_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    platform = {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": one_gpu}
    if args.toy:
        platform = {"WHITEOUT_ANY_DEVICE": "1"}
    tests = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    outcomes = {"tests": run_part(tests, began + DEADLINES["tests"], **platform)}
    measured = {}
    with tempfile.NamedTemporaryFile("r") as log:
        for part in ("whiteout", "torch"):
            command = [Path(__file__).resolve(), "--part", part, log.name, *["--toy"] * args.toy]
            outcomes[part] = run_part(command, began + DEADLINES[part], **platform)
            measured |= {tuple(label): value for label, value in map(json.loads, log.readlines())}
            report = tables(size, measured, outcomes)
            args.out.parent.mkdir(parents=True, exist_ok=True)
            args.out.write_text(report)
            if ("device",) not in measured:
                sys.exit("JAX found no GPU. For a trial on a CPU, add --toy.")
    print(f"\n{report}\nWritten to {args.out}.")
    missing = [name for name in size.networks if ("whiteout", name) not in measured]
    sys.exit(outcomes["tests"] != "succeeded" or bool(missing))


if __name__ == "__main__":
    main()
