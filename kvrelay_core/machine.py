"""The cores and memory that this process may use, within its container's limits."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def num_usable_cores() -> int:
    """A container often sees every core of its node, but is throttled if it uses more than its quota."""
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    cores = len(allowed_cores())
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def available_memory_bytes() -> int:
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


def _numbers(name: str) -> list[int]:
    """The numbers in a cgroup file. "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
