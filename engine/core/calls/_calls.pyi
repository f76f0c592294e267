from typing import Any

from engine.core.calls._handles import Port
from engine.core.session._process_set import ProcessSet
from engine.core.tensors._layouts import Arrays

BLOCKING: int
ASYNC: int
IN_PLACE: int
GROUPED: int
UNLAUNCHED: int
FLAT: int
INTO: int

def allreduce(
    arrays: Arrays,
    flags: int,
    tensors: Any,
    name: str | None,
    process_set: ProcessSet,
    average: bool | None,
    op: int | None,
    prescale: float,
    postscale: float,
) -> Any: ...
def reducescatter(
    arrays: Arrays,
    flags: int,
    tensors: Any,
    name: str | None,
    process_set: ProcessSet,
    op: int | None,
    prescale: float,
    postscale: float,
) -> Any: ...
def allgather(arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet) -> Any: ...
def allgather_evenly(
    arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet
) -> Any: ...
def allgather_despite_joins(
    arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet
) -> Any: ...
def alltoall(
    arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet, splits: Any
) -> Any: ...
def broadcast(
    arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet, root_rank: int
) -> Any: ...
def reduce(
    arrays: Arrays,
    flags: int,
    tensors: Any,
    name: str | None,
    process_set: ProcessSet,
    root_rank: int,
    op: int | None,
    prescale: float,
    postscale: float,
) -> Any: ...
def reduce_to_owners(
    arrays: Arrays,
    flags: int,
    tensors: Any,
    name: str | None,
    process_set: ProcessSet,
    owners: Any,
    op: int | None,
    prescale: float,
    postscale: float,
) -> Any: ...
def broadcast_from_owners(
    arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet, owners: Any
) -> Any: ...
def gather(
    arrays: Arrays, flags: int, tensors: Any, name: str | None, process_set: ProcessSet, root_rank: int
) -> Any: ...
def scatter(
    arrays: Arrays,
    flags: int,
    tensors: Any,
    name: str | None,
    process_set: ProcessSet,
    root_rank: int,
    splits: Any,
) -> Any: ...
def message(arrays: Arrays, flags: int, tensor: Any, name: str, pair: Port, sender: int) -> object: ...
def launch(handle: object, flags: int) -> Any: ...
def barrier(process_set: ProcessSet, flags: int = 0) -> Any: ...
def join(port: Port) -> int: ...
def checked_root(root_rank: int, process_set: ProcessSet) -> int: ...
def port_of(process_set: ProcessSet) -> Port: ...
def set_global_port(process_set: ProcessSet, port: Port | None) -> None: ...
