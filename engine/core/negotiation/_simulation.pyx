"""Ranks and hosts that negotiate with no back end and no tensors, for tests to drive."""

from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from engine.backends._interface cimport ALLTOALL, JOIN, Kind, Message
from engine.backends._reduction cimport DType
from engine.backends._views cimport Axis, set_contiguous
from engine.backends.network._bruck cimport BruckAllgather
from engine.core.calls._request cimport Request
from engine.core.execution._fusion cimport Batch, fuse
from engine.core.negotiation._announcer cimport Announcer
from engine.core.negotiation._merging cimport merge_announcements
from engine.core.negotiation._planner cimport Plan, Planner, Step
from engine.core.negotiation._signature cimport (
    Head, encode_head, encode_tensor, form_of, rows_vary, set_sequence_key,
)


cdef class SimulatedRequest:
    cdef Request request


cdef class SimulatedRank:
    cdef Planner planner
    cdef Announcer announcer
    cdef int64_t fusion_threshold
    cdef uint64_t next_sequence
    cdef dict pending  # by address: (request, tag)

    def __cinit__(self, rank, size, cache_capacity, sequence_limit, record_limit, fusion_threshold):
        self.planner = Planner(size, cache_capacity)
        self.announcer = Announcer(self.planner, rank, sequence_limit, record_limit)
        self.fusion_threshold = fusion_threshold
        self.pending = {}

    cdef Request* arrive(self, tag, Kind kind) except NULL:
        cdef SimulatedRequest owner = SimulatedRequest()
        owner.request.kind = kind
        self.pending[<size_t>&owner.request] = owner, tag
        self.announcer.arrived.push_back(&owner.request)
        return &owner.request

    def submit(self, tag, Kind kind, name, list tensors):
        """`tensors` holds a (dtype code, length) for each. Plans name the request by `tag`."""
        cdef Request* request = self.arrive(tag, kind)
        cdef Axis axis
        if name is None:
            set_sequence_key(&request.key, self.next_sequence)
            self.next_sequence += 1
        else:
            request.key = key_of(kind, name)
        cdef Head head = Head(kind, False, 0, False, 0, 1, 1, 0, False, 0, 0)
        encode_head(&request.signature, &head)
        for dtype, length in tensors:
            axis = Axis(length, 0)
            encode_tensor(&request.signature, <DType><int>dtype, 0, 0, 0, &axis, 1)
            request.tensors.resize(request.tensors.size() + 1)  # of zeros, so that it has a payload
            set_contiguous(&request.tensors.back().input, NULL, length, 1)
            if rows_vary(kind):  # an alltoall sends all its rows to the first member
                request.tensors.back().rows.assign(self.planner.size if kind == ALLTOALL else 1, 0)
                request.tensors.back().rows[0] = length

    def join(self, tag, int64_t time):
        self.arrive(tag, JOIN).submitted_at = time
        self.next_sequence = 0

    def report_overdue(self, Kind kind, name):
        self.announcer.overdue.push_back(key_of(kind, name))

    @property
    def is_idle(self):
        return self.announcer.is_idle()

    def announce(self, bint round_opened):
        """The message that this rank would post now, or None."""
        if self.announcer.is_idle() or not self.announcer.prepare() and not round_opened:
            return None
        cdef vector[uint64_t] words = vector[uint64_t](self.announcer.message_limit() // 8 + 1)
        cdef int64_t length = self.announcer.compose(<char*>words.data(), <char*>words.data())
        assert length <= self.announcer.message_limit()
        return (<char*>words.data())[:length]

    def decide(self, list messages):
        """Returns what every rank must agree on, and the tags of this rank's requests in the plan."""
        cdef vector[Message] views
        cdef vector[Batch] batches
        cdef bytes message
        cdef Step step
        for message in messages:
            views.push_back(Message(message, len(message)))
        self.planner.decide(views.data())
        self.announcer.apply_plan()
        cdef Plan* plan = &self.planner.plan
        steps = []
        for step in plan.steps:
            outcome = (
                "run" if step.refusal.get() == NULL
                else "mismatch" if step.refusal.get().joined.empty() else "joined"
            )
            steps.append((outcome, step.hit, step.slot, step.key, step.signature.get().encoded))
        cdef int count = fuse(plan, self.fusion_threshold, False, &batches)
        shared = {
            "steps": steps,
            "batches": [[(part.step, part.tensor) for part in batches[i].parts] for i in range(count)],
            "cache": self.planner.cache.index,
            "is_eager": plan.is_eager,
            "last_joined": plan.last_joined,
        }
        tags = [self.pending.pop(<size_t>each)[1] if each else None for each in self.announcer.planned]
        return shared, tags


cdef class SimulatedHost:
    """A host's side of the exchange of one round between hosts."""

    cdef BruckAllgather allgather
    cdef vector[vector[char]] incoming
    cdef list own

    def __cinit__(self, list hosts, int host, bint merges=False):
        self.allgather = BruckAllgather(hosts, host)
        if merges:
            self.allgather.merge = merge_announcements
        self.incoming.resize(self.allgather.steps)

    @property
    def steps(self):
        return self.allgather.steps

    def begin(self, list messages):
        cdef bytes message
        self.own = messages
        self.allgather.held.clear()
        for message in messages:
            self.allgather.held.push_back(Message(message, len(message)))

    def send(self, int step):
        """Returns the host that is sent to, and the packet."""
        cdef vector[char] packet
        self.allgather.pack(self.allgather.held.data(), self.allgather.sent_in(step), &packet)
        return self.allgather.host_at(1 << step), packet.data()[:packet.size()]

    def receive(self, int step, bytes packet):
        cdef char* data = packet
        self.incoming[step].assign(data, data + len(packet))
        self.allgather.unpack(self.incoming[step].data(), len(packet), self.allgather.received_in(step))

    def messages(self):
        cdef vector[Message] messages = vector[Message](self.allgather.members.size())
        self.allgather.deliver(messages.data())
        return [messages[i].data[:messages[i].bytes] for i in range(messages.size())]


cdef bytes key_of(Kind kind, str name):
    return bytes([form_of(kind, False)]) + name.encode()
