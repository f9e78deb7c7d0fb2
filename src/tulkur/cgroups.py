"""The CPU quota that Docker, Kubernetes or systemd sets, and the thread counts that it allows."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")
# OpenBLAS, MKL and PyTorch fall back to the first.
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS")


def read_cpu_quota(process_directory: Path = Path("/proc/self")) -> float | None:
    """Return the smallest quota, in cores, of the process's cgroups and their ancestors.

    Returns None if there is no quota or it cannot be read, as on Windows and macOS.
    """
    try:
        directories = list(_list_cgroup_directories(process_directory))
    except OSError, ValueError:
        return None
    return min(filter(None, map(_read_directory_quota, directories)), default=None)


def _read_lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _list_cgroup_directories(process_directory: Path) -> Iterator[Path]:
    """Yield the directory of each v2 cgroup and v1 `cpu` cgroup that contains the process."""
    paths_by_filesystem = {}
    for line in _read_lines(process_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths_by_filesystem["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            paths_by_filesystem["cgroup"] = PurePosixPath(path)

    for line in _read_lines(process_directory / "mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        cgroup_path = paths_by_filesystem.get(filesystem)
        if cgroup_path is None or (filesystem == "cgroup" and "cpu" not in options.split(",")):
            continue
        mount_root, mount_point = (
            _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)
            for field in mount_fields.split(" ")[3:5]
        )
        # A container without a cgroup namespace mounts only its subtree of the hierarchy.
        if cgroup_path.is_relative_to(mount_root) and ".." not in cgroup_path.parts:
            relative_path = cgroup_path.relative_to(mount_root)
            for ancestor in (relative_path, *relative_path.parents):
                yield Path(mount_point, ancestor)


def _read_directory_quota(directory: Path) -> float | None:
    """Return one cgroup's quota in cores. No limit is `max` in v2 and -1 in v1."""
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            content = b" ".join((directory / name).read_bytes() for name in filenames)
            quota, period = map(int, content.split())
            if quota > 0 and period > 0:
                return quota / period
    return None


def count_available_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup CPU quota allow."""
    core_count = os.process_cpu_count() or 1
    quota = read_cpu_quota()
    return core_count if quota is None else min(core_count, math.ceil(quota))


def limit_native_threads() -> None:
    """Apply the cgroup CPU quota to the thread pools of libraries that are not yet imported.

    OpenMP, BLAS, Numba and Rayon start a thread for each core of the host. Variables that the user
    has set are kept. This changes the environment, so only the command line calls it.
    """
    core_count = count_available_cores()
    if core_count < (os.process_cpu_count() or 1):
        for name in THREAD_COUNT_VARIABLES:
            os.environ.setdefault(name, str(core_count))
