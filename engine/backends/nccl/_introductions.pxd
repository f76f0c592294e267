from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memcmp
from libcpp.vector cimport vector


# What each rank says before a set's first operation on GPUs.
cdef struct Introduction:
    uint64_t host  # a hash of what NCCL takes for its host
    char[32] bus_id
    int32_t nccl_version  # or 0
    uint8_t has_gpu
    uint8_t is_hip
    uint8_t deterministic
    uint8_t rounds_halves


cdef enum Obstacle:
    NONE, NO_GPU_YET, NO_NCCL, OTHER_NCCL, SHARED_GPU


# Whether the ranks can use NCCL, and how.
cdef struct Verdict:
    Obstacle obstacle
    int rank, other  # within the set: those that the obstacle is about
    bint spans_hosts
    bint deterministic
    bint rounds_halves


cdef inline Verdict judge(const vector[Introduction]& said) noexcept nogil:
    cdef Verdict verdict = Verdict(NONE, 0, 0, False, False, True)
    cdef int rank, other
    for rank in range(<int>said.size()):
        if not said[rank].has_gpu:
            return Verdict(NO_GPU_YET, rank, 0, False, False, False)
    for rank in range(<int>said.size() - 1, -1, -1):  # so that the lowest rank is named
        verdict.spans_hosts |= said[rank].host != said[0].host
        verdict.deterministic |= said[rank].deterministic
        verdict.rounds_halves &= said[rank].rounds_halves
        if not said[rank].nccl_version:
            verdict.obstacle, verdict.rank = NO_NCCL, rank
        elif said[rank].nccl_version != said[0].nccl_version or said[rank].is_hip != said[0].is_hip:
            verdict.obstacle, verdict.rank, verdict.other = OTHER_NCCL, rank, 0
        for other in range(rank):
            if said[rank].host == said[other].host and not memcmp(said[rank].bus_id, said[other].bus_id, 32):
                verdict.obstacle, verdict.rank, verdict.other = SHARED_GPU, rank, other
    return verdict
