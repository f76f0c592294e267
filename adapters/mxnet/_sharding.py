"""The state of a trainer of which each rank keeps a share. Saved shares name `refuse_loading`."""

import copy
import itertools
import pickle
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy

from engine.mxnet._errors import raising_mxnet_errors
from engine.mxnet._library import mx
from engine.mxnet._operations import in_place
from engine.training.adapter import (
    Owners,
    Position,
    ProcessSet,
    ShardedState,
    allgather_object,
    calls,
    full_state,
    refusals,
)

_OPTIMIZER = "optimizer"  # its key, beside the parameters' indices


class _Incomplete:
    """Raises when it is unpickled."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def __reduce__(self) -> tuple[Any, ...]:
        return refuse_loading, (1, *self._position)


def refuse_loading(version: int, rank: int, size: int) -> None:
    refusals.refuse_loading(rank, size)


def require_suitable(optimizer: Any) -> None:
    """Nadam, for one, advances a single schedule with every tensor that it updates."""

    def trial(weights: list[Any], steps: list[tuple[Any, Any]]) -> list[Any]:
        twin = copy.deepcopy(optimizer)  # which leaves out the parameters
        twin.param_dict = {}
        updater = mx.optimizer.get_updater(twin)
        arrays = [mx.nd.array(each, mx.cpu()) for each in weights]
        for gradients in steps:
            for index, each in enumerate(gradients):
                if each is not None:
                    updater(index, mx.nd.array(each, mx.cpu()), arrays[index])
        return [arrays[0].asnumpy()]

    name = type(optimizer).__name__
    if name == "LBSGD":
        raise refusals.cannot_shard(name, "it keeps sums of gradients outside its states")
    if name != "SGLD":  # which is sound, and would take numbers from the program's random stream
        refusals.require_independence(name, trial)


class Shards(ShardedState):
    """A parameter is known by its index in the trainer."""

    def __init__(self, trainer: Any, process_set: ProcessSet) -> None:
        self.process_set, self.owners = process_set, Owners(Position.within(process_set))
        self._trainer: Any = weakref.proxy(trainer)
        self._has_stepped = False

    def deal(self, parameters: Sequence[Any]) -> dict[int, int]:
        """Return each parameter's owner, by its id. All ranks list the parameters in one order."""
        self.follow_ranks()
        indices = {id(each): index for index, each in enumerate(self._trainer._params)}
        trained = {indices[id(each)]: each for each in parameters if each.grad_req != "null"}
        self.owners.deal(
            {index: _bytes_of(each) for index, each in trained.items() if index not in self.owners}
        )
        return {id(each): self.owners[index] for index, each in trained.items()}

    @raising_mxnet_errors
    def drop_other_shares(self) -> None:
        """This acts before the first step since the state was made or loaded."""
        if self._has_stepped:
            return
        states = self._trainer._updaters[0].states
        if len(set(allgather_object(len(states), "#optimizer states", self.process_set))) > 1:
            raise refusals.partly_loaded_error("call load_states() on every rank")
        self._has_stepped = True
        for index in list(filter(self.owners.is_elsewhere, states)):
            del states[index]

    def update(self, updater: Any, indices: Sequence[int], gradients: Any, weights: Any) -> None:
        """Update this rank's parameters, and count the others' updates, on which the schedule depends."""
        triples = zip(indices, gradients, weights, strict=True)
        for is_elsewhere, run in itertools.groupby(triples, lambda each: self.owners.is_elsewhere(each[0])):
            lists = list(zip(*run, strict=True))
            if is_elsewhere:
                updater.optimizer._set_current_context(lists[2][0].as_nd_ndarray().context.device_id)
                updater.optimizer._update_count(list(lists[0]))
            else:
                updater(*lists)

    def broadcast_weights(self, parameters: Sequence[Any], name: str) -> None:
        owners = self.deal(parameters)
        weights = [each.list_data()[0] for each in parameters if id(each) in owners]
        with mx.autograd.pause():
            in_place(
                calls.broadcast_from_owners,
                calls.GROUPED,
                weights,
                0,
                name,
                self.process_set,
                [*owners.values()],
            )

    def share(self) -> bytes:
        refusals.warn_of_share("the file of save_states()")
        return pickle.dumps((_Incomplete(self.owners.position), self._trainer._updaters[0].states))

    def load(self, full: bytes) -> None:
        self._trainer.load_state_dict(full)

    def restore(self, full: bytes) -> None:
        """The optimizer keeps its identity, because the program may hold a reference to it."""
        optimizer = self._trainer._optimizer
        self.load(full)
        vars(optimizer).update(vars(self._trainer._optimizer))
        self._trainer._optimizer = self._trainer._updaters[0].optimizer = optimizer
        self._trainer._all_fresh = None  # a failure may have spoiled this cached used-parameter map

    def note_loaded(self) -> None:
        self.owners, self._has_stepped = Owners(Position.within(self.process_set)), False

    def _has_other_shares(self) -> bool:
        return not self._has_stepped

    def _held(self) -> dict[Hashable, tuple[int | None, Any]]:
        updater = self._trainer._updaters[0]
        states = {index: (self.owners.get(index), each) for index, each in updater.states.items()}
        return states | {_OPTIMIZER: (None, updater.optimizer)}

    def _full(self, entries: dict[Any, Any]) -> bytes:
        optimizer = entries.pop(_OPTIMIZER)
        return pickle.dumps((dict(sorted(entries.items())), optimizer))

    @staticmethod
    def _reduce(value: Any) -> Any:
        if not isinstance(value, mx.nd.NDArray):
            return NotImplemented
        return _array, (value.asnumpy(), isinstance(value, mx.np.ndarray))


def _array(data: Any, is_numpy: bool) -> Any:
    with mx.np_shape(True):
        array = mx.nd.array(data, mx.cpu(), data.dtype)
    return array.as_np_ndarray() if is_numpy else array


def _bytes_of(parameter: Any) -> int:
    array = parameter.list_data()[0]
    return int(array.size * numpy.dtype(array.dtype).itemsize)


@raising_mxnet_errors
def full_state_dict(trainer: Any, root_rank: int | None = None) -> bytes | None:
    """The bytes that `save_states` would write in one process. Every rank must call this.

    With `root_rank`, the other ranks get None.
    """
    if not isinstance(trainer, mx.gluon.Trainer):
        raise TypeError(f"expected a Gluon trainer, not {type(trainer).__name__}")
    full: bytes | None = full_state(trainer, root_rank, lambda: trainer._updaters[0].get_states(True))
    return full
