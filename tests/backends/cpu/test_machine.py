import os

import pytest

from prism import PrismWarning
from prism.backends.cpu import weights
from prism.backends.cpu.machine import available_memory, default_threads
from prism.graph import ops
from tests.backends.harness import activation, cpu_program, weight

CPU = "sys/devices/system/cpu/cpu"
# 64 cores of two threads each.
HOST = {f"{CPU}{cpu}/topology/thread_siblings_list": str(cpu % 64) for cpu in range(128)}
V2 = {"proc/self/cgroup": "0::/pod/job\n"}
V1 = {"proc/self/cgroup": "3:memory:/job\n2:cpu,cpuacct:/job\n"}
V1_CPU = "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_"


def system(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(128), 64),
        ({}, [0, 1, 64, 65, 70], 3),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000\n"}, range(128), 64),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000\n"}, range(128), 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, range(128), 1),
        (V1 | {f"{V1_CPU}quota_us": "300000\n", f"{V1_CPU}period_us": "100000\n"}, range(128), 3),
        (V1 | {f"{V1_CPU}quota_us": "-1\n", f"{V1_CPU}period_us": "100000\n"}, range(128), 64),
        ({"sys/devices/cpu_core/cpus": "0-5,9,64-69\n"}, range(128), 7),
        ({"sys/devices/cpu_core/cpus": "0-5\n"}, range(10, 14), 4),
        (
            {f"{CPU}{n}/cpu_capacity": str(c) for n, c in enumerate([400, 400, 870, 870, 1024])},
            range(5),
            3,
        ),
    ],
)
def test_default_threads(tmp_path, monkeypatch, files, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    assert default_threads(system(tmp_path, HOST | files)) == expected


def test_a_system_without_affinity_or_control_groups(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert 1 <= default_threads(tmp_path) <= os.cpu_count()


@pytest.mark.parametrize(
    "files",
    [
        V2
        | {
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 900",
        },
        V1
        | {
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/job/memory.stat": "total_rss 1000",
        },
    ],
)
def test_a_control_group_limits_memory(tmp_path, files):
    assert available_memory(system(tmp_path, files)) == 4000


def test_weights_are_packed_only_if_they_fit(monkeypatch):
    released, y = [], ops.matmul(activation(1, 64), weight("Q4_0", 64, 64))
    with cpu_program(y, release=released.append) as program:
        assert program.repacked
    assert [rows.nbytes for rows in released] == [64 * 36] * 2  # As it is packed, and at the end.

    monkeypatch.setattr(weights, "available_memory", lambda: 1000)
    with pytest.warns(PrismWarning, match="more than is free"), cpu_program(y) as program:
        assert not program.repacked
