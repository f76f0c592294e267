"""What keeps a rank's own `state_dict()` from being loaded. Saved files name this module and its class."""

from typing import NoReturn

import torch

from engine.training.adapter import Position, refusals


class IncompleteState:
    """Takes the place of a group's list of parameters, whose length every `load_state_dict` asks for."""

    def __init__(self, position: Position, params: list[int]) -> None:
        self.version = 1
        self.rank, self.size = position
        self.params = params

    def __len__(self) -> NoReturn:
        refusals.refuse_loading(self.rank, self.size)

    __iter__ = __len__

    def __repr__(self) -> str:
        return f"<{refusals.incomplete_message(Position(self.rank, self.size))}>"


# Without this, torch.load would refuse the whole file, with the model's weights, and not say why.
if hasattr(torch.serialization, "add_safe_globals"):
    torch.serialization.add_safe_globals([IncompleteState])
