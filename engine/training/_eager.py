"""A distributed optimizer's step, for a framework that hands over all gradients together and has no graph."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from engine.core.calls import _calls
from engine.core.session._runtime import watch_restarts
from engine.training._collectives import Collectives
from engine.training._compression import with_compression
from engine.training._options import Options
from engine.training._reducer import Reducer
from engine.training._replicas import ReplicaCheck, replica_check_interval
from engine.training._used_parameters import ABSENT, DENSE


class EagerReducer(Reducer):
    """Adds up backward passes, reduces their gradients as dense tensors, and checks the replicas."""

    def __init__(self, collectives: Collectives[Any], options: Options) -> None:
        super().__init__(options)
        self._collectives = collectives
        self._replicas = ReplicaCheck(self.label, options.process_set)
        # For each list of variables, this holds the number of passes so far and the gradient sums.
        self._sums: dict[tuple[int, ...], tuple[int, list[Any]]] = {}
        watch_restarts(self)

    def restart(self) -> None:
        self._sums.clear()  # a rank that is new to the job has no sums, so all start again

    def apply(
        self, gradients: Sequence[Any], variables: Sequence[Any], apply: Callable[[list[Any]], Any]
    ) -> Any:
        """Call `apply` with the reduced gradients, unless more passes are to come first."""
        passes = self.options.passes
        if passes > 1:
            key = tuple(map(self.identity, variables))
            made, sums = self._sums.pop(key, (0, [None] * len(variables)))
            gradients = [self._added(total, new) for total, new in zip(sums, gradients, strict=True)]
            if made + 1 < passes:
                self._sums[key] = made + 1, gradients
                return None
            if self.options.average_passes:
                gradients = [None if each is None else each / passes for each in gradients]
        result, _ = self.update(gradients, variables, apply)
        if replica_check_interval():
            self._check_replicas(self.shared(variables))
        return result

    def _check_replicas(self, variables: Sequence[Any]) -> None:
        self._replicas.after_step(lambda: ((self.path(each), self.host_array(each)) for each in variables))

    @abstractmethod
    def zeros(self, variable: Any) -> Any:
        """Return the zeros that this rank sends for a gradient that only other ranks have."""

    @abstractmethod
    def host_array(self, variable: Any) -> Any:
        """The variable's bits as a NumPy array, for the replica check."""

    def dense(self, gradient: Any) -> Any:
        return gradient

    def _added(self, total: Any, gradient: Any) -> Any:
        if gradient is None:
            return total
        if total is None:
            return self.copy(self.dense(gradient))
        total += self.dense(gradient)
        return total

    def _form(self, gradient: Any) -> int:
        return ABSENT if gradient is None else DENSE

    def _in_form(self, gradient: Any, variable: Any, form: int) -> Any:
        return self.zeros(variable) if gradient is None else self.dense(gradient)

    def _divided(self, gradient: Any) -> Any:
        return gradient / self.options.process_set.size()

    def _allreduce(self, gradients: list[Any], name: str, op: int, owners: tuple[int, ...]) -> list[Any]:
        options = self.options
        if owners:
            arguments = name, options.process_set, owners, op, *options.scale_factors
            send = functools.partial(_calls.reduce_to_owners, self._collectives._arrays, _calls.GROUPED)
            return with_compression(options.compression, gradients, lambda sent: send(sent, *arguments))
        return self._collectives.grouped_allreduce(
            gradients, None, name, options.compression, op, *options.scale_factors, options.process_set
        )
