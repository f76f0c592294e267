"""Taking the process sets of an elastic job from one generation to the next.

A set keeps its object, its id and its rank numbers. While the job is too small for it, it is registered with
no members, and using it raises. A new rank receives the others' sets when it joins, and claims each one when
its program asks for a set with the same ranks. A training function that runs again claims them likewise.
"""

from collections.abc import Sequence

from engine.core.calls import _set_registry
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.core.session._session import Session


class ElasticSets:
    def __init__(self) -> None:
        self.is_late = False  # whether this is a new rank that is still catching up with the others' program
        self._kept: dict[int, ProcessSet] | None = None
        self._unclaimed: dict[tuple[int, ...], ProcessSet] = {}

    def keep(self, session: Session) -> None:
        self._kept = session.added_sets

    def register(self, session: Session, static_sets: Sequence[ProcessSet]) -> None:
        """Register the job's sets in a new `Session`, which has only the global set. All ranks call this."""
        kept = self._kept
        own = None if kept is None else [(number, each.ranks) for number, each in sorted(kept.items())]
        listed = next((each for each in session._agree("init", [], own) if each is not None), None)
        if listed is None:
            return session.add(static_sets, "init")
        known = {tuple(each.ranks): each for each in (kept or {}).values()}
        self._unclaimed = {tuple(ranks): known.get(tuple(ranks)) or ProcessSet(ranks) for _, ranks in listed}
        for (number, _), process_set in zip(listed, self._unclaimed.values(), strict=True):
            _register_as(session, process_set, number)
        self.is_late |= kept is None
        for process_set in static_sets:
            if not self.claim(process_set):
                session.add([process_set], "init")

    def claim(self, process_set: ProcessSet) -> bool:
        """Return whether the job already has this set, and if so make the object an alias of it."""
        carried = self._unclaimed.pop(tuple(process_set.ranks), None)
        if carried is not None and carried.process_set_id is not None:
            process_set.__dict__ = carried.__dict__
            return True
        if self.is_late:
            raise ValueError(
                f"the job that this rank is joining has no process set with the ranks {process_set.ranks}; "
                "make a set that depends on the job's size inside the function that elastic.run wraps"
            )
        return False


def _register_as(session: Session, process_set: ProcessSet, number: int) -> None:
    """Register a set under its old id, because graphs refer to it by that."""
    if process_set.ranks[-1] >= session.size:
        process_set.process_set_id, process_set._global_rank = number, session.rank
        session.sets[number] = process_set
        publish(session, process_set)
        return
    gaps = [each for each in range(number) if each not in session.sets]
    session.sets.update(dict.fromkeys(gaps, global_process_set))
    try:
        session._register(process_set)
    finally:
        for each in gaps:
            del session.sets[each]


def publish(session: Session, process_set: ProcessSet) -> None:
    topology, rank = session.topology, session.rank
    _set_registry.publish(process_set, rank, topology.local_rank(rank), topology.local_size(rank))
