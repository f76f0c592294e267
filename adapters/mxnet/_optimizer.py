"""An optimizer that averages each gradient before it uses it, for the Module API."""

from functools import cache, partial
from typing import Any

from engine.mxnet._averaging import average, averaging_options, compare_replicas, replica_check
from engine.mxnet._library import HAS_COUNTED_NAMES, mx
from engine.training import adapter
from engine.training.adapter import Compressor, NoneCompressor, Options, ProcessSet, global_process_set

_STATE_VERSION = 1  # the version of the pickles that `Trainer.save_states` writes
# An optimizer sees updates and not steps, so each weight has its own count. The counts are kept here
# since one rank alone may replace its optimizer, by loading its states.
_check_of_weight = cache(replica_check)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Wraps an optimizer and averages its gradients. Attribute reads and writes go to the wrapped one."""

    __module__ = "engine.mxnet"

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        *,
        compression: type[Compressor] = NoneCompressor,
    ) -> None:
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(f"expected an mx.optimizer.Optimizer, not {type(optimizer).__name__}")
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("the optimizer is a DistributedOptimizer already")
        options = averaging_options(process_set, gradient_predivide_factor, num_groups, compression)
        self._wrap(optimizer, options, adapter.next_label("#optimizer", process_set))

    def _wrap(self, optimizer: Any, options: Options, label: str) -> None:
        self.__dict__.update(_optimizer=optimizer, _options=options, _label=label, _keys={}, _keyed=None)

    def __getattr__(self, name: str) -> Any:
        if "_optimizer" not in vars(self):  # this happens during unpickling
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        process_set = self._options.process_set
        return {
            "version": _STATE_VERSION,
            "optimizer": self._optimizer,
            "label": self._label,
            "ranks": None if process_set is global_process_set else process_set.ranks,
            "predivide": self._options.predivide,
            "groups": self._options.groups,
            "compression": self._options.compression,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise ValueError("the optimizer was saved by a later release of the engine; upgrade it")
        process_set = (
            global_process_set if state["ranks"] is None else adapter.registered_process_set(state["ranks"])
        )
        self._wrap(
            state["optimizer"],
            averaging_options(
                process_set, state["predivide"], state["groups"], state.get("compression", NoneCompressor)
            ),
            state["label"],
        )

    def _key(self, index: int | str) -> str:
        """Return a key for the parameter that is the same on every rank.

        The index will not do, because MXNet 1.9 numbers parameters by their sorted names, which may differ
        between ranks.
        """
        parameters = self._optimizer.param_dict
        if HAS_COUNTED_NAMES and parameters is not self._keyed:
            keys = adapter.renumbered({each.name for each in parameters.values()})
            by_index = {index: keys[each.name] for index, each in parameters.items()}
            self.__dict__.update(_keyed=parameters, _keys=by_index if len(keys) == len(by_index) else {})
        return str(self._keys.get(index, index))

    def _average(self, index: Any, weight: Any, grad: Any) -> None:
        if not adapter.has_peers(self._options.process_set):
            return
        if not isinstance(index, list | tuple):
            index, weight, grad = [index], [weight], [grad]
        if adapter.replica_check_interval():
            for each, array in zip(index, weight, strict=True):
                self._check_replicas(each, array)
        gradients = {self._key(each): gradient for each, gradient in zip(index, grad, strict=True)}
        average(self._options, dict(sorted(gradients.items())), partial(adapter.request_name, self._label))

    def _check_replicas(self, index: int | str, weight: Any) -> None:
        key = self._key(index)
        check = _check_of_weight(adapter.request_name(self._label, key), self._options.process_set)
        if check.count_step():
            name = getattr(self._optimizer.param_dict.get(index), "name", key)
            compare_replicas(check, {self._optimizer.idx2name.get(index, name): weight})

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._average(index, weight, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: dict[Any, float]) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: dict[Any, float]) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)
