# The payload of an announcement: what the rank's only pending request can send ahead, as in MPI's eager
# protocol. If every rank has sent all its data, the round is the whole operation.
#
#   allreduce, reducescatter   the tensor
#   broadcast                  the tensor on the root, and one byte on the other ranks
#   allgather, alltoall        the row counts as int64, and then the tensor if it fits and is on the CPU
#
# Where the back end can read a peer's memory, the address of a contiguous tensor that does not fit follows
# the row counts in its place.

from libc.stdint cimport int64_t

from engine.backends._interface cimport ALLREDUCE, BROADCAST, REDUCESCATTER
from engine.backends._reduction cimport ADASUM
from engine.backends._views cimport View, read_view
from engine.core.calls._request cimport Request, Tensor
from engine.core.negotiation._signature cimport BY_OWNER, Head, rows_vary


cdef struct PayloadRules:
    int64_t[5] limits  # in bytes, by `Kind`
    bint may_reduce
    bint sends_addresses
    int global_rank


# A payload that is longer than `room` goes to `long_target`.
cdef struct PayloadTarget:
    char* target
    int64_t room
    char* long_target


cdef inline int64_t write_payload(
    Request* request, const PayloadRules* rules, PayloadTarget to
) noexcept nogil:
    """Return its length, which is 0 if the request can send none."""
    if request.tensors.size() != 1:
        return 0
    cdef const Head* head = <const Head*>request.signature.data()
    cdef Tensor* tensor = &request.tensors[0]
    cdef const View* data = &tensor.output if tensor.layout else &tensor.input
    cdef int64_t counts = tensor.rows.size() * sizeof(int64_t) if rows_vary(request.kind) else 0
    cdef bint is_in_one_piece = not request.on_gpu and tensor.inputs.get() == NULL
    cdef int64_t limit = rules.limits[<int>request.kind]
    cdef bint fits = counts + data.bytes <= limit and is_in_one_piece
    cdef bint is_sent = request.kind != BROADCAST or head.root == rules.global_rank
    cdef char* target = to.long_target if fits and is_sent and counts + data.bytes > to.room else to.target
    cdef size_t i
    if rows_vary(request.kind):
        if counts > limit:
            return 0
        for i in range(tensor.rows.size()):
            (<int64_t*>target)[i] = tensor.rows[i]
        if rules.sends_addresses and is_in_one_piece and not fits and data.axes.empty() and data.data:
            if counts + <int64_t>sizeof(int64_t) <= limit:
                (<int64_t*>(target + counts))[0] = <int64_t>data.data
                return counts + sizeof(int64_t)
    elif not fits or head.purpose == BY_OWNER or head.op == <int>ADASUM or head.compression:
        return 0
    elif not is_sent:
        target[0] = 0
        return 1
    elif request.kind in (ALLREDUCE, REDUCESCATTER) and not rules.may_reduce:
        return 0
    if fits:
        read_view(data, 0, data.bytes, target + counts)
    return counts + (data.bytes if fits else 0)
