"""This process's rank in its job, and which host it is on."""

import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from engine._errors import is_shortage
from engine._settings import RENDEZVOUS_VARIABLE, Settings


class Placement(NamedTuple):
    rank: int
    size: int
    secret: bytes
    addresses: tuple[str, ...] = ()  # where to look for rank 0; none if all ranks can share memory
    communicator: Any = None  # mpi4py's, if MPI has started the job

    def __repr__(self) -> str:
        """The secret must not show in a traceback's variables."""
        return f"Placement(rank={self.rank}, size={self.size}, addresses={self.addresses})"


def given_addresses(environ: Mapping[str, str]) -> list[str]:
    """Where the user or the launcher says to look for rank 0."""
    return environ.get(RENDEZVOUS_VARIABLE, "").replace(",", " ").split()


def _read_optional(read: Callable[[], str]) -> str:
    """Returns "" if the system lacks the file. A shortage is raised, or it would look like another host."""
    try:
        return read()
    except OSError as error:
        if is_shortage(error):
            raise
        return ""


def machine() -> str:
    """An id that is equal for processes that share cores."""
    return _read_optional(Path("/proc/sys/kernel/random/boot_id").read_text).strip() + socket.gethostname()


def shm_domain() -> str:
    """An id that is equal for processes that can share memory, which they pass over an abstract socket."""
    return machine() + _read_optional(lambda: os.readlink("/proc/self/ns/net"))


def host(settings: Settings) -> str:
    """An id that is equal for ranks that count as one host."""
    return f"{shm_domain()} {settings.host_id or os.environ.get('HOROVOD_HOSTNAME', '')}"
