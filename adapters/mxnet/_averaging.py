"""Averaging gradients in place and checking the replicas, for the trainer and the optimizer."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from engine.mxnet._collectives import allreduce_, grouped_allreduce_
from engine.mxnet._errors import raising_mxnet_errors
from engine.mxnet._library import mx
from engine.mxnet._operations import in_place, overwrite
from engine.training import adapter
from engine.training.adapter import Compressor, NoneCompressor, Options, ProcessSet, ReplicaCheck, calls


def averaging_options(
    process_set: ProcessSet,
    predivide: float,
    num_groups: int,
    compression: type[Compressor] = NoneCompressor,
    shard_state: bool = False,
) -> Options:
    adapter.check_count("num_groups", num_groups, 0)
    return Options(
        compression, predivide=predivide, groups=num_groups, process_set=process_set, shard_state=shard_state
    )


def average(
    options: Options,
    gradients: Mapping[str, Any],
    name: Callable[[str, str], str],
    owners: Mapping[str, int] | None = None,
) -> None:
    """Start averaging, and return at once. `name` makes a request's name from a key and a role.

    If the keys have owners, each gradient is averaged only there.
    """
    keys, indices = list(gradients), range(len(gradients))
    assert isinstance(options.groups, int)

    def send(members: list[str], priority: int, arrays: list[Any]) -> Any:
        # Hash the keys, so that groups with different members do not match.
        role = f"group {zlib.crc32(repr(members).encode()):08x}" if len(members) > 1 else ""
        request, factors = name(members[0], role), options.scale_factors
        if owners is not None:
            how = options.process_set, [owners[key] for key in members], adapter.Average, *factors
            return in_place(calls.reduce_to_owners, calls.GROUPED, arrays, priority, request, *how)
        op = adapter.op_with(options.compression, adapter.Average)
        if len(members) == 1:
            return [allreduce_(arrays[0], None, request, priority, *factors, options.process_set, op)]
        return grouped_allreduce_(arrays, None, request, priority, *factors, options.process_set, op)

    with mx.autograd.pause():
        for unit in (
            adapter.split_evenly(indices, options.groups) if options.groups else [[i] for i in indices]
        ):
            members = [keys[index] for index in unit]
            arrays = [gradients[key] for key in members]
            results = adapter.with_compression(
                options.compression, arrays, functools.partial(send, members, -unit[0])
            )
            for array, result in zip(arrays, results, strict=True):
                if result is not array:
                    overwrite(array, result)


def replica_check(label: str, process_set: ProcessSet) -> ReplicaCheck:
    """Return a replica check that compares the weights before a step.

    The weights after a step do not exist until the other ranks have made the step too, and waiting for them
    would block ranks that step their trainers in different orders.
    """
    return ReplicaCheck(label, process_set, moment="before")


@raising_mxnet_errors
def compare_replicas(check: ReplicaCheck, weights: Mapping[str, Any]) -> None:
    check.compare((name, each.asnumpy()) for name, each in weights.items())
