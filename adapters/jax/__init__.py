"""Collectives on JAX's arrays and pytrees, eager or compiled: `import engine.jax as hvd`."""

from engine.jax import _session
from engine.jax import elastic as elastic
from engine.jax._collectives import collectives as _functions
from engine.jax._local_steps import LocalStepsOptimizer as LocalStepsOptimizer
from engine.jax._optimizer import DistributedOptimizer as DistributedOptimizer
from engine.jax.compression import Compression as Compression
from engine.jax.sharding._checkpoints import broadcast_parameters as broadcast_parameters
from engine.jax.sharding._checkpoints import full_state_dict as full_state_dict
from engine.jax.sharding._checkpoints import load_state_dict as load_state_dict
from engine.training import adapter as _adapter
from engine.training.adapter import *  # noqa: F403

# A list is a pytree, so the grouped forms are the same functions.
allreduce = grouped_allreduce = _functions.allreduce
allgather = grouped_allgather = _functions.allgather
broadcast = grouped_broadcast = _functions.broadcast
alltoall = grouped_alltoall = _functions.alltoall
reducescatter = grouped_reducescatter = _functions.reducescatter
barrier = _session.barrier

add_process_set = _session.outside_jit(_adapter.add_process_set)
allgather_object = _session.outside_jit(_adapter.allgather_object)
broadcast_object = _session.outside_jit(_adapter.broadcast_object)
join = _session.outside_jit(_adapter.join)
remove_process_set = _session.outside_jit(_adapter.remove_process_set)
