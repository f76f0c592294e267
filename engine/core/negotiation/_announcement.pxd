# What a rank posts in a round. After the header come, in order:
#
#   words     a range of the bit vector that has a bit for each cache slot: the named requests that
#             this rank has pending and that are cached
#   sequences its first few unnamed requests that are cached, each as sequence << SLOT_BITS | slot
#   payload   what its only pending request sends ahead, as `_payload.pxd` describes
#   records   the next bytes of its stream of records, which carries everything else
#
# Words and sequence numbers are repeated in each round until they are planned. A record is sent once, and
# may span rounds. The layout is covered by the protocol version that ranks check at the rendezvous.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from engine.backends._interface cimport Message


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t word)


cdef struct Header:
    uint32_t first_word
    uint32_t words
    uint32_t sequences
    uint32_t payload_bytes


cdef enum RecordType:
    DESCRIBE  # a request: its key and signature
    WAITING  # this rank has been blocked on the key for a while
    JOINED  # no key; the body is the time
    CALL_SITE  # no key; the body is about the request that this rank describes next


cdef struct RecordHead:  # followed by the key and the body
    uint32_t type
    uint32_t key_bytes
    uint64_t body_bytes


cdef struct Announcement:
    Header header
    const uint64_t* words
    const uint64_t* sequences
    const char* payload
    Message records


cdef inline bint parse_announcement(Message message, Announcement* result) noexcept nogil:
    """Returns False if the parts do not fit in the message."""
    if message.bytes < <int64_t>sizeof(Header):
        return False
    cdef Header header = (<const Header*>message.data)[0]
    cdef int64_t used = sizeof(Header) + 8 * (<int64_t>header.words + header.sequences) + header.payload_bytes
    if used > message.bytes:
        return False
    result.header = header
    result.words = <const uint64_t*>(message.data + sizeof(Header))
    result.sequences = result.words + header.words
    result.payload = <const char*>(result.sequences + header.sequences)
    result.records = Message(message.data + used, message.bytes - used)
    return True
