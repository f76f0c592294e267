"""Horovod's PyTorch interface: `import engine.torch as hvd`."""

from torch import Tensor as _Tensor

from engine.torch import elastic as elastic
from engine.torch._autograd import collectives as _collectives
from engine.torch._batch_norm import SyncBatchNorm as SyncBatchNorm
from engine.torch._batch_norm import convert_sync_batchnorm as convert_sync_batchnorm
from engine.torch._local_steps import LocalStepsOptimizer as LocalStepsOptimizer
from engine.torch._optimizer import DistributedOptimizer as DistributedOptimizer
from engine.torch._sparse import sparse_allreduce_async as sparse_allreduce_async
from engine.torch._state import broadcast_optimizer_state as broadcast_optimizer_state
from engine.torch._state import broadcast_parameters as broadcast_parameters
from engine.torch._tensors import TENSORS as _TENSORS
from engine.torch.compression import Compression as Compression
from engine.torch.sharding._state import full_state_dict as full_state_dict
from engine.training.adapter import *  # noqa: F403
from engine.training.adapter import RootedCollectives as _RootedCollectives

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

_rooted = _RootedCollectives[_Tensor](_TENSORS)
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
