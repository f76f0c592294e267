cdef extern from "engine/backends/nccl/api.hpp" namespace "engine::gpu" nogil:
    ctypedef void* Handle

    enum:
        SUCCESS, OUT_OF_MEMORY, NOT_READY, NON_BLOCKING_STREAM, UNTIMED_EVENT, NOT_CAPTURING
        PORTABLE_AND_MAPPED, HIP_COHERENT, NCCL_IN_PROGRESS

    enum NcclOp:
        NCCL_SUM, NCCL_PRODUCT, NCCL_MAX, NCCL_MIN, NCCL_AVERAGE

    enum NcclType:
        NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64
        NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16

    cppclass UniqueId:
        pass

    cppclass Config:
        pass

    cppclass Driver:
        bint is_hip
        int init(unsigned flags)
        int count_devices(int* count)
        int find_device(int* device, int number)
        int bus_id(char* text, int length, int device)
        int priority_range(int* lowest, int* highest)
        int create_stream(Handle* stream, unsigned flags, int priority)
        int destroy_stream(Handle stream)
        int finish_stream(Handle stream)
        int wait_for_event(Handle stream, Handle event, unsigned flags)
        int capture_status(Handle stream, int* status)
        int swap_capture_mode(int* mode)
        int create_event(Handle* event, unsigned flags)
        int record_event(Handle event, Handle stream)
        int query_event(Handle event)
        int allocate(char** data, size_t bytes)
        int free(char* data)
        int allocate_on(char** data, size_t bytes, Handle stream)
        int free_on(char* data, Handle stream)
        int allocate_pinned(char** data, size_t bytes, unsigned flags)
        int free_pinned(char* data)
        int copy(char* target, char* source, size_t bytes, Handle stream)
        int load_module(Handle* module, const void* image)
        int find_kernel(Handle* kernel, Handle module, const char* name)
        int launch(
            Handle kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
            unsigned shared_bytes, Handle stream, void** arguments, void** extra,
        )
        int primary_context(Handle* context, int device)
        int get_context(Handle* context)
        int set_context(Handle context)
        int cuda_error_name(int status, const char** name)
        int get_device(int* number)
        int set_device(int number)
        int clear_error()
        const char* hip_error_name(int status)

    cppclass Nccl:
        int version(int* code)
        int unique_id(UniqueId* id)
        int start(Handle* communicator, int size, UniqueId id, int rank, Config* config)
        int state(Handle communicator, int* status)
        int finalize(Handle communicator)
        int destroy(Handle communicator)
        int abort(Handle communicator)
        const char* error_text(int status)
        const char* last_error(Handle communicator)
        int begin_group()
        int end_group()
        int allreduce(const char* sent, char* received, size_t count, NcclType, NcclOp, Handle, Handle stream)
        int reduce(const char* sent, char* received, size_t count, NcclType, NcclOp, int root, Handle, Handle)
        int reducescatter(const char* sent, char* received, size_t count, NcclType, NcclOp, Handle, Handle)
        int allgather(const char* sent, char* received, size_t count, NcclType, Handle, Handle stream)
        int broadcast(const char* sent, char* received, size_t count, NcclType, int root, Handle, Handle)
        int send(const char* sent, size_t count, NcclType, int peer, Handle, Handle stream)
        int receive(char* received, size_t count, NcclType, int peer, Handle, Handle stream)

    const char* load_driver(void* library, bint is_hip, Driver* table)
    const char* load_nccl(void* library, Nccl* table)

    cppclass Guard:
        void (*undo)(Guard*) noexcept nogil
        Driver* driver
        Handle context
        int device
        int capture_mode


cdef extern from "engine/backends/nccl/kernel_arguments.h" namespace "engine::gpu" nogil:
    enum Format:
        BITS8, BITS16, BITS32, BITS64, HALF, BFLOAT, FLOAT, DOUBLE

    int bytes_of(Format format)

    enum Fold:
        ADD, LEAST, GREATEST, MULTIPLY

    enum:
        THREADS, TILE_BYTES, VECTOR_BYTES, MOST_PIECES, MOST_SPANS

    struct Scale:
        double factor
        int divisor

    struct Span:
        long long length
        long long stride

    struct Piece:
        char* tensor
        char* flat
        unsigned items
        unsigned end_block
        unsigned short first_span
        unsigned short axes

    struct Moves:
        Format tensor_format
        Format flat_format
        Scale scale
        int packing
        int count
        int* aborted
        Piece* pieces
        Span* spans

    struct Parts:
        char* target
        const char* sources
        long long stride
        long long vectors
        int count
        Format format
        Fold fold
        double prescale
        Scale scale
