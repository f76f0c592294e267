"""Refusing an optimizer that would not give the one-process result if each rank updated only its share."""

import copy
import functools
import inspect
from typing import Any

import torch

from engine.training.adapter import refusals

_ADVICE = "if it clips by the global norm, turn that off and clip before step()"


def require_suitable(optimizer: torch.optim.Optimizer, takes_half_steps: bool) -> None:
    kind = type(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS) or takes_half_steps:
        raise refusals.coupling_error(kind.__name__)
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer) and inner.state is not optimizer.state:
            raise refusals.cannot_shard(
                kind.__name__, f"the {type(inner).__name__} in it has a state of its own"
            )
    if not kind.__module__.startswith("torch.optim"):
        for group in optimizer.param_groups:
            if group["params"]:
                refusals.require_independence(
                    kind.__name__, functools.partial(_trial, optimizer, group), _ADVICE
                )


def _trial(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], weights: list[Any], steps: list[tuple[Any, Any]]
) -> list[Any]:
    device = group["params"][0].device
    parameters = [torch.tensor(each, device=device, requires_grad=True) for each in weights]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        twin = _twin(optimizer, group, parameters)
        for gradients in steps:
            for parameter, each in zip(parameters, gradients, strict=True):
                parameter.grad = None if each is None else torch.tensor(each, device=device)
            twin.step()
    common = [each for key, each in twin.state.items() if not torch.is_tensor(key)]
    tables = [twin.state[parameters[0]], *twin.param_groups, vars(twin), *common]
    values = [each for table in tables for each in (table.values() if isinstance(table, dict) else [table])]
    kept = [parameters[0], *(each for each in values if isinstance(each, float | torch.Tensor))]
    return [torch.as_tensor(each, dtype=torch.float64).detach().cpu().numpy() for each in kept]


def _twin(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameters: list[torch.Tensor]) -> Any:
    """A new optimizer with the same class and settings, for other parameters."""
    attributes = {
        name: each for name, each in vars(optimizer).items() if isinstance(each, int | float | str | None)
    }
    known = attributes | optimizer.defaults
    names = list(inspect.signature(type(optimizer)).parameters)[1:]
    settings = copy.deepcopy(
        {key: each for key, each in group.items() if key not in ("params", "param_names")}
    )
    if "lr" in settings and not settings["lr"]:  # a warm-up may start from 0
        settings["lr"] = 0.01
    kind: Any = type(optimizer)
    twin = kind([settings | {"params": parameters}], **{name: known[name] for name in names if name in known})
    vars(twin).update(attributes)
    twin.defaults.update(optimizer.defaults)
    if callable(getattr(twin, "train", None)):  # a schedule-free optimizer steps only in this mode
        twin.train()
    return twin
