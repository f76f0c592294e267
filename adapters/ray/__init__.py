"""Horovod's Ray interface: `from engine.ray import RayExecutor`."""

from engine.ray._executor import RayExecutor as RayExecutor
from engine.ray._worker import BaseHorovodWorker as BaseHorovodWorker
