"""Horovod's modules, as aliases of the engine's.

An alias is a module of its own that holds the engine's objects. So Horovod's layout leaves no trace in the
engine's packages, and none of those is ever loaded twice.
"""

import functools
import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VERSION = "0.28.1"  # of the interface, which is what programs test

_ALL = ""
_OBJECTS = "allgather_object broadcast_object"
# Maps each module below `horovod` to the modules below `engine` that it takes names from, and those names.
_ALIASES: dict[str, dict[str, str]] = {
    "": {"launch.function._run": "run"},
    "runner": {"launch.function._run": "run"},
    "common": {},
    "common.elastic": {"elastic": _ALL},
    "common.exceptions": {
        "training._common": "HorovodInternalError",
        "elastic": "HostsUpdatedInterrupt",
        "horovod._exceptions": "HorovodVersionMismatchError",
    },
    "common.process_sets": {
        "training._common": "ProcessSet add_process_set global_process_set remove_process_set"
    },
    "mxnet.functions": {"mxnet": _OBJECTS},
    "mxnet.mpi_ops": {"mxnet": _ALL},
    "ray.elastic": {"ray": "ElasticRayExecutor RayHostDiscovery"},
    "ray.elastic_v2": {"ray": "RayHostDiscovery"},
    "ray.runner": {"ray": "RayExecutor", "ray._executor": "MiniSettings"},
    "ray.worker": {"ray": "BaseHorovodWorker"},
    "spark.runner": {"spark": "run"},
    "tensorflow.functions": {"tensorflow": f"{_OBJECTS} broadcast_object_fn broadcast_variables"},
    "tensorflow.gradient_aggregation": {"tensorflow": "LocalGradientAggregationHelper"},
    "tensorflow.mpi_ops": {"tensorflow": _ALL},
    "tensorflow.sync_batch_norm": {"tensorflow": "SyncBatchNormalization"},
    "tensorflow.util": {"tensorflow": "refs_to_vars vars_to_refs"},
    "torch.functions": {"torch": f"{_OBJECTS} broadcast_optimizer_state broadcast_parameters"},
    "torch.mpi_ops": {"torch": _ALL},
    "torch.optimizer": {"torch": "DistributedOptimizer"},
    "torch.sync_batch_norm": {"torch": "SyncBatchNorm"},
}
_SAME_NAMES = """
    keras keras.callbacks keras.elastic
    mxnet mxnet.compression mxnet.elastic
    ray ray.ray_logger
    spark
    tensorflow tensorflow.compression tensorflow.elastic
    tensorflow.keras tensorflow.keras.callbacks tensorflow.keras.elastic
    torch torch.compression torch.elastic torch.elastic.sampler torch.elastic.state
"""
_ALIASES |= {name: {name: _ALL} for name in _SAME_NAMES.split()}
_BY_FULL_NAME = {f"horovod.{name}".rstrip("."): sources for name, sources in _ALIASES.items()}


class Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _BY_FULL_NAME:
            return ModuleSpec(name, self, origin="the engine", is_package=True)
        if name.startswith(
            "horovod."
        ):  # the error has no `name`, or `from horovod import data` would hide it
            raise ModuleNotFoundError(f"the engine stands in for Horovod here, and has no {name}")
        return None

    def exec_module(self, alias: ModuleType) -> None:
        contents = vars(alias)
        contents["__getattr__"] = functools.partial(_lazy_getattr, alias)
        if alias.__name__ == "horovod":  # every rank imports this one, so its names are loaded on demand
            contents.update(__version__=VERSION, __all__=["run"])
            return
        for source, names in _BY_FULL_NAME[alias.__name__].items():
            module = importlib.import_module(f"engine.{source}")
            contents.update({name: getattr(module, name) for name in names.split() or _public_names(module)})


def _public_names(module: ModuleType) -> list[str]:
    """The module's public names, without its submodules, which have aliases of their own."""
    return [
        name for name in dir(module) if name[0] != "_" and not isinstance(getattr(module, name), ModuleType)
    ]


def _lazy_getattr(alias: ModuleType, name: str) -> Any:
    """Look up a submodule, which Horovod's packages import for their users, or a lazily defined name."""
    is_optional = alias.__name__ == "horovod" and name not in ("common", "runner")  # it needs a framework
    if f"{alias.__name__}.{name}" in _BY_FULL_NAME and not is_optional:
        return importlib.import_module(f"{alias.__name__}.{name}")
    for source, names in _BY_FULL_NAME[alias.__name__].items():
        if name in names.split() or (names == _ALL and not name.startswith("_")):
            found = getattr(importlib.import_module(f"engine.{source}"), name, alias)
            if found is not alias:
                return found
    raise AttributeError(f"the engine stands in for Horovod here, and has no {alias.__name__}.{name}")
