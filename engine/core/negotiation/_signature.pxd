# A *key* identifies a request across ranks. A *signature* is what the ranks must agree on about it.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from engine.backends._interface cimport ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, Kind
from engine.backends._reduction cimport SUM, DType
from engine.backends._views cimport Axis


cdef enum:
    VARIES = -1  # a first dimension that may differ between ranks, and between calls
    DEVICE_INDICES = 17  # where a tensor can be: the CPU, or one of a rank's GPUs

    # A key's first byte. A name is preceded by its form: twice its kind, plus one if it is grouped.
    NAMED_FORMS = 10
    UNNAMED = 0x7F  # followed by the request's sequence number among the process set's unnamed requests
    ANY_SEQUENCE = 0x7E  # in the cache, followed by the signature

    # XLA runs its programs beside Python, and each device's on a thread of its own. So each of those counts
    # its unnamed requests apart, and a sequence number's bits from this one on say whose it is.
    COUNTER_BIT = 38


# A head's `purpose` marks a call that is a special case of its kind. A reduce is an allreduce, a gather or
# scatter is an alltoall, a message is a broadcast, and EVENLY is an allgather with equal numbers of rows.
# BY_OWNER is a reduce or a broadcast in which each tensor has a root of its own, its *owner*.
cdef enum:
    ITSELF, TO_REDUCE, TO_GATHER, TO_SCATTER, TO_SEND, EVENLY, BY_OWNER


# A head's `compression`. With error feedback, what a request's call rounds away is added in its next call.
# Callers pass it in the high bits of the op, which every framework's graph already holds.
cdef enum:
    EXACT, IN_INT8, WITH_ERROR_FEEDBACK
    COMPRESSION_BIT = 16


cdef struct Head:  # has no padding, so equal heads have equal bytes; fusion compares `op` to `compression`
    uint8_t kind
    uint8_t grouped
    uint8_t op
    uint8_t no_input  # the framework failed to compute it, and the other ranks must hear of that
    int32_t root  # global
    double prescale
    double postscale
    uint16_t purpose
    uint8_t captured  # in a CUDA graph
    uint8_t compression
    uint32_t structure  # a checksum of the paths of a pytree's leaves, or 0


cdef struct Extent:
    DType dtype
    int device_index
    int owner  # a rank within the set, or 0 if the purpose is not BY_OWNER
    bint in_memory_order  # all ranks have the same dense layout, so the elements go as they lie in memory
    int64_t rows  # or VARIES; 1 for a scalar
    int64_t row_bytes


cdef struct Shape:
    DType dtype
    int ndim
    const int64_t* lengths


cdef cppclass Signature:
    # The head, and then int64s for each tensor: its layout with its dtype and device index, its owner with
    # its ndim, and its dimensions. The ranks need not agree on the layouts.
    string encoded
    Head head
    vector[Extent] tensors


ctypedef shared_ptr[Signature] SignaturePtr


cdef inline void set_op(Head* head, int64_t number) noexcept nogil:
    """A number that is no op gives a head that `check_op` refuses."""
    cdef int64_t op = number % (1 << COMPRESSION_BIT), compression = number >> COMPRESSION_BIT
    cdef bint is_known = 0 <= compression <= WITH_ERROR_FEEDBACK
    head.op, head.compression = min(op, 255) if is_known else 255, compression if is_known else 0


cdef inline bint rows_vary(int kind) noexcept nogil:
    return kind == <int>ALLGATHER or kind == <int>ALLTOALL


cdef inline bint hides_rows(const Head* head) noexcept nogil:
    return rows_vary(head.kind) and head.purpose != EVENLY


cdef inline int64_t scattered_rows(int64_t rows, int rank, int size) noexcept nogil:
    """A rank's share of a reducescatter. The spare rows go to the lowest ranks."""
    return rows // size + (rank < rows % size)


cdef inline const Head* head_of(const string& signature) noexcept nogil:
    """NULL for a join."""
    return <const Head*>NULL if signature.empty() else <const Head*>signature.c_str()


cdef inline bint has_head(const string& signature, const Head* head) noexcept nogil:
    return memcmp(signature.c_str(), head, sizeof(Head)) == 0


cdef inline Shape only_shape(const string& signature) noexcept nogil:
    """Its one tensor must be on the CPU, and have neither a layout nor an owner."""
    cdef const int64_t* words = <const int64_t*>(signature.c_str() + sizeof(Head))
    return Shape(<DType>(<uint32_t>words[0] // <uint32_t>DEVICE_INDICES), words[1], words + 2)


cdef inline bint goes_on_despite_joins(Head head) noexcept nogil:
    """A rank that has joined adds zeros to an allreduce. It gives no rows to an allgather that asks so."""
    if head.captured or head.purpose == BY_OWNER:
        return False
    if head.kind == <int>ALLGATHER:
        return head.op == <int>SUM
    return head.kind in (<int>ALLREDUCE, <int>BARRIER)


cdef inline int form_of(Kind kind, bint grouped) noexcept nogil:
    return 2 * <int>kind + grouped


cdef inline int set_sequence_key(string* key, uint64_t sequence) except -1 nogil:
    key.clear()
    key.push_back(UNNAMED)
    key.append(<char*>&sequence, sizeof(sequence))
    return 0


cdef inline uint64_t sequence_of(const string& key) noexcept nogil:
    cdef uint64_t sequence = 0
    memcpy(&sequence, key.c_str() + 1, sizeof(sequence))
    return sequence


cdef inline int set_any_sequence_key(string* key, const string& signature) except -1 nogil:
    key.clear()
    key.push_back(ANY_SEQUENCE)
    key.append(signature)
    return 0


cdef inline bint is_unnamed(const string& key) noexcept nogil:
    return key.c_str()[0] == UNNAMED


cdef int encode_head(string* encoded, const Head* head) except -1 nogil
cdef int encode_tensor(
    string* encoded, DType dtype, int device_index, uint32_t layout, int owner, const Axis* axes, int ndim
) except -1 nogil
cdef int decode(const char* encoded, size_t length, SignaturePtr* result) except -1 nogil
cdef int remove_layouts(string* encoded) except -1 nogil
cdef object name_in(const string& key)
cdef dict fields_of(const Signature* signature)
