# Merging the announcements of several ranks on their way between hosts, so that a round's bytes do not grow
# with the ranks when they are at different points of a step. The planner only intersects the ranks' words and
# sequence numbers, so it makes the same plan however they have been merged.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp

from engine.backends._interface cimport Message
from engine.core.negotiation._announcement cimport Announcement, Header, parse_announcement
from engine.core.negotiation._cache cimport SLOT_BITS


cdef inline bint can_be_merged(Message message, Announcement* result) noexcept nogil:
    """One that lists nothing may be from a rank that has joined, which the intersection leaves out."""
    return (
        parse_announcement(message, result) and result.records.bytes == 0
        and (result.header.words or result.header.sequences)
    )


cdef inline bint may_be_eager(const Announcement* first, const Announcement* second) noexcept nogil:
    """Whether the two have payloads for the same request. Otherwise no rank will use any payload."""
    cdef size_t listed = first.payload - <const char*>first.words
    return (
        first.header.payload_bytes and second.header.payload_bytes
        and first.header.words == second.header.words and first.header.sequences == second.header.sequences
        and (first.header.words == 0 or first.header.first_word == second.header.first_word)
        and memcmp(first.words, second.words, listed) == 0
    )


cdef inline int64_t common_sequences(
    const Announcement* first, const Announcement* second, uint64_t* target
) noexcept nogil:
    """Count them, and write them unless `target` is NULL. Return -1 if a sequence number is contested."""
    cdef uint32_t i, j = 0
    cdef int64_t count = 0
    cdef uint64_t listed
    for i in range(first.header.sequences):
        listed = first.sequences[i]
        while j < second.header.sequences and second.sequences[j] >> SLOT_BITS < listed >> SLOT_BITS:
            j += 1
        if j < second.header.sequences and second.sequences[j] >> SLOT_BITS == listed >> SLOT_BITS:
            if second.sequences[j] != listed:
                return -1
            if target != NULL:
                target[count] = listed
            count += 1
    return count


cdef inline int64_t merge_announcements(char* message, int64_t bytes, Message other) noexcept nogil:
    """A `Merge`. Each number moves only towards the start of the message, so this works in place."""
    cdef Announcement first, second
    if not can_be_merged(Message(message, bytes), &first) or not can_be_merged(other, &second):
        return -1
    if may_be_eager(&first, &second) or common_sequences(&first, &second, NULL) < 0:
        return -1
    cdef int64_t start = max(first.header.first_word, second.header.first_word), i
    cdef int64_t end = min(
        <int64_t>first.header.first_word + first.header.words,
        <int64_t>second.header.first_word + second.header.words,
    )
    cdef int64_t words = max(end - start, 0)
    cdef uint64_t* target = <uint64_t*>(message + sizeof(Header))
    for i in range(start, end):
        target[i - start] = first.words[i - first.header.first_word]
        target[i - start] &= second.words[i - second.header.first_word]
    cdef int64_t sequences = common_sequences(&first, &second, target + words)
    if words + sequences == 0:  # a word of zeros shows that the ranks have not joined
        words, target[0] = 1, 0
    (<Header*>message)[0] = Header(start, words, sequences, 0)
    return sizeof(Header) + 8 * (words + sequences)
