import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from engine.training.adapter import GradientTracker, Options

class ParameterRecord:
    parameter: torch.Tensor
    owned: tuple[weakref.ref[torch.Tensor], int] | None

class ParameterTable:
    optimizer: torch.optim.Optimizer
    tracker: GradientTracker
    options: Options
    communicates: bool
    _records: list[ParameterRecord]
    def __init__(
        self, optimizer: torch.optim.Optimizer, named_parameters: Iterable[Any] | None, options: Options
    ) -> None: ...
    def set_groups(self, groups: int | Iterable[Iterable[torch.Tensor]]) -> None: ...
    def check_in_charge(self) -> None: ...
    def refresh(self) -> list[int]: ...
    def named(self) -> Iterator[tuple[str, torch.Tensor]]: ...
    def trained(self) -> dict[str, torch.Tensor]: ...
    def release_parameters(self, key: str) -> None: ...

def note_changes(tables: Iterable[ParameterTable]) -> None: ...
