"""The arguments that every framework's distributed optimizer takes, checked in one place."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy

from engine._errors import warn
from engine.core.calls._reduce_ops import Adasum, Average, Sum
from engine.core.session._process_set import ProcessSet, check_is_process_set, global_process_set
from engine.training._arguments import check_count
from engine.training._compression import Compressor, Int8WithErrorFeedback, NoneCompressor, is_int8, op_with


@dataclass
class Options:
    """How gradients are reduced. A subclass may allow other ops."""

    OPS: ClassVar[dict[str, int]] = {"Average": Average, "Sum": Sum, "Adasum": Adasum}

    compression: type[Compressor] = NoneCompressor
    sparse_as_dense: bool = False
    op: int = Average
    predivide: float = 1.0
    groups: int | Sequence[Sequence[Any]] = 0  # a number of groups, or the parameters of each
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    prefix: str | None = None
    passes: int = 1
    average_passes: bool = False
    shard_state: bool = False
    scale_factors: tuple[float, float] = field(init=False)  # an allreduce's prescale and postscale

    def __post_init__(self) -> None:
        check_is_process_set(self.process_set)
        if self.op not in self.OPS.values():
            *others, last = self.OPS
            raise ValueError(f"op must be {', '.join(others)} or {last}, not {self.op!r}")
        if not isinstance(self.predivide, numbers.Real) or not 0 < self.predivide < math.inf:
            raise ValueError(f"gradient_predivide_factor must be above 0 and finite, not {self.predivide!r}")
        if self.predivide != 1 and self.op != Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if self.shard_state not in (False, True):
            raise TypeError(f"shard_state must be True or False, not {self.shard_state!r}")
        if self.op not in (Average, Sum) and (self.shard_state or is_int8(self.compression)):
            name = next(name for name, op in self.OPS.items() if op == self.op)
            choice = "shard_state=True" if self.shard_state else "Compression.int8"
            raise ValueError(f"{choice} needs op=Average or op=Sum, not op={name}")
        if is_int8(self.compression):
            if self.shard_state:
                raise ValueError(
                    "Compression.int8 does not go with shard_state=True, which sends the weights in full; "
                    "on a slow link, leave out shard_state"
                )
            self.compression = Int8WithErrorFeedback
        check_passes(self.passes)
        if not (hasattr(self.compression, "compress") and hasattr(self.compression, "decompress")):
            raise TypeError(
                f"compression must be a compressor, such as Compression.fp16, not {self.compression!r}"
            )
        self.groups = _checked_groups(self.groups, self.is_parameter)
        self.scale_factors = 1 / self.predivide, self.predivide

    @cached_property
    def op_for_core(self) -> int:
        return op_with(self.compression, self.op)

    @staticmethod
    def is_parameter(value: Any, /) -> bool:
        """Whether the value may be a member of a group."""
        return not isinstance(value, str)

    @classmethod
    def from_arguments(
        cls,
        *,
        compression: type[Compressor] = NoneCompressor,
        sparse_as_dense: bool = False,
        gradient_predivide_factor: float = 1.0,
        op: int = Average,
        backward_passes_per_step: int = 1,
        average_aggregated_gradients: bool = False,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
        prefix: str | None = None,
        shard_state: bool = False,
    ) -> "Options":
        """Take the arguments under the names that Horovod gives them."""
        if num_groups:
            warn("num_groups is deprecated; use groups", DeprecationWarning)
        return cls(
            compression=compression,
            sparse_as_dense=sparse_as_dense,
            op=op,
            predivide=gradient_predivide_factor,
            groups=(num_groups or 0) if groups is None else groups,
            process_set=process_set,
            scale_local_gradients=scale_local_gradients,
            prefix=prefix,
            passes=backward_passes_per_step,
            average_passes=average_aggregated_gradients,
            shard_state=shard_state,
        )

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **further: Any) -> "Options":
        """Call `from_arguments` with the matching names among the `locals()` of a public function."""
        return cls.from_arguments(**{name: arguments[name] for name in _NAMES & arguments.keys()}, **further)


_NAMES = inspect.signature(Options.from_arguments).parameters.keys()


def check_passes(passes: object) -> None:
    check_count("backward_passes_per_step", passes, 1)


def _checked_groups(groups: Any, is_parameter: Callable[[Any], bool]) -> int | list[list[Any]]:
    if isinstance(groups, numbers.Integral) and int(groups) >= 0:
        return int(groups)
    if isinstance(groups, list | tuple) and all(map(_is_collection, groups)):
        lists = [list(group) for group in groups]
        if all(is_parameter(member) for group in lists for member in group):
            return lists
    raise ValueError(f"groups must be a number of groups, or a list of lists of parameters, not {groups!r}")


def _is_collection(value: object) -> bool:
    """Whether the value can be a group. A tensor is iterable too, but it is a single parameter."""
    return isinstance(value, Iterable) and not hasattr(value, "dtype")


def split_evenly(indices: Sequence[int], groups: int) -> list[list[int]]:
    """Cut the indices into that many runs of nearly equal length, leaving out empty ones."""
    return [part.tolist() for part in numpy.array_split(numpy.array(indices, int), groups) if len(part)]
