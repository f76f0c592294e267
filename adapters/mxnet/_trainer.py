"""Gluon's trainer, on gradients that are averaged over the ranks."""

import functools
from pathlib import Path
from typing import Any

from engine.mxnet._averaging import average, averaging_options, compare_replicas, replica_check
from engine.mxnet._collectives import allreduce_
from engine.mxnet._library import HAS_COUNTED_NAMES, mx
from engine.mxnet._optimizer import DistributedOptimizer
from engine.mxnet._parameters import Parameters, as_given, refuse_sparse
from engine.mxnet._sharding import Shards, require_suitable
from engine.training import adapter
from engine.training.adapter import Compressor, NoneCompressor, ProcessSet, global_process_set


class DistributedTrainer(mx.gluon.Trainer):
    """A `gluon.Trainer` whose `step()` and `allreduce_grads()` average the gradients, without waiting."""

    __module__ = "engine.mxnet"
    _optimizer: Any
    _updaters: list[Any]

    def __init__(
        self,
        params: Parameters,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: type[Compressor] = NoneCompressor,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        *,
        shard_state: bool = False,
    ) -> None:
        self._options = averaging_options(
            process_set, gradient_predivide_factor, num_groups, compression, shard_state
        )
        if isinstance(optimizer, DistributedOptimizer):
            adapter.warn(
                "DistributedTrainer averages the gradients itself, so it unwraps the DistributedOptimizer"
            )
            optimizer = optimizer._optimizer
        given = as_given(params)
        for key, parameter in given.items():
            if not isinstance(parameter, mx.gluon.Parameter):
                raise ValueError(f"{key!r} is a {type(parameter).__name__}, not a Gluon parameter")
            refuse_sparse(key, "parameter", parameter._stype)
            refuse_sparse(key, "gradient of", parameter._grad_stype)
        # Use a plain trainer's order, so that either kind of trainer can load the other's states.
        ordered = [given[key] for key in (sorted(given) if hasattr(params, "keys") else given)]
        super().__init__(list(dict.fromkeys(ordered)), optimizer, optimizer_params, kvstore=None)
        for parameter in self._params:
            # Only a kvstore needs this reference, and in MXNet 1.9 it keeps the trainer alive.
            parameter._set_trainer(None)
        if len(self._updaters) > 1:
            raise ValueError("the parameters are on several devices; give each rank one")

        self._engine_shards: Shards | None = None
        self._needs_all_gradients = False
        if shard_state:
            require_suitable(self._optimizer)
            self._engine_shards = Shards(self, process_set)

        self._namespace = adapter.Namespace(prefix, process_set)
        self._keyed = self._namespace.claim_all(adapter.stable_keys(given, HAS_COUNTED_NAMES))
        self._all_fresh: Any = None
        self._replicas = replica_check(self._namespace.name(next(iter(self._keyed), "")), process_set)

    def allreduce_grads(self) -> None:
        """With `shard_state` too, this gives every rank all gradients, so that the program can clip them."""
        self._needs_all_gradients = True
        try:
            super().allreduce_grads()
        finally:
            self._needs_all_gradients = False

    def save_states(self, fname: Any) -> None:
        shards = self._engine_shards
        if shards is None or shards.owners.position.size == 1:
            super().save_states(fname)
        else:
            Path(fname).write_bytes(shards.share())

    def load_states(self, fname: Any) -> None:
        super().load_states(fname)
        if self._engine_shards is not None:
            self._engine_shards.note_loaded()

    def load_state_dict(self, full: bytes) -> None:
        """Load a result of `full_state_dict`, which may come from any number of ranks."""
        self._updaters[0].set_states(full)
        self._optimizer = self._updaters[0].optimizer
        self._optimizer.param_dict = dict(enumerate(self._params))
        if self._engine_shards is not None:
            self._engine_shards.note_loaded()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        if (shards := self._engine_shards) is not None:
            shards.follow_ranks()
        if shards is None or not adapter.has_peers(self._options.process_set):
            return super()._update(ignore_stale_grad)  # type: ignore[no-any-return]
        parameters, updaters = list(self._keyed.values()), self._updaters
        shards.deal(parameters)
        shards.drop_other_shares()
        self._updaters = [functools.partial(shards.update, updaters[0])]
        try:
            super()._update(ignore_stale_grad)
        finally:
            self._updaters = updaters
        shards.broadcast_weights(parameters, self._namespace.name(next(iter(self._keyed), ""), "weights"))

    def _owners(self) -> dict[str, int] | None:
        """The owner of each key, or None if every rank needs all gradients, as a loss scaler does."""
        if self._engine_shards is None or self._needs_all_gradients or hasattr(self, "_amp_loss_scaler"):
            return None
        # A gradient that is added to would carry this step's result, which only its owner has, into the next.
        if any(each.grad_req == "add" for each in self._params):
            return None
        owners = self._engine_shards.deal(list(self._keyed.values()))
        return {key: owners[id(each)] for key, each in self._keyed.items() if id(each) in owners}

    def _allreduce_grads(self) -> None:
        if not adapter.has_peers(self._options.process_set):
            return
        if self._replicas.count_step():
            created = {key: each for key, each in self._keyed.items() if each._data is not None}
            compare_replicas(self._replicas, {key: each.list_data()[0] for key, each in created.items()})
        trained = {key: each for key, each in self._keyed.items() if each.grad_req != "null"}
        if trained:
            gradients = {key: each.list_grad()[0] for key, each in self._used_parameters(trained).items()}
            average(self._options, gradients, self._namespace.name, self._owners())

    def _used_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters whose gradient is fresh on any rank. A stale gradient counts as zeros.

        Only a rank that has stale gradients needs the result of the allreduce, so the others do not wait.
        """
        fresh = [each.list_data()[0]._fresh_grad for each in parameters.values()]
        own = adapter.UsedParameterMap(fresh)
        name = self._namespace.name(next(iter(self._keyed)), own.ROLE)
        if all(fresh) and self._all_fresh is not None and len(self._all_fresh) == len(fresh):
            entries = self._all_fresh
        else:
            entries = mx.nd.array(own.entries, mx.cpu(), own.entries.dtype)
        allreduce_(entries, name=name, op=adapter.Max, process_set=self._options.process_set)
        if all(fresh):
            self._all_fresh = entries
            return parameters
        used, (maxima,) = {}, own.maxima(entries.asnumpy())
        for (key, parameter), here, anywhere in zip(parameters.items(), fresh, maxima, strict=True):
            if anywhere:
                used[key] = parameter
            if anywhere and not here:
                if parameter.grad_req == "write":
                    gradient = parameter.list_grad()[0].as_nd_ndarray()
                    with mx.autograd.pause(), mx.np_shape(True):
                        mx.nd.zeros_like(gradient, out=gradient)
                parameter.list_data()[0]._fresh_grad = True
        return used
