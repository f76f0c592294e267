"""The rules that a request must follow, for calls from Python and from a graph's kernels alike.

Each check returns whether its rule holds, and takes the GIL only if it does not. Then it writes the reason to
`why`, or raises it as a ValueError if `why` is NULL.
"""

from libc.math cimport isfinite

from engine.backends._interface cimport ALLREDUCE, BROADCAST, REDUCESCATTER
from engine.backends._reduction cimport ADASUM, BOOL, FLOAT8, PRODUCT, SUM, ReduceOp
from engine.core.execution._kernels cimport can_reduce
from engine.core.negotiation._signature cimport ITSELF

from engine.core.execution._kernels import DTYPES, OPS


cdef enum:
    MAX_NAME_BYTES = 4096


cdef int refuse(str reason, string* why) except -1:
    if why == NULL:
        raise ValueError(reason)
    why[0] = reason.encode(errors="replace")
    return False


cdef str unknown_op(op):
    return f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}"


cdef str unknown_root(root, ranks):
    return f"root_rank is {root}, which is not among the process set's ranks {ranks}"


cdef int check_name(const char* name, size_t length, string* why) except -1 nogil:
    if length <= MAX_NAME_BYTES:
        return True
    with gil:
        return refuse(
            f"{name[:length].decode(errors='replace')[:40]!r}... is too long; "
            f"a name's limit is {<int>MAX_NAME_BYTES} bytes",
            why,
        )


cdef int check_op(const Head* head, string* why) except -1 nogil:
    if head.op > <int>PRODUCT:
        with gil:
            return refuse(unknown_op(head.op), why)
    cdef bint is_allreduce = head.kind == <int>ALLREDUCE and head.purpose == ITSELF
    if head.op == <int>ADASUM and not is_allreduce:
        with gil:
            return refuse("op=Adasum is for allreduce only", why)
    if head.compression and not is_allreduce:
        with gil:
            return refuse("Compression.int8 is for allreduce only", why)
    if head.compression and head.op > <int>SUM:
        with gil:
            return refuse(f"Compression.int8 needs op=Average or op=Sum, not op={OPS[head.op]}", why)
    return True


cdef int check_factors(const Head* head, string* why) except -1 nogil:
    if not isfinite(head.prescale):
        with gil:
            return refuse(f"prescale_factor must be finite, not {head.prescale}", why)
    if not isfinite(head.postscale):
        with gil:
            return refuse(f"postscale_factor must be finite, not {head.postscale}", why)
    return True


cdef int check_root(int64_t root, const vector[int]& ranks, string* why) except -1 nogil:
    cdef size_t i
    for i in range(ranks.size()):
        if ranks[i] == root:
            return True
    with gil:
        return refuse(unknown_root(root, ranks), why)


cdef int check_owner(int64_t owner, int size, string* why) except -1 nogil:
    if 0 <= owner < size:
        return True
    with gil:
        return refuse(f"the tensor's owner is member {owner}, but the process set has {size} ranks", why)


cdef int check_tensor(const Head* head, DType dtype, int ndim, string* why) except -1 nogil:
    cdef bint reduces = head.kind == <int>ALLREDUCE or head.kind == <int>REDUCESCATTER
    if reduces and not can_reduce(dtype, <ReduceOp>head.op, head.prescale, head.postscale):
        with gil:
            return refuse(why_irreducible(dtype, head.op), why)
    if ndim == 0 and head.kind != <int>ALLREDUCE and head.kind != <int>BROADCAST:
        with gil:
            return refuse("the tensor has no first dimension to split or join along; reshape it to (1,)", why)
    return True


cdef str why_irreducible(DType dtype, int op):
    if dtype == BOOL and op != <int>ADASUM:
        return (
            "bool tensors can be neither averaged nor scaled; use op=Max or Sum (or), or Min or Product (and)"
        )
    advice = "; convert it to a wider type first" if dtype >= FLOAT8 else ""
    return f"op={OPS[op]} is not defined on {DTYPES[<int>dtype]}{advice}"


cdef int split_rows(
    int64_t rows, const vector[int64_t]* splits, int size, vector[int64_t]* shares, string* why
) except -1 nogil:
    """Set `shares` to the rows that go to each rank: the `splits`, or equal parts if those are NULL."""
    cdef int64_t left = rows
    cdef size_t i
    if splits == NULL:
        if rows % size:
            with gil:
                return refuse(f"{rows} rows cannot be divided evenly among {size} ranks; give splits", why)
        shares.assign(size, rows // size)
        return True
    shares[0] = splits[0]
    for i in range(shares.size()):
        left = left - shares[0][i] if 0 <= shares[0][i] <= left else -1
    if left == 0 and shares.size() == <size_t>size:
        return True
    with gil:
        return refuse(why_unfit(shares[0], rows, size), why)


cdef str why_unfit(list splits, int64_t rows, int size):
    if len(splits) != size:
        return f"splits has {len(splits)} entries, and needs one for each of {size} ranks"
    if min(splits) < 0:
        return f"splits {splits} has a negative entry"
    return f"splits {splits} add up to {sum(splits)}, but the tensor has {rows} rows"
