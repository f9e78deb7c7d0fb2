"""CPU quotas, read from directories laid out as /proc/self and /sys/fs/cgroup are."""

import os

import pytest

from tulkur import cgroups
from tulkur.cgroups import read_cpu_quota

V2_MOUNT = "30 24 0:26 {root} {mount_point} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "33 32 0:30 {root} {mount_point} rw,relatime - cgroup cgroup rw,cpu,cpuacct"


def make_v1_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "mount", "mount_root", "files", "expected"),
    [
        ("0::/", V2_MOUNT, "/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", V2_MOUNT, "/", {"cpu.max": "max 100000"}, None),
        ("0::/", V2_MOUNT, "/", {"cpu.max": ""}, None),
        ("0::/a/b", V2_MOUNT, "/", {"a/cpu.max": "2 1", "a/b/cpu.max": "4 1"}, 2),
        ("0::/a/b", V2_MOUNT, "/", {"a/cpu.max": "max 1", "a/b/cpu.max": "4 1"}, 4),
        ("0::/a", V2_MOUNT, "/", {"other/cpu.max": "1 1"}, None),
        ("0::/../a", V2_MOUNT, "/", {"cpu.max": "1 1"}, None),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a\n0::/", V1_MOUNT, "/", make_v1_files("a", "50000"), 0.5),
        ("2:cpu,cpuacct:/docker/1", V1_MOUNT, "/docker/1", make_v1_files(".", "300000"), 3),
        ("2:cpu,cpuacct:/", V1_MOUNT, "/", make_v1_files(".", "-1"), None),
        ("malformed", V2_MOUNT, "/", {"cpu.max": "1 1"}, None),
    ],
)
def test_read_cpu_quota(tmp_path, membership, mount, mount_root, files, expected):
    mount_point = tmp_path / "cgroup fs"
    for name, content in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{content}\n", "utf-8")
    mount_line = mount.format(root=mount_root, mount_point=str(mount_point).replace(" ", r"\040"))
    mount_lines = f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount_line}\n"
    (tmp_path / "mountinfo").write_text(mount_lines, "utf-8")
    (tmp_path / "cgroup").write_text(f"{membership}\n", "utf-8")
    assert read_cpu_quota(tmp_path) == expected


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert read_cpu_quota(tmp_path) is None


@pytest.mark.parametrize(("quota", "expected"), [(None, 64), (0.5, 1), (2.5, 3), (100, 64)])
def test_the_quota_limits_thread_counts(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {"NUMBA_NUM_THREADS": "7"})
    monkeypatch.setattr(cgroups, "read_cpu_quota", lambda: quota)
    assert cgroups.count_available_cores() == expected
    cgroups.limit_native_threads()
    assert int(os.environ.get("OMP_NUM_THREADS", 64)) == expected
    assert os.environ["NUMBA_NUM_THREADS"] == "7"
