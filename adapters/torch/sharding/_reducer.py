"""Reducing gradients to their owners, and giving every rank the owners' gradients or new weights."""

import weakref
from typing import Any

import torch

from engine.torch._aliasing import fills_its_storage
from engine.torch._autograd import collectives
from engine.torch._compiler import not_compiled
from engine.torch._parameters import ParameterRecord
from engine.torch._reducer import Reducer
from engine.torch._tensors import TENSORS
from engine.torch.sharding._state import Shards, shard
from engine.training.adapter import Average, Max, Outcome, Owners, Sum, calls, refusals


class ShardedReducer(Reducer):
    """After `finish`, a gradient is reduced only on its owner.

    Either `gather_gradients` or `drop_other_gradients` must follow.
    """

    shards: Shards
    _reduced: list[ParameterRecord]  # those that have an owner and got a gradient in the last window
    _sent_to: Owners  # where those gradients went. Loading a state deals the parameters anew.
    _are_spent = False  # a step has used those gradients, and the program may have cleared them

    def attach(self, wrapper: torch.optim.Optimizer) -> None:
        """This changes the wrapped optimizer for good, so it comes after all arguments are accepted."""
        self.shards = shard(self.optimizer, self.options.process_set)
        self.shards.follow_ranks()
        self.shards.deal()
        self.shards.wrapped_by(wrapper)
        self._reduced, self.are_scattered, self._sent_to = [], False, self.shards.owners
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []

    def restart(self) -> None:
        for record in self._reduced if self.are_scattered else ():
            record.parameter.grad = None
        self._reduced, self.are_scattered = [], False
        super().restart()

    def discard(self) -> None:
        self.are_scattered = False
        super().discard()

    def _deal(self) -> None:
        self.shards.follow_ranks()
        self.shards.deal()
        self.are_scattered = False
        if not self.tracker.is_pending:
            self._sent_to = self.shards.owners

    def _start_pass(self) -> None:
        self._deal()
        super()._start_pass()

    @not_compiled
    def finish(self, outcome: Outcome) -> list[ParameterRecord]:
        self._deal()
        reduced = super().finish(outcome)
        self._reduced = [each for each in reduced if id(each.parameter) in self._sent_to]
        self.are_scattered, self._are_spent = True, False
        self.follow_owners()
        return reduced

    @not_compiled
    def follow_owners(self) -> None:
        """If a load has changed the owners since the gradients were sent, every rank gets them."""
        if self._sent_to is not self.shards.owners and self._sent_to != self.shards.owners:
            self.gather_gradients()
        self._sent_to = self.shards.owners

    def _owners_of(self, indices: list[int]) -> list[int] | None:
        owners = [self._sent_to.get(id(self._records[index].parameter), -1) for index in indices]
        return None if -1 in owners else owners

    def _owned_records(self) -> list[ParameterRecord]:
        return [each for each in self._records if id(each.parameter) in self.shards.owners]

    def _is_elsewhere(self, record: ParameterRecord) -> bool:
        return self.shards.owners.is_elsewhere(id(record.parameter))

    def _name(self, role: str) -> str:
        return self.tracker.namespace.name(self.tracker.key(0), role)

    def _broadcast(self, role: str, owners: list[int], tensors: list[Any]) -> None:
        flags = calls.GROUPED | calls.IN_PLACE
        calls.broadcast_from_owners(
            TENSORS, flags, tensors, self._name(role), self.options.process_set, owners
        )

    # Between the reduction and the update.

    @not_compiled
    def gather_gradients(self) -> None:
        """Give every rank all reduced gradients. A sparse one is on every rank already."""
        if not self.are_scattered or self._are_spent:
            return
        for record in self._reduced:
            record.owned = None
            if record.parameter.grad is None:
                record.parameter.grad = torch.zeros_like(record.parameter)
        dense = [each for each in self._reduced if not _is_sparse(each)]
        owners = [self._sent_to[id(each.parameter)] for each in dense]
        self._broadcast("gradients", owners, [each.parameter.grad for each in dense])
        self.are_scattered = False

    @not_compiled
    def drop_other_gradients(self) -> None:
        """A gradient that lies in a buffer of the program's must stay there, and is zeroed."""
        for record in self._reduced if self.are_scattered else ():
            grad = record.parameter.grad
            if grad is None or grad.is_sparse:
                continue
            if not self._is_elsewhere(record):
                if self.options.op == Average:
                    record.owned = weakref.ref(grad), self.shards.owners.position.size
            elif fills_its_storage(grad):
                record.parameter.grad = None
            else:
                grad.detach().zero_()

    @not_compiled
    def share_overflow(self) -> None:
        """If any rank has a non-finite gradient, make one such on every rank, without waiting for a GPU."""
        dense = [each.parameter for each in self._reduced if not _is_sparse(each)]
        if not self.are_scattered or not dense:
            return
        carrier = min(dense, key=torch.Tensor.numel)
        own = [
            each.grad.detach()
            for each in dense
            if not self.shards.owners.is_elsewhere(id(each)) and each.grad is not None
        ]
        bounds = [
            bound.to(carrier.device, torch.float32)
            for each in own
            if each.numel()
            for bound in (torch.view_as_real(each) if each.is_complex() else each).aminmax()
        ]
        flag = (
            (torch.stack(bounds) * 0).sum() if bounds else torch.zeros((), device=carrier.device)
        )  # 0 or NaN
        collectives.allreduce_(
            flag, name=self._name("overflow"), op=Sum, process_set=self.options.process_set
        )
        if carrier.grad is None:
            carrier.grad = torch.zeros_like(carrier)
        carrier.grad.detach().add_(flag)

    @not_compiled
    def clip(self, max_norm: float, norm_type: float) -> torch.Tensor:
        """Clip by the global norm, for which the ranks exchange only the norm of each gradient."""
        reduced = set(self._reduced)
        present = [each for each in self._records if each in reduced or each.parameter.grad is not None]
        if not present:
            return torch.tensor(0.0)
        first, owners = present[0].parameter, self.shards.owners
        zero = first.new_zeros((), dtype=torch.promote_types(first.real.dtype, torch.float32))
        norms = torch.stack(
            [
                torch.linalg.vector_norm(each.parameter.grad, norm_type).detach().to(zero)
                if owners.get(id(each.parameter), 0) == owners.position.rank
                else zero
                for each in present
            ]
        )
        collectives.allreduce_(norms, name=self._name("norms"), op=Sum, process_set=self.options.process_set)
        total: torch.Tensor = torch.linalg.vector_norm(norms, norm_type)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for record in present:
            if (grad := record.parameter.grad) is not None:
                grad.detach().mul_(factor.to(grad.device))
        return total

    # The update.

    @not_compiled
    def begin_update(self) -> None:
        self.shards.follow_ranks()
        self.shards.deal()
        if self.communicates:
            self._require_same_origin()
            self.follow_owners()
            self.shards.drop_other_shares()

    @not_compiled
    def end_update(self) -> None:
        """No hook will tell when a pass adds to the gradient of a parameter that has been removed."""
        self._are_spent = True
        self._resume_owned_gradients(set(self._reduced).difference(self._records))

    def _require_same_origin(self) -> None:
        count = self.shards.loaded_count()
        bounds = torch.tensor([count, -count], device="cpu")
        collectives.allreduce_(
            bounds, name=self._name("loaded"), op=Max, process_set=self.options.process_set
        )
        if bounds.sum():
            raise refusals.partly_loaded_error("load it on every rank, or call broadcast_optimizer_state()")

    @not_compiled
    def hide_other_gradients(self, *_: Any) -> None:
        """An optimizer passes over a parameter that has no gradient."""
        for record in self._records:
            if record.parameter.grad is not None and self._is_elsewhere(record):
                self._hidden.append((record.parameter, record.parameter.grad))
                record.parameter.grad = None

    @not_compiled
    def show_other_gradients(self) -> None:
        while self._hidden:
            parameter, grad = self._hidden.pop()
            parameter.grad = grad

    @not_compiled
    def gather_weights(self, *_: Any) -> None:
        reduced = set(self._reduced)
        records = [each for each in self._owned_records() if each.parameter.requires_grad or each in reduced]
        owners = [self.shards.owners[id(each.parameter)] for each in records]
        self._broadcast("weights", owners, [each.parameter for each in records])
        for record in records:  # so that autograd refuses a graph from before the step on every rank
            if self._is_elsewhere(record):
                torch.autograd.graph.increment_version(record.parameter)


def _is_sparse(record: ParameterRecord) -> bool:
    return record.parameter.grad is not None and record.parameter.grad.is_sparse
