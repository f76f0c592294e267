"""How many cores a job really has."""

import math
from collections.abc import Collection
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, v1


def usable_cores(affinity: Collection[int]) -> int:
    """The number of cores in `affinity`, capped by the container's CPU quota."""
    for names in _QUOTA_FILES:
        try:
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
        except (OSError, ValueError):  # no such controller, or no limit
            continue
        if quota > 0:
            return min(len(affinity), math.ceil(quota / period))
    return len(affinity)
