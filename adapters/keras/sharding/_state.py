"""Gathering, saving and loading the variables of a sharded Keras optimizer."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy

from engine.keras import _private
from engine.keras._library import IS_KERAS_3, backend
from engine.keras.sharding._slots import Slots, on_host
from engine.training import adapter
from engine.training.adapter import Owners, ProcessSet, ShardedState, refusals

Store = dict[str, Any]  # what Keras's save_own_variables writes: each variable's value, by its position
# A saved share has an empty array in place of its first variable, which no optimizer can load. Its shape is
# this, of which the second number is the format's version, followed by the rank and the number of ranks.
_SHARE = 0, 1


class VariablesState(ShardedState):
    """Some of the optimizer's variables, of which those that are no slots are taken from this rank."""

    def __init__(self, slots: Slots, variables: Callable[[], list[Any]]) -> None:
        self.process_set, self._slots, self._variables = slots.process_set, slots, variables

    @property
    def owners(self) -> Owners:  # type: ignore[override]
        return self._slots.owners

    def gathered(self, root_rank: int | None = None) -> Any:
        """Until the next step, a rank that has the result can also save its model."""
        if (full := super().gathered(root_rank)) is not None:
            self._slots.keep_others(dict(zip(map(id, self._variables()), full.values(), strict=True)))
        return full

    def load(self, full: Mapping[str, Any]) -> None:
        variables = self._variables()
        if len(full.keys()) != len(variables):
            raise ValueError(
                f"the optimizer has {len(variables)} variables, and the state has {len(full.keys())}; "
                "build the optimizer for the model's weights first"
            )
        values = [numpy.asarray(full[str(index)]) for index in range(len(variables))]
        if values and values[0].shape[:2] == _SHARE:
            refusals.refuse_loading(*values[0].shape[2:])
        self._slots.load(list(zip(variables, values, strict=True)))

    def save(self, store: Any) -> None:
        if (full := self.whole()) is None:
            refusals.warn_of_share("the saved optimizer")
            full = {str(index): on_host(each) for index, each in enumerate(self._variables())}
            full["0"] = numpy.zeros((*_SHARE, *self.owners.position), numpy.float32)
        for key, value in full.items():
            store[key] = value

    def _has_other_shares(self) -> bool:
        return self._slots.has_others()

    def _held(self) -> dict[Hashable, tuple[int | None, Any]]:
        numbers, slots = {key: number for number, key in enumerate(self._slots.slots)}, self._slots
        return {numbers[id(slot.variable)]: (slots.owner(slot.weight), each) for slot, each in slots.held()}

    def _full(self, entries: dict[Any, Any]) -> Store:
        values = {key: entries[number] for number, key in enumerate(self._slots.slots)}
        return {
            str(index): values[id(each)] if id(each) in values else on_host(each).copy()
            for index, each in enumerate(self._variables())
        }


def state_of_slots(slots: Slots) -> VariablesState:
    return VariablesState(slots, lambda: [each.variable for each in slots.slots.values()])


def broadcast_slots(slots: Slots, root_rank: int, process_set: ProcessSet) -> None:
    """Deal out the root's slots if it has them all. Otherwise each rank keeps its share.

    For a graph, this happens while it is traced.
    """
    with backend.outside_graph():
        own = slots.has_others(), slots.was_loaded
        everyones = adapter.allgather_object(own, "#optimizer slots", process_set)
        root_is_whole, root_was_loaded = everyones[process_set.ranks.index(root_rank)]
        if root_is_whole:
            state_of_slots(slots).broadcast(root_rank, process_set)
            slots.was_loaded = root_was_loaded
        elif any(was_loaded != root_was_loaded for _, was_loaded in everyones):
            raise refusals.partly_loaded_error("load it on every rank, or broadcast it before the first step")


def full_state_dict(optimizer: Any, root_rank: int | None = None) -> Store | None:
    """The variables that the optimizer would have in one process. Every rank must call this.

    The result has NumPy arrays under the keys "0", "1" and so on, as `load_own_variables` takes them. With
    `root_rank`, the other ranks get None. Until the next step, a rank that has got it saves complete files.
    """
    if not _private.is_optimizer(optimizer) or not IS_KERAS_3:
        raise TypeError(f"expected an optimizer of Keras 3's, not {type(optimizer).__name__}")

    def unsharded() -> Store:
        return {str(index): on_host(each).copy() for index, each in enumerate(optimizer.variables)}

    full: Store | None = backend.python_entry_point(adapter.full_state)(optimizer, root_rank, unsharded)
    return full
