// What two ranks can do through shared memory with no names, checks or Python. `bare.py` compiles it.
#include <string.h>
#include <time.h>

enum { FLAG_LONGS = 32, CHUNK = 16384 };

struct Shared {
  long flags[2][FLAG_LONGS];
  float buffers[2][CHUNK];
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
