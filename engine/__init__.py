"""Collective communication on NumPy, buffer-protocol and DLPack arrays, with Horovod's interface.

The names here and in the adapters are the public interface. Every other module is private.
"""

import importlib as _importlib
import os.path as _path
import typing as _typing

# In a source checkout, this folder hides the installed package, which has the compiled modules.
if _path.exists(_path.join(__path__[0], "..", "CMakeLists.txt")):
    __path__ = _importlib.import_module("pkgutil").extend_path(__path__, __name__)[::-1]

from engine import _pickle_paths

__version__ = "0.1.0"
_pickle_paths.register()

if _typing.TYPE_CHECKING:
    from engine._api import *  # noqa: F403
    from engine.launch.function._run import run as run
else:

    def _load_api() -> list[str]:
        api = vars(_importlib.import_module("engine._api"))
        names = [name for name in api if not name.startswith("_")]
        for name in names:
            globals().setdefault(name, api[name])
        return names

    def __getattr__(name: str) -> _typing.Any:
        """Import on first use: the launcher needs neither NumPy nor the core, and most ranks no launcher."""
        if name == "run":
            return _importlib.import_module("engine.launch.function._run").run
        if name == "elastic":
            return _importlib.import_module("engine.elastic")
        if name == "__all__":
            return _load_api()
        if not name.startswith("_") and name in _load_api():
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        _load_api()
        return list(globals())
