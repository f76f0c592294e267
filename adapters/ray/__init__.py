"""Horovod's Ray interface: `from engine.ray import RayExecutor`."""

from engine.ray import ray_logger as ray_logger
from engine.ray._discovery import RayHostDiscovery as RayHostDiscovery
from engine.ray._elastic import ElasticRayExecutor as ElasticRayExecutor
from engine.ray._executor import RayExecutor as RayExecutor
from engine.ray._worker import BaseHorovodWorker as BaseHorovodWorker
