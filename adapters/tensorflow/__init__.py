"""Horovod's TensorFlow interface: `import engine.tensorflow as hvd`."""

import importlib as _importlib
import sys as _sys
from typing import Any as _Any

from engine.training.adapter import *  # noqa: F403

# isort: split
# Some of these replace names from above.
from engine.tensorflow import _derivatives, _xla
from engine.tensorflow import elastic as elastic
from engine.tensorflow._collectives import allgather as allgather
from engine.tensorflow._collectives import allreduce as allreduce
from engine.tensorflow._collectives import alltoall as alltoall
from engine.tensorflow._collectives import broadcast as broadcast
from engine.tensorflow._collectives import grouped_allgather as grouped_allgather
from engine.tensorflow._collectives import grouped_allreduce as grouped_allreduce
from engine.tensorflow._collectives import grouped_alltoall as grouped_alltoall
from engine.tensorflow._collectives import grouped_broadcast as grouped_broadcast
from engine.tensorflow._collectives import grouped_reducescatter as grouped_reducescatter
from engine.tensorflow._collectives import (
    handle_average_backwards_compatibility as handle_average_backwards_compatibility,
)
from engine.tensorflow._collectives import join as join  # type: ignore[assignment]
from engine.tensorflow._collectives import local_rank_op as local_rank_op
from engine.tensorflow._collectives import local_size_op as local_size_op
from engine.tensorflow._collectives import process_set_included_op as process_set_included_op
from engine.tensorflow._collectives import rank_op as rank_op
from engine.tensorflow._collectives import reducescatter as reducescatter
from engine.tensorflow._collectives import size_op as size_op
from engine.tensorflow._errors import entry_point as _entry_point
from engine.tensorflow._helpers import LocalGradientAggregationHelper as LocalGradientAggregationHelper
from engine.tensorflow._helpers import check_num_rank_power_of_2 as check_num_rank_power_of_2
from engine.tensorflow._helpers import refs_to_vars as refs_to_vars
from engine.tensorflow._helpers import vars_to_refs as vars_to_refs
from engine.tensorflow._optimizer import DistributedOptimizer as DistributedOptimizer
from engine.tensorflow._state import BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook
from engine.tensorflow._state import allgather_object as allgather_object  # type: ignore[assignment]
from engine.tensorflow._state import broadcast_ as broadcast_
from engine.tensorflow._state import broadcast_global_variables as broadcast_global_variables
from engine.tensorflow._state import broadcast_object as broadcast_object  # type: ignore[assignment]
from engine.tensorflow._state import broadcast_object_fn as broadcast_object_fn
from engine.tensorflow._state import broadcast_variables as broadcast_variables
from engine.tensorflow._tape import DistributedGradientTape as DistributedGradientTape
from engine.tensorflow._tape import PartialDistributedGradientTape as PartialDistributedGradientTape
from engine.tensorflow.compression import Compression as Compression
from engine.training import adapter as _adapter

add_process_set = _entry_point(_adapter.add_process_set)
barrier = _entry_point(_adapter.barrier)
init = _entry_point(_adapter.init)
remove_process_set = _entry_point(_adapter.remove_process_set)

_derivatives.register()

# TensorFlow imports Keras if it is installed. A Keras model may use these collectives without importing
# engine.keras, so import it here to keep XLA off by default where it cannot compile them.
for _name in () if _xla.is_supported() else ("keras", "tf_keras"):
    if _name in _sys.modules and _sys.modules[_name].backend.backend() == "tensorflow":
        _importlib.import_module("engine.keras")


def __getattr__(name: str) -> _Any:
    if name in ("LocalStepsOptimizer", "SyncBatchNormalization", "full_state_dict"):
        return getattr(_importlib.import_module("engine.keras"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
