"""A negotiation round across hosts.

Each host's first member, its *leader*, collects the messages of that host, exchanges them with the other
leaders by Bruck's allgather, and distributes the result inside its host.

A leader begins by sending a *wakeup* to its peer of every step. This tells hosts that have no work of their
own that a round has begun. They do the same, so all are awake after at most as many hops as there are steps.
"""

cimport cython
from libc.string cimport memcpy

from engine.backends._interface cimport BROADCAST
from engine.backends._segment_lists cimport append_segment
from engine.backends._views cimport set_contiguous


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
        self.own.resize(message_limit // 8 + 1 if local is None else 0)
        self.local_messages.resize(len(hosts[own_host]))
        self.hops.resize(self.allgather.steps if self.is_leader else 0)
        cdef int step
        for step in range(<int>self.hops.size()):
            self.hops[step].send_peer = hosts[self.allgather.host_at(1 << step)][0]
            self.hops[step].receive_peer = hosts[self.allgather.host_at(-(1 << step))][0]

    cdef char* send_buffer(self) noexcept nogil:
        return <char*>self.own.data() if self.local is None else self.local.backend.send_buffer()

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
            self.allgather.held.push_back(Message(<char*>self.own.data(), bytes))
            return exchange(self)
        self.local.round(bytes, self.local_messages.data())
        if not self.is_leader:
            return receive_result(self)
        self.allgather.pack(self.local_messages.data(), self.local_messages.size(), &self.from_host)
        self.allgather.unpack(&self.from_host, self.local_messages.size())
        exchange(self)
        return distribute_result(self)


cdef int malformed() except -1 nogil:
    with gil:
        raise ValueError("another host is out of step, or sent an oversized round")


cdef int post_receives(Rounds self) except -1 nogil:
    cdef Hop* hop
    cdef size_t step
    for step in range(0 if self.has_posted_receives else self.hops.size()):
        hop = &self.hops[step]
        self.transport.receive(hop.receive_peer, <char*>&hop.wakeup, sizeof(hop.wakeup), &hop.received)
    self.has_posted_receives = True
    return 0


cdef int exchange(Rounds self) except -1 nogil:
    cdef int steps = self.hops.size(), step, count
    cdef Hop* hop
    post_receives(self)
    self.number += 1
    self.sent = 0
    for step in range(steps):
        self.transport.send(self.hops[step].send_peer, <char*>&self.number, sizeof(self.number), &self.sent)
    for step in range(steps):
        hop = &self.hops[step]
        self.allgather.pack(self.allgather.held.data(), self.allgather.sent_in(step), &hop.outgoing)
        hop.sent_bytes = hop.outgoing.size()
        self.transport.send(hop.send_peer, <char*>&hop.sent_bytes, sizeof(int64_t), &self.sent)
        self.transport.send(hop.send_peer, hop.outgoing.data(), hop.sent_bytes, &self.sent)
        self.transport.receive(hop.receive_peer, <char*>&hop.received_bytes, sizeof(int64_t), &hop.received)
        self.transport.wait(&hop.received, 2)
        count = self.allgather.received_in(step)
        if hop.wakeup != self.number:
            malformed()
        if not 0 < hop.received_bytes <= self.allgather.most_bytes(count, self.message_limit):
            malformed()
        hop.incoming.resize(hop.received_bytes)
        self.transport.receive(hop.receive_peer, hop.incoming.data(), hop.received_bytes, &hop.received)
        self.transport.wait(&hop.received, 3)
        hop.received = 0
        self.allgather.unpack(&hop.incoming, count)
    self.has_posted_receives = False
    return self.transport.wait(&self.sent, 3 * steps)


# The leader distributes the result in a second local round, whose message holds the result's length and as
# much of it as fits. A broadcast carries the remainder.

cdef int distribute_result(Rounds self) except -1 nogil:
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
    return self.allgather.unpack(&self.everything, self.allgather.members.size())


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
