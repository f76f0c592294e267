// The double as libcuda.so.1, under the real header's names and types. Tests steer it through the last functions.
#include <cuda.h>

#include "driver.hpp"

using namespace stand_in;

#define CALL Call call(__func__)
#define DOES(...) { CALL; __VA_ARGS__; return CUDA_SUCCESS; }

static void* address(CUdeviceptr pointer) { return reinterpret_cast<void*>(pointer); }
static CUcontext context_of(intptr_t gpu) { return reinterpret_cast<CUcontext>(gpu + 1); }

static CUresult allocation(void* data, size_t bytes) {
  return allocate(static_cast<void**>(data), bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuInit(unsigned) DOES(start_gpu())
CUresult cuDeviceGetCount(int* count) DOES(*count = kGpus)
CUresult cuDeviceGet(CUdevice* device, int number) DOES(*device = number)
CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice gpu) DOES(snprintf(text, length, "0000:%02d:00.0", gpu))
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) DOES(make_context(gpu), *context = context_of(gpu))
CUresult cuCtxGetCurrent(CUcontext* context) DOES(*context = context_of(current_gpu))
CUresult cuCtxSetCurrent(CUcontext context) DOES(switch_to(reinterpret_cast<intptr_t>(context) - 1))
CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) DOES(*lowest = 0, *highest = -5)
CUresult cuGetErrorName(CUresult status, const char** name)
    DOES(*name = status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN")

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority)
    DOES(*stream = CUstream(create_stream(flags == CU_STREAM_NON_BLOCKING && priority == -5)))
CUresult cuStreamDestroy(CUstream stream) DOES(want(end_of(stream_of(stream))))
CUresult cuStreamSynchronize(CUstream stream) DOES(finish(call, stream))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) DOES(wait_for(stream, event))
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status)
    DOES(*status = state.counts["capturing"] ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode)
    DOES(*mode = CUstreamCaptureMode(std::exchange(capture_mode, *mode)))

CUresult cuEventCreate(CUevent* event, unsigned) DOES(*event = CUevent(new Event{current_gpu}))
CUresult cuEventRecord(CUevent event, CUstream stream) DOES(record(event, stream))
CUresult cuEventQuery(CUevent event) DOES(if (!has_passed(event)) return CUDA_ERROR_NOT_READY)

CUresult cuMemAlloc(CUdeviceptr* data, size_t bytes) DOES(return allocation(data, bytes))
CUresult cuMemAllocAsync(CUdeviceptr* data, size_t bytes, CUstream) DOES(return allocation(data, bytes))
CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned) DOES(return allocation(data, bytes))
CUresult cuMemFree(CUdeviceptr data) DOES(release(address(data)))
CUresult cuMemFreeAsync(CUdeviceptr data, CUstream stream) DOES(release_on(stream, address(data)))
CUresult cuMemFreeHost(void* data) DOES(release(data))
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream)
    DOES(copy(stream, address(target), address(source), bytes))
CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream)
    DOES(copy(stream, target, address(source), bytes))
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream)
    DOES(enqueue(stream_of(stream), [=, taken = std::string(static_cast<const char*>(source), bytes)] {
      return taken.copy(static_cast<char*>(address(target)), bytes), true;
    }))

CUresult cuModuleLoadData(CUmodule*, const void* image)
    DOES(require(strstr(static_cast<const char*>(image), ".entry engine_move"), "the module is not the PTX"))
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name)
    DOES(if (!(*kernel = CUfunction(kernel_named(name)))) return CUDA_ERROR_NOT_FOUND)
CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned, CUstream stream, void** arguments, void**)
    DOES(launch(kernel, blocks, threads, stream, arguments))

extern "C" {

long double_count(const char* name) {
  std::lock_guard lock(state.mutex);
  return name == std::string("switches of this thread") ? switches : state.counts[name];
}

void double_set(const char* name, long value) {
  std::lock_guard lock(state.mutex);
  state.counts[name] = value;
}

void double_hold(void* stream, bool held) {
  std::lock_guard lock(state.mutex);
  stream_of(stream)->held = held;
  enqueue(stream_of(stream), [] { return true; });
  wake();
}

const char* double_misuses() { return state.misuses.c_str(); }

}
