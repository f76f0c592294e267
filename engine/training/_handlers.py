"""The handlers, each of which saves, restores and syncs one value of an elastic state."""

import copy
from typing import Any

import numpy

from engine.core.session import _ranks
from engine.training._objects import broadcast_object


class StateHandler:
    """Saves, restores and syncs one value in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class SnapshotHandler(StateHandler):
    """Handles a value whose contents can be copied out, and put back on any rank."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = self._take()

    def restore(self) -> None:
        self._put(self._saved)

    def sync(self) -> None:
        is_root = _ranks.rank() == 0
        snapshot = broadcast_object(self._take() if is_root else None, 0, "#elastic/snapshot")
        if not is_root:
            self._put(snapshot)

    def _take(self) -> Any:
        """Return a copy of the contents, which can be pickled."""
        raise NotImplementedError

    def _put(self, snapshot: Any) -> None:
        """Put the contents back. The value must then share no memory with the snapshot."""
        raise NotImplementedError


class VariablesHandler(SnapshotHandler):
    """Handles a value that holds variables, which can be read and written as NumPy arrays."""

    def _take(self) -> list[Any]:
        # Here and in `_put`, the arrays are copied because a framework may share its memory with them.
        return list(map(numpy.array, self._read(self._variables())))

    def _put(self, snapshot: list[Any]) -> None:
        variables = self._variables()
        own, given = ([tuple(each.shape) for each in listed] for listed in (variables, snapshot))
        if own != given:
            raise ValueError(
                f"the state's {type(self.value).__name__} has variables of the shapes {own}, but the commit "
                f"has {given}; make all variables, on every rank alike, before the state"
            )
        self._write(variables, list(map(numpy.array, snapshot)))

    def _variables(self) -> list[Any]:
        """The variables, in the same order on every rank."""
        raise NotImplementedError

    def _read(self, variables: list[Any]) -> list[Any]:
        return [each.numpy() for each in variables]

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


class StateDictHandler(SnapshotHandler):
    """Handles an object with `state_dict()` and `load_state_dict()`, which is restored in place."""

    @staticmethod
    def fits(value: Any) -> bool:
        return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")

    def _take(self) -> Any:
        return copy.deepcopy(self.value.state_dict())

    def _put(self, snapshot: Any) -> None:
        self.value.load_state_dict(copy.deepcopy(snapshot))
