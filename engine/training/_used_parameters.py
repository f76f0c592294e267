"""The used-parameter map, by which the ranks learn which parameters have a gradient on any of them.

The map has one small integer for each parameter, which is the *form* of its gradient, and is reduced with
`Max`. A gradient that only some ranks have then counts as zeros on the others, and one that no rank has
stays absent, as it would in one process. A rank that has joined adds zeros, which change nothing.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from engine.core.calls._reduce_ops import Max
from engine.core.session._process_set import ProcessSet
from engine.core.session._synchronization import synchronize
from engine.training._collectives import numpy_collectives

# SPARSE is for a gradient that may be made dense, since `Max` picks DENSE where the ranks differ. One that
# must stay sparse has the form DENSE plus the number of its sparse dimensions.
ABSENT, SPARSE, DENSE = range(3)
LARGEST_ENTRY = 2**31 - 1


class UsedParameterMap:
    """This rank's part of one exchange. Beside the forms, it may have further sections of integers.

    With `compares`, each entry travels with its complement, so that the maximum also gives the minimum,
    and every rank sees on which entries the ranks differ.
    """

    ROLE = "used parameters"  # in the request's name

    def __init__(self, *sections: Sequence[int], compares: bool = False) -> None:
        self._ends = list(itertools.accumulate(map(len, sections), initial=0))
        own = numpy.fromiter(itertools.chain(*sections), numpy.int32 if compares else numpy.uint8)
        self.entries = numpy.concatenate([own, LARGEST_ENTRY - own]) if compares else own

    def reduce(self, name: str, process_set: ProcessSet) -> Any:
        """Reduce `entries` in place, and return them. A framework with its own scheduler does that itself."""
        return numpy_collectives.allreduce_(self.entries, None, name, Max, 1, 1, process_set)

    def start(self, name: str, process_set: ProcessSet) -> None:
        """Start `reduce`, which `wait` completes."""
        self._handle = numpy_collectives.allreduce_async_(self.entries, None, name, Max, 1, 1, process_set)

    def wait(self) -> Any:
        """Return the reduced entries."""
        return synchronize(self._handle)

    def maxima(self, reduced: Any) -> list[list[int]]:
        """For each section, the highest entries that any rank gave."""
        return self._sections(reduced.tolist())

    def differences(self, reduced: Any) -> list[list[int]]:
        """For each section, whether the ranks gave different entries. It needs `compares`."""
        highest, complements = numpy.split(reduced, 2)
        return self._sections((highest != LARGEST_ENTRY - complements).tolist())

    def _sections(self, values: list[int]) -> list[list[int]]:
        return [values[start:end] for start, end in itertools.pairwise(self._ends)]
