"""`LocalStepsOptimizer`, a Gluon trainer with which the ranks step alone and meet once in each round."""

import pickle
from pathlib import Path
from typing import Any

import numpy

from engine.mxnet._averaging import average, averaging_options, compare_replicas, replica_check
from engine.mxnet._library import mx
from engine.mxnet._operations import like, overwrite
from engine.mxnet._parameters import Parameters
from engine.mxnet._trainer import DistributedTrainer
from engine.training import adapter
from engine.training.adapter import Compressor, NoneCompressor, ProcessSet, global_process_set, local_steps


class LocalStepsOptimizer(DistributedTrainer):
    """A trainer that takes `every` steps of `inner` on each rank alone, and then one of `outer` together.

    Both are MXNet optimizers. The gradient of `outer` is the average of how far the ranks' weights have
    moved. docs/slow-links.md describes the arguments.
    """

    __module__ = "engine.mxnet"

    def __init__(
        self,
        inner: Any,
        params: Parameters,
        every: int = 50,
        outer: Any = None,
        *,
        compression: type[Compressor] = NoneCompressor,
        average_within_hosts: bool = False,
        process_set: ProcessSet = global_process_set,
        prefix: str | None = None,
    ) -> None:
        self._rounds = local_steps.LocalSteps(every, compression, average_within_hosts, process_set, prefix)
        if outer is None:
            outer = mx.optimizer.NAG(
                learning_rate=local_steps.OUTER_RATE, momentum=local_steps.OUTER_MOMENTUM
            )
        for role, each in ("inner", inner), ("outer", outer):
            if not isinstance(each, mx.optimizer.Optimizer):
                raise TypeError(f"{role} must be an mx.optimizer.Optimizer, not {type(each).__name__}")
        where = self._rounds.for_inner() if average_within_hosts else {"process_set": process_set}
        super().__init__(params, inner, **{"prefix": prefix, **where})
        self._outer = mx.optimizer.get_updater(outer)
        self._outer_options = averaging_options(process_set, 1.0, 0, compression)
        self._outer_names = adapter.Namespace(prefix and f"{prefix} outer", process_set)
        self._outer_replicas = replica_check(self._outer_names.name(""), process_set)
        self._starts: dict[str, Any] = {}  # of the parameters that have been trained in this round
        self.steps_in_round = 0

    def step(self, batch_size: int, ignore_stale_grad: bool = False) -> None:
        self._note_starts()
        super().step(batch_size, ignore_stale_grad)
        self._count_step()

    def update(self, batch_size: int, ignore_stale_grad: bool = False) -> None:
        self._note_starts()
        super().update(batch_size, ignore_stale_grad)
        self._count_step()

    def finish_round(self) -> None:
        """End the round now, so that all ranks have the same weights. Every rank calls this."""
        starts = {key: self._starts[key] for key in self._keyed if key in self._starts}
        if starts and self._outer_replicas.count_step():
            compare_replicas(self._outer_replicas, starts)
        with mx.autograd.pause():
            moves = {key: start - self._weight(key).astype(start.dtype) for key, start in starts.items()}
            if adapter.has_peers(self._rounds.process_set):
                average(self._outer_options, moves, self._outer_names.name)
            for index, key in enumerate(self._keyed):
                if key in starts:
                    self._outer(index, moves[key], starts[key])
                    overwrite(self._weight(key), starts[key].astype(self._weight(key).dtype))
        self.steps_in_round, self._starts = 0, {}

    def save_states(self, fname: Any) -> None:
        """Save the inner and outer optimizers and the round. Only this class can load the file."""
        inner = self._updaters[0].get_states(dump_optimizer=True)
        Path(fname).write_bytes(pickle.dumps(self._round_state() | {"inner": inner}))

    def load_states(self, fname: Any) -> None:
        """The file of a plain trainer begins a new round, with a new outer optimizer's state."""
        data = Path(fname).read_bytes()
        state = pickle.loads(data)
        if isinstance(state, dict) and "starts" in state:
            self._set_round_state(state)
            data = state["inner"]
        else:
            self._outer = mx.optimizer.get_updater(self._outer.optimizer)
            self.steps_in_round, self._starts = 0, {}
        self.load_state_dict(data)

    def _round_state(self) -> dict[str, Any]:
        return {
            "version": local_steps.STATE_VERSION,
            "steps": self.steps_in_round,
            "starts": {key: each.asnumpy() for key, each in self._starts.items()},
            "outer": self._outer.get_states(dump_optimizer=True),
        }

    def _set_round_state(self, state: dict[str, Any]) -> None:
        local_steps.check_round_version(state["version"])
        self._outer.set_states(state["outer"])
        self.steps_in_round, self._starts = state["steps"], {}
        for key, values in state["starts"].items():
            weight = self._weight(key)
            self._starts[key] = like(
                mx.nd.array(values, weight.as_nd_ndarray().context, values.dtype), weight
            )

    def _allreduce_grads(self) -> None:
        if self._rounds.average_within_hosts:
            super()._allreduce_grads()

    def _weight(self, key: str) -> Any:
        return self._keyed[key].list_data()[0]

    def _note_starts(self) -> None:
        """The outer optimizer works in float32 at least."""
        with mx.autograd.pause():
            for key, each in self._keyed.items():
                if key not in self._starts and each.grad_req != "null" and each._data is not None:
                    weight = self._weight(key)
                    self._starts[key] = weight.astype(numpy.promote_types(weight.dtype, "float32"))

    def _count_step(self) -> None:
        self.steps_in_round += 1
        if self.steps_in_round >= self._rounds.every:
            self.finish_round()
