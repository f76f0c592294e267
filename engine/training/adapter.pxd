# What the compiled parts of an adapter build on. `adapter.py` is the same for the parts in Python.

# Describing a framework's arrays. A subclass of `Arrays` fills in a `Layout` for each array.
from engine.backends._reduction cimport DType
from engine.backends._views cimport Axis, View
from engine.core.execution._kernels cimport itemsize_of
from engine.core.tensors._dlpack cimport DL_CUDA, DL_ROCM
from engine.core.tensors._layouts cimport NO_STREAM, Arrays, Layout, set_ndim

# Requests that are made in Python, and that the framework's scheduler starts later, as in MXNet.
# A subclass of `Deferred` takes over the `Handle` of a call that had the flag UNLAUNCHED.
from engine.core.calls._deferred cimport Deferred
from engine.core.calls._handles cimport Handle

# Requests that a graph's kernel makes without the GIL, as in TensorFlow. The kernel describes the collective
# in a `Head`, adds its inputs to a `Call`, launches it, and sets the outputs when it is called back.
from engine.backends._interface cimport ALLTOALL, JOIN, REDUCESCATTER
from engine.core.calls._graph_calls cimport (
    accept, add_input, fill_outputs, finish, launch, launch_join, output_rows, set_output,
)
from engine.core.calls._graph_request cimport (
    BAD_ARGUMENT, INTERRUPTED, MISMATCH, NO_FAULT, NO_MEMORY, Call, Described, Fault,
)
from engine.core.calls._request cimport Tensor
from engine.core.negotiation._signature cimport Head, rows_vary, set_op
from engine.core.tensors._memory cimport deallocate

# Asking for a process set's size, or this rank's place in it, without the GIL.
from engine.core.calls._set_registry cimport ask

# Gradients that arrive one by one. A subclass of `Gradients` gives the tracker a `Transfer` for each.
from engine.training._gradient_tracker cimport Gradients, GradientTracker, Transfer
