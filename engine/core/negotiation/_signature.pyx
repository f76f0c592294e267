"""Encoding and decoding signatures."""

from libc.string cimport memcpy

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, BARRIER, BROADCAST
from engine.backends._reduction cimport LAST_FLOAT8, PRODUCT
from engine.backends._views cimport MAX_DIMENSIONS
from engine.core.execution._kernels cimport itemsize_of

from engine.core.execution._kernels import DTYPES, OPS


cdef extern from * nogil:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)


cdef enum:
    HIGH_BIT = 24  # where a layout or an owner begins in its int64


cdef inline int64_t low_part(int64_t word) noexcept nogil:
    return word & ((1 << HIGH_BIT) - 1)


cdef int encode_head(string* encoded, const Head* head) except -1 nogil:
    if encoded.capacity() < sizeof(Head):  # reserve() may shrink it too
        encoded.reserve(sizeof(Head) + 6 * sizeof(int64_t))
    encoded.append(<const char*>head, sizeof(Head))
    return 0


cdef int encode_tensor(
    string* encoded, DType dtype, int device_index, uint32_t layout, int owner, const Axis* axes, int ndim
) except -1 nogil:
    cdef int64_t[2 + MAX_DIMENSIONS] words
    cdef int i
    words[0] = <int64_t>layout << HIGH_BIT | <int>dtype * DEVICE_INDICES + device_index
    words[1] = <int64_t>owner << HIGH_BIT | ndim
    for i in range(ndim):
        words[2 + i] = axes[i].length
    if ndim and hides_rows(<const Head*>encoded.data()):
        words[2] = VARIES
    encoded.append(<char*>&words[0], (2 + ndim) * sizeof(int64_t))
    return 0


cdef int malformed() except -1 nogil:
    with gil:
        raise ValueError("a peer sent a malformed signature")


cdef int decode(const char* encoded, size_t length, SignaturePtr* result) except -1 nogil:
    cdef Signature* signature = new Signature()
    result.reset(signature)
    if length < sizeof(Head) or length % sizeof(int64_t):
        malformed()
    signature.encoded.append(encoded, length)
    memcpy(&signature.head, encoded, sizeof(Head))
    if signature.head.kind > <int>BARRIER or signature.head.op > <int>PRODUCT:
        malformed()
    if signature.head.purpose > <int>BY_OWNER or signature.head.captured > 1:
        malformed()
    if signature.head.compression > <int>WITH_ERROR_FEEDBACK:
        malformed()
    if signature.head.compression and (signature.head.kind != <int>ALLREDUCE or signature.head.purpose):
        malformed()
    if signature.head.purpose == <int>EVENLY and signature.head.kind != <int>ALLGATHER:
        malformed()
    if signature.head.purpose == <int>BY_OWNER:
        if signature.head.kind not in (<int>ALLREDUCE, <int>BROADCAST):
            malformed()

    cdef const int64_t* words = <const int64_t*>(signature.encoded.data() + sizeof(Head))
    cdef const int64_t* end = <const int64_t*>(signature.encoded.data() + length)
    cdef Extent extent
    cdef DType dtype
    cdef int64_t bytes = 0, ndim
    cdef int i
    while words < end:
        if end - words < 2 or words[1] < 0 or low_part(words[1]) > end - words - 2:
            malformed()
        ndim = low_part(words[1])
        if words[0] < 0 or low_part(words[0]) >= (<int>LAST_FLOAT8 + 1) * DEVICE_INDICES:
            malformed()
        dtype = <DType>(low_part(words[0]) // DEVICE_INDICES)
        extent = Extent(
            dtype, low_part(words[0]) % DEVICE_INDICES, words[1] >> HIGH_BIT, words[0] >> HIGH_BIT != 0,
            words[2] if ndim else 1, itemsize_of(dtype),
        )
        if extent.rows != VARIES if hides_rows(&signature.head) else extent.rows < 0:
            malformed()
        for i in range(1, ndim):
            if words[2 + i] < 0 or multiply_overflows(extent.row_bytes, words[2 + i], &extent.row_bytes):
                malformed()
        if multiply_overflows(extent.row_bytes, extent.rows, &bytes):
            malformed()
        signature.tensors.push_back(extent)
        words += 2 + ndim
    return 0


cdef int remove_layouts(string* encoded) except -1 nogil:
    """Make a signature that has been decoded into that of contiguous tensors."""
    cdef int64_t* words = <int64_t*>(&encoded[0][0] + sizeof(Head))
    while <char*>words < &encoded[0][0] + encoded.size():
        words[0] = low_part(words[0])
        words += 2 + low_part(words[1])
    return 0


cdef object name_in(const string& key):
    """A name, the sequence number of an unnamed request, or None for a join."""
    if key.empty():
        return None
    if is_unnamed(key):
        return sequence_of(key) % (<uint64_t>1 << COUNTER_BIT)
    return key.c_str()[1:key.size()].partition(b"\0")[0].decode(errors="replace")


cdef dict fields_of(const Signature* signature):
    """The signature in Python's terms, for error messages."""
    cdef const Head* head = &signature.head
    cdef const int64_t* words = <const int64_t*>(signature.encoded.c_str() + sizeof(Head))
    tensors, owners = [], []
    for _ in range(signature.tensors.size()):
        shape = [None if words[2 + i] == VARIES else words[2 + i] for i in range(low_part(words[1]))]
        dtype, device_index = divmod(low_part(words[0]), DEVICE_INDICES)
        tensors.append((DTYPES[dtype], shape, device_index))
        owners.append(words[1] >> HIGH_BIT)
        words += 2 + low_part(words[1])
    return {
        "kind": head.kind, "grouped": bool(head.grouped), "op": OPS[head.op], "root": head.root,
        "prescale": head.prescale, "postscale": head.postscale, "tensors": tensors,
        "no_input": bool(head.no_input), "purpose": head.purpose, "captured": bool(head.captured),
        "structure": head.structure, "owners": owners, "compression": head.compression,
    }
