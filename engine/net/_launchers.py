"""Finding this process's placement from whichever launcher has started it."""

import operator
import secrets
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine._settings import RENDEZVOUS_VARIABLE, SECRET_VARIABLE, Settings
from engine.net import _launcher_variables, _mpi
from engine.net._addresses import is_loopback
from engine.net._interfaces import address_towards
from engine.net._launcher_variables import TO_RUN_ALONE, Found, Kind
from engine.net._placement import Placement, given_addresses, shm_domain
from engine.net._protocol import derive_secret
from engine.net._slurm import host_names, user_secret

# Only an adapter may import a framework, so the distribution declares the client of torchrun's store as an
# entry point in this group.
_STORE_GROUP = "collective_engine.stores"


@dataclass(frozen=True)
class Launch:
    """What the launcher's variables say. This base serves `engine run`, and jobs started by hand."""

    rank: int
    size: int
    is_spread: bool  # over several hosts
    environ: Mapping[str, str] = field(repr=False)

    @property
    def given_secret(self) -> bytes:
        return self.environ.get(SECRET_VARIABLE, "").encode(errors="surrogateescape")

    def secret(self) -> bytes:
        if not self.given_secret:
            raise ValueError(
                f"{SECRET_VARIABLE} is not set; start the job with `engine run`, or give all of its ranks "
                "the same random value"
            )
        return self.given_secret

    def hosts(self) -> list[str]:
        """The names of the job's hosts, with rank 0's first."""
        if self.is_spread:
            raise ValueError(
                f"the job is on several hosts, but {RENDEZVOUS_VARIABLE} does not give the address of rank 0"
            )
        return []

    def placement(self, ranks: list[int], settings: Settings) -> Placement:
        """This process's placement in a job that is made of these ranks, numbered in that order."""
        if len(ranks) == 1:
            return Placement(0, 1, b"")
        secret, hosts = self.secret(), given_addresses(self.environ) or self.hosts()
        if ranks != list(range(self.size)):
            secret = derive_secret(secret, str(ranks).encode())
        return Placement(ranks.index(self.rank), len(ranks), secret, tuple(hosts if ranks[0] else hosts[:1]))


class _Mpirun(Launch):
    def placement(self, ranks: list[int], settings: Settings) -> Placement:
        if not _mpi.is_installed() and settings.backend != "mpi" and (self.given_secret or len(ranks) == 1):
            return super().placement(ranks, settings)
        world = _mpi.library().COMM_WORLD
        if (world.rank, world.size) != (self.rank, self.size):
            raise ValueError(
                f"the launcher says that this is rank {self.rank} of {self.size}, but MPI says rank "
                f"{world.rank} of {world.size}; start the job with the mpirun of the MPI that mpi4py uses "
                f"({_mpi.library().get_vendor()[0]})"
            )
        return _placement_in(world if ranks == list(range(self.size)) else _mpi.among(world, ranks))


class _Torchrun(Launch):
    def placement(self, ranks: list[int], settings: Settings) -> Placement:
        if len(ranks) == 1 or (
            self.given_secret and (not self.is_spread or RENDEZVOUS_VARIABLE in self.environ)
        ):
            return super().placement(ranks, settings)
        nonce, address = self._broadcast_nonce_and_address(ranks, settings.start_timeout).split()
        secret = derive_secret(self.given_secret, nonce.encode())
        is_spread = self.is_spread and not is_loopback(self.environ["MASTER_ADDR"])
        addresses = (given_addresses(self.environ) or [address]) if is_spread else []
        return Placement(ranks.index(self.rank), len(ranks), secret, tuple(addresses))

    def _broadcast_nonce_and_address(self, ranks: list[int], seconds: float) -> str:
        """The first of `ranks` sends a random value and its own address through torchrun's store."""
        if not self.environ.get("MASTER_ADDR") or not self.environ.get("MASTER_PORT", "").isdigit():
            raise ValueError("WORLD_SIZE is set, as torchrun does, but MASTER_ADDR or MASTER_PORT is not")
        master = self.environ["MASTER_ADDR"], int(self.environ["MASTER_PORT"])
        is_server = self.rank == 0 and self.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

        def make_value() -> str:
            return f"{secrets.token_hex(32)} {address_towards(master)}"

        return _load_store("torchrun")(master, is_server, self.rank, ranks, seconds, make_value)


