"""Bruck's allgather of a round's messages between hosts, in ceil(log2(hosts)) steps. It does no I/O.

A host holds its own members' messages, then those of the host before it, and so on round the ring. In step k
it sends what it holds to the host 2^k ahead and receives from the host 2^k behind, which doubles what it
holds. A *packet* is a list of messages as it is sent. It is run-length encoded, because in steady training
most ranks send the same message. Messages that differ make one run too, if `merge` can make one of them.
"""

cimport cython
from libc.string cimport memcmp, memcpy


cdef inline int64_t entry_bytes(int64_t message_bytes) noexcept nogil:
    return sizeof(Entry) + (message_bytes + 7) // 8 * 8


cdef inline bint are_equal(Message a, Message b) noexcept nogil:
    return a.bytes == b.bytes and (a.data == b.data or memcmp(a.data, b.data, a.bytes) == 0)


@cython.final
cdef class BruckAllgather:
    def __cinit__(self, list hosts, int host):
        """`hosts` lists the members on each host, and `host` is this one's index."""
        self.host = host
        self.hosts = len(hosts)
        self.steps = (len(hosts) - 1).bit_length()
        for distance in range(self.hosts):
            for member in hosts[self.host_at(-distance)]:
                self.members.push_back(member)
            self.ends.push_back(self.members.size())

    cdef int host_at(self, int distance) noexcept nogil:
        return (self.host + self.hosts + distance) % self.hosts

    cdef int sent_in(self, int step) noexcept nogil:
        """Return how many messages this host sends in that step."""
        return self.ends[min(1 << step, self.hosts - (1 << step)) - 1]

    cdef int received_in(self, int step) noexcept nogil:
        return self.ends[min(2 << step, self.hosts) - 1] - self.ends[(1 << step) - 1]

    cdef int64_t most_bytes(self, int count, int64_t message_limit) noexcept nogil:
        return count * entry_bytes(message_limit)

    cdef int pack(self, const Message* messages, int count, vector[char]* packet) except -1 nogil:
        """The packet is added to whatever the vector holds."""
        cdef size_t at = 0
        cdef int i
        for i in range(count):
            if i == 0 or not (
                are_equal(messages[i], messages[i - 1]) or merge_last(self, packet, at, messages[i])
            ):
                at = packet.size()
                packet.resize(at + entry_bytes(messages[i].bytes))
                (<Entry*>(packet.data() + at)).bytes = messages[i].bytes
                memcpy(packet.data() + at + sizeof(Entry), messages[i].data, messages[i].bytes)
            (<Entry*>(packet.data() + at)).repeats += 1
        return 0

    cdef int64_t pack_in_place(self, Entry* entry, int64_t bytes) noexcept nogil:
        """Make a packet of the one message that follows the entry, and return its length."""
        entry[0] = Entry(1, bytes)
        return entry_bytes(bytes)

    cdef int unpack(self, const char* packet, int64_t bytes, int count) except -1 nogil:
        """Add the packet's `count` messages to those held. They point into the packet, which must stay."""
        cdef const char* at = packet
        cdef const char* end = at + bytes
        cdef Entry entry
        while end - at >= <int64_t>sizeof(Entry):
            entry = (<const Entry*>at)[0]
            if entry.repeats > <uint32_t>count or entry_bytes(entry.bytes) > end - at:
                break
            self.held.resize(self.held.size() + entry.repeats, Message(at + sizeof(Entry), entry.bytes))
            count -= entry.repeats
            at += entry_bytes(entry.bytes)
        if count or at != end:
            with gil:
                raise ValueError("another host sent a malformed packet of announcements")
        return 0

    cdef void deliver(self, Message* messages) noexcept nogil:
        cdef size_t i
        for i in range(self.held.size()):
            messages[self.members[i]] = self.held[i]


cdef int merge_last(BruckAllgather self, vector[char]* packet, size_t at, Message message) except -1 nogil:
    """Merge a message into the packet's last entry, which is at that offset. Return whether it could be."""
    cdef Entry* entry = <Entry*>(packet.data() + at)
    cdef int64_t bytes = -1 if self.merge == NULL else self.merge(<char*>(entry + 1), entry.bytes, message)
    if bytes >= 0:
        entry.bytes = bytes
        packet.resize(at + entry_bytes(bytes))
    return bytes >= 0
