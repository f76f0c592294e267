"""Everything that a framework's adapter builds on. An adapter imports no other module of the engine.

It is internal to this repository, and other packages cannot rely on it. `adapter.pxd` is its counterpart for
compiled code, and docs/adding-a-framework.md builds an adapter from it. `import engine` does not load it.
"""

# ruff: noqa: I001
# The public names that every adapter exports: init, rank, the ops, the errors, process sets and so on.
# They are all that `import *` takes from this module.
from engine.training._common import *  # noqa: F403
from engine.training._common import __all__ as __all__

# Tensors. A subclass of `Arrays` tells the engine how to read and make a framework's tensors.
from engine.core.execution._kernels import DTYPES as DTYPES
from engine.core.tensors._arrays import LAZY_SIGN as LAZY_SIGN
from engine.core.tensors._arrays import splits_dtype as splits_dtype
from engine.core.tensors._layouts import Arrays as Arrays

# Collectives. The two classes give the whole public interface for an `Arrays`, and `calls` has the
# core's entry points below them.
from engine.training import _core_calls
from engine.training._collectives import Collectives as Collectives
from engine.training._rooted import RootedCollectives as RootedCollectives
from engine.training._broadcast import broadcast_by_name as broadcast_by_name
from engine.training._gradient_tracker import wait_for_all as wait_for_all

# Compression. An allreduce passes its op through `op_with`, which is how the core hears of int8.
from engine.training._compression import CastCompressor as CastCompressor
from engine.training._compression import Compressor as Compressor
from engine.training._compression import Int8Compressor as Int8Compressor
from engine.training._compression import NoneCompressor as NoneCompressor
from engine.training._compression import is_int8 as is_int8
from engine.training._compression import op_with as op_with
from engine.training._compression import with_compression as with_compression

# Arguments and process sets.
from engine.core.calls._reduce_ops import op_from as op_from
from engine.core.session._process_set import check_is_process_set as check_is_process_set
from engine.core.session._registration import registered_process_set as registered_process_set
from engine.training._arguments import check_count as check_count
from engine.training._arguments import has_peers as has_peers
from engine.training._arguments import is_member as is_member
from engine.training._arguments import lacks_ranks as lacks_ranks
from engine.training._arguments import tensor_list as tensor_list
from engine.training._options import Options as Options
from engine.training._options import split_evenly as split_evenly

# Request names, which must be the same on every rank.
from engine.training._naming import Namespace as Namespace
from engine.training._naming import escape as escape
from engine.training._naming import keyed as keyed
from engine.training._naming import next_label as next_label
from engine.training._naming import renumbered as renumbered
from engine.training._naming import request_name as request_name
from engine.training._naming import stable_keys as stable_keys

# Gradients that arrive together in a list. `EagerReducer` is a whole optimizer step, and its base
# `Reducer` is for a framework with graphs or sparse gradients.
from engine.training._eager import EagerReducer as EagerReducer
from engine.training._reduced_gradients import ReducedGradients as ReducedGradients
from engine.training._reducer import Entry as Entry
from engine.training._reducer import Reducer as Reducer
from engine.training._reducer import graph_disagreements as graph_disagreements

# Gradients that arrive one by one during the backward pass, and are sent while it goes on. The code that
# feeds the tracker is compiled, and takes the rest from `adapter.pxd`.
from engine.core.session._ranks import overlaps_on_cpu as overlaps_on_cpu
from engine.training._gradient_tracker import GradientTracker as GradientTracker
from engine.training._gradient_tracker import Outcome as Outcome

# The parts of a step that both of those share with any other design.
from engine.training._adasum import VariableAccess as VariableAccess
from engine.training._adasum import adasum_step as adasum_step
from engine.training._replicas import ReplicaCheck as ReplicaCheck
from engine.training._replicas import digest as digest
from engine.training._replicas import replica_check_interval as replica_check_interval
from engine.training._used_parameters import ABSENT as ABSENT
from engine.training._used_parameters import DENSE as DENSE
from engine.training._used_parameters import SPARSE as SPARSE
from engine.training._used_parameters import UsedParameterMap as UsedParameterMap