def _load_store(launcher: str) -> Callable[..., str]:
    from importlib.metadata import entry_points  # it is slow to import, and most jobs never need it

    for entry_point in entry_points(group=_STORE_GROUP, name=launcher):
        broadcast: Callable[..., str] = entry_point.load()
        return broadcast
    raise ValueError(
        f"{launcher} has started this process, but the entry point for its store ({_STORE_GROUP}) is "
        f"missing; install collective-engine again for {sys.executable}"
    )


class _Srun(Launch):
    def secret(self) -> bytes:
        step = [self.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "STEP_ID")]
        return derive_secret(self.given_secret or user_secret(), str(step).encode())

    def hosts(self) -> list[str]:
        nodes = self.environ.get("SLURM_STEP_NODELIST")
        return host_names(nodes) if nodes and self.is_spread else super().hosts()


def _placement_in(communicator: Any) -> Placement:
    first = {"secret": secrets.token_hex(32), "name": socket.gethostname()} if communicator.rank == 0 else {}
    peers = _mpi.allgather(communicator, {"shm_domain": shm_domain(), **first})
    addresses = (peers[0]["name"],) if len({each["shm_domain"] for each in peers}) > 1 else ()
    return Placement(
        communicator.rank, communicator.size, peers[0]["secret"].encode(), addresses, communicator
    )


_KINDS: dict[Kind, type[Launch]] = {"engine": Launch, "torchrun": _Torchrun, "mpi": _Mpirun, "srun": _Srun}


def find_launch(environ: Mapping[str, str], settings: Settings) -> Launch:
    found = _launcher_variables.find(environ)
    if found is not None:
        kind = _Mpirun if settings.backend == "mpi" else _KINDS[found.kind]
        return kind(found.rank, found.size or _size_from_mpi(found), found.is_spread, environ)
    if settings.backend == "mpi":
        world = _mpi.library().COMM_WORLD
        return _Mpirun(world.rank, world.size, False, environ)
    return Launch(0, 1, False, environ)


def _size_from_mpi(found: Found) -> int:
    """Ask MPI for the size. An MPI that does not know the launcher takes each process for rank 0 of 1."""
    sign = f"{found.variable} is {found.rank}, so a launcher has started this process"
    try:
        library = _mpi.library()
    except ValueError as error:
        raise ValueError(f"{sign}, and only MPI can ask it for the others: {error}; {TO_RUN_ALONE}") from None
    world = library.COMM_WORLD
    is_singleton = world.size == 1 and world.Get_attr(library.APPNUM) is None  # MPICH's sign of no launcher
    if is_singleton or world.rank != found.rank or world.size < (found.local_size or 1):
        among = f" with {found.local_size} on this host" if found.local_size else ""
        raise ValueError(
            f"{sign}{among}, but MPI says rank {world.rank} of {world.size}; start the job with the mpirun "
            f"of the MPI that mpi4py uses ({library.get_vendor()[0]}); {TO_RUN_ALONE}"
        )
    return int(world.size)


def find_placement(launch: Launch, comm: Any, settings: Settings) -> Placement:
    """`comm` is None, a communicator, or the ranks that take part."""
    if _mpi.is_communicator(comm):
        _mpi.library()
        if not comm or comm.Is_inter():
            raise ValueError("comm must be an intracommunicator that this process is in")
        return _placement_in(comm)
    try:
        ranks = [operator.index(rank) for rank in (() if comm is None else comm)] or list(range(launch.size))
    except TypeError:
        raise TypeError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}") from None
    if len(set(ranks)) != len(ranks) or not all(0 <= rank < launch.size for rank in ranks):
        raise ValueError(f"comm is {ranks}, but must hold distinct ranks from 0 to {launch.size - 1}")
    if launch.rank not in ranks:
        raise ValueError(f"comm is {ranks}, which leaves out this process, rank {launch.rank}")
    return launch.placement(ranks, settings)
