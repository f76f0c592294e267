"""Elastic training for Gluon, in the manner of Horovod's for PyTorch: `hvd.elastic`."""

import pickle
from contextlib import suppress
from typing import Any

from engine.mxnet._library import HAS_COUNTED_NAMES, mx
from engine.mxnet._local_steps import LocalStepsOptimizer
from engine.mxnet._parameters import as_given
from engine.training import adapter
from engine.training.adapter import HostsUpdatedInterrupt, JobIsOver, ObjectState, State, run

__all__ = ["GluonState", "HostsUpdatedInterrupt", "JobIsOver", "ObjectState", "State", "run"]


class _BlockHandler(adapter.VariablesHandler):
    def restore(self) -> None:
        super().restore()
        for parameter in self._variables():
            if parameter.grad_req != "null":  # the gradient may be partly reduced
                mx.nd.zeros_like(parameter.data().as_nd_ndarray(), out=parameter.grad().as_nd_ndarray())
                parameter.data()._fresh_grad = False

    def _variables(self) -> list[Any]:
        parameters = adapter.stable_keys(as_given(self.value.collect_params()), HAS_COUNTED_NAMES)
        if missing := [key for key, each in parameters.items() if each._data is None]:
            raise ValueError(
                f"the parameter {missing[0]!r} has no value yet; initialize the block, and run it once if "
                "its shapes are deferred, before making the state"
            )
        return list(parameters.values())

    def _read(self, variables: list[Any]) -> list[Any]:
        return [each.list_data()[0].asnumpy() for each in variables]

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        for parameter, value in zip(variables, values, strict=True):
            for array in parameter.list_data():
                array.as_nd_ndarray()._sync_copyfrom(value)


class _TrainerHandler(adapter.SnapshotHandler):
    """Restores a trainer's optimizer in place, because the program may hold a reference to it."""

    def restore(self) -> None:
        super().restore()
        self.value._all_fresh = None  # the failure may have spoiled this cached used-parameter map

    @property
    def _settings(self) -> dict[str, Any]:
        optimizer = self.value._optimizer
        settings: dict[str, Any] = vars(vars(optimizer).get("_optimizer", optimizer))
        return settings

    def _take(self) -> bytes:
        settings = {name: each for name, each in self._settings.items() if name != "param_dict"}
        return pickle.dumps((self.value._updaters[0].states, settings))

    def _put(self, snapshot: bytes) -> None:
        updater = self.value._updaters[0]
        updater.states, settings = pickle.loads(snapshot)
        # This makes the updater move each state to the device of its weight.
        updater.states_synced = dict.fromkeys(updater.states, False)
        self._settings.update(settings)


class _LocalStepsHandler(_TrainerHandler):
    def _take(self) -> bytes:
        return pickle.dumps((super()._take(), self.value._round_state()))

    def _put(self, snapshot: bytes) -> None:
        inner, own = pickle.loads(snapshot)
        super()._put(inner)
        self.value._set_round_state(own)


class GluonState(ObjectState):
    """Gluon's elastic state. Each argument is an attribute. Blocks and trainers are restored in place."""

    def __init__(self, model: Any = None, trainer: Any = None, **kwargs: Any) -> None:
        super().__init__(model=model, trainer=trainer, **kwargs)

    def restore(self) -> None:
        with suppress(mx.MXNetError):  # an array keeps the error of its last operation until it is raised
            mx.nd.waitall()
        super().restore()

    def _check_results(self) -> None:
        mx.nd.waitall()
        super()._check_results()

    def _handler_for(self, value: Any) -> adapter.StateHandler | None:
        if isinstance(value, mx.gluon.Block):
            return _BlockHandler(value)
        if isinstance(value, LocalStepsOptimizer):
            return _LocalStepsHandler(value)
        return _TrainerHandler(value) if isinstance(value, mx.gluon.Trainer) else None
