"""Adding, finding and removing process sets while the engine runs."""

from collections.abc import Iterable

from engine.core.session._process_set import (
    ProcessSet,
    as_process_set,
    check_is_process_set,
    global_process_set,
)
from engine.core.session._runtime import elastic, running


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set of ranks. Every rank of the job calls this, members or not."""
    process_set = as_process_set(process_set)
    session, job = running(), elastic()
    if job is None or not job.sets.claim(process_set):
        session.add([process_set], "add_process_set")
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set, on every rank of the job. Return False for the global set or an unregistered one."""
    check_is_process_set(process_set)
    session = running()
    if not process_set.process_set_id:
        return False
    # Look the set up by id, because two objects may share one id in an elastic job.
    session.remove(session.sets[process_set.process_set_id])
    return True


def registered_process_set(ranks: list[int]) -> ProcessSet:
    for each in (global_process_set, *running().added_sets.values()):
        if each.ranks == ranks:
            return each
    raise ValueError(f"no process set has the ranks {ranks}; register it first")
