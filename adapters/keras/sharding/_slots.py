"""The slots of a sharded optimizer, which are the variables that it keeps for each weight.

The optimizer is built for all weights on every rank, so that it lists the same variables as the plain one.
A slot of another rank's weight is then emptied: it has the shape (0,).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy

from engine.keras import _private
from engine.keras._library import keras
from engine.training.adapter import Owners, Position, ProcessSet, Reducer, refusals

EMPTY = (0,)
_NOT_SLOTS = "iteration", "learning_rate"


class Slot(NamedTuple):
    variable: Any
    weight: Any
    shape: tuple[int, ...]


def on_host(value: Any) -> Any:
    return numpy.asarray(keras.ops.convert_to_numpy(value))


def _compact(array: Any) -> Any:
    """A new slot mostly has one value throughout, and then needs no memory."""
    is_constant = array.size and (array == array.flat[0]).all()
    return numpy.broadcast_to(array.flat[0], array.shape) if is_constant else array.copy()


class Slots:
    """The slots of a distributed optimizer, and of all optimizers inside it."""

    def __init__(self, reducer: Reducer, broadcast: Callable[["Slots", int, ProcessSet], None]) -> None:
        self.reducer = reducer
        self.process_set = reducer.options.process_set
        self.owners = Owners(Position.within(self.process_set))
        self.slots: dict[int, Slot] = {}  # by the variable's id, in the same order on every rank
        self.scalars: dict[int, list[Any]] = {}  # by the optimizer's id: state that is no one weight's
        self.was_loaded = False
        self._broadcast = broadcast
        self._weights: list[Any] = []
        self._counters: list[Any] = []  # each optimizer's number of steps
        self._others: dict[int, Any] = {}  # the values of emptied slots, which hold until the next step
        self._others_at: list[int] = []

    def broadcast(self, root_rank: int, process_set: ProcessSet) -> None:
        self._broadcast(self, root_rank, process_set)

    def is_elsewhere(self, weight: Any) -> bool:
        return self.owners.is_elsewhere(self.reducer.identity(weight))

    def owner(self, weight: Any) -> int | None:
        return self.owners.get(self.reducer.identity(weight))

    # Building.

    def deal(self, weights: Iterable[Any]) -> None:
        """A weight that is local, or that Keras overwrites with its gradient, gets no owner."""
        shared = self.reducer.shared([each for each in weights if self.owner(each) is None])
        new = [each for each in shared if not getattr(each, "overwrite_with_gradient", False)]
        self._weights += new
        sizes = (numpy.prod(each.shape, dtype=int) * _itemsize(each.dtype) for each in new)
        self.owners.deal(dict(zip(map(self.reducer.identity, new), sizes, strict=True)))

    def add(self, variable: Any, weight: Any) -> None:
        """Note a slot, and empty it if its weight is another rank's."""
        if self.owner(weight) is None:
            return
        # One that was noted during the build moves to the end, so that the order is that of `add_all`.
        self.slots[id(variable)] = self.slots.pop(id(variable), Slot(variable, weight, variable.shape))
        variable._engine_share = self
        if self.is_elsewhere(weight) and id(variable) not in self._others:
            self.set(variable, on_host(variable))

    def add_all(self, optimizer: Any) -> None:
        """Find the slots of an optimizer that is built, and that updates its weights itself."""
        if id(optimizer) in self.scalars:
            return
        weights, scalars = self._weights_by_slot(optimizer), []
        everywhere = set(map(id, _private.variables_for_every_weight(optimizer)))
        for each in optimizer.variables:
            if id(each) in everywhere:
                continue
            if id(each) in weights:
                self.add(each, weights[id(each)])
            elif each.shape != ():
                reason = f"its variable {each.name!r} belongs to no one weight"
                raise refusals.cannot_shard(type(optimizer).__name__, reason)
            elif each.name not in _NOT_SLOTS:
                scalars.append(each)
        self.scalars[id(optimizer)] = scalars
        self._counters.append(optimizer.variables[0])
        self._others_at = self._steps()
        self.was_loaded |= any(self._others_at)

    def _weights_by_slot(self, optimizer: Any) -> dict[int, Any]:
        """Keras's optimizers keep each kind of slot in a list that parallels the weights, and name it too."""
        weights, own = _private.built_variables(optimizer), optimizer.variables
        found = {id(each): self.slots[id(each)].weight for each in own if id(each) in self.slots}
        possible = {id(None), *map(id, own[1:])}
        for listed in vars(optimizer).values():
            if (
                isinstance(listed, list)
                and len(listed) == len(weights)
                and possible.issuperset(map(id, listed))
            ):
                found = dict(zip(map(id, listed), weights, strict=True)) | found
        for each in (each for each in own if id(each) not in found):
            if len(named := [weight for weight in weights if _private.is_slot_of(each, weight)]) == 1:
                found[id(each)] = named[0]
        return found

    # Values.

    def set(self, variable: Any, value: Any) -> None:
        """Give a slot its full value, which this rank keeps in host memory if the slot is another's."""
        if self.is_elsewhere(self.slots[id(variable)].weight):
            self._others[id(variable)], value = _compact(value), numpy.zeros(EMPTY, value.dtype)
        if variable.shape == value.shape:
            variable.assign(value.copy())
        else:
            _private.replace_value(variable, value.copy())

    def held(self) -> Iterator[tuple[Slot, Any]]:
        """The slots whose values this rank has, with those values."""
        others = self._others if self.has_others() else {}
        for key, slot in self.slots.items():
            if not self.is_elsewhere(slot.weight):
                yield slot, on_host(slot.variable)
            elif key in others:
                yield slot, others[key]

    def has_others(self) -> bool:
        emptied = sum(self.is_elsewhere(each.weight) for each in self.slots.values())
        return len(self._others) == emptied and (not emptied or self._others_at == self._steps())

    def keep_others(self, values: dict[int, Any]) -> None:
        self._others = {
            key: each
            for key, each in values.items()
            if key in self.slots and self.is_elsewhere(self.slots[key].weight)
        }
        self._others_at = self._steps()

    def drop_others(self) -> None:
        self._others = {}

    def load(self, pairs: list[tuple[Any, Any]]) -> None:
        """Set variables of any kind. If all slots are among them, the weights are dealt anew."""
        for variable, value in pairs:
            slot = self.slots.get(id(variable))
            if value.shape != (shape := slot.shape if slot else variable.shape):
                if value.shape == EMPTY:
                    refusals.refuse_loading(*self.owners.position)
                raise ValueError(
                    f"the optimizer's {variable.name!r} has the shape {shape}, not {value.shape}"
                )
        if self.slots.keys() <= {id(variable) for variable, _ in pairs}:
            self._deal_anew()
        elif not self.has_others():
            self.drop_others()
        for variable, value in pairs:
            if id(variable) in self.slots:
                self.set(variable, value)
            else:
                variable.assign(value.copy())
        self._others_at, self.was_loaded = self._steps(), True

    def _deal_anew(self) -> None:
        weights, self._weights, self._others = self._weights, [], {}
        self.owners = Owners(Position.within(self.process_set))
        self.deal(weights)

    def _steps(self) -> list[int]:
        return [int(on_host(each)) for each in self._counters]


def _itemsize(dtype: Any) -> int:
    return 2 if "16" in str(dtype) else 8 if "64" in str(dtype) else 4
