"""The GPU streams on which gradients were computed.

A gradient is often sent from another one's hook. Autograd may have computed the two on different streams.
"""

from collections.abc import Iterable
from typing import Any

import torch

from engine.torch._tensors import TENSORS


class Producers:
    def __init__(self) -> None:
        self._unsent: dict[int, tuple[int, int]] = {}  # by gradient: its GPU, and its stream's address
        self._streams: dict[tuple[int, int], Any] = {}  # the objects, which are slow to make

    def note(self, index: int, gpu: int) -> None:
        """The current stream has just added to that gradient."""
        self._unsent[index] = producer = gpu, TENSORS.stream(None, gpu)
        if producer not in self._streams:
            self._streams[producer] = torch.cuda.current_stream(gpu)

    def wait_for(self, indices: Iterable[int]) -> None:
        """Order the current streams after those that computed the gradients."""
        if self._unsent:
            for gpu, stream in {self._unsent.pop(index) for index in indices if index in self._unsent}:
                if stream != TENSORS.stream(None, gpu):
                    torch.cuda.current_stream(gpu).wait_stream(self._streams[gpu, stream])
