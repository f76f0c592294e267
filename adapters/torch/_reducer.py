"""Hooks on an optimizer's parameters, which feed its ledger."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle, unserializable_hook

from engine.core._runtime import Adasum, Average, overlaps_on_cpu, watch_restarts
from engine.torch._streams import Producers
from engine.torch._transfers import DenseTransfer, Options, SparseTransfer
from engine.training._ledger import ABSENT, DENSE, Ledger, Transfer, split_evenly
from engine.training._naming import keyed

# By id(parameter). A reducer keeps its parameters and their sets alive, so no id here is stale.
_reducers_of: "weakref.WeakValueDictionary[int, weakref.WeakSet[Reducer]]" = weakref.WeakValueDictionary()


def _remove_hooks(hooks: dict[int, list[RemovableHandle]]) -> None:
    for hook in itertools.chain(*hooks.values()):
        hook.remove()


class Reducer:
    """A parameter that several live optimizers hold is not sent during backward, for they would all
    write to its gradient at once. Each reduces it when it steps: averaging twice changes nothing.
    Summing twice does, so with any other op the newest optimizer takes the parameter over.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        named_parameters: Iterable[Any] | None,
        ledger: Ledger,
        options: Options,
        sparse_as_dense: bool,
    ) -> None:
        self.param_groups = param_groups
        self.ledger = ledger
        self.options = options
        self.passes_seen = 0
        self._sparse_as_dense = sparse_as_dense
        self._choose_role()
        self._parameters: list[torch.Tensor] = []
        self._sharers: list[weakref.WeakSet[Reducer]] = []
        self._indices: dict[int, int] = {}  # by id
        self._hooks: dict[int, list[RemovableHandle]] = {}
        self._producers = Producers()
        self._lost: str | None = None  # the key of a parameter that a newer optimizer took over
        weakref.finalize(self, _remove_hooks, self._hooks)

        self._named = keyed(() if named_parameters is None else named_parameters)
        # Reversed, so that a shared parameter goes by its first name.
        self._keys = {id(each): key for key, each in reversed(self._named.items())}
        unnamed = [each for group in param_groups for each in group["params"] if id(each) not in self._keys]
        if named_parameters is not None and unnamed:
            raise ValueError(
                f"named_parameters leaves out {len(unnamed)} of the optimizer's parameters, "
                f"the first of shape {tuple(unnamed[0].shape)}"
            )
        watch_restarts(self)

    def restart(self) -> None:
        for index in self.ledger.begun:  # it may be half reduced
            self._parameters[index].grad = None
        self.ledger.abandon()
        self.passes_seen += 1  # whatever was synchronized no longer counts
        if self.options.process_set.process_set_id is not None and self._lost is None:
            self._choose_role()
            _remove_hooks(self._hooks)
            self._hooks.clear()
            self.refresh()

    def _choose_role(self) -> None:
        """A set that the job is too small for has peers, so that a step fails and does not go on alone."""
        process_set = self.options.process_set
        has_peers = process_set._is_cut_short or (bool(process_set.included()) and len(process_set.ranks) > 1)
        self.communicates = has_peers and self.options.op != Adasum  # its gradients
        self._overlaps_on_cpu = overlaps_on_cpu()
        self.combines_steps = has_peers and self.options.op == Adasum

    def set_groups(self, groups: int | Iterable[Iterable[torch.Tensor]]) -> None:
        if isinstance(groups, int):
            trained = [index for index, each in enumerate(self._parameters) if each.requires_grad]
            units = split_evenly(trained, groups) if groups else []
        else:  # as in Horovod, parameters that this optimizer does not train are passed over
            units = [
                [
                    self._indices[id(each)]
                    for each in group
                    if id(each) in self._indices and each.requires_grad
                ]
                for group in groups
            ]
        for unit in units:
            self.ledger.group(unit)

    def check_in_charge(self) -> None:
        if self._lost is not None:
            raise RuntimeError(
                f"a newer DistributedOptimizer has taken over the parameter {self._lost!r}; "
                "optimizers can share a parameter only with op=Average"
            )

    def refresh(self) -> int:
        trained = 0
        for group_number, group in enumerate(self.param_groups):
            for position, parameter in enumerate(group["params"]):
                index = self._indices.get(id(parameter))
                if index is None:
                    index = self._adopt(
                        parameter, self._keys.get(id(parameter), f"[{group_number}][{position}]")
                    )
                if parameter.requires_grad:
                    trained += 1
                    if self.communicates and index not in self._hooks and not is_lazy(parameter):
                        self._hook(index)
        return trained

    def trained(self) -> dict[str, torch.Tensor]:
        """By the name of its request."""
        self.refresh()
        ledger = self.ledger
        return {
            ledger.namespace.name(ledger.key(index)): parameter
            for index, parameter in enumerate(self._parameters)
            if parameter.requires_grad
        }

    def form(self, index: int) -> int:
        """A sparse gradient's form is DENSE plus the number of its sparse dimensions."""
        grad = self._parameters[index].grad
        if grad is None:
            return ABSENT
        return DENSE + grad.sparse_dim() if grad.is_sparse and not self._sparse_as_dense else DENSE

    def send(self, name: str, indices: Sequence[int], forms: Sequence[int]) -> Transfer:
        parameters = {index: self._parameters[index] for index in indices}
        self._producers.wait_for(indices)
        if max(forms) > DENSE:
            if len(indices) > 1:
                key = self.ledger.key(indices[forms.index(max(forms))])
                raise ValueError(
                    f"the gradient of {key!r} is sparse; leave it out of groups, or set sparse_as_dense"
                )
            return SparseTransfer(name, parameters[indices[0]], forms[0], self.options)
        for parameter in parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return DenseTransfer(name, parameters, self.options)

    def _adopt(self, parameter: torch.Tensor, key: str) -> int:
        nbytes = 0 if is_lazy(parameter) else parameter.nbytes
        index = self._indices[id(parameter)] = self.ledger.add(key, id(parameter), nbytes)
        sharers = _reducers_of.setdefault(id(parameter), weakref.WeakSet())
        for other in list(sharers):
            if self.options.op != Average or other.options.op != Average:
                other.stand_down(key)
        sharers.add(self)
        self._parameters.append(parameter)
        self._sharers.append(sharers)
        return index

    def stand_down(self, key: str) -> None:
        self._lost = key
        _remove_hooks(self._hooks)
        self.ledger.namespace.release()
        for sharers in self._sharers:
            sharers.discard(self)

    def _hook(self, index: int) -> None:
        reference = weakref.ref(self)  # parameters must not keep a discarded optimizer at work

        def before_gradient(_: torch.Tensor) -> None:
            if (reducer := reference()) is not None and index in reducer.ledger.begun:
                reducer._notice_zeroing(index)

        def on_gradient(parameter: torch.Tensor) -> None:
            if (reducer := reference()) is not None:
                reducer.passes_seen += 1
                if on_gpu := parameter.is_cuda:
                    reducer._producers.note(index, parameter.get_device())
                if len(reducer._sharers[index]) == 1:
                    reducer.ledger.record_pass(index, reducer, on_gpu or reducer._overlaps_on_cpu)

        parameter = self._parameters[index]
        self._hooks[index] = [
            parameter.register_hook(unserializable_hook(before_gradient)),  # or pickling would warn
            parameter.register_post_accumulate_grad_hook(on_gradient),
        ]

    def _notice_zeroing(self, index: int) -> None:
        """A module's zero_grad() throws the window away as the optimizer's does, but does not tell us."""
        if all(self._parameters[each].grad is None for each in itertools.chain([index], self.ledger.begun)):
            self.ledger.discard(self)
