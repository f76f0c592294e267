"""The asynchronous kernels, which submit a collective or a join and set its outputs when it completes."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from engine.training.adapter cimport (
    ALLTOALL, BAD_ARGUMENT, INTERRUPTED, JOIN, MISMATCH, NO_FAULT, NO_MEMORY, NO_STREAM, REDUCESCATTER, Call,
    DType, Described, Fault, Tensor, accept, add_input, deallocate, fill_outputs, finish, launch, launch_join,
    output_rows, rows_vary, set_output,
)
from engine.tensorflow._api cimport (
    CANCELLED, FAILED_PRECONDITION, INVALID_ARGUMENT, RESOURCE_EXHAUSTED, TRAILING_INPUTS, UNKNOWN, api,
    dtypes, end_with, keep_done, run_kept_done, set_scalar,
)
from engine.tensorflow._attributes cimport Kernel


cdef cppclass Run:  # of an asynchronous kernel
    void* context
    void* done
    void* status
    bint has_span
    vector[void*] tensors  # keep the memory alive
    vector[int] dtypes  # TensorFlow's, of the inputs


cdef Call* new_call(Kernel* kernel, void* context, void* done) noexcept nogil:
    cdef Call* call = new Call()
    cdef Run* run = new Run()
    run.context = context
    run.done = keep_done(api, done)
    run.status = api.new_status()
    run.has_span = kernel.has_span
    call.head = kernel.head
    call.process_set_id = kernel.process_set_id
    call.device_type = kernel.device_type
    call.stream = NO_STREAM  # the C API gives a kernel the stream of a pluggable device only
    call.context = run
    call.conclude = conclude
    call.dispose = dispose
    return call


cdef void start_join(void* kernel, void* context, void* done) noexcept nogil:
    launch_join(new_call(<Kernel*>kernel, context, done))


cdef void start_collective(void* pointer, void* context, void* done) noexcept nogil:
    cdef Kernel* kernel = <Kernel*>pointer
    cdef Call* call = new_call(kernel, context, done)
    cdef Run* run = <Run*>call.context
    cdef int count = api.input_count(context) - TRAILING_INPUTS
    cdef uint64_t[2] iteration
    if kernel.by_iteration:
        iteration[0], iteration[1] = api.frame(context), api.iteration(context)
        if iteration[0] or iteration[1]:
            call.instance.assign(<char*>&iteration[0], sizeof(iteration))
    call.instance.append(kernel.caller)
    if (
        read_inputs(call, run, count) and read_arguments(call, run, kernel, count) and accept(call)
        and (rows_vary(call.head.kind) or make_outputs(call, run, kernel))
    ):
        launch(call, kernel.eager)
    else:
        finish(call)


cdef void* hold_input(Run* run, int index) noexcept nogil:
    cdef void* tensor = NULL
    api.input(run.context, index, &tensor, run.status)
    if api.code(run.status):
        return NULL
    run.tensors.push_back(tensor)
    return tensor


cdef bint read_inputs(Call* call, Run* run, int count) noexcept nogil:
    cdef vector[int64_t] shape
    cdef void* tensor
    cdef int index, i
    for index in range(count):
        tensor = hold_input(run, index)
        if tensor == NULL:
            return False
        if dtypes[api.dtype(tensor)] < 0:
            api.set_status(run.status, INVALID_ARGUMENT, "a tensor's dtype is not supported")
            return False
        shape.resize(api.ndim(tensor))
        for i in range(<int>shape.size()):
            shape[i] = api.dimension(tensor, i)
        run.dtypes.push_back(api.dtype(tensor))
        add_input(call, <DType>dtypes[api.dtype(tensor)], shape.data(), shape.size(), <char*>api.data(tensor))
    return True


cdef bint read_arguments(Call* call, Run* run, Kernel* kernel, int count) noexcept nogil:
    """The name, and the parameter: an alltoall's splits, or else two scale factors and any owners."""
    cdef void* name = hold_input(run, count)
    cdef void* parameter = NULL if name == NULL else hold_input(run, count + 1)
    if parameter == NULL:
        return False
    if api.ndim(name) or call.head.kind != <int>ALLTOALL and api.bytes(parameter) < 2 * sizeof(double):
        api.set_status(run.status, INVALID_ARGUMENT, "a collective takes one name and two scale factors")
        return False
    call.name.assign(api.string_data(api.data(name)), api.string_size(api.data(name)))
    cdef int64_t* splits = <int64_t*>api.data(parameter)
    cdef size_t i
    if call.head.kind == <int>ALLTOALL:
        call.has_splits = not kernel.even
        call.splits.assign(splits, splits + api.bytes(parameter) // sizeof(int64_t))
    else:
        call.head.prescale = (<double*>api.data(parameter))[0] + 0.0  # so that -0.0 is 0.0
        call.head.postscale = (<double*>api.data(parameter))[1] + 0.0
        for i in range(2, api.bytes(parameter) // sizeof(double)):
            call.owners.push_back(<int64_t>(<double*>api.data(parameter))[i])
    return True


cdef vector[int64_t] shape_of(const Call* call, size_t index) noexcept nogil:
    cdef Described described = call.described[index]
    cdef const int64_t* first = call.dimensions.const_data() + described.first
    cdef vector[int64_t] shape
    shape.assign(first, first + described.ndim)
    return shape


cdef bint make_outputs(Call* call, Run* run, Kernel* kernel) noexcept nogil:
    """An input that nothing else refers to, as a gradient mostly is, becomes its own output."""
    cdef int reusable = call.head.kind != <int>REDUCESCATTER, reused = -1, index
    cdef vector[int64_t] shape
    cdef void* output
    for index in range(<int>call.described.size()):
        output = run.tensors[index]
        if kernel.overwrites:
            api.set_output(run.context, index, output, run.status)
        else:
            shape = shape_of(call, index)
            if not shape.empty():
                shape[0] = output_rows(call, shape[0])
            api.delete_tensor(run.tensors[index])  # or it would count as a reference
            run.tensors[index] = NULL
            output = api.output(
                run.context, &index, reusable, index, shape.data(), shape.size(), &reused, run.status
            )
            if api.code(run.status):
                return False
            run.tensors[index] = output
            if api.data(output) != call.request.tensors[index].input.data:
                hold_input(run, index)
        if api.code(run.status):
            return False
        set_output(call, index, <char*>api.data(output), api.bytes(output))
    return True


cdef void free_result(void* data, size_t bytes, void* argument) noexcept nogil:
    deallocate(<char*>data)


cdef void adopt_outputs(Call* call, Run* run) noexcept nogil:
    """Make tensors of the memory that the engine has allocated. On a GPU, copy it into new ones."""
    cdef vector[int64_t] shape, received
    cdef Tensor* tensor
    cdef void* output
    cdef int64_t rows
    cdef int count = call.described.size(), index, reused = -1
    for index in range(count):
        tensor = &call.request.tensors[index]
        shape = shape_of(call, index)
        shape[0] = 0
        for rows in tensor.rows:
            shape[0] += rows
            received.push_back(rows)
        if call.device_type:
            output = api.output(run.context, NULL, 0, index, shape.data(), shape.size(), &reused, run.status)
        else:
            output = api.new_tensor(
                run.dtypes[index], shape.data(), shape.size(), tensor.allocated, tensor.output.bytes,
                free_result, NULL,
            )
            tensor.allocated = NULL
            api.set_output(run.context, index, output, run.status)
        run.tensors.push_back(output)
        if api.code(run.status):
            return
        if call.device_type:
            set_output(call, index, <char*>api.data(output), api.bytes(output))
    if call.device_type and not fill_outputs(call):
        return
    shape.assign(2, count)
    shape[1] = received.size() // count
    output_numbers(run, count, received.data(), shape.data(), 2)


cdef void output_numbers(Run* run, int index, int64_t* numbers, int64_t* shape, int ndim) noexcept nogil:
    cdef int reused = -1
    cdef void* output = api.output(run.context, NULL, 0, index, shape, ndim, &reused, run.status)
    if not api.code(run.status):
        run.tensors.push_back(output)
        memcpy(api.data(output), numbers, api.bytes(output))


cdef int code_of(Fault fault) noexcept nogil:
    if fault == BAD_ARGUMENT:
        return INVALID_ARGUMENT
    if fault == MISMATCH:
        return FAILED_PRECONDITION
    if fault == NO_MEMORY:
        return RESOURCE_EXHAUSTED
    return CANCELLED if fault == INTERRUPTED else UNKNOWN


cdef void conclude(Call* call) noexcept nogil:
    cdef Run* run = <Run*>call.context
    cdef int64_t ends = 2
    if call.fault != NO_FAULT or api.code(run.status):
        pass
    elif call.head.kind == <int>JOIN:
        set_scalar(run.context, call.last_joined, run.status)
    elif rows_vary(call.head.kind):
        adopt_outputs(call, run)
    if call.fault != NO_FAULT:
        api.set_status(run.status, code_of(call.fault), call.message.c_str())
    if run.has_span and not api.code(run.status):
        output_numbers(run, call.described.size() + rows_vary(call.head.kind), call.span, &ends, 1)
    end_with(run.context, run.status)
    if call.fault != INTERRUPTED:
        drop_tensors(run)  # before the next kernel starts, so that it too can reuse them
    run_kept_done(api, run.done)


cdef void drop_tensors(Run* run) noexcept nogil:
    cdef void* tensor
    for tensor in run.tensors:
        api.delete_tensor(tensor)
    run.tensors.clear()


cdef void dispose(Call* call) noexcept nogil:
    cdef Run* run = <Run*>call.context
    drop_tensors(run)
    del run
