"""All uses of Keras's private names. Each is here because Keras has no public equivalent."""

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


def is_slot_of(slot: Any, variable: Any) -> bool:
    """Whether the optimizer slot belongs to the variable. Keras names a slot after its variable."""
    if IS_KERAS_3:
        return bool(slot.name.startswith(f"{variable.path.replace('/', '_')}_"))
    return f"/{variable.name.partition(':')[0]}/" in f"/{slot.name.partition(':')[0]}/"


def is_optimizer(candidate: object) -> bool:
    return isinstance(candidate, keras.optimizers.Optimizer) or is_legacy(candidate)


def gradient_method(optimizer: Any) -> str:
    """The method through which Keras 2's `minimize` computes gradients."""
    name = "_compute_gradients" if is_legacy(optimizer) else "compute_gradients"
    find(optimizer, name)
    return name


def built_variables(optimizer: Any) -> list[Any]:
    """The variables that a Keras 3 optimizer was built for."""
    return list(find(optimizer, "_trainable_variables"))


def is_built(optimizer: Any) -> bool:
    if IS_KERAS_3:
        return bool(optimizer.built)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return bool(optimizer.weights if is_legacy(optimizer) else getattr(optimizer, "_built", False))


def is_wholly_built(model: Any) -> bool:
    return all(layer.built for layer in find(model, "_flatten_layers")())


def can_list_weights(model: Any) -> bool:
    """Whether `model.weights` works. Keras 2 raises for some models that are not fully built."""
    try:
        return model.weights is not None
    except ValueError:
        return False


def indices_built_for(optimizer: Any, variables: list[Any]) -> list[int] | None:
    """The indices in `variables` of those that the optimizer was built for, or None if some are not there."""
    if IS_KERAS_3:
        keys, wanted = list(map(id, variables)), list(map(id, built_variables(optimizer)))
    else:
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        key_name = "_shared_name" if backend.is_in_session_mode() else "_unique_id"
        keys = [find(each, key_name) for each in variables]
        wanted = list(find(optimizer, "_slots" if is_legacy(optimizer) else "_index_dict"))
    indices = {key: index for index, key in enumerate(keys)}
    return [indices[key] for key in wanted] if indices.keys() >= set(wanted) else None


def build(optimizer: Any, variables: list[Any]) -> None:
    """Make the optimizer's variables, as its first step would."""
    if IS_KERAS_3:
        with keras.name_scope(optimizer.name):
            optimizer.build(variables)
    elif is_legacy(optimizer):
        find(getattr(optimizer, "inner_optimizer", optimizer), "_create_all_weights")(variables)
    else:
        optimizer.build(variables)


def replace_value(variable: Any, value: Any) -> None:
    """Give a Keras 3 variable a new tensor, which may have another shape."""
    tensor, initialize = keras.ops.convert_to_tensor(value, variable.dtype), find(variable, "_initialize")
    variable._value, variable._shape, variable._ndim = None, tuple(value.shape), value.ndim
    initialize(tensor)


UPDATE, DECAY = "_backend_update_step", "_apply_weight_decay"  # a Keras 3 optimizer's methods
# A subclass that overrides one of these may look at all gradients together.
SEE_ALL_GRADIENTS = "apply", "stateless_apply", "_backend_apply_gradients", "_clip_gradients"


def variables_for_every_weight(optimizer: Any) -> list[Any]:
    """The moving averages and gradient sums that Keras 3 itself updates, outside the optimizer's update."""
    lists = (
        vars(optimizer).get(name, ())
        for name in ("_model_variables_moving_average", "_accumulated_gradients")
    )
    return [each for listed in lists for each in listed]


def has_schedule(optimizer: Any) -> bool:
    """Whether the optimizer was given a schedule or a function in place of a learning rate."""
    if IS_KERAS_3:
        rate = optimizer.learning_rate
        return not any(rate is each for each in optimizer.variables)
    return callable(optimizer.learning_rate if is_legacy(optimizer) else find(optimizer, "_learning_rate"))


def is_tracking_proxy(value: Any) -> bool:
    """Whether the value is TensorFlow's proxy for a dict or a tuple that is an optimizer's attribute."""
    return _is_frameworks(value, "_DictWrapper", "_TupleWrapper")


def is_part_of_optimizer(value: Any) -> bool:
    """Whether the value is a helper that lists an optimizer's variables or holds Keras 2's loss scale."""
    return _is_frameworks(
        value, "Tracker", "TrackableReference", "FakeOptimizerForRestoration", "_DynamicLossScaleState"
    )


def _is_frameworks(value: Any, *names: str) -> bool:
    kind = type(value)
    return kind.__name__ in names and kind.__module__.startswith(("keras.", "tf_keras.", "tensorflow."))


def variables_made_by(owner: Any) -> list[Any]:
    """The variables that an optimizer or a loss scale has created itself, without those of the program."""
    if _is_frameworks(owner, "_DynamicLossScaleState"):
        return list(find(owner, "_weights").values())
    if not is_optimizer(owner):
        return []
    held = vars(owner)
    made = [held.get(name) for name in ("_learning_rate", "_current_learning_rate", "_u_product", "_m_cache")]
    if IS_KERAS_3:  # Keras 3 lists every variable that becomes an attribute, so filter by path
        made += [each for each in owner.variables if f"{owner.name}/" in each.path]
    else:
        hyperparameters = [each for each in held.get("_hyper", {}).values() if hasattr(each, "aggregation")]
        made += [each for each in hyperparameters if each.aggregation.name == "ONLY_FIRST_REPLICA"]
        made += [*held.get("_variables", ()), *held.get("_weights", ())]
    return [each for each in made if hasattr(each, "assign")]


def renew_identities(copy: Any) -> None:
    """Update the tracker of a copied Keras 3 optimizer, which records variables by their `id()`."""
    if is_optimizer(copy) and IS_KERAS_3:
        tracker = find(copy, "_tracker")
        for name, (_, store) in find(tracker, "config").items():
            find(tracker, "stored_ids")[name] = set(map(id, store))


def velocities(optimizer: Any, variables: list[Any]) -> list[Any]:
    """The momentum variables, if the optimizer is one that multiplies the learning rate into them."""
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
    """Register variables with Keras 2, whose tf.compat.v1 session initializes only those it knows of."""
    if not backend.is_in_session_mode():
        return
    for variable in variables:
        find(find(find(keras, "__internal__"), "backend"), "track_variable")(variable)


def with_moments(moments: Callable[[Any, Any, list[int], Any], tuple[Any, Any] | None]) -> dict[str, Any]:
    """Return the methods that make a BatchNormalization subclass use `moments(layer, inputs, axes, mask)`.

    The moments keep their dimensions. If the function returns None, the layer's own are used.
    """
    own = find(keras.layers.BatchNormalization, "_moments")

    def in_keras_3(layer: Any, inputs: Any, mask: Any) -> Any:
        rank = len(inputs.shape)
        found = moments(layer, inputs, [axis for axis in range(rank) if axis != layer.axis % rank], mask)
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


def must_keep_xla_off() -> bool:
    return IS_KERAS_3 and BACKEND == "tensorflow" and not backend.xla_compiles_collectives()


def keep_xla_off_by_default() -> None:
    """Make jit_compile="auto" mean False on a TensorFlow whose XLA cannot compile a collective.

    Keras 3 would take it as True wherever it sees a GPU. Any model's own code may contain a collective, so it
    is not possible to tell which models are safe.
    """
    if must_keep_xla_off():
        find(keras.Model, "_resolve_auto_jit_compile")
        keras.Model._resolve_auto_jit_compile = lambda model: False
