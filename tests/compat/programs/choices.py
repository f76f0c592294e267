"""What the programs for both frameworks try."""

import itertools

SCALES = [(1.0, 1.0), (2.0, 1.0), (1.0, 0.5), (0.25, 3.0)]  # before and after


def differentiable_calls(hvd, members):
    """By label: the collective, the shapes of its inputs, and its options."""
    rows, count, calls = hvd.rank() + 1, members.size(), {}
    for op, (pre, post) in itertools.product(["Average", "Sum"], [SCALES[0], SCALES[3]]):
        options = {"op": getattr(hvd, op), "prescale_factor": pre, "postscale_factor": post}
        for stem in ("allreduce", "reducescatter"):
            calls[f"{stem} {op} {pre}"] = stem, [(7, 2)], options
            calls[f"grouped_{stem} {op} {pre}"] = f"grouped_{stem}", [(7, 2), (5,)], options
    calls["allgather"] = "allgather", [(rows, 2)], {}
    calls["grouped_allgather"] = "grouped_allgather", [(rows, 2), (3,)], {}
    calls["broadcast"] = "broadcast", [(3, 2)], {"root_rank": members.ranks[-1]}
    calls["alltoall even"] = "alltoall", [(2 * count, 2)], {}
    calls["alltoall"] = "alltoall", [(rows * count, 2)], {"splits": [rows] * count}
    return calls
