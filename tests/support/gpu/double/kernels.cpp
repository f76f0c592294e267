// The engine's real kernels, compiled for the host, and run one thread after another.
#include "driver.hpp"

#define __device__
#define __global__

static struct {
  unsigned x;
} blockIdx, threadIdx;

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

#include "engine/backends/nccl/kernels.cu"

namespace stand_in {

template <class Arguments, void (*kernel)(Arguments)>
std::function<void()> bound(void* given, unsigned blocks, unsigned threads) {
  return [=, arguments = *static_cast<Arguments*>(given)]() __attribute__((flatten)) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(arguments);
    }
  };
}

Kernel kernel_named(const std::string& name) {
  using namespace engine::gpu;
  if (name == "engine_move") return bound<Moves, engine_move>;
  if (name == "engine_spoil") return bound<Moves, engine_spoil>;
  return name == "engine_reduce" ? bound<Parts, engine_reduce> : nullptr;
}

}  // namespace stand_in
