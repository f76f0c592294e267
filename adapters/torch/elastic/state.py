"""The state of a PyTorch program, and the handlers of what it holds."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from engine.torch._loading import load_exactly
from engine.torch._state import broadcast_optimizer_state, broadcast_parameters
from engine.torch.elastic.sampler import ElasticSampler
from engine.training.adapter import ObjectState, StateDictHandler, StateHandler, broadcast_object

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class _StateDictHandler(StateDictHandler):
    """Handles schedulers, GradScaler and other objects that have a `state_dict()`."""

    def restore(self) -> None:
        super().restore()
        getattr(self.value, "_per_optimizer_states", {}).clear()  # GradScaler's state from the failed step


class ModelStateHandler(_StateDictHandler):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)

    def restore(self) -> None:
        self.value.load_state_dict(self._saved)
        self.value.zero_grad(set_to_none=True)  # the gradients may be partly reduced

    def sync(self) -> None:
        contents = self.value.state_dict()
        tensors = {key: each for key, each in contents.items() if isinstance(each, torch.Tensor)}
        broadcast_parameters(tensors, 0, "elastic")
        rest = {key: each for key, each in contents.items() if key not in tensors}
        contents.update(broadcast_object(rest, 0, "#elastic/extra state"))
        self.value.load_state_dict(contents)  # a module's state_dict() may hold copies


class OptimizerStateHandler(_StateDictHandler):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)

    def restore(self) -> None:
        load_exactly(self.value, copy.deepcopy(self._saved))
        for group in self.value.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, 0)


class SamplerStateHandler(_StateDictHandler):
    def __init__(self, sampler: ElasticSampler) -> None:
        super().__init__(sampler)

    def sync(self) -> None:
        super().sync()
        self.value._sync_resumption()


Registry = list[tuple[type, Callable[[Any], StateHandler]]]
_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Return the pairs of a type and its handler's class. A value gets the first that matches."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, Callable[[Any], StateHandler]]]) -> None:
    global _registry
    _registry = list(registry)


class TorchState(ObjectState):
    """The elastic state of a PyTorch program.

    Each argument becomes an attribute. A value that has a handler or a `state_dict()` is restored in place.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def _handler_for(self, value: Any) -> StateHandler | None:
        for kind, handler in _registry:
            if isinstance(value, kind):
                return handler(value)
        return _StateDictHandler(value) if StateDictHandler.fits(value) else None
