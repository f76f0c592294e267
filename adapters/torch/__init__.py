"""Horovod's PyTorch interface: `import engine.torch as hvd`."""

from engine._common import *  # noqa: F403
from engine.torch import elastic as elastic
from engine.torch._autograd import collectives as _collectives
from engine.torch._batch_norm import SyncBatchNorm as SyncBatchNorm
from engine.torch._batch_norm import convert_sync_batchnorm as convert_sync_batchnorm
from engine.torch._optimizer import DistributedOptimizer as DistributedOptimizer
from engine.torch._sparse import sparse_allreduce_async as sparse_allreduce_async
from engine.torch._state import broadcast_optimizer_state as broadcast_optimizer_state
from engine.torch._state import broadcast_parameters as broadcast_parameters
from engine.torch.compression import Compression as Compression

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
