"""Keras optimizers that reduce gradients before they apply them.

Each optimizer gets a new subclass of its class, which has the same name as that class. A saved model
therefore names the original class, and loads where the engine is not installed.
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.keras import _private
from engine.keras._copying import copy_of
from engine.keras._library import BACKEND, IS_KERAS_3, backend, keras
from engine.keras._private import is_optimizer
from engine.keras.sharding import _methods as sharding
from engine.keras.sharding._slots import Slots
from engine.keras.sharding._state import broadcast_slots
from engine.training.adapter import Adasum, Options, refusals


class Distribution:
    """The state of a distributed optimizer. A loss scaler shares it with the optimizer that it wraps."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reducer = backend.OptimizerReducer(options)
        self.slots = Slots(self.reducer, broadcast_slots) if options.shard_state else None
        self.is_active = False  # if True, calls are nested ones from the optimizer or its loss scaler

    def register_local(self, variables: Iterable[Any] = (), layers: Any = None) -> None:
        for each in variables:
            self.reducer.register_local(each)
        if layers is not None:
            self.reducer.register_local_layers(layers)
        if self.slots is not None and not self.reducer.local_identities().isdisjoint(self.slots.owners):
            raise ValueError("with shard_state=True, mark variables as local before the optimizer is built")

    def applying(self, optimizer: Any, variables: list[Any], apply: Callable[..., Any]) -> Callable[..., Any]:
        """Prepare a step, and return the function that takes its reduced gradients."""
        if (slots := self.slots) is None:
            return apply
        sharding.begin_step(slots, optimizer)
        return lambda reduced: apply(sharding.with_stand_ins(slots, optimizer, reduced, variables))

    @contextmanager
    def active(self) -> Iterator[None]:
        self.is_active = True
        try:
            yield
        finally:
            self.is_active = False
        if not IS_KERAS_3:
            _private.initialize_with_keras(self.reducer.variables)


def distribution_of(optimizer: Any) -> Distribution | None:
    found: Distribution | None = vars(optimizer).get("_distribution")
    return found


def is_distributed(optimizer: Any) -> bool:
    return distribution_of(optimizer) is not None or hasattr(optimizer, "takes_local_steps")


def optimizers_of(model: Any) -> list[Any]:
    """The compiled optimizer, and then any others that a model with its own train_step holds."""
    found = [
        each for each in (getattr(model, "optimizer", None), *vars(model).values()) if is_optimizer(each)
    ]
    wrapped = {id(getattr(each, "inner_optimizer", None)) for each in found}
    return list({id(each): each for each in found if id(each) not in wrapped}.values())


def variables_of(optimizer: Any) -> list[Any]:
    return list(optimizer.variables() if _private.is_legacy(optimizer) else optimizer.variables)


def distribute(optimizer: Any, distribution: Distribution) -> None:
    """Make the optimizer itself distributed, by changing its class."""
    _patch_loss_scalers()
    object.__setattr__(optimizer, "__class__", _subclass(optimizer, distribution.options))
    vars(optimizer)["_distribution"] = distribution
    if distribution.slots is not None:
        sharding.find_slots(distribution.slots, optimizer, _distribute_inner)


def _distribute_inner(optimizer: Any) -> None:
    """The optimizers inside a sharded one make the updates, so they must know the shares."""
    for each in sharding.inner_optimizers(optimizer):
        if distribution_of(each) is None:
            distribute(each, optimizer._distribution)
        elif distribution_of(each) is not optimizer._distribution:
            raise ValueError("an optimizer inside the sharded one is distributed already")


def distributed_copy(optimizer: Any, options: Options) -> Any:
    """A distributed copy, or the optimizer itself made distributed if no copy could behave as it does."""
    if not is_optimizer(optimizer):
        raise TypeError(f"expected an optimizer of Keras's, not {type(optimizer).__name__}")
    if is_distributed(optimizer):
        raise ValueError("the optimizer is distributed already")
    copy = copy_of(optimizer)
    result = optimizer if copy is None else copy
    distribute(result, Distribution(options))
    return result


def _subclass(optimizer: Any, options: Options) -> type:
    base = type(optimizer)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:  # from_config() calls this
        base.__init__(self, *args, **kwargs)
        vars(self).setdefault("_distribution", Distribution(options))

    def register_local_var(self: Any, var: Any) -> None:
        """Mark the variable as local to each rank, so that its gradient is not reduced."""
        self._distribution.register_local([var])

    methods = _keras_3_methods(base) if IS_KERAS_3 else _keras_2_methods(base, optimizer)
    if hidden := sorted(methods.keys() & vars(optimizer).keys()):
        raise TypeError(
            f"the optimizer has an attribute {hidden[0]} in place of its class's method, so its gradients "
            "would not be reduced; override it in a subclass, or replace it after wrapping the optimizer"
        )
    module, name = base.__module__, base.__name__
    if not module.startswith(("keras.", "tf_keras.")):
        name = keras.utils.get_registered_name(base)
    elif hasattr(keras.optimizers, name):
        module = "keras.optimizers.legacy" if _private.is_legacy(optimizer) else "keras.optimizers"
    members = {"__init__": __init__, "__module__": module, "register_local_var": register_local_var}
    members |= {key: backend.entry_point(method) for key, method in methods.items()}
    if options.shard_state:
        if not IS_KERAS_3:
            raise refusals.cannot_shard(name, "it is one of Keras 2's optimizers; use Keras 3")
        sharding.require_suitable(optimizer)
        members |= sharding.methods(base, _distribute_inner)
    return types.new_class(name, (base,), exec_body=lambda namespace: namespace.update(members))


