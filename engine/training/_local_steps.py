"""Local steps, the method of DiLoCo (Douillard and others, 2023).

In a *round*, each rank takes `every` steps of the *inner* optimizer alone. The *starts* are the weights at
the round's beginning. The starts less the weights are then the gradient of the *outer* optimizer, which is an
ordinary distributed optimizer of the starts, and its result becomes every rank's weights.
"""

from dataclasses import dataclass
from typing import Any

from engine.core.session._process_set import ProcessSet, check_is_process_set, global_process_set
from engine.core.session._runtime import ranks_of_this_host as ranks_of_this_host
from engine.training._arguments import check_count
from engine.training._compression import Compressor
from engine.training._naming import escape, next_label

OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.9  # of the default outer optimizer, which is SGD with Nesterov's momentum
STATE_VERSION = 1  # of what a checkpoint holds of a round


@dataclass
class LocalSteps:
    """The arguments that every framework's `LocalStepsOptimizer` takes."""

    every: int
    compression: type[Compressor]
    average_within_hosts: bool
    process_set: ProcessSet
    prefix: str | None

    def __post_init__(self) -> None:
        check_count("every", self.every, 1)
        check_is_process_set(self.process_set)
        escape(self.prefix)
        if self.average_within_hosts not in (False, True):
            raise TypeError(f"average_within_hosts must be True or False, not {self.average_within_hosts!r}")
        if self.average_within_hosts and self.process_set is not global_process_set:
            raise ValueError("average_within_hosts=True is for the global process set only")

    def for_outer(self) -> dict[str, Any]:
        """The arguments that make the outer optimizer distributed."""
        return {"compression": self.compression, "process_set": self.process_set, "prefix": self.prefix}

    def for_inner(self) -> dict[str, Any]:
        """Likewise for the inner one, with `average_within_hosts`.

        It is numbered in the global set, whose counts a rank that joins an elastic job takes over.
        """
        prefix = next_label("local steps ", global_process_set) if self.prefix is None else self.prefix
        return {"process_set": ranks_of_this_host(), "prefix": prefix}


def check_round_version(version: object) -> None:
    if version != STATE_VERSION:
        raise ValueError("the LocalStepsOptimizer was saved by a later release of the engine; upgrade it")


def sharded_inner_error() -> ValueError:
    return ValueError("LocalStepsOptimizer cannot take an optimizer that has shard_state=True")
