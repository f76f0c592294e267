"""Horovod's Keras callbacks."""

from collections.abc import Callable, Iterable
from typing import Any

from engine.keras import _private
from engine.keras._library import IS_KERAS_3, backend, keras
from engine.keras._optimizer import optimizers_of, variables_of
from engine.training import adapter
from engine.training.adapter import ProcessSet, global_process_set, rank, size

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None
_UNBUILT, _ALL = "unbuilt", "all trainable weights"  # what an optimizer may be built for
_allgather_object = backend.entry_point(adapter.allgather_object)


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the root's weights and optimizer state, once.

    The broadcast comes before the first step, which is traced first if the model is not fully built. If that
    step still creates more variables, the broadcast is repeated after it.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Iterable[Any] | None = None,
        *,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = list(local_variables or ())
        self._process_set = process_set
        self._sent: set[int] = set()
        self._awaits_tracing = False
        adapter.watch_restarts(self)

    def restart(self) -> None:
        """Make all ranks broadcast again, because a rank that is new to an elastic job needs the values."""
        self.broadcast_done = False
        self._awaits_tracing = False
        self._sent.clear()

    def register_local_var(self, var: Any) -> None:
        """Leave the variable, and the optimizer's slots for it, out of the broadcast."""
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.broadcast_done or not self._process_set.included():
            return
        self._awaits_tracing = not self._broadcast_what_exists()
        if self._awaits_tracing:
            backend.before_first_step(self.model, self._after_tracing)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done or not self._process_set.included():
            return
        late = [each for each in self._shared(self.model.trainable_weights) if id(each) not in self._sent]
        self._warn_of_late_weights(late)
        # After a local step from the same weights, each rank's weights and state are rightly its own.
        optimizers = optimizers_of(self.model)
        self._broadcast([each for each in optimizers if late or not hasattr(each, "takes_local_steps")])
        self.broadcast_done = True

    def _after_tracing(self) -> None:
        if self._awaits_tracing:
            self._awaits_tracing = False
            self._broadcast_what_exists()

    def _broadcast_what_exists(self) -> bool:
        """Broadcast the variables that exist so far, if the model is built or the ranks' shapes agree.

        Returns whether the model and all its layers are built on every rank.
        """
        shapes = None
        if _private.can_list_weights(self.model):
            shapes = [tuple(each.shape) for each in self._shared(self.model.weights)]
        everyones = self._gathered((_private.is_wholly_built(self.model), shapes))
        is_built = all(is_built for is_built, _ in everyones)
        if is_built or (shapes and all(each == shapes for _, each in everyones)):
            self._broadcast(self._optimizers_built_alike())
        return is_built

    def _optimizers_built_alike(self) -> list[Any]:
        """Build each optimizer that any rank has built, and return those that are ready to broadcast.

        One rank may have loaded a checkpoint with slots that the other ranks have not created yet.
        """
        optimizers, ready = optimizers_of(self.model), []
        everyones = self._gathered(list(map(self._built_for, optimizers)))
        for optimizer, *uses in zip(optimizers, *everyones, strict=False):
            use = next((each for each in uses if each not in (_UNBUILT, None)), None)
            if use is not None and not _private.is_built(optimizer):
                weights = self.model.weights
                chosen = self.model.trainable_weights if use == _ALL else [weights[i] for i in use]
                _private.build(optimizer, chosen)
            if use is not None or _UNBUILT not in uses:
                ready.append(optimizer)
        return ready

    def _gathered(self, own: Any) -> list[Any]:
        everyones: list[Any] = _allgather_object(own, "what is built", self._process_set)
        return everyones

    def _built_for(self, optimizer: Any) -> Any:
        """The indices of the optimizer's variables among the model's weights, or None if some are absent."""
        if not _private.is_built(optimizer):
            return _UNBUILT
        trainable = self.model.trainable_weights  # with local layers, their number may differ between ranks
        if _private.indices_built_for(optimizer, trainable) == list(range(len(trainable))):
            return _ALL
        return _private.indices_built_for(optimizer, self.model.weights)

    def _warn_of_late_weights(self, late: list[Any]) -> None:
        if not late:
            return
        own = [adapter.digest(each.numpy()) for each in late]
        if any(each != own for each in self._gathered(own)):
            adapter.warn(
                f"{len(late)} of the model's weights were made by the first batch, too late to be broadcast, "
                "so each rank took that step from its own; build all layers before fit(), or train in a graph"
            )

    def _shared(self, weights: list[Any]) -> list[Any]:
        local = set(map(id, self._local))
        return [each for each in weights if id(each) not in local]

    def _broadcast(self, optimizers: list[Any]) -> None:
        variables = self._shared(self.model.weights)
        for optimizer in optimizers:
            variables += [
                slot
                for slot in variables_of(optimizer)
                if not any(_private.is_slot_of(slot, each) for each in self._local)
            ]
        if not self._sent.issuperset(map(id, variables)):
            backend.broadcast_variables(variables, self.root_rank, self._process_set)
            self._sent.update(map(id, variables))


