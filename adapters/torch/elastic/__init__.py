"""Horovod's elastic training for PyTorch: `hvd.elastic`."""

from engine.torch.elastic.sampler import ElasticSampler
from engine.torch.elastic.state import TorchState
from engine.training._elastic import run
from engine.training._state import HostsUpdatedInterrupt, ObjectState, State

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]
