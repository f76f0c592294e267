"""The methods by which a Keras optimizer builds, updates and saves only this rank's share.

Keras is given a gradient for every weight, so that its loss scaling, clipping, constraints and moving
averages work unchanged. Only its update is narrowed to this rank's weights, which are then broadcast.
"""

from collections.abc import Callable, Iterator
from typing import Any

from engine.keras import _private
from engine.keras._library import backend, keras
from engine.keras.sharding._slots import Slots, on_host
from engine.keras.sharding._state import VariablesState, state_of_slots
from engine.training.adapter import Position, refusals

_NAME_OF_SHARE = "incomplete_state_of_one_rank__call_full_state_dict_before_saving"
_FOR_EVERY_WEIGHT = "average", "gradient_accumulator"  # the names of `variables_for_every_weight`


def inner_optimizers(optimizer: Any) -> list[Any]:
    inner = [getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())]
    return list(filter(_private.is_optimizer, inner))


def _all_optimizers(optimizer: Any) -> Iterator[Any]:
    yield optimizer
    for each in inner_optimizers(optimizer):
        yield from _all_optimizers(each)


def _is_overridden(optimizer: Any, *names: str) -> bool:
    """Whether a class of the program's has one of the methods."""
    theirs = [each for each in type(optimizer).__mro__ if not each.__module__.startswith("keras.")]
    return any(name in vars(each) for each in theirs if "_engine_shards" not in vars(each) for name in names)


def require_suitable(optimizer: Any) -> None:
    for name in (_private.UPDATE, _private.DECAY):
        _private.find(optimizer, name)
    if _is_overridden(optimizer, _private.UPDATE):
        reason = f"it has its own {_private.UPDATE}, which may combine weights that other ranks would own"
        raise refusals.cannot_shard(type(optimizer).__name__, reason)


def begin_step(slots: Slots, optimizer: Any) -> None:
    """Choose whether gradients go only to their owners. That can change until the step is traced."""
    if slots.owners.position != Position.within(slots.process_set):
        with backend.outside_graph():
            state_of_slots(slots).follow_ranks()
    slots.drop_others()
    needs_all = any(
        each.gradient_accumulation_steps or _is_overridden(each, *_private.SEE_ALL_GRADIENTS)
        for each in _all_optimizers(optimizer)
    )
    slots.reducer.owners = None if needs_all or slots.owners.position.size == 1 else slots.owners


def with_stand_ins(slots: Slots, optimizer: Any, gradients: list[Any], weights: list[Any]) -> list[Any]:
    """Put one number in place of each gradient that only another rank has.

    Where Keras needs the global norm, or must know that all is finite, that number is the gradient's norm.
    """
    scattered = [
        index
        for index, (gradient, weight) in enumerate(zip(gradients, weights, strict=True))
        if slots.owner(weight) is not None and gradient is not None and not backend.is_sparse(gradient)
    ]
    if slots.reducer.owners is None or not scattered:
        return gradients
    dtype = keras.backend.result_type("float32", *(weights[index].dtype for index in scattered))
    norms = keras.ops.zeros((len(scattered),), dtype)
    scaler = keras.mixed_precision.LossScaleOptimizer
    if any(isinstance(each, scaler) or each.global_clipnorm for each in _all_optimizers(optimizer)):
        own = [norms[0] if slots.is_elsewhere(weights[i]) else _norm(gradients[i], dtype) for i in scattered]
        name = slots.reducer.name("gradients", "norms")
        norms = backend.sum_over_ranks(keras.ops.stack(own), name, slots.process_set)
    stand_ins = {i: norms[at : at + 1] for at, i in enumerate(scattered) if slots.is_elsewhere(weights[i])}
    return [stand_ins.get(index, each) for index, each in enumerate(gradients)]


def _norm(gradient: Any, dtype: str) -> Any:
    """The result is finite exactly if all elements are, as the owner will find them."""
    ops = keras.ops
    norm = ops.minimum(ops.sqrt(ops.sum(ops.square(ops.cast(gradient, dtype)))), 1e38)
    return ops.where(ops.all(ops.isfinite(gradient)), norm, float("nan"))


