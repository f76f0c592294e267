"""A negotiation round across hosts.

Each host's first member, its *leader*, collects the messages of that host, exchanges them with the other
leaders by Bruck's allgather, and distributes the result inside its host.

A leader begins by sending its first packet, and a *wakeup* to its peer of every later step. Either tells a
host that has no work of its own that a round has begun. That does the same, so all are awake after at most as
many hops as there are steps.
"""

cimport cython
from libc.string cimport memcpy

from engine.backends._interface cimport BROADCAST
from engine.backends._segment_lists cimport append_segment
from engine.backends._views cimport set_contiguous


cdef enum:
    MESSAGE_BYTES = 96 << 10  # Where a transport carries messages, a packet that is no longer takes only one.


@cython.final
cdef class Rounds:
    def __cinit__(
        self, Transport transport, LocalGroup local, list hosts, int own_host, int64_t message_limit
    ):
        self.transport = transport
        self.local = local
        self.allgather = BruckAllgather(hosts, own_host)
        self.is_leader = local is None or local.backend.rank == 0
        self.message_limit = message_limit
        self.own.resize((sizeof(Prefix) + message_limit) // 8 + 1 if local is None else 0)
        self.local_messages.resize(len(hosts[own_host]))
        self.hops.resize(self.allgather.steps if self.is_leader else 0)
        self.first_bytes = sizeof(Header) if transport.is_zero_copy else MESSAGE_BYTES
        cdef int step
        for step in range(<int>self.hops.size()):
            self.hops[step].send_peer = hosts[self.allgather.host_at(1 << step)][0]
            self.hops[step].receive_peer = hosts[self.allgather.host_at(-(1 << step))][0]
            self.hops[step].incoming.resize(self.first_bytes)

    cdef char* send_buffer(self) noexcept nogil:
        if self.local is None:
            return <char*>self.own.data() + sizeof(Prefix)
        return self.local.backend.send_buffer()

    cdef int opened(self) except -1 nogil:
        cdef size_t step
        if self.local is not None and self.local.backend.round_opened():
            return True
        post_receives(self)
        self.transport.progress()
        for step in range(self.hops.size()):
            if self.hops[step].received:
                return True
        return False

    cdef int run(self, int64_t bytes) except -1 nogil:
        """Run a round. Afterwards `allgather` holds the message of every member."""
        self.allgather.held.clear()
        if self.local is None:
            self.allgather.held.push_back(Message(self.send_buffer(), bytes))
            return exchange(self)
        self.local.round(bytes, self.local_messages.data())
        if not self.is_leader:
            return receive_result(self)
        self.from_host.clear()
        self.allgather.pack(self.local_messages.data(), self.local_messages.size(), &self.from_host)
        self.allgather.unpack(self.from_host.data(), self.from_host.size(), self.local_messages.size())
        exchange(self)
        return distribute_result(self)


cdef int malformed() except -1 nogil:
    with gil:
        raise ValueError("another host is out of step, or sent an oversized round")


cdef int post_receives(Rounds self) except -1 nogil:
    """Post the first receive from each peer."""
    cdef Hop* hop
    cdef size_t step
    for step in range(0 if self.has_posted_receives else self.hops.size()):
        hop = &self.hops[step]
        if step == 0:
            self.transport.receive(hop.receive_peer, hop.incoming.data(), self.first_bytes, &hop.received)
        else:
            self.transport.receive(hop.receive_peer, <char*>&hop.wakeup, sizeof(hop.wakeup), &hop.received)
    self.has_posted_receives = True
    return 0


cdef int exchange(Rounds self) except -1 nogil:
    cdef size_t step
    post_receives(self)
    self.number += 1
    self.sends = self.sent = 0
    for step in range(1, self.hops.size()):
        send(self, &self.hops[step], <char*>&self.number, sizeof(self.number))
    for step in range(self.hops.size()):
        send_packet(self, step)
        receive_packet(self, step)
    self.has_posted_receives = False
    return self.transport.wait(&self.sent, self.sends)


cdef inline int send(Rounds self, const Hop* hop, const char* data, int64_t bytes) except -1 nogil:
    self.sends += 1
    return self.transport.send(hop.send_peer, data, bytes, &self.sent)


cdef int send_packet(Rounds self, int step) except -1 nogil:
    cdef Hop* hop = &self.hops[step]
    cdef Header* header
    cdef int64_t bytes = sizeof(Header)
    if step == 0 and self.local is None:
        header = <Header*>self.own.data()
        bytes += self.allgather.pack_in_place(&(<Prefix*>header).entry, self.allgather.held[0].bytes)
    else:
        hop.outgoing.resize(bytes)
        self.allgather.pack(self.allgather.held.data(), self.allgather.sent_in(step), &hop.outgoing)
        header, bytes = <Header*>hop.outgoing.data(), hop.outgoing.size()
    header[0] = Header(self.number, bytes)
    cdef int64_t first = bytes if self.transport.is_zero_copy else min(bytes, self.first_bytes)
    send(self, hop, <char*>header, first)
    if first < bytes:
        send(self, hop, <char*>header + first, bytes - first)
    return self.transport.progress()


cdef int receive_packet(Rounds self, int step) except -1 nogil:
    cdef Hop* hop = &self.hops[step]
    cdef int64_t first = self.first_bytes
    cdef int count = self.allgather.received_in(step)
    if step:
        self.transport.receive(hop.receive_peer, hop.incoming.data(), first, &hop.received)
    self.transport.wait(&hop.received, 2 if step else 1)
    hop.received = 0
    cdef Header header = (<Header*>hop.incoming.data())[0]
    cdef int64_t bytes = header.bytes - <int64_t>sizeof(Header)
    if header.number != self.number or (step and hop.wakeup != self.number):
        malformed()
    if not 0 < bytes <= self.allgather.most_bytes(count, self.message_limit):
        malformed()
    if header.bytes > first:
        hop.incoming.resize(max(hop.incoming.size(), <size_t>header.bytes))
        self.transport.receive(hop.receive_peer, &hop.incoming[first], header.bytes - first, &hop.received)
        self.transport.wait(&hop.received, 1)
        hop.received = 0
    return self.allgather.unpack(&hop.incoming[sizeof(Header)], bytes, count)


# The leader distributes the result in a second local round, whose message holds the result's length and as
# much of it as fits. A broadcast carries the remainder.

cdef int distribute_result(Rounds self) except -1 nogil:
    self.everything.clear()
    self.allgather.pack(self.allgather.held.data(), self.allgather.held.size(), &self.everything)
    cdef int64_t bytes = self.everything.size(), start = min(bytes, self.message_limit - 8)
    cdef char* message = self.local.backend.send_buffer()
    (<int64_t*>message)[0] = bytes
    memcpy(message + 8, self.everything.data(), start)
    self.local.round(8 + start, self.local_messages.data())
    return broadcast_rest(self, start)


cdef int receive_result(Rounds self) except -1 nogil:
    self.local.round(0, self.local_messages.data())
    cdef Message message = self.local_messages[0]
    self.everything.resize((<const int64_t*>message.data)[0])
    memcpy(self.everything.data(), message.data + 8, message.bytes - 8)
    broadcast_rest(self, message.bytes - 8)
    cdef int count = self.allgather.members.size()
    return self.allgather.unpack(self.everything.data(), self.everything.size(), count)


cdef int broadcast_rest(Rounds self, int64_t start) except -1 nogil:
    cdef int64_t bytes = self.everything.size() - start
    if bytes == 0:
        return 0
    cdef Operation* op = self.local.prepare(&self.operation, BROADCAST, bytes)
    set_contiguous(&self.rest, self.everything.data() + start, bytes, 1)
    append_segment(&op.sends[0], &self.rest, 0, bytes)
    append_segment(&op.receives[0], &self.rest, 0, bytes)
    self.local.submit(op)
    return self.local.wait_for(self.local.submitted)
