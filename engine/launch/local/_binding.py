"""`engine run --bind`: which cores each rank of a host gets."""

from collections.abc import Collection

from engine._topology import cores_in_order

# It carries the flag to the launcher's agents on other hosts. The ranks do not see it.
BIND_VARIABLE = "ENGINE_BIND_RANKS"


def cpus_of_ranks(allowed: Collection[int], count: int) -> list[list[int]]:
    """Give each rank a run of whole cores, so that neighbouring ranks share a cache and a NUMA node.

    With more ranks than cores, each gets one hardware thread, and with more ranks than those they share.
    """
    cores = cores_in_order(allowed)
    if count > len(cores):
        threads = [cpu for core in cores for cpu in core]
        return [[threads[rank * len(threads) // count]] for rank in range(count)]
    runs = (cores[rank * len(cores) // count : (rank + 1) * len(cores) // count] for rank in range(count))
    return [[cpu for core in run for cpu in core] for run in runs]
