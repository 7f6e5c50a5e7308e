"""How many threads, and how much memory, this process can really use."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil


def default_threads(system: Path = Path("/")) -> int:
    """The least of the physical cores (the fast ones, where they differ), affinity and quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    limits = [len(allowed) if allowed else os.cpu_count() or 1]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        limits.append(_linux_cores(system, allowed) if allowed else _other_cores())
    return max(1, min(limits + _quotas(system)))


def _linux_cores(system: Path, allowed: set[int]) -> int:
    def detail(cpu: int, name: str) -> str:
        return (system / f"sys/devices/system/cpu/cpu{cpu}" / name).read_text()

    # Intel lists its performance cores. Arm gives each core a capacity, and the little ones have
    # less than half of the largest.
    with contextlib.suppress(OSError):
        listed = (system / "sys/devices/cpu_core/cpus").read_text().split(",")
        bounds = [[int(end) for end in run.split("-")] for run in listed]
        allowed = {cpu for cpu in allowed if any(b[0] <= cpu <= b[-1] for b in bounds)} or allowed
    with contextlib.suppress(OSError):
        capacity = {cpu: int(detail(cpu, "cpu_capacity")) for cpu in allowed}
        allowed = {cpu for cpu in allowed if 2 * capacity[cpu] >= max(capacity.values())}
    return len({detail(cpu, "topology/thread_siblings_list") for cpu in allowed})


def _other_cores() -> int:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        if performance_cores := subprocess.run(command, capture_output=True, check=False).stdout:
            return int(performance_cores)
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _quotas(system: Path) -> list[int]:
    """Whole CPUs that each enclosing control group allows."""
    quotas = []
    for folder in _control_groups(system, "cpu"):
        # Version 2 has both numbers in one file. No limit is "max" there, and -1 in version 1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    quotas.append(int(quota) // int(period))
    return quotas


def available_memory(system: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping. Cached file pages count as free."""
    limits = [psutil.virtual_memory().available]
    for folder in _control_groups(system, "memory"):
        for limit, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with contextlib.suppress(OSError, ValueError, KeyError):
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                limits.append(int((folder / limit).read_text()) - int(usage[used]))
    return min(limits)


def _control_groups(system: Path, controller: str) -> list[Path]:
    """The folders of this process's control groups and of their ancestors, on Linux."""
    folders = []
    with contextlib.suppress(OSError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = system / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
                folders += [mount / level for level in (own, *own.parents)]
    return folders
