"""Horovod's MXNet interface: `import engine.mxnet as hvd`."""

from engine.mxnet import elastic as elastic
from engine.mxnet._collectives import allgather as allgather
from engine.mxnet._collectives import allreduce as allreduce
from engine.mxnet._collectives import allreduce_ as allreduce_
from engine.mxnet._collectives import alltoall as alltoall
from engine.mxnet._collectives import broadcast as broadcast
from engine.mxnet._collectives import broadcast_ as broadcast_
from engine.mxnet._collectives import grouped_allgather as grouped_allgather
from engine.mxnet._collectives import grouped_allreduce as grouped_allreduce
from engine.mxnet._collectives import grouped_allreduce_ as grouped_allreduce_
from engine.mxnet._collectives import grouped_reducescatter as grouped_reducescatter
from engine.mxnet._collectives import reducescatter as reducescatter
from engine.mxnet._errors import raising_mxnet_errors as _raising_mxnet_errors
from engine.mxnet._local_steps import LocalStepsOptimizer as LocalStepsOptimizer
from engine.mxnet._optimizer import DistributedOptimizer as DistributedOptimizer
from engine.mxnet._parameters import broadcast_parameters as broadcast_parameters
from engine.mxnet._sharding import full_state_dict as full_state_dict
from engine.mxnet._trainer import DistributedTrainer as DistributedTrainer
from engine.mxnet.compression import Compression as Compression
from engine.training import adapter as _adapter
from engine.training.adapter import *  # noqa: F403

add_process_set = _raising_mxnet_errors(_adapter.add_process_set)
allgather_object = _raising_mxnet_errors(_adapter.allgather_object)
barrier = _raising_mxnet_errors(_adapter.barrier)
broadcast_object = _raising_mxnet_errors(_adapter.broadcast_object)
init = _raising_mxnet_errors(_adapter.init)
join = _raising_mxnet_errors(_adapter.join)
remove_process_set = _raising_mxnet_errors(_adapter.remove_process_set)
