// What two ranks can do through shared memory with no names, checks or Python. `bare.py` compiles it.
#define _GNU_SOURCE
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { FLAG_LONGS = 32, CHUNK = 16384 };

struct Shared {
  long flags[2][FLAG_LONGS];
  float buffers[2][CHUNK];
  struct {
    long process;
    const float* sent;
  } __attribute__((aligned(128))) offers[2];
};

const long shared_bytes = sizeof(struct Shared);
static long steps, chunks;

static void meet(struct Shared* shared, int rank) {
  __atomic_store_n(shared->flags[rank], ++steps, __ATOMIC_SEQ_CST);
  while (__atomic_load_n(shared->flags[1 - rank], __ATOMIC_SEQ_CST) < steps) continue;
}

double exchange_ns(struct Shared* shared, int rank) {
  struct timespec start, end;
  for (int i = -20; i < 200; ++i) {
    if (i == 0) clock_gettime(CLOCK_MONOTONIC, &start);
    meet(shared, rank);
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / 200;
}

// An in-place sum of whole chunks. Each rank adds the peer's chunk, and writes its own next one over it.
void allreduce(struct Shared* shared, int rank, float* restrict values, long count) {
  memcpy(shared->buffers[rank ^ (chunks & 1)], values, sizeof(shared->buffers[0]));
  for (; count >= CHUNK; count -= CHUNK, values += CHUNK, ++chunks) {
    float* restrict peers = shared->buffers[1 ^ rank ^ (chunks & 1)];
    meet(shared, rank);
    if (count < 2 * CHUNK) {
      for (int i = 0; i < CHUNK; ++i) values[i] += peers[i];
    } else {
      for (int i = 0; i < CHUNK; ++i) values[i] += peers[i], peers[i] = values[CHUNK + i];
    }
  }
}

// In these two, a rank gives `count` floats to its peer unless `sent` is null, and takes as many unless
// `received` is. It also copies `own` to `kept`, unless they are null.

void copy_twice(
    struct Shared* shared, int rank, const float* sent, float* received, const float* own, float* kept,
    long count) {
  const long length = count < CHUNK ? count : CHUNK, bytes = length * sizeof(float);
  for (long at = 0; at < count; at += length, ++chunks) {
    if (sent) memcpy(shared->buffers[rank ^ (chunks & 1)], sent + at, bytes);
    meet(shared, rank);
    if (received) memcpy(received + at, shared->buffers[1 ^ rank ^ (chunks & 1)], bytes);
    if (kept) memcpy(kept + at, own + at, bytes);
  }
}

void copy_once(
    struct Shared* shared, int rank, const float* sent, float* received, const float* own, float* kept,
    long count) {
  const size_t bytes = count * sizeof(float);
  if (!shared->offers[rank].process) shared->offers[rank].process = getpid();
  shared->offers[rank].sent = sent;
  meet(shared, rank);
  const struct iovec here = {received, bytes}, there = {(void*)shared->offers[1 - rank].sent, bytes};
  if (received) process_vm_readv(shared->offers[1 - rank].process, &here, 1, &there, 1, 0);
  if (kept) memcpy(kept, own, bytes);
  meet(shared, rank);
}
