"""The elastic state of variables whose values can be read and written as NumPy arrays."""

from typing import Any

from engine.training._state import SnapshotHandler


class VariablesHandler(SnapshotHandler):
    def _take(self) -> list[Any]:
        return self._read(self._variables())

    def _put(self, snapshot: list[Any]) -> None:
        variables = self._variables()
        own, given = ([tuple(each.shape) for each in listed] for listed in (variables, snapshot))
        if own != given:
            raise ValueError(
                f"the state's {type(self.value).__name__} has variables of the shapes {own}, but the commit "
                f"has {given}; make all variables, on every rank alike, before the state"
            )
        self._write(variables, snapshot)

    def _variables(self) -> list[Any]:
        """In the same order on every rank."""
        raise NotImplementedError

    def _read(self, variables: list[Any]) -> list[Any]:
        raise NotImplementedError

    def _write(self, variables: list[Any], values: list[Any]) -> None:
        raise NotImplementedError
