from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from engine.backends._gpu cimport CaptureFault, GpuEvent
from engine.backends._interface cimport Kind
from engine.backends._segment_lists cimport SegmentList
from engine.backends._views cimport View
from engine.core.negotiation._signature cimport SignaturePtr


# What the planner knows of one rank's request.
cdef struct Submission:
    SignaturePtr signature
    int rank  # within the set
    bint waiting  # the rank has been blocked on it for a while
    shared_ptr[string] call_site  # or NULL; thousands of these may wait, and most have none


# Why the planner refused a request: the submissions differ, ranks that it needs have joined, or it is
# being captured in a graph while the other ranks are blocked on something else.
cdef cppclass Refusal:
    vector[Submission] submissions
    vector[int] joined
    vector[Submission] elsewhere
    vector[string] elsewhere_keys  # one for each of those


# A list of tensors that stands for their elements, flat and one after the other.
cdef cppclass Concatenation:
    vector[View] views
    SegmentList seglist


cdef cppclass Tensor:
    View input
    View output  # in place, it is set only with a `layout`, and is the memory as if it were contiguous
    uint32_t layout  # see `dense_layout`
    shared_ptr[Concatenation] inputs  # if set, `input` has only the size of these
    shared_ptr[Concatenation] outputs  # likewise
    vector[int64_t] rows  # where they vary: those sent, and on completion those received from each rank
    char* allocated  # where rows vary: the output's memory, for the handle to take over
    bint has_output  # or the caller has given one, which is left alone unless it has just the right size

    int device_index  # the rest is for those on a GPU, where this is not 0
    void* gpu
    int gpu_number
    int64_t stream  # at the call
    uint64_t capture  # that the stream was in, or 0
    GpuEvent* ready  # or NULL
    GpuEvent* done  # on completion


# The fields of a request that own no memory, and all start as zero.
cdef cppclass RequestState:
    Kind kind
    const char* call_site  # where the program made the call, for errors and reports; or NULL
    bint in_place
    bint writes_inputs  # as one in place does, unless it only sends them
    bint on_gpu  # any of its tensors
    bint awaited  # it is done only when the GPU has finished, for its stream is not known
    bint launches_at_call  # an asynchronous call waits for that too, to stay in order with graphs' replays
    int64_t tick  # of the launch order's clock, at the call
    int64_t submitted_at  # joins only: wall-clock time
    int64_t since  # when it was submitted
    void* context

    int slot  # where its name was last seen in the cache or, without one, its signature
    uint64_t serial  # of that cache entry, or 0
    size_t unfinished  # tensors

    bint out_of_memory
    CaptureFault capture_fault
    int last_joined
    int done


# One call's tensors. Its handle owns it, and the engine touches it from submission until `done`.
cdef cppclass Request(RequestState):
    string key  # joins have none
    string signature
    vector[Tensor] tensors
    # If set, this is called once the request is done or the engine has halted, with no lock held.
    void (*on_over)(Request*) noexcept nogil
    uint64_t matched  # the serial of a cache entry that is known to have its signature, or 0
    Request* next  # in the inbox
    shared_ptr[Refusal] refusal


cdef inline void clear_state(Request* request) noexcept nogil:
    memset(<RequestState*>request, 0, sizeof(RequestState))


cdef inline void clear_request(Request* request) noexcept nogil:
    """Make the request as a new one is, but keep its containers' memory."""
    clear_state(request)
    request.key.clear()
    request.signature.clear()
    request.tensors.clear()
    request.on_over = NULL
    request.next = NULL
    request.matched = 0
    request.refusal.reset()
