"""`LocalStepsOptimizer`, in which the ranks step alone and meet once in each round."""

import functools
from collections.abc import Callable
from typing import Any

from engine.keras import _private
from engine.keras._interface import DistributedOptimizer
from engine.keras._library import BACKEND, IS_KERAS_3, backend, keras
from engine.keras._optimizer import distribution_of
from engine.training import adapter
from engine.training.adapter import Compressor, NoneCompressor, ProcessSet, global_process_set, local_steps

_SAVED_COMPRESSIONS = "none", "fp16", "bf16", "int8"


def _when(predicate: Any, action: Callable[[], None], variables: list[Any]) -> None:
    """Call `action`, which reads and assigns only these variables, if the predicate is true at run time."""
    if backend.executing_eagerly():
        if bool(predicate):
            action()
    elif BACKEND != "jax":
        keras.ops.cond(predicate, action, lambda: None)
    else:  # JAX's branches can have no effect but their results
        before = [each.value for each in variables]

        def after() -> list[Any]:
            with keras.StatelessScope(list(zip(variables, before, strict=True))) as scope:
                action()
            return list(map(scope.get_current_value, variables))

        _assign(variables, keras.ops.cond(predicate, after, lambda: before))


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(keras.ops.cast(value, variable.dtype))


def _apply(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    """Under JAX's `jit`, loss scaling and `backward_passes_per_step` have only a stateless step."""
    if BACKEND != "jax" or backend.executing_eagerly():
        optimizer.apply(gradients, variables)
        return
    own, weights = optimizer.variables, _private.built_variables(optimizer)
    results = optimizer.stateless_apply(
        [each.value for each in own], gradients, [each.value for each in weights]
    )
    _assign(weights + own, [*results[0], *results[1]])


@keras.utils.register_keras_serializable("engine")
class LocalStepsOptimizer(keras.optimizers.Optimizer):
    """Takes `every` steps of `inner` on each rank alone, and then one step of `outer` together.

    Both are Keras optimizers. The gradient of `outer` is the average of how far the ranks' weights have
    moved. docs/slow-links.md describes the arguments.
    """

    __module__ = "engine.keras"
    takes_local_steps = True

    def __init__(
        self,
        inner: Any,
        every: int = 50,
        outer: Any = None,
        *,
        compression: type[Compressor] = NoneCompressor,
        average_within_hosts: bool = False,
        process_set: ProcessSet = global_process_set,
        prefix: str | None = None,
        name: str | None = None,
    ) -> None:
        if not IS_KERAS_3:
            raise TypeError("LocalStepsOptimizer needs Keras 3")
        if not _private.is_optimizer(inner) or isinstance(inner, LocalStepsOptimizer):
            raise TypeError(f"inner must be an optimizer of Keras's, not {type(inner).__name__}")
        if (distribution := distribution_of(inner)) is not None and distribution.options.shard_state:
            raise local_steps.sharded_inner_error()
        options = local_steps.LocalSteps(every, compression, average_within_hosts, process_set, prefix)
        if outer is None:
            outer = keras.optimizers.SGD(local_steps.OUTER_RATE, local_steps.OUTER_MOMENTUM, nesterov=True)
        super().__init__(learning_rate=0.0, name=name)
        self._options = options
        self.outer_optimizer = DistributedOptimizer(outer, **options.for_outer())
        self.inner_optimizer = (
            DistributedOptimizer(inner, **options.for_inner()) if average_within_hosts else inner
        )

    def build(self, var_list: Any) -> None:
        self.steps_in_round = self.add_variable((), dtype="int32", name="steps_in_round")
        starts = [  # the outer optimizer works in float32 at least
            self.add_variable(
                each.shape,
                dtype="float64" if each.dtype == "float64" else "float32",
                name=f"{each.path.replace('/', '_')}_start",
            )
            for each in var_list
        ]
        object.__setattr__(self, "_starts", starts)  # Keras would list them as variables a second time
        for optimizer, variables in (self.inner_optimizer, var_list), (self.outer_optimizer, starts):
            if not optimizer.built:
                _private.build(optimizer, list(variables))
        super().build(var_list)

    @property
    def variables(self) -> list[Any]:
        return [*super().variables, *self.inner_optimizer.variables, *self.outer_optimizer.variables]

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        self.inner_optimizer.learning_rate = learning_rate

    @property
    def iterations(self) -> Any:
        return self.inner_optimizer.iterations

    def scale_loss(self, loss: Any) -> Any:
        return self.inner_optimizer.scale_loss(loss)

    def finalize_variable_values(self, var_list: Any) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if not self.built:
            if trainable_variables is None:
                raise ValueError("apply(grads) needs a built optimizer; pass trainable_variables too")
            _private.build(self, list(trainable_variables))
        weights, steps = _private.built_variables(self), self.steps_in_round
        note_starts = functools.partial(_assign, self._starts, weights)
        _when(keras.ops.equal(steps, 0), note_starts, self._starts + weights)
        _apply(self.inner_optimizer, list(grads), list(trainable_variables or weights))
        steps.assign_add(1)
        self._finish_from(self._options.every)

    def finish_round(self) -> None:
        """End the round now, so that all ranks have the same weights. Every rank calls this."""
        if self.built:
            self._finish_from(1)

    def _finish_from(self, steps: int) -> None:
        weights, starts = _private.built_variables(self), self._starts

        def finish() -> None:
            pairs = zip(starts, weights, strict=True)
            moves = [start - keras.ops.cast(weight, start.dtype) for start, weight in pairs]
            _apply(self.outer_optimizer, moves, starts)
            _assign([*weights, self.steps_in_round], [*starts, 0])

        used = [*weights, *starts, self.steps_in_round, *self.outer_optimizer.variables]
        _when(keras.ops.greater_equal(self.steps_in_round, steps), finish, used)

    def get_config(self) -> dict[str, Any]:
        options, known = self._options, backend.Compression
        names = [name for name in _SAVED_COMPRESSIONS if getattr(known, name) is options.compression]
        return {
            "version": local_steps.STATE_VERSION,
            "name": self.name,
            "inner": keras.saving.serialize_keras_object(self.inner_optimizer),
            "outer": keras.saving.serialize_keras_object(self.outer_optimizer),
            "every": options.every,
            "compression": names[0] if names else "none",
            "average_within_hosts": options.average_within_hosts,
            "ranks": None if options.process_set is global_process_set else options.process_set.ranks,
            "prefix": options.prefix,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "LocalStepsOptimizer":
        config = dict(config)
        local_steps.check_round_version(config.pop("version"))
        for key in ("inner", "outer"):
            config[key] = keras.saving.deserialize_keras_object(config[key], custom_objects)
        config["compression"] = getattr(backend.Compression, config["compression"])
        if (ranks := config.pop("ranks")) is not None:
            config["process_set"] = adapter.registered_process_set(list(ranks))
        return cls(**config)
