"""Horovod's Keras interface, on JAX, TensorFlow and PyTorch: `import engine.keras as hvd`."""

from engine.keras import _private
from engine.keras import callbacks as callbacks
from engine.keras import elastic as elastic
from engine.keras._interface import DistributedOptimizer as DistributedOptimizer
from engine.keras._interface import PartialDistributedOptimizer as PartialDistributedOptimizer
from engine.keras._interface import allgather as allgather
from engine.keras._interface import allreduce as allreduce
from engine.keras._interface import broadcast as broadcast
from engine.keras._interface import broadcast_global_variables as broadcast_global_variables
from engine.keras._interface import broadcast_variables as broadcast_variables
from engine.keras._interface import reducescatter as reducescatter
from engine.keras._library import backend as _backend
from engine.keras._loading import load_model as load_model
from engine.keras._local_steps import LocalStepsOptimizer as LocalStepsOptimizer
from engine.keras._normalization import SyncBatchNormalization as SyncBatchNormalization
from engine.keras.sharding._state import full_state_dict as full_state_dict
from engine.training import adapter as _adapter
from engine.training.adapter import *  # noqa: F403

Compression = _backend.Compression

add_process_set = _backend.python_entry_point(_adapter.add_process_set)
allgather_object = _backend.python_entry_point(_adapter.allgather_object)
barrier = _backend.python_entry_point(_adapter.barrier)
broadcast_object = _backend.python_entry_point(_adapter.broadcast_object)
init = _backend.python_entry_point(_adapter.init)
join = _backend.python_entry_point(_adapter.join)
remove_process_set = _backend.python_entry_point(_adapter.remove_process_set)

_private.keep_xla_off_by_default()
