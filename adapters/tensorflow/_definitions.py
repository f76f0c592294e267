"""The operations that importing the adapter adds to TensorFlow. `_native.pyx` registers them.

Saved graphs refer to these operations. The only compatible changes are therefore new dtypes, new attributes
that have defaults, and new lists of outputs that are empty by default.
"""

from engine.tensorflow import _api, _native
from engine.tensorflow._library import VERSION, open_c_api, tf
from engine.training.adapter import DTYPES, Kind

COLLECTIVES = {
    Kind.ALLREDUCE: "EngineAllreduce",
    Kind.ALLGATHER: "EngineAllgather",
    Kind.BROADCAST: "EngineBroadcast",
    Kind.ALLTOALL: "EngineAlltoall",
    Kind.REDUCESCATTER: "EngineReducescatter",
}
WITH_ROWS = Kind.ALLGATHER, Kind.ALLTOALL  # these also output the rows that each tensor got from each member
JOIN, RANK_INFO, ALIAS_VARIABLE = "EngineJoin", "EnginePlace", "EngineLendVariable"
SIZE, INCLUDED, RANK, LOCAL_RANK, LOCAL_SIZE, POSITION = range(6)  # what RANK_INFO can be asked
# Which float8 formats exist depends on the TensorFlow release.
SUPPORTED = {
    tf.as_dtype(name): name
    for name in DTYPES
    if not name.startswith("float8") or hasattr(tf.dtypes.experimental, name)
}

# A pluggable device may call itself a GPU too, but its memory is not that of CUDA or ROCm.
GPU_MEMORY = "cuda" if tf.test.is_built_with_cuda() else "rocm" if tf.test.is_built_with_rocm() else None
ON_HOST = "host"  # the label of the GPU's kernel that has its tensors in host memory

_COMMON = [
    "T: list(type) >= 1",  # TensorFlow cannot parse a float8's name here, so the kernel checks the dtypes
    "process_set_id: int = 0",
    "grouped: bool = false",
    "eager: bool = false",  # if true, the caller waits for the result and drives the engine meanwhile
    "by_iteration: bool = false",  # it matches only within one iteration of the loops around it
    "own_name_length: int = 0",  # if not 0, it matches only within one inlined call of its function
    "spans: int >= 0 = 0",  # if 1, the last output is the call's `span`, which identifies this run
]
_OWN = {
    Kind.ALLREDUCE: ["reduction: int = 0"],
    Kind.ALLGATHER: [],
    Kind.BROADCAST: ["root_rank: int", "overwrites: bool = false"],
    Kind.ALLTOALL: ["even: bool"],
    Kind.REDUCESCATTER: ["reduction: int = 0"],
}


def _register() -> None:
    numbers = {dtype.as_datatype_enum: name for dtype, name in SUPPORTED.items()}
    _api.load(open_c_api(), VERSION < (2, 22), numbers)
    for kind, name in COLLECTIVES.items():
        # The two scale factors may be followed by each tensor's owner.
        parameter = "splits: int64" if kind == Kind.ALLTOALL else "factors: float64"
        _native.register(
            name,
            "rows and counts" if kind in WITH_ROWS else "rows" if kind == Kind.REDUCESCATTER else "whole",
            [f"kind: int = {kind.value}", *_COMMON, *_OWN[kind]],
            ["tensors: T", "request_name: string", parameter, "order: resource", "phase: resource"],
            ["results: T", *["rows: int64"] * (kind in WITH_ROWS), "span: spans * int64"],
        )
        if GPU_MEMORY:
            rest = ["request_name", parameter.partition(":")[0], "order", "phase", "span"]
            rest += ["rows"] * (kind in WITH_ROWS)
            _native.register_for_gpu(name, "collective", GPU_MEMORY, rest)
            _native.register_for_gpu(name, "collective", "host", ["tensors", "results", *rest], ON_HOST)
    _native.register(JOIN, "join", [f"kind: int = {Kind.JOIN.value}"], ["phase: resource"], ["last: int32"])
    if GPU_MEMORY:
        _native.register_for_gpu(JOIN, "join", "host", ["phase", "last"])
    _native.register(
        RANK_INFO, "rank info", ["question: int", "process_set_id: int = 0"], [], ["answer: int32"]
    )
    _native.register(ALIAS_VARIABLE, "alias", ["dtype: type"], ["variable: resource"], ["memory: dtype"])


_register()
