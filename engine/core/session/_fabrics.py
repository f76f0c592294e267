"""Finding the other ranks, and choosing the back ends that will carry the job's data."""

import functools
import operator
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from engine._cores import usable_cores
from engine._settings import Settings
from engine._threads import OnFailure
from engine.backends._interface import Fabric
from engine.backends._mapping import new_memory_file
from engine.backends.shm._backend import ShmFabric
from engine.net._placement import Placement, host, machine
from engine.net._protocol import derive_secret
from engine.net._rendezvous import rendezvous


class Topology:
    def __init__(self, hosts: list[int]) -> None:
        self.hosts = hosts  # the host number of each rank

    def local_size(self, rank: int) -> int:
        return self.hosts.count(self.hosts[rank])

    def local_rank(self, rank: int) -> int:
        return self.hosts[:rank].count(self.hosts[rank])

    def across(self, rank: int) -> list[int]:
        """The hosts that have a process with that rank's local rank."""
        local_rank = self.local_rank(rank)
        return [each for each, size in Counter(self.hosts).items() if size > local_rank]

    def is_homogeneous(self) -> bool:
        return len(set(Counter(self.hosts).values())) == 1


class Opened(NamedTuple):
    fabric: Fabric
    topology: Topology
    network: str | None = None
    disown: Sequence[Callable[[], None]] = ()  # callbacks to run in a forked child
    # Call this only once all ranks of the host are present, or the missing ones would count as dead.
    start: Callable[[OnFailure], None] = lambda on_failure: None


@contextmanager
def open_fabric(placement: Placement, settings: Settings, undo: ExitStack) -> Iterator[Opened]:
    """Open the fabric. The caller starts its engine in the block, whose exit waits for the host's ranks."""
    rank, all_ranks = placement.rank, list(range(placement.size))
    if not placement.addresses:
        with rendezvous(rank, all_ranks, placement.secret, settings, new_memory_file) as shared:
            memory = undo.enter_context(shared.memory)
            if placement.size == 1 or (shared.is_one_host and settings.backend in ("auto", "shm")):
                size = placement.size
                fabric = ShmFabric(memory, rank, size, all_ranks, size, shared.cores, settings)
                fabric.status_table.register(secrets.randbits(32) | 1, rank)
                yield Opened(fabric, Topology([0] * placement.size), None, [memory.close])
                return
            memory.close()
    with _open_network(placement, settings, undo) as opened:
        yield opened


@contextmanager
def _open_network(placement: Placement, settings: Settings, undo: ExitStack) -> Iterator[Opened]:
    # These are imported here so that a job on one host does not pay for them.
    from engine.backends.network._backend import NetworkFabric
    from engine.backends.network._control import Control
    from engine.core.session._networks import choose_network

    rank = placement.rank
    network = choose_network(placement, settings, undo)
    own: dict[str, Any] = {
        "host": host(settings),
        "machine": machine(),
        "affinity": hex(sum(1 << core for core in os.sched_getaffinity(0))),
        "quota": usable_cores(range(os.cpu_count() or 1)),
        "deterministic": settings.deterministic,
        "nonce": secrets.token_hex(8),
        "shared": {"HOROVOD_SIZE": str(placement.size), **settings.shared(), "the network": network.name},
    }
    peers = network.bootstrap(own)
    numbers: dict[str, int] = {}
    hosts = [numbers.setdefault(each["host"], len(numbers)) for each in peers]
    if settings.backend == "shm" and len(numbers) > 1:
        raise ValueError(f"ENGINE_BACKEND is shm, but the job is on {len(numbers)} hosts; use auto")
    # Ranks with the same node number share memory. Naming a network sends all data through it instead.
    nodes = list(range(placement.size)) if settings.backend == network.name else hosts
    local_ranks = [each for each, node in enumerate(nodes) if node == nodes[rank]]
    masks = [int(each["affinity"], 16) for each in peers if each["machine"] == own["machine"]]
    # The layout of shared memory depends on this, so all local ranks use the CPU quota of the first one.
    cores = min(functools.reduce(operator.or_, masks).bit_count(), peers[local_ranks[0]]["quota"])

    secret = derive_secret(placement.secret, peers[local_ranks[0]]["nonce"].encode())
    with rendezvous(rank, local_ranks, secret, settings, new_memory_file) as shared:
        memory = undo.enter_context(shared.memory)
        shm = ShmFabric(memory, rank, placement.size, local_ranks, len(masks), cores, settings)
        shm.status_table.register(int(peers[0]["nonce"][:8], 16) | 1, rank)
        control = Control(shm, nodes)
        deterministic = any(each["deterministic"] for each in peers)
        fabric = NetworkFabric(network.open(control), nodes, settings.chunk_bytes, deterministic)
        start = functools.partial(network.start, nodes)
        yield Opened(fabric, Topology(hosts), network.name, [memory.close, network.disown], start)
