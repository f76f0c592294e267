"""What a custom call does: its descriptor, the shapes of its results, and its gradient."""

import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.backends._interface import Kind
from engine.core.calls._error_messages import BY_OWNER, collective, label
from engine.core.calls._reduce_ops import IN_INT8, Average, Sum
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.training._used_parameters import UsedParameterMap
from engine.training.xla._descriptor import Action, encode

Shape = tuple[Any, ...]
Rows = tuple[tuple[int, ...], ...]  # for each tensor, a number for each rank
_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "op": operator.index,
    "root_rank": operator.index,
    "prescale": float,
    "postscale": float,
}


@dataclass(frozen=True)
class XlaCall:
    """One collective in a compiled program. Equal calls can share a compilation."""

    kind: Kind
    process_set_id: int
    ranks: tuple[int, ...]
    position: int
    suits_any_ranks: bool  # whether it stays right when an elastic job changes size
    name: str = ""
    grouped: bool = False
    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: int = 0
    sent: Rows = ()  # empty for equal parts
    received: Rows = ()  # likewise
    owners: tuple[int, ...] = ()  # each tensor's root within the set, which makes an allreduce a reduce
    paths: tuple[str, ...] = ()  # of the tensors, for messages
    structure: int = 0  # a checksum on which the ranks must agree
    horovod_gradient: bool = False  # see `transposed`
    in_place: bool = False  # whether XLA should give the operands' memory to the results

    @classmethod
    def within(cls, process_set: ProcessSet, kind: Kind, name: str | None, **fields: Any) -> "XlaCall":
        """Make a call of a process set that this rank is a member of, from arguments that are valid."""
        fields |= {key: plain(fields[key]) for key, plain in _NUMBERS.items() if key in fields}
        place = process_set.process_set_id or 0, tuple(process_set.ranks), process_set.rank() or 0
        # Other calls have the ranks in their shapes, or have an id that a later process set may take.
        suits_any_ranks = kind in (Kind.ALLREDUCE, Kind.BROADCAST) and process_set is global_process_set
        return cls(kind, *place, suits_any_ranks, name or "", **fields)

    def __str__(self) -> str:
        return label(self.kind, self.grouped, self.name, BY_OWNER if self.owners else 0)

    @property
    def keeps_shapes(self) -> bool:
        """Whether each result has its operand's shape, and so can take its memory."""
        return self.kind in (Kind.ALLREDUCE, Kind.BROADCAST)

    @property
    def is_linear(self) -> bool:
        return self.op % IN_INT8 in (Average, Sum)

    def descriptor(self, tensors: int) -> bytes:
        suits_any_ranks = self.suits_any_ranks and not self.owners
        return encode(
            Action.COLLECTIVE,
            self.process_set_id,
            tensors,
            kind=self.kind,
            grouped=self.grouped,
            op=self.op,
            root=self.root_rank,
            structure=self.structure,
            position=0 if suits_any_ranks else self.position,
            prescale=self.prescale,
            postscale=self.postscale,
            ranks=() if suits_any_ranks else self.ranks,
            sent=self.owners or [*itertools.chain(*self.sent)],
            received=[*itertools.chain(*self.received)],
            name=self.name,
            notes={"paths": self.paths},
        )

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        if self.keeps_shapes:
            return list(shapes)
        return [(self._result_rows(index, shape[0]), *shape[1:]) for index, shape in enumerate(shapes)]

    def _result_rows(self, index: int, rows: int | None) -> int | None:
        """In TensorFlow, a dimension may be unknown until the program is compiled."""
        if self.received:
            return sum(self.received[index])
        if rows is None:
            return None
        if self.kind == Kind.REDUCESCATTER:
            return self._shares(rows)[self.position]
        return rows * len(self.ranks) if self.kind == Kind.ALLGATHER else rows

    def _shares(self, rows: int) -> tuple[int, ...]:
        share, spare = divmod(rows, len(self.ranks))
        return tuple(share + (position < spare) for position in range(len(self.ranks)))

    def derived(self, role: str, indices: Sequence[int]) -> "XlaCall":
        """The same collective on some of the tensors, under a name that no other call matches by mistake."""

        def chosen(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return values and tuple(values[index] for index in indices)

        name = f"{self.name} ({role} of {collective(self.kind, self.grouped)})".lstrip()
        lists: Any = {key: chosen(getattr(self, key)) for key in ("sent", "received", "owners", "paths")}
        return replace(self, name=name, **lists)

    def transposed(
        self,
        run: Callable[["XlaCall", list[Any]], Sequence[Any]],
        gradients: list[Any],
        shapes: Sequence[Shape],
        where: Callable[[bool, Any, int], Any],
    ) -> Sequence[Any]:
        """The gradients of the operands, which have `shapes`, from those of the results.

        They are those of the sum of all ranks' losses. With `horovod_gradient`, allgather and broadcast
        divide them by the number of ranks, and reducescatter multiplies them by it, as Horovod does.
        """
        if self.owners:
            raise TypeError("an optimizer's step has no gradient with shard_state=True")
        size, op = len(self.ranks), Average if self.horovod_gradient else Sum
        changed = functools.partial(replace, self, sent=(), received=(), root_rank=0)
        if self.kind == Kind.ALLREDUCE:
            return run(self, gradients)
        if self.kind == Kind.ALLTOALL:
            return run(changed(sent=self.received, received=self.sent), gradients)
        if self.kind == Kind.REDUCESCATTER:
            if not self.is_linear:
                raise LookupError("reducescatter has a gradient only with op=Average or op=Sum")
            scale = self.prescale * self.postscale * size ** (self.horovod_gradient - (self.op == Average))
            rows = [shape[0] for shape in shapes]
            shares = () if None in rows else tuple(map(self._shares, rows))
            gather = changed(kind=Kind.ALLGATHER, op=Average, prescale=1.0, postscale=1.0, received=shares)
            return run(gather, gradients if scale == 1 else [each * scale for each in gradients])
        changed = functools.partial(changed, op=op, suits_any_ranks=False, horovod_gradient=False)
        if self.kind == Kind.BROADCAST:
            # Plain zeros would make a second derivative leave out its collective on all ranks but the root.
            is_root = self.ranks[self.position] == self.root_rank
            return [where(is_root, each, 0) for each in run(changed(kind=Kind.ALLREDUCE), gradients)]
        if all(rows == self._shares(sum(rows)) for rows in self.received):
            return run(changed(kind=Kind.REDUCESCATTER), gradients)
        ends = [(sum(rows[: self.position]), sum(rows[: self.position + 1])) for rows in self.received]
        totals = run(changed(kind=Kind.ALLREDUCE), gradients)
        return [total[start:end] for total, (start, end) in zip(totals, ends, strict=True)]


def checksum_of(paths: Sequence[str]) -> int:
    return zlib.crc32("\0".join(paths).encode())


def agreement_descriptor(
    used: UsedParameterMap, name: str, process_set: ProcessSet, paths: Sequence[str]
) -> bytes:
    """Describe a call that fails unless all ranks have this used-parameter map. It has no tensors."""
    set_id = process_set.process_set_id or 0
    return encode(Action.AGREEMENT, set_id, 0, sent=used.entries.tolist(), name=name, notes={"paths": paths})


def rank_info_descriptor(question: int, process_set_id: int) -> bytes:
    """Describe a call whose one result is an int32."""
    return encode(Action.RANK_INFO, process_set_id, 0, kind=question)


def replicas_descriptor(label: str, process_set: ProcessSet, paths: Sequence[str], moment: str) -> bytes:
    """Describe a call that counts a step of the `ReplicaCheck` with that label, on the parameters."""
    set_id, notes = process_set.process_set_id or 0, {"paths": paths, "moment": moment}
    return encode(Action.CHECK_REPLICAS, set_id, len(paths), name=label, notes=notes)
