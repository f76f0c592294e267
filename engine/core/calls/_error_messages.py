"""The error messages for requests that fail."""

from collections.abc import Sequence
from typing import Any

from engine._errors import MismatchError, PeerError, list_ranks, who_has_what
from engine.backends._gpu import CaptureFault
from engine.backends._interface import FailureKind, Kind

_FAILURES = {
    FailureKind.DIED: "has died (it was killed, crashed, or exited without shutting down)",
    FailureKind.LEFT: "has left the job while it was still needed (it exited, raised, or called shutdown())",
    FailureKind.INTERNAL_ERROR: "has failed inside the engine (its own error says why)",
    FailureKind.UNREACHABLE: "cannot be reached (it is gone, or the network has failed)",
    FailureKind.TIMED_OUT: (
        "has been silent for ENGINE_PEER_TIMEOUT (it is frozen, or cut off from the network)"
    ),
    FailureKind.LOST_NCCL: "has had an error from NCCL",
}
_PURPOSES = ("", "reduce", "gather", "scatter", "message", "", "")
BY_OWNER = len(_PURPOSES) - 1
_COMPRESSIONS = ("no int8", "int8", "an optimizer's int8")
_FUNDAMENTAL = ("operation", "number of tensors", "keys of the pytree")
_MOST_DIFFERENCES = 4
_MOST_CALLS = 16
OUTSIDE_CAPTURE = "a collective that is called during a graph capture must be synchronized in that capture"
_CAPTURE_FAULTS = {
    CaptureFault.NOT_WARMED_UP: "it is the process set's first on this GPU; run a warm-up step first",
    CaptureFault.STAGED: "it would be staged through host memory, as are Adasum, int8, averaged or scaled "
    "integers, and all tensors of ranks that can use neither NCCL nor CUDA IPC",
    CaptureFault.CAPTURE_OVER: f"a rank's capture had already ended or failed; {OUTSIDE_CAPTURE}",
}


def collective(kind: int, grouped: bool, purpose: int = 0) -> str:
    call = _PURPOSES[purpose] or Kind(kind).name.lower()
    if purpose == BY_OWNER:
        call = "reduce_to_owner" if kind == Kind.ALLREDUCE else "broadcast_from_owner"
    return ("grouped_" if grouped else "") + call


def label(kind: int, grouped: bool, name: str | int | None, purpose: int = 0) -> str:
    """Describe a request for a message. An integer `name` is the sequence number of an unnamed request."""
    call = collective(kind, grouped, purpose)
    if isinstance(name, int):
        return f"{label(kind, grouped, None, purpose)} (number {name + 1} in order)"
    if kind in (Kind.BARRIER, Kind.JOIN):
        return call
    if call == "message":
        return f"{call} {name}"
    return f"{call} {name!r}" if name else f"unnamed {call}"


def _shape(shape: Sequence[int | None]) -> str:
    return str(tuple(shape)).replace("None", "any")


def _tensors(preposition: str, signature: dict[str, Any]) -> str:
    if not (tensors := signature["tensors"]):
        return ""
    dtype, shape, _ = tensors[0]
    more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
    return f" {preposition} {dtype} {_shape(shape)}{more}"


def describe_call(signature: dict[str, Any], name: str | int | None, call_site: str) -> str:
    request = label(signature["kind"], signature["grouped"], name, signature["purpose"])
    return request + _tensors("of", signature) + (f", from {call_site}" if call_site else "")


def peer_error(kind: FailureKind, rank: int, detail: str = "") -> PeerError:
    what = f"{_FAILURES[kind]} ({detail})" if detail else _FAILURES[kind]
    return PeerError(f"rank {rank} {what}; no operation can complete until init() is called again", rank)


def joined_error(request: str, ranks: Sequence[int]) -> MismatchError:
    return MismatchError(
        f"{request} needs every rank, but {list_ranks(ranks)} called join(); "
        "only allreduce and barrier go on without a rank that has joined, and not in a CUDA graph"
    )


def capture_error(request: str, fault: CaptureFault) -> ValueError:
    return ValueError(f"{request} cannot be captured in a CUDA graph: {_CAPTURE_FAULTS[fault]}")


def lone_capture_error(
    request: str, ranks: Sequence[int], waits: Sequence[tuple[int, str | int | None, dict[str, Any]]]
) -> MismatchError:
    """The error for a collective that only `ranks` capture. `waits` lists what each rank is blocked on."""
    others = [
        (rank, label(signature["kind"], signature["grouped"], name, signature["purpose"]))
        for rank, name, signature in waits
        if rank not in ranks
    ]
    return MismatchError(
        f"{request} is being captured in a CUDA graph by {list_ranks(sorted(ranks))}, but "
        f"{who_has_what(others)} in its place; all ranks must capture the same collectives"
    )


def _device(device_index: int) -> str:
    if device_index < 2:
        return "a GPU" if device_index else "the CPU"
    return f"another GPU (its number {device_index}, in the order in which it has used them)"


def _aspects(signature: dict[str, Any]) -> dict[str, str]:
    """The aspects that ranks can disagree on. Those that make later ones meaningless come first."""
    aspects = {
        "operation": collective(signature["kind"], signature["grouped"], signature["purpose"]),
        "input": "none (computing it failed)" if signature["no_input"] else "one",
        "CUDA graph": "a capture" if signature["captured"] else "no capture",
        "number of tensors": str(len(signature["tensors"])),
        "keys of the pytree": f"keys with the checksum {signature['structure']:08x}",
        "operation (op)": signature["op"],
        "compression": _COMPRESSIONS[signature["compression"]],
        "root_rank": f"root {signature['root']}",
        "prescale_factor": repr(signature["prescale"]),
        "postscale_factor": repr(signature["postscale"]),
    }
    for index, (dtype, shape, device_index) in enumerate(signature["tensors"]):
        which = f" of tensor {index}" if signature["grouped"] else ""
        aspects[f"device{which}"] = _device(device_index)
        aspects[f"dtype{which}"] = dtype
        aspects[f"shape{which}"] = _shape(shape)
        aspects[f"owner{which}"] = f"the process set's member {signature['owners'][index]}"
    return aspects


def mismatch_error(request: str, submissions: Sequence[tuple[int, dict[str, Any]]]) -> MismatchError:
    described = [(rank, _aspects(signature)) for rank, signature in submissions]
    differences = []
    for aspect in described[0][1]:
        values = [(rank, aspects[aspect]) for rank, aspects in described]
        if len({value for _, value in values}) > 1:
            differences.append(f"on the {aspect}: {who_has_what(values)}")
            if aspect in _FUNDAMENTAL or len(differences) == _MOST_DIFFERENCES:
                break
    return MismatchError(f"{request}: the ranks disagree {'; and '.join(differences)}{_calls(submissions)}")


def _calls(submissions: Sequence[tuple[int, dict[str, Any]]]) -> str:
    """Return a line for each distinct call, if the ranks have reported their call sites."""
    callers: dict[str, list[int]] = {}
    for rank, signature in sorted(submissions, key=lambda submission: submission[0]):
        if site := signature.get("call_site"):
            callers.setdefault(site + _tensors("with", signature), []).append(rank)
    lines = [f"\n  {list_ranks(ranks)} called {call}" for call, ranks in callers.items()]
    return "".join(lines[:_MOST_CALLS])
