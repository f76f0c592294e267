"""Loading an optimizer's state without replacing its containers or casting its tensors."""

from collections.abc import Callable
from typing import Any

import torch


def load_exactly(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load a state without casting it. The optimizer takes over the state's tensors."""
    load_in_place(optimizer, lambda: optimizer.load_state_dict(state))
    _undo_casts(optimizer, state)


def load_in_place(optimizer: torch.optim.Optimizer, load: Callable[[], None]) -> None:
    """Load a state into the containers that the optimizer already has.

    A wrapped optimizer shares them with its wrapper, and a scheduler may hold either.
    """
    groups, state = optimizer.param_groups, optimizer.state
    load()
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        if old is not new:
            old.clear()
            old.update(new)
    if state is not optimizer.state:
        state.clear()
        state.update(optimizer.state)
    loaded = optimizer.param_groups
    # Loading may have passed the new groups to a nested optimizer as well.
    for each in (optimizer, *vars(optimizer).values()):
        if isinstance(each, torch.optim.Optimizer) and each.param_groups is loaded:
            each.param_groups = groups
    optimizer.state = state


def _undo_casts(optimizer: torch.optim.Optimizer, loaded: dict[str, Any]) -> None:
    """Undo the cast to each parameter's dtype that loading makes, so that the state equals the root's."""
    for group, saved in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved["params"], strict=True):
            for key, value in loaded["state"].get(number, {}).items():
                if (
                    isinstance(value, torch.Tensor) and parameter in optimizer.state
                ):  # or another rank owns it
                    optimizer.state[parameter][key] = value.to(optimizer.state[parameter][key].device)
