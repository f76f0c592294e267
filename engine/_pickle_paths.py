"""The modules that pickles of format version 1 name, and whose contents have moved since."""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "engine.core._arrays": "engine.core.tensors._arrays",
    "engine.core._features": "engine.training._common",
    "engine.core._handles": "engine.training._common",
    "engine.core._insight": "engine.training._common",
    "engine.core._runtime": "engine.training._common",
    "engine.training._directed": "engine.training._rooted",
}
_RENAMED = {"Directed": "RootedCollectives"}


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), _RENAMED.get(name, name))


def register() -> None:
    """Alias the old module names. That suffices, as pickle imports `engine` and then reads `sys.modules`."""
    sys.modules.update({name: _Alias(name) for name in _MOVED})
