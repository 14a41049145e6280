"""Compiles a sweep's programs for an NVIDIA H100, with no GPU, and prints what they would cost.

    make check-cuda
    python scripts/check_cuda.py [WORKLOAD ...] [--width N] [--kernels]

Nothing is run, so these figures are compiled, not measured. The bytes are those of each kernel's
operands and results, added up over one step: the traffic to memory if the cache kept nothing.
"""

import argparse
import dataclasses
import importlib.resources
import math
import os
import re
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from workloads import WORKLOADS

import whiteout_jax as wj
from whiteout_jax.programs.program import Program
from whiteout_jax.study import networks
from whiteout_jax.tuning.chunks import Shape
from whiteout_jax.tuning.sizing import bytes_needed
from whiteout_jax.tuning.sweep import chunk_calls

BANDWIDTH = 3_352_320_000_000  # Bytes a second.
# An H100 SXM, as XLA's GpuTargetConfigProto describes a card.
H100 = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: {BANDWIDTH} l2_cache_size: 52428800
  shared_memory_per_core: 233472 shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448 registers_per_core_limit: 65536
  registers_per_block_limit: 65536 threads_per_core_limit: 2048 threads_per_block_limit: 1024
  threads_per_warp: 32 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}}"""
DENSE_WIDTH, OTHER_WIDTH = 4096, 256

COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%([\w.\-]+) = (.*?) ([\w\-]+)\((.*?)\)(?:,|$)")
NO_KERNEL = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant"}


def h100():
    """A device that can be compiled for, and cannot run anything."""
    compiler = importlib.resources.files("nvidia") / "cu13"
    os.environ["XLA_FLAGS"] = (
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false "
        f"--xla_gpu_cuda_data_dir={compiler}"
    )
    jax.config.update("jax_platforms", "cpu")
    return topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x1"
    ).devices[0]


def size_of(hlo_type):
    """The bytes of a type such as `f32[8,20]{1,0}`, or of a tuple of those."""
    total = 0
    for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", hlo_type):
        total += int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
    return total


def kernels_of_a_step(hlo):
    """The name and the bytes of each kernel in the innermost of the large loops."""
    computations = dict(COMPUTATION.findall(hlo))
    bodies = [computations[name] for name in re.findall(r"body=%([\w.\-]+)", hlo)]
    step = max((body for body in bodies if " while(" not in body), key=len)
    types, kernels = {}, []
    for line in step.splitlines():
        name, result, operation, operands = INSTRUCTION.match(line).groups()
        types[name] = result
        if operation == "custom-call":  # A library's scratch space is no result.
            result = re.sub(r"[su]8\[\d+\]", "", result)
        if operation not in NO_KERNEL:
            read = sum(size_of(types[one]) for one in set(re.findall(r"%([\w.\-]+)", operands)))
            kernels.append((name, read + size_of(result)))
    return kernels


def table_sweep():
    """One round of the default recipe on a table of LSVT's size, with varied noise."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(128, 96)).astype(np.float32), rng.integers(2, size=128)
    grid = []
    for level in np.geomspace(0.05, 5, 8):
        noise = {0: wj.Jitter(level**0.5), 1: wj.Whiteout(lam=0.3, mode="multiplicative")}
        rates = {"first_size": 0.05, "first_rate": 1.0, "rate": 0.03, "steps": 100.0}
        grid.append(networks.Setting(sizes=(96, 64, 2), noise=noise, decay={}, **rates))
    options = {"optimizer": networks.optimizer, "epochs": 100, "key": 0}
    return (networks.build, grid, x, y), options


def compile_chunk(arguments, options, width, device):
    """Each of a chunk's programs by name, as the runner would compile it on `device`."""
    placement = jax.sharding.make_single_device_sharding(device)

    def placed(array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement)

    compiled = {}
    # The package chooses its loops and its products by the default backend.
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        for name, call in chunk_calls(Shape(1, width), *arguments, **options).items():
            program = Program(call.function, donate_first=name == "epochs", rearrange=True)
            shapes = jax.eval_shape(lambda *arrays: arrays, *call.arguments)
            compiled[name] = program.lower(*jax.tree.map(placed, shapes))[0].compile()
    return compiled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS, "table"])
    parser.add_argument("--width", type=int, help="networks in a chunk")
    parser.add_argument("--kernels", action="store_true", help="list each kernel")
    args, device = parser.parse_args(), h100()
    print(f"Compiled for an H100 by jax {jax.__version__}, and not measured.\n")
    print(
        "| Workload | Networks | Kernels a step | KB a network and step | ns at 3.35 TB/s | MiB |"
    )
    print("|---|---|---|---|---|---|")
    for name in args.workloads:
        work = WORKLOADS.get(name)
        width = args.width or (DENSE_WIDTH if work and work.is_dense else OTHER_WIDTH)
        sweep = table_sweep() if name == "table" else dataclasses.replace(work, networks=8).call(1)
        programs = compile_chunk(*sweep, width, device)
        kernels = kernels_of_a_step(programs["epochs"].as_text())
        moved = sum(size for _, size in kernels) / width
        memory = max(map(bytes_needed, programs.values())) / 2**20
        figures = f"{len(kernels)} | {moved / 1e3:,.1f} | {moved / BANDWIDTH * 1e9:,.0f}"
        print(f"| {name} | {width:,} | {figures} | {memory:,.0f} |", flush=True)
        for kernel, size in kernels if args.kernels else ():
            print(f"    {size / width / 1e3:9.1f} KB  {kernel}")


if __name__ == "__main__":
    main()