def find_slots(slots: Slots, optimizer: Any, distribute_inner: Callable[[Any], None]) -> None:
    """Shard an optimizer that is built. Building may have added optimizers to it."""
    distribute_inner(optimizer)
    for each in _all_optimizers(optimizer):
        if each.built and not inner_optimizers(each):
            slots.deal(_private.built_variables(each))
            slots.add_all(each)


def methods(base: Any, distribute_inner: Callable[[Any], None]) -> dict[str, Any]:
    def build(self: Any, variables: Any) -> None:
        with backend.outside_graph():
            self._distribution.slots.deal(variables)
            base.build(self, variables)
            self.built = True
            find_slots(self._distribution.slots, self, distribute_inner)

    def add_variable_from_reference(
        self: Any, reference_variable: Any, name: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Each slot is emptied at once, so that a device never has to hold them all."""
        variable = base.add_variable_from_reference(self, reference_variable, name, *args, **kwargs)
        if name not in _FOR_EVERY_WEIGHT:
            self._distribution.slots.add(variable, reference_variable)
        return variable

    def assign(self: Any, variable: Any, value: Any) -> None:
        """An optimizer's `build` may give a slot its first value."""
        slots = self._distribution.slots
        if id(variable) in slots.slots and slots.is_elsewhere(slots.slots[id(variable)].weight):
            slots.set(variable, on_host(value))
        else:
            base.assign(self, variable, value)

    def decay(self: Any, weights: Any) -> None:
        own = [each for each in weights if not self._distribution.slots.is_elsewhere(each)]
        if any(map(_private.find(self, "_use_weight_decay"), own)):  # on PyTorch, Keras fails if none decays
            getattr(base, _private.DECAY)(self, own)

    def update(self: Any, gradients: Any, weights: Any, learning_rate: Any) -> None:
        slots = self._distribution.slots
        if own := [index for index, each in enumerate(weights) if not slots.is_elsewhere(each)]:
            getattr(base, _private.UPDATE)(
                self, [gradients[i] for i in own], [weights[i] for i in own], learning_rate
            )
        owned = [each for each in weights if slots.owner(each) is not None]
        if owned and slots.owners.position.size > 1:
            owners, scalars = list(map(slots.owner, owned)), slots.scalars[id(self)]
            owners += owners[:1] * len(
                scalars
            )  # a rank that has updated nothing has not updated those either
            name = slots.reducer.name(str(list(slots.scalars).index(id(self))), "weights")
            backend.broadcast_from_owners([*owned, *scalars], tuple(owners), name, slots.process_set)

    def state(self: Any) -> VariablesState:
        return VariablesState(self._distribution.slots, lambda: list(self.variables))

    def load_state_dict(self: Any, full: Any) -> None:
        """Take this rank's share of a result of `full_state_dict`, from any number of ranks."""
        state(self).load(full)

    def load_own_variables(self: Any, store: Any) -> None:
        fits = len(store.keys()) == len(self.variables)
        (load_state_dict if fits else base.load_own_variables)(self, store)

    def set_weights(self: Any, weights: Any) -> None:
        state(self).load({str(index): each for index, each in enumerate(weights)})

    def get_config(self: Any) -> dict[str, Any]:
        """When plain Keras fails to load a share, the optimizer's name is all of ours that its error has."""
        config: dict[str, Any] = base.get_config(self)
        return config if state(self).is_whole else config | {"name": _NAME_OF_SHARE}

    def save_own_variables(self: Any, store: Any) -> None:
        state(self).save(store)

    named = (
        build,
        add_variable_from_reference,
        assign,
        load_state_dict,
        load_own_variables,
        set_weights,
        get_config,
        save_own_variables,
    )
    private = {_private.DECAY: decay, _private.UPDATE: update, "_engine_shards": property(state)}
    return {each.__name__: each for each in named} | private
