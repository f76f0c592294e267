"""Meeting through torchrun's store."""

import secrets
import socket
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

import torch.distributed

from engine._errors import PeerError

_meetings: Counter[str] = Counter()  # so far, by their ranks
_stores: list[object] = []  # rank 0 may be serving one


def hear_from_first(
    environ: Mapping[str, str], rank: int, ranks: list[int], seconds: float
) -> tuple[bytes, str]:
    """A random value from the first of `ranks`, and its address."""
    if not environ.get("MASTER_ADDR") or not environ.get("MASTER_PORT", "").isdigit():
        raise ValueError("WORLD_SIZE is set, as torchrun does, but MASTER_ADDR or MASTER_PORT is not")
    master = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    serves = rank == 0 and environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    _meetings[str(ranks)] += 1
    key = f"engine/{environ.get('TORCHELASTIC_RESTART_COUNT')}/{ranks}/{_meetings[str(ranks)]}"
    try:
        # A later init_process_group() shares the server of a store that is multi_tenant.
        store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            *master, None, serves, timedelta(seconds=seconds), wait_for_workers=False, multi_tenant=True
        )
        if serves:
            _stores[:] = [store]
        if rank == ranks[0]:
            store.set(key, f"{secrets.token_hex(32)} {own_address(master)}")
        nonce, address = store.get(key).split()
    except RuntimeError as error:
        raise PeerError(
            f"rank {ranks[0]} was not heard from within {seconds:g} s (ENGINE_START_TIMEOUT), through the "
            f"store at {master[0]}:{master[1]}: {error}",
            ranks[0],
        ) from None
    return nonce, address.decode()


def own_address(master: tuple[str, int]) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect(master)  # this sends nothing
        address: str = route.getsockname()[0]
    return master[0] if address.startswith("127.") else address
