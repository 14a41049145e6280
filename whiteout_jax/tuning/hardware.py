"""The devices, cores and memory that this process may use."""

import dataclasses
import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import jax
import joblib
import psutil
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from whiteout_jax.aliases import PyTree
from whiteout_jax.nn.hook import SWEEP_AXIS
from whiteout_jax.tuning.chunks import mesh_of

_USABLE_MEMORY = 0.8  # Of what is free. The rest allows for fragmentation and for other work.


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Where chunks run.

    Attributes:
        devices: Each takes some rows of every chunk.
        cores: How many of the machine's cores this process may use.
        threads: How many chunks run at once. A single CPU device is fed by a thread for each core.
        memory: The bytes that those chunks may use together, on one device.
    """

    devices: tuple[jax.Device, ...]
    cores: int
    threads: int
    memory: int

    @classmethod
    def find(cls, memory_limit: int | None, *, parallel: bool = True) -> "Hardware":
        devices, cores = _chosen_devices(), allowed_cores()
        is_single_cpu = devices[0].platform == "cpu" and len(devices) == 1
        threads = cores if parallel and is_single_cpu else 1
        memory = memory_limit or int(_USABLE_MEMORY * _free_on_each(devices))
        return cls(devices, cores, threads, memory)

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def one_core(self) -> bool:
        """Whether each program should keep to a single core."""
        return self.threads > 1 or self.cores == 1

    @property
    def chunk_memory(self) -> int:
        """The bytes that one chunk may use on one device."""
        return self.memory // self.threads

    @property
    def sharding(self) -> Sharding:
        """Puts each row of a chunk on the device that will run it."""
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(mesh_of(self.devices), PartitionSpec(SWEEP_AXIS))

    def place(self, rows: PyTree) -> PyTree:
        return jax.device_put(rows, self.sharding)


def _chosen_devices() -> tuple[jax.Device, ...]:
    """Those of the mesh or the default device, if the caller has set one; else all local ones."""
    mesh, default = jax.sharding.get_mesh(), jax.default_device.value
    if not mesh.empty:
        return tuple(mesh.local_devices)
    if isinstance(default, jax.Device):
        return (default,)
    return tuple(jax.local_devices(backend=default))


def allowed_cores() -> int:
    """The fewest cores that the affinity, a container's quota and joblib's settings allow."""
    limits = [joblib.cpu_count()]  # It reads the affinity, the quota and LOKY_MAX_CPU_COUNT.
    _, n_jobs = joblib.parallel.get_active_backend()  # From `joblib.parallel_config`.
    if n_jobs is not None:
        limits.append(n_jobs if n_jobs > 0 else limits[0] + 1 + n_jobs)
    # joblib tells each of its worker processes its part of the cores in this variable.
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) > 0:
        limits.append(int(threads))
    return max(min(limits), 1)


def _free_on_each(devices: tuple[jax.Device, ...]) -> int:
    statistics = [device.memory_stats() for device in devices]
    if statistics[0]:
        return min(one["bytes_limit"] - one["bytes_in_use"] for one in statistics)
    return free_host_memory() // len(devices)


class _CgroupFiles(NamedTuple):
    """What a version of Linux's control groups calls its memory figures."""

    mount: str
    limit: str
    usage: str
    cache: tuple[str, str]  # In memory.stat. The kernel frees the file cache before it kills.


_CGROUP_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupFiles(
    "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")
)


def free_host_memory(root: Path = Path("/")) -> int:
    """The bytes that are free on the machine, and within each control group of this process.

    Containers and SLURM limit memory through those groups, which psutil does not see.
    """
    free = [psutil.virtual_memory().available]
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        # The limit may be an ancestor's. A container sees its own group at the top of the mount.
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            free.append(_free_in_group(root / files.mount / ancestor, files))
    return min(size for size in free if size is not None)


def _free_in_group(folder: Path, files: _CgroupFiles) -> int | None:
    try:
        limit = int((folder / files.limit).read_text())
        usage = int((folder / files.usage).read_text())
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # The group is not visible from here, or its limit is "max".
        return None
    cache = sum(int(statistics.get(name, 0)) for name in files.cache)
    return max(limit - usage + cache, 0)
