"""Every use of a name that is not in Keras's public interface, and every change that we make to Keras."""

import functools
from collections.abc import Callable
from typing import Any

from engine.keras._library import BACKEND, IS_KERAS_3, backend, keras

TESTED = "2.15 to 3.16"


def find(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = owner if isinstance(owner, type) else type(owner)
        raise ImportError(
            f"Keras {keras.__version__} has no {kind.__name__}.{name}, which engine.keras needs; "
            f"install a Keras from {TESTED}, or a newer engine"
        ) from None


def is_legacy(optimizer: Any) -> bool:
    """Whether it is one of Keras 2's older optimizers."""
    return not IS_KERAS_3 and isinstance(optimizer, keras.optimizers.legacy.Optimizer)


def gradient_method(optimizer: Any) -> str:
    """The method through which Keras 2's `minimize` computes gradients."""
    name = "_compute_gradients" if is_legacy(optimizer) else "compute_gradients"
    find(optimizer, name)
    return name


def built_variables(optimizer: Any) -> list[Any]:
    """Those that a Keras 3 optimizer, or a newer one of Keras 2, was built for."""
    return list(find(optimizer, "_trainable_variables"))


def is_built(optimizer: Any) -> bool:
    if IS_KERAS_3:
        return bool(optimizer.built)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return bool(optimizer.weights if is_legacy(optimizer) else getattr(optimizer, "_built", False))


def build(optimizer: Any, variables: list[Any]) -> None:
    """As its first step would."""
    if IS_KERAS_3:
        with keras.name_scope(optimizer.name):
            optimizer.build(variables)
    elif is_legacy(optimizer):
        find(getattr(optimizer, "inner_optimizer", optimizer), "_create_all_weights")(variables)
    else:
        optimizer.build(variables)


def learning_rate_schedule(optimizer: Any) -> Any:
    """What the optimizer was given in place of a number, or None."""
    rate = optimizer.learning_rate if is_legacy(optimizer) else find(optimizer, "_learning_rate")
    return rate if callable(rate) else None


def copy_weight_decay_exclusions(source: Any, target: Any) -> None:
    """They are not part of an optimizer's config."""
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay"):
            setattr(target, name, value)


def velocities(optimizer: Any, variables: list[Any]) -> list[Any]:
    """The momentum of an optimizer that multiplies the learning rate into it."""
    if not is_built(optimizer):
        return []
    if is_legacy(optimizer):
        has_slots = "momentum" in optimizer.get_slot_names()
        return [optimizer.get_slot(each, "momentum") for each in variables] if has_slots else []
    if not isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop) or not optimizer.momentum:
        return []
    found = optimizer.momentums if hasattr(optimizer, "momentums") else find(optimizer, "_momentums")
    return [each for each in found if each is not None]


def initialize_with_keras(variables: list[Any]) -> None:
    """In a tf.compat.v1 graph, Keras 2's session initializes only the variables that it is told of."""
    if not backend.is_in_session_mode():
        return
    for variable in variables:
        find(find(find(keras, "__internal__"), "backend"), "track_variable")(variable)


def with_moments(moments: Callable[[Any, Any, list[int], Any], tuple[Any, Any] | None]) -> dict[str, Any]:
    """What a subclass of BatchNormalization needs, to take `moments(layer, inputs, axes, mask)`.

    Those keep their dimensions. Where they are None, the layer's own are used.
    """
    own = find(keras.layers.BatchNormalization, "_moments")

    def in_keras_3(layer: Any, inputs: Any, mask: Any) -> Any:
        found = moments(layer, inputs, list(find(layer, "_reduction_axes")), mask)
        return (
            own(layer, inputs, mask) if found is None else [keras.ops.reshape(each, (-1,)) for each in found]
        )

    def in_keras_2(layer: Any, inputs: Any, reduction_axes: Any, keep_dims: bool, mask: Any = None) -> Any:
        found = moments(layer, inputs, list(reduction_axes), mask)
        if found is None:
            return own(layer, inputs, reduction_axes, keep_dims, mask)
        return (
            found if keep_dims else [keras.backend.reshape(each, layer.moving_mean.shape) for each in found]
        )

    return {"_moments": in_keras_3 if IS_KERAS_3 else in_keras_2}


def keep_xla_off_by_default() -> None:
    """Keras 3 takes jit_compile="auto" for True where it sees a GPU, and XLA cannot compile a collective.

    A model's own code may hold one, so there is no telling which models are safe.
    """
    if IS_KERAS_3 and BACKEND == "tensorflow":
        find(keras.Model, "_resolve_auto_jit_compile")
        keras.Model._resolve_auto_jit_compile = lambda model: False


def after_making_a_loss_scaler(action: Callable[[Any], None]) -> None:
    """`compile()` makes them too, round the optimizer that it is given."""
    base = keras.mixed_precision.LossScaleOptimizer

    def extend(kind: Any) -> None:
        initialize = kind.__init__

        @functools.wraps(initialize)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            initialize(self, *args, **kwargs)
            action(self)

        kind.__init__ = __init__

    for kind in [base] if IS_KERAS_3 else base.__subclasses__():  # Keras 2's base class makes one of these
        extend(kind)
