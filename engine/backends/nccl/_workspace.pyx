"""The fusion buffer, and the steps that the collectives over NCCL are made of.

A collective goes through its streams in *windows* that fit the buffer. The windows, and so NCCL's
calls, depend only on what the ranks have agreed on. But each rank decides for itself whether a window
can be used where it lies, or must go through a *slot* of the buffer.
"""

cimport cython

from engine.backends._streams cimport address_in_stream, bytes_within
from engine.backends.nccl._api cimport NCCL_UINT8
from engine.backends.nccl._mover cimport PACK, UNPACK, is_copy


@cython.final
cdef class Workspace:
    cdef char* source(
        self, Change change, Stream* stream, int64_t offset, int64_t bytes, char* slot
    ) except NULL nogil:
        """Where a window will lie flat and changed, by the next `begin`."""
        cdef char* address = address_in_stream(stream, offset, bytes_within(stream, offset, bytes))
        if address != NULL and is_copy(change):
            return address
        self.mover.add(PACK, change, stream, offset, bytes, slot)
        return slot

    cdef char* landing(
        self, Change change, Stream* stream, int64_t offset, int64_t bytes, char* slot
    ) noexcept nogil:
        """Where to put a window's result, for `deliver`."""
        cdef char* address = address_in_stream(stream, offset, bytes_within(stream, offset, bytes))
        return address if address != NULL and change.tensor_format == change.flat_format else slot

    cdef int deliver(
        self, Change change, Stream* stream, int64_t offset, int64_t bytes, char* flat
    ) except -1 nogil:
        if is_copy(change) and flat == address_in_stream(stream, offset, bytes_within(stream, offset, bytes)):
            return 0
        return self.mover.add(UNPACK, change, stream, offset, bytes, flat)

    cdef int begin(self) except -1 nogil:
        """NCCL's calls go between this and `end`, with no pause, for a group belongs to a thread."""
        self.mover.flush()
        self.communicator.note(self.nccl.begin_group())
        return 0

    cdef int end(self) except -1 nogil:
        return self.communicator.settle(self.nccl.end_group())

    cdef int gather(self, char* parts, int64_t bytes) except -1 nogil:
        """The ranks' parts lie side by side, and this rank's is there already."""
        self.begin()
        self.communicator.note(self.nccl.allgather(
            parts + self.rank * bytes, parts, bytes, NCCL_UINT8, self.communicator.handle, self.stream
        ))
        return self.end()

    cdef int exchange(self) except -1 nogil:
        """Send each rank its part of `sent`, and fill `received` with theirs."""
        cdef Handle handle = self.communicator.handle
        cdef int peer
        self.begin()
        for peer in range(self.size):
            if self.sent_bytes[peer]:
                self.communicator.note(self.nccl.send(
                    self.sent[peer], self.sent_bytes[peer], NCCL_UINT8, peer, handle, self.stream
                ))
            if self.received_bytes[peer]:
                self.communicator.note(self.nccl.receive(
                    self.received[peer], self.received_bytes[peer], NCCL_UINT8, peer, handle, self.stream
                ))
        return self.end()
