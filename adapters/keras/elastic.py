"""Horovod's elastic training for Keras: `hvd.elastic`."""

from typing import Any

from engine.keras import _private
from engine.keras._library import BACKEND, IS_KERAS_3, keras
from engine.keras._optimizer import variables_of
from engine.keras._private import is_optimizer
from engine.training import adapter
from engine.training.adapter import HostsUpdatedInterrupt, JobIsOver, ObjectState, State, run

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "JobIsOver",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

Logs = dict[str, Any] | None


class _Handler(adapter.VariablesHandler):
    """Handles a layer, a model or an optimizer."""

    def _variables(self) -> list[Any]:
        if not is_optimizer(self.value):
            return list(self.value.weights)
        variables = variables_of(self.value)
        inner = getattr(self.value, "inner_optimizer", self.value)
        if not IS_KERAS_3 and not _private.has_schedule(inner):  # Keras 2 does not list the learning rate
            variables.append(inner.learning_rate)
        return variables

    def _read(self, variables: list[Any]) -> list[Any]:
        return super()._read(variables) if IS_KERAS_3 else list(keras.backend.batch_get_value(variables))

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        if IS_KERAS_3:
            return super()._write(variables, values)
        keras.backend.batch_set_value(list(zip(variables, values, strict=True)))


class _JaxLayerHandler(_Handler):
    """A step that fails on JAX loses all that was donated to it, and so the random seeds too.

    Each rank restores its own seeds, and a sync leaves them alone.
    """

    def _variables(self) -> list[Any]:
        if isinstance(self.value, keras.Model):
            self.value.jax_state_sync()  # during an epoch, the variables are empty without this
        return super()._variables()

    def save(self) -> None:
        super().save()
        weights = set(map(id, self.value.weights))
        self._seeds = [(each, each.numpy()) for each in self.value.variables if id(each) not in weights]

    def restore(self) -> None:
        super().restore()
        for variable, value in self._seeds:
            variable.assign(value.copy())
        for metric in self.value.metrics:
            metric.reset_state()


class KerasState(ObjectState):
    """A built model, its optimizer, and other values. Each argument becomes an attribute.

    Models, layers and optimizers are restored in place. `backend` has no effect.
    """

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        if not isinstance(model, keras.layers.Layer):
            raise TypeError(f"expected a Keras model, not {type(model).__name__}")
        optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if model.built and is_optimizer(optimizer) and not _private.is_built(optimizer):
            _private.build(optimizer, model.trainable_weights)  # a new rank needs slots to sync into
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    model: Any

    def save(self) -> None:
        if BACKEND == "jax" and isinstance(self.model, keras.Model):
            self.model.jax_state_sync()  # a sharded optimizer's variables are read before the model's
        super().save()

    def _reload_shares(self) -> None:
        super()._reload_shares()
        if self._sharded_handlers() and isinstance(self.model, keras.Model):
            self.model.train_function = None  # it was traced for the last share

    def _handler_for(self, value: Any) -> adapter.StateHandler | None:
        if not is_optimizer(value) and not isinstance(value, keras.layers.Layer):
            return None
        if not (_private.is_built(value) if is_optimizer(value) else value.built):
            raise ValueError(f"the state's {type(value).__name__} has no variables yet; build it first")
        return _JaxLayerHandler(value) if BACKEND == "jax" and not is_optimizer(value) else _Handler(value)


class _Counter(keras.callbacks.Callback):
    """Keeps a counter in the state. `CommitStateCallback` may report an event to it a second time."""

    def __init__(self, state: ObjectState, name: str) -> None:
        super().__init__()
        self.state: Any = state
        if name not in state._saved_state:
            state._track(name, getattr(state, name, 0))
        vars(state).setdefault("_counters", {})[name] = self


class UpdateEpochStateCallback(_Counter):
    """Keeps `state.epoch`, the number of finished epochs, across resets."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__(state, "epoch")
        self._begun: int | None = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._begun = self.state.epoch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._begun is not None:
            self.state.epoch, self._begun = self._begun + 1, None


class _TrueOnce:
    """A value for `stop_training` that ends the epoch but not the training.

    Keras tests that attribute after each batch and again after the epoch, and only the first test is true.
    """

    _answer = True

    def __bool__(self) -> bool:
        answer, self._answer = self._answer, False
        return answer


class UpdateBatchStateCallback(_Counter):
    """Keeps `state.batch`, the number of the epoch's finished batches, and shortens an epoch that resumes."""

    def __init__(self, state: ObjectState) -> None:
        super().__init__(state, "batch")
        self._before: int | None = None

    @property
    def ends_epoch(self) -> bool:
        steps = None if self._before is None else self.params.get("steps")
        return bool(steps and self.state.batch >= steps)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._before = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._before is not None:
            self.state.batch = self._before + int(batch) + 1
            if self._before and self.ends_epoch and self.model.stop_training is False:
                self.model.stop_training = _TrueOnce()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._before is not None:
            self.state.batch, self._before = 0, None


class CommitStateCallback(keras.callbacks.Callback):
    """Commits after every so many batches, and after each epoch. It may be anywhere among the callbacks."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        adapter.check_count("batches_per_commit", batches_per_commit, 1)
        self.state: State = state
        self.batches_per_commit: int = batches_per_commit
        self._batches: int = 0

    @property
    def _counters(self) -> list[Any]:
        return list(vars(self.state).get("_counters", {}).values())

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0  # a new rank counts from 0, so all ranks must

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit:
            return
        for counter in self._counters:
            counter.on_train_batch_end(batch)
        # Keras cannot resume an epoch that has no batch left, so leave that commit to `on_epoch_end`.
        if not any(getattr(each, "ends_epoch", False) for each in self._counters):
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for counter in self._counters:
            counter.on_epoch_end(epoch)
        self.state.commit()