# Sharded optimizer state. `Owners` deals the tensors to the ranks, and `calls` can reduce to the owners and
# broadcast from them. `ShardedState` gives checkpoints and elastic training to an optimizer that holds its
# own state, and has it as the attribute `_engine_shards`.
from engine.training.sharding import _refusals
from engine.training.sharding._owners import Owners as Owners
from engine.training.sharding._owners import Position as Position
from engine.training.sharding._state import ShardedState as ShardedState
from engine.training.sharding._state import full_state as full_state
from engine.training.sharding._state import sharded_state_of as sharded_state_of
from engine.training.sharding._transport import gather_copies as gather_copies
from engine.training.sharding._variables import after_broadcasting_shares as after_broadcasting_shares
from engine.training.sharding._variables import share_holding as share_holding

# Local steps: the arguments of a `LocalStepsOptimizer`, its defaults, and the version of its checkpoints.
from engine.training import _local_steps

# Statistics of the joined batch.
from engine.training._metrics import average_metrics as average_metrics
from engine.training._moments import MomentOps as MomentOps
from engine.training._moments import allreduced_moments as allreduced_moments
from engine.training._moments import pooled_moments as pooled_moments

# Elastic training. An adapter's state is an `ObjectState` that picks a handler for each value, and
# whatever holds work in progress asks `watch_restarts` to tell it of a reset.
from engine.core.session._runtime import watch_restarts as watch_restarts
from engine.training._elastic import JobIsOver as JobIsOver
from engine.training._elastic import run as run
from engine.training._sampler import ElasticIndices as ElasticIndices
from engine.training._state import HostsUpdatedInterrupt as HostsUpdatedInterrupt
from engine.training._state import ObjectState as ObjectState
from engine.training._handlers import SnapshotHandler as SnapshotHandler
from engine.training._state import State as State
from engine.training._handlers import StateDictHandler as StateDictHandler
from engine.training._handlers import StateHandler as StateHandler
from engine.training._handlers import VariablesHandler as VariablesHandler

# Errors and warnings.
from engine._errors import FORKED as FORKED
from engine._errors import list_ranks as list_ranks
from engine._errors import warn as warn
from engine.training._translation import ErrorTranslator as ErrorTranslator

# Frameworks whose own scheduler or graph starts the requests, through `adapter.pxd`.
from engine.backends._interface import Kind as Kind
from engine.core.calls import _error_messages
from engine.core.calls._deferred import Deferred as Deferred
from engine.core.calls._draining import wait_until_settled as wait_until_settled
from engine.core.calls._dry_run import validate as validate
from engine.core.calls._graph_calls import raise_interruption as raise_interruption
from engine.training._graphs import count_join as count_join
from engine.training._graphs import process_set_by_id as process_set_by_id
from engine.training._graphs import settings as settings

# Collectives in a program that XLA compiles. The adapter emits a custom call with a descriptor.
from engine.core.calls._draining import dispatch_barriers as dispatch_barriers
from engine.core.session._runtime import halt_cause as halt_cause
from engine.training import xla as xla
from engine.training.xla._calls import XlaCall as XlaCall
from engine.training.xla._calls import checksum_of as checksum_of
from engine.training.xla._calls import rank_info_descriptor as rank_info_descriptor
from engine.training.xla._calls import replicas_descriptor as replicas_descriptor

# Back ends of a framework's own process groups, which start an engine without `init()`.
from engine._clock import Deadline as Deadline
from engine._threads import start_thread as start_thread
from engine.core.monitoring._idleness import passive_threads as passive_threads
from engine.net._interfaces import address_towards as address_towards
from engine.training._callback_thread import CallbackThread as CallbackThread
from engine.training._standalone import GroupRanks as GroupRanks
from engine.training._standalone import StandaloneEngine as StandaloneEngine

calls = _core_calls
local_steps = _local_steps
refusals = _refusals
describe_request = _error_messages.label  # what errors and a framework's profiler call a request
