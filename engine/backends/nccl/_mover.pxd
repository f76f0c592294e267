from libc.stdint cimport int64_t

from engine.backends._streams cimport Stream
from engine.backends.nccl._api cimport BITS8, BITS16, BITS32, BITS64, Format, Handle, Moves, Scale
from engine.backends.nccl._device cimport Device


# What happens to items between a tensor and flat memory.
cdef struct Change:
    Format tensor_format
    Format flat_format
    Scale scale


cdef enum Direction:
    PACK, UNPACK, SPOIL


cdef inline Change copying(int64_t itemsize) noexcept nogil:
    cdef Format bits = BITS8 if itemsize == 1 else BITS16 if itemsize == 2 else BITS32 if itemsize == 4 else BITS64
    return Change(bits, bits, Scale(1, 1))


cdef inline bint is_copy(Change change) noexcept nogil:
    return change.tensor_format == change.flat_format and change.scale.factor == 1 and change.scale.divisor == 1


cdef class Mover:
    cdef Device device
    cdef Handle stream
    cdef Moves moves  # that are not launched yet
    cdef int spans
    cdef Direction direction

    cdef int add(
        self, Direction direction, Change change, Stream* stream, int64_t offset, int64_t bytes, char* flat
    ) except -1 nogil
    cdef int flush(self) except -1 nogil
