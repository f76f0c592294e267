"""Horovod's elastic training for TensorFlow: `hvd.elastic`."""

import importlib
from collections.abc import Iterable
from typing import Any

from engine.tensorflow._library import tf
from engine.tensorflow._values import is_variable, unwrapped
from engine.training import adapter
from engine.training.adapter import HostsUpdatedInterrupt, JobIsOver, ObjectState, State, run

__all__ = ["HostsUpdatedInterrupt", "JobIsOver", "ObjectState", "State", "TensorFlowState", "run"]

_ACCUMULATORS = r"(.*/)?(passes_made|gradient_sum)"  # the local variables of backward_passes_per_step


class _Handler(adapter.VariablesHandler):
    def __init__(self, variables: Any, session: Any) -> None:
        self._session = session
        super().__init__(variables)

    def _variables(self) -> list[Any]:
        return [unwrapped(each) for each in tf.nest.flatten(self.value)]

    def _read(self, variables: list[Any]) -> list[Any]:
        return super()._read(variables) if self._session is None else list(self._session.run(variables))

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        if self._session is None:
            return super()._write(variables, values)
        # Assign by feeding the initializers, because the graph may be finalized and accept no new operations.
        feeds = {each.initializer.inputs[1]: value for each, value in zip(variables, values, strict=True)}
        self._session.run([each.initializer for each in variables], feeds)


class TensorFlowState(ObjectState):
    """An elastic state of variables, restored in place, and other values. Each argument is an attribute.

    In a tf.compat.v1 graph, the defaults are the global variables and the default session.
    """

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        self.session = session or tf.compat.v1.get_default_session()
        if self.session is None and not tf.executing_eagerly():
            raise ValueError("in a tf.compat.v1 graph, TensorFlowState needs a session")
        if variables is None:
            if self.session is None:
                raise ValueError("eager mode has no global variables; give TensorFlowState its variables")
            variables = self.session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        listed = variables if tf.nest.is_nested(variables) else list(variables)
        if wrong := [each for each in tf.nest.flatten(listed) if not is_variable(each)]:
            raise TypeError(f"expected variables, not {type(wrong[0]).__name__}")
        super().__init__(variables=listed, **kwargs)

    def reset(self) -> None:
        if self.session is not None:
            local = self.session.graph.get_collection(tf.compat.v1.GraphKeys.LOCAL_VARIABLES, _ACCUMULATORS)
            self.session.run([each.initializer for each in local])

    def _handler_for(self, value: Any) -> adapter.StateHandler | None:
        parts = tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]
        if any(map(adapter.share_holding, parts)):
            raise ValueError(
                "some of the variables are shares of a sharded optimizer's state; give the state the "
                "optimizer itself, as in TensorFlowState(model.variables, optimizer=optimizer)"
            )
        return _Handler(value, self.session) if parts and all(map(is_variable, parts)) else None


def __getattr__(name: str) -> Any:
    if name == "TensorFlowKerasState":  # imported late, since Keras is optional
        return importlib.import_module("engine.keras.elastic").KerasState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
