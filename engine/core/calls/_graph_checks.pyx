"""Admitting a graph's call without the GIL: validating it, encoding its signature, and reserving its name."""

from libc.stdint cimport int64_t
from libcpp.mutex cimport mutex
from libcpp.string cimport string
from libcpp.unordered_set cimport unordered_set
from libcpp.vector cimport vector

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST
from engine.backends._views cimport MAX_DIMENSIONS, Axis
from engine.core.calls._graph_errors cimport label_of
from engine.core.calls._graph_request cimport BAD_ARGUMENT, Described
from engine.core.calls._set_registry cimport SetEntry
from engine.core.calls._validation cimport (
    check_factors, check_name, check_op, check_owner, check_root, check_tensor, split_rows,
)
from engine.core.negotiation._signature cimport BY_OWNER, encode_head, encode_tensor, form_of

from engine.core.tensors._layouts import too_many_dimensions


cdef mutex guard  # for `claims`
cdef unordered_set[string]* claims = new unordered_set[string]()  # the names in flight, with their sets


cdef int check(Call* call) except -1 nogil:
    """Whether a member's call is valid. If it is not, the call has its fault and its message."""
    cdef const vector[int]* ranks = &(<SetEntry>call.entry).ranks
    cdef string* why = &call.message
    cdef bint has_root = call.head.kind == <int>BROADCAST and call.owners.empty()
    if not call.owners.empty():
        call.head.purpose = BY_OWNER
    if (
        check_op(&call.head, why) and check_factors(&call.head, why)
        and (not has_root or check_root(call.head.root, ranks[0], why))
        and check_name(call.name.data(), call.name.size(), why)
    ):
        if check_tensors(call, why):
            return True
        with gil:
            call.message.insert(0, <string>f"{label_of(call)}: ".encode(errors="replace"))
    call.fault = BAD_ARGUMENT
    return False


cdef int check_tensors(Call* call, string* why) except -1 nogil:
    cdef size_t index, count = call.described.size(), given = call.splits.size()
    cdef vector[int64_t] splits
    cdef Described tensor
    if not call.owners.empty() and not check_owners(call, why):
        return False
    for index in range(count):
        tensor = call.described[index]
        if tensor.ndim > MAX_DIMENSIONS:
            with gil:
                why[0] = too_many_dimensions(tensor.ndim).encode()
            return False
        if not check_tensor(&call.head, tensor.dtype, tensor.ndim, why):
            return False
        if call.head.kind == <int>ALLTOALL:
            splits.assign(
                call.splits.data() + index * given // count, call.splits.data() + (index + 1) * given // count
            )
            if not split_rows(
                call.dimensions[tensor.first], &splits if call.has_splits else NULL,
                (<SetEntry>call.entry).ranks.size(), &call.request.tensors[index].rows, why,
            ):
                return False
    return True


cdef int check_owners(Call* call, string* why) except -1 nogil:
    cdef int64_t owner
    if call.owners.size() != call.described.size() or call.head.kind not in (<int>ALLREDUCE, <int>BROADCAST):
        why.assign(b"only an allreduce or a broadcast takes owners, and it needs one for each tensor")
        return False
    for owner in call.owners:
        if not check_owner(owner, (<SetEntry>call.entry).ranks.size(), why):
            return False
    return True


cdef void encode(Call* call) noexcept nogil:
    cdef Axis[MAX_DIMENSIONS] axes
    cdef Described tensor
    cdef size_t index
    cdef int i
    encode_head(&call.request.signature, &call.head)
    for index in range(call.described.size()):
        tensor = call.described[index]
        for i in range(tensor.ndim):
            axes[i].length = call.dimensions[tensor.first + i]
        encode_tensor(
            &call.request.signature, tensor.dtype, call.request.tensors[index].device_index, 0,
            0 if call.owners.empty() else call.owners[index], axes, tensor.ndim,
        )
        if call.head.kind == <int>ALLGATHER:
            call.request.tensors[index].rows.push_back(axes[0].length)


cdef bint claim_name(Call* call) noexcept nogil:
    """The zero byte keeps these names apart from those of calls from Python, which are claimed elsewhere."""
    cdef string* key = &call.request.key
    key.assign(1, <char>form_of(call.request.kind, call.head.grouped))
    key.append(call.name)
    key.push_back(0)
    key.append(call.instance)
    call.claim.assign(<char*>&call.entry, sizeof(call.entry))
    call.claim.append(key[0])
    guard.lock()
    if not claims.insert(call.claim).second:
        call.claim.clear()
    guard.unlock()
    return not call.claim.empty()


cdef void release_name(Call* call) noexcept nogil:
    if not call.claim.empty():
        guard.lock()
        claims.erase(call.claim)
        guard.unlock()
        call.claim.clear()
