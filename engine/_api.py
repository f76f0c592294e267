"""The public names of `engine`, which it takes from here when the first is used."""

from engine.training._collectives import numpy_collectives as _collectives
from engine.training._common import *  # noqa: F403
from engine.training._compression import Compression as Compression
from engine.training._rooted import numpy_rooted as _rooted

allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
grouped_broadcast = _collectives.grouped_broadcast
grouped_broadcast_ = _collectives.grouped_broadcast_
grouped_broadcast_async = _collectives.grouped_broadcast_async
grouped_broadcast_async_ = _collectives.grouped_broadcast_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
grouped_alltoall = _collectives.grouped_alltoall
grouped_alltoall_async = _collectives.grouped_alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async

reduce = _rooted.reduce
reduce_async = _rooted.reduce_async
gather = _rooted.gather
gather_async = _rooted.gather_async
scatter = _rooted.scatter
scatter_async = _rooted.scatter_async
send = _rooted.send
send_async = _rooted.send_async
recv_ = _rooted.recv_
recv_async_ = _rooted.recv_async_
probe = _rooted.probe