class MetricAverageCallback(keras.callbacks.Callback):
    """At an epoch's end, replaces each metric with its mean over the ranks that have it.

    List it before the callbacks that read the metrics. All ranks then have all of them.
    """

    def __init__(self, device: str = "", *, process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._process_set = process_set

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not self._process_set.included():
            return
        own = {key: _on_host(value) for key, value in (logs or {}).items()}
        means = backend.entry_point(adapter.average_metrics)(own, self._process_set)
        if logs is not None:
            logs.update(means)


def _on_host(value: Any) -> Any:
    return value.detach().cpu().double() if hasattr(value, "detach") else value


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """From `start_epoch` to before `end_epoch`, sets the learning rate to initial_lr * multiplier(epoch).

    A number m stands for m ** (epoch - start_epoch). Without `staircase`, the rate changes with every
    batch, and the epoch has a fraction. `momentum_correction` rescales momentum along with the rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if not hasattr(initial_lr, "__float__"):
            raise ValueError(f"initial_lr must be a number, not {initial_lr!r}")
        self.initial_lr: float = float(initial_lr)
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch: int = start_epoch
        self.end_epoch: int | None = end_epoch
        self.staircase: bool = staircase
        self.momentum_correction: bool = momentum_correction
        self.steps_per_epoch: int | None = steps_per_epoch
        self.current_epoch: int = 0
        self._scale_momentum: Callable[[float], None] | None = None

    @property
    def _optimizer(self) -> Any:
        return getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)

    @property
    def _rate(self) -> float:
        rate = self._optimizer.learning_rate
        return float(keras.ops.convert_to_numpy(rate) if IS_KERAS_3 else keras.backend.get_value(rate))

    def on_train_begin(self, logs: Logs = None) -> None:
        self._scale_momentum = None
        if _private.has_schedule(self._optimizer):
            raise ValueError(f"{type(self).__name__} needs an optimizer whose learning rate is a number")
        if not self.staircase and not self.steps_per_epoch:
            self.steps_per_epoch = self.params.get("steps")
            if not self.steps_per_epoch:
                raise ValueError(f"the data's length is unknown; give {type(self).__name__} steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / (self.steps_per_epoch or 1))
        elif batch == 0:
            self._set_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate

    def _set_rate(self, epoch: float) -> None:
        old, new = self._rate, self.initial_lr * self.multiplier(epoch)
        if IS_KERAS_3:
            self._optimizer.learning_rate = new
        else:
            keras.backend.set_value(self._optimizer.learning_rate, new)
        if not self.momentum_correction or old in (0, self._rate):
            return
        # The momentum factor is a constant in the traced step, so scale the velocities instead.
        if self._scale_momentum is None:
            velocities = _private.velocities(self._optimizer, self.model.trainable_weights)
            if not velocities:
                return
            self._scale_momentum = backend.scaler(velocities)
        self._scale_momentum(new / old)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate linearly, from initial_lr / size() to initial_lr."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs  # at the end of this batch
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate:g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keeps the best model so far. Set its `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        placeholder = "unset.weights.h5" if save_weights_only else "unset.keras"  # Keras checks the suffix
        super().__init__(placeholder, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("set BestModelCheckpoint's filepath before training")
        self.filepath = str(self.filepath)
        super().on_train_begin(logs)
