"""Starting the engine for a generation of an elastic job."""

import os
from collections.abc import Callable, Sequence

from engine._errors import PeerError
from engine._settings import Settings
from engine.core.session._elastic_sets import ElasticSets, publish
from engine.core.session._fabrics import Topology
from engine.core.session._process_set import ProcessSet, global_process_set
from engine.core.session._session import Session
from engine.net._launchers import find_launch, find_placement
from engine.net._membership import Member
from engine.net._placement import Placement
from engine.net._protocol import derive_secret


class _SlotTopology(Topology):
    """A topology in which this process's local rank is its slot.

    Programs choose a GPU by local rank, so a new worker must get the local rank of the one it replaces.
    """

    def __init__(self, hosts: list[int], rank: int, slot: int) -> None:
        super().__init__(hosts)
        self.rank, self.slot = rank, slot

    def local_rank(self, rank: int) -> int:
        return self.slot if rank == self.rank else super().local_rank(rank)


class Elastic:
    def __init__(self) -> None:
        self.member = Member()
        self.sets = ElasticSets()

    def start(
        self,
        settings: Settings,
        static_sets: Sequence[ProcessSet],
        open_session: Callable[[Placement, Settings], Session],
    ) -> Session:
        """Try one generation after another, until all ranks of one have started or the launcher gives up."""
        while True:
            self.member.join()
            try:
                return self._start_generation(settings, static_sets, open_session)
            except PeerError as error:
                self.member.report(error)

    def _start_generation(
        self,
        settings: Settings,
        static_sets: Sequence[ProcessSet],
        open_session: Callable[[Placement, Settings], Session],
    ) -> Session:
        placement = find_placement(find_launch(os.environ, settings), None, settings)
        secret = derive_secret(placement.secret, b"generation %d" % self.member.generation)
        seconds = min(settings.start_timeout, self.member.init_timeout)
        session = open_session(
            placement._replace(secret=secret),
            settings._replace(start_timeout=seconds),
        )
        try:
            if session.topology.local_size(session.rank) == int(os.environ["HOROVOD_LOCAL_SIZE"]):
                slot = int(os.environ["HOROVOD_LOCAL_RANK"])
                session.topology = _SlotTopology(session.topology.hosts, session.rank, slot)
                publish(session, global_process_set)
            self.sets.register(session, static_sets)
        except BaseException:
            session.close()
            raise
        return session