def _step(optimizer: Any, gradients: Iterable[Any], variables: list[Any], apply: Callable[..., Any]) -> Any:
    distribution, gradients = optimizer._distribution, list(gradients)
    if distribution.is_active or not gradients:
        return apply(gradients)
    with distribution.active():
        return distribution.reducer.apply(
            gradients, variables, distribution.applying(optimizer, variables, apply)
        )


def _keras_3_methods(base: Any) -> dict[str, Callable[..., Any]]:
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> None:
        if trainable_variables is None and not self.built:
            raise ValueError("apply(grads) needs a built optimizer; pass trainable_variables too")
        variables = (
            _private.built_variables(self) if trainable_variables is None else list(trainable_variables)
        )
        if variables and not self.built:
            _private.build(self, variables)
        _step(self, grads, variables, lambda reduced: base.apply(self, reduced, variables))

    def stateless_apply(self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        def apply(reduced: Any) -> Any:
            return base.stateless_apply(self, optimizer_variables, reduced, trainable_variables)

        distribution = self._distribution
        if distribution.is_active or not self.built:  # Keras refuses an optimizer that is not built
            return apply(grads)
        variables = _private.built_variables(self)
        if BACKEND == "jax":
            state = list(trainable_variables), list(optimizer_variables)
            with distribution.active():
                step = distribution.applying(self, variables, apply)
                return distribution.reducer.apply_stateless(list(grads), variables, state, step)
        if distribution.options.op == Adasum:
            raise ValueError("stateless_apply cannot combine steps by Adasum; use apply")
        if distribution.options.passes > 1:
            raise ValueError("stateless_apply cannot keep the sums of backward_passes_per_step; use apply")
        return _step(self, grads, variables, apply)

    def scale_loss(self: Any, loss: Any) -> Any:
        self._distribution.reducer.begin()
        return base.scale_loss(self, loss)

    return {"apply": apply, "stateless_apply": stateless_apply, "scale_loss": scale_loss}


def _keras_2_methods(base: Any, optimizer: Any) -> dict[str, Callable[..., Any]]:
    compute_name = _private.gradient_method(optimizer)

    def computed(self: Any, compute: Callable[[], Any]) -> Any:
        if self._distribution.is_active:
            return compute()
        with self._distribution.active():
            return self._distribution.reducer.compute(compute)

    def compute_gradients(self: Any, *args: Any, **kwargs: Any) -> Any:
        return computed(self, lambda: getattr(base, compute_name)(self, *args, **kwargs))

    def get_gradients(self: Any, loss: Any, params: Any) -> list[Any]:
        pairs = computed(self, lambda: zip(base.get_gradients(self, loss, params), params, strict=True))
        return [gradient for gradient, _ in pairs]

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs]
        return _step(
            self,
            [gradient for gradient, _ in pairs],
            variables,
            lambda reduced: base.apply_gradients(self, zip(reduced, variables, strict=True), *args, **kwargs),
        )

    methods: dict[str, Callable[..., Any]] = {
        compute_name: compute_gradients,
        "apply_gradients": apply_gradients,
    }
    return methods | ({"get_gradients": get_gradients} if _private.is_legacy(optimizer) else {})


def _take_over_from_inner(scaler: Any) -> None:
    """Make a loss scaler distributed if the optimizer that it wraps is.

    The scaler must check the reduced gradients, or one rank would skip a step that the others take.
    """
    if hasattr(scaler.inner_optimizer, "takes_local_steps"):
        raise ValueError(
            "a loss scaler around a LocalStepsOptimizer would skip steps on one rank, and the ranks would "
            "end their rounds apart; write LocalStepsOptimizer(LossScaleOptimizer(inner)), and give "
            "compile() auto_scale_loss=False"
        )
    distribution = distribution_of(scaler.inner_optimizer)
    if distribution is None:
        return
    if hasattr(scaler, "register_local_var"):
        vars(scaler)["_distribution"] = distribution
    else:
        distribute(scaler, distribution)


@functools.cache
def _patch_loss_scalers() -> None:
    """Extend LossScaleOptimizer's constructor, since `compile()` calls it and offers no hook.

    This happens when the first optimizer is made distributed. Scalers of other optimizers are not affected.
    """

    def extend(kind: Any) -> None:
        initialize = kind.__init__

        @functools.wraps(initialize)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            initialize(self, *args, **kwargs)
            _take_over_from_inner(self)

        kind.__init__ = __init__

    base = keras.mixed_precision.LossScaleOptimizer
    # Keras 2's base class instantiates one of its subclasses, so those are the ones to patch.
    for kind in [base] if IS_KERAS_3 else base.__subclasses__():
        extend(kind)
