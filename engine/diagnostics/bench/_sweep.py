"""The program that the ranks of `engine bench` run.

python _sweep.py LIBRARY ARRAYS COLLECTIVE SAMPLES BYTES...

A peer may live in another environment, such as Horovod's with Python 3.9. So this file stands alone,
and each class imports its own library.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import socket
import statistics
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy

MARK = "engine-bench "  # before each event, since launchers put words of their own in front
_SAMPLE_SECONDS = 0.02
_MOST_CALLS = 2000  # in a sample
_LEAST_INT8_BYTES = 1 << 20  # below this, the link's latency hides its rate
Call = Callable[[], Any]  # returns the result, or None if that is in the output that it was given


class Library(ABC):
    needs: tuple[str, ...]
    name: str
    rank: int
    size: int

    @abstractmethod
    def call(self, collective: str, given: Any, output: Any) -> Call:
        """A float32 sum, with rank 0 as any root. `output` is `given` for those that work in place."""

    def adder(self, given: Any) -> Call:
        """An allreduce of a NumPy array in place, which is not timed."""
        return self.call("allreduce", given, given)

    def int8_call(self, given: Any) -> Call | None:
        """A sum in int8, if the library has one and the job has a link on which it could pay."""
        return None

    def close(self) -> None:  # noqa: B027
        pass


class Engine(Library):
    needs: tuple[str, ...] = ("engine",)

    def __init__(self, module: str = "engine") -> None:
        self._api = api = importlib.import_module(module)
        api.init()
        self.name, self.rank, self.size = "engine", api.rank(), api.size()

    def call(self, collective: str, given: Any, output: Any) -> Call:
        api, name = self._api, f"{collective}.{len(given)}"
        if collective == "allreduce":
            return partial(api.allreduce_, given, None, name, api.Sum)
        if collective == "broadcast":
            return partial(api.broadcast_, given, 0, name)
        options = {"op": api.Sum} if collective == "reducescatter" else {}
        return partial(getattr(api, collective), given, name=name, **options)

    def int8_call(self, given: Any) -> Call | None:
        api = self._api
        if api.__name__ != "engine" or api.local_size() == self.size:
            return None
        return partial(api.allreduce, given, None, "int8", api.Compression.int8, api.Sum)


class Horovod(Engine):
    needs = ("horovod", "torch")

    def __init__(self) -> None:
        super().__init__("horovod.torch")
        self.name = f"Horovod {sys.modules['horovod'].__version__}"

    def call(self, collective: str, given: Any, output: Any) -> Call:
        return super().call(collective, sys.modules["torch"].from_numpy(given), output)


class Mpi(Library):
    needs = ("mpi4py",)

    def __init__(self) -> None:
        self._mpi = mpi = importlib.import_module("mpi4py.MPI")
        vendor, version = mpi.get_vendor()
        self.name = f"{vendor} {version[0]}.{version[1]}"
        self.rank, self.size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size

    def call(self, collective: str, given: Any, output: Any) -> Call:
        mpi, world = self._mpi, self._mpi.COMM_WORLD
        return {
            "allreduce": partial(world.Allreduce, mpi.IN_PLACE, given, mpi.SUM),
            "broadcast": partial(world.Bcast, given, 0),
            "allgather": partial(world.Allgather, given, output),
            "alltoall": partial(world.Alltoall, given, output),
            "reducescatter": partial(world.Reduce_scatter_block, given, output, mpi.SUM),
        }[collective]


class Gloo(Library):
    """The Gloo back end of torch.distributed. Its ranks find each other through the engine."""

    needs = ("engine", "torch")

    def __init__(self) -> None:
        import engine
        from engine.net._interfaces import chosen_address

        self._torch = importlib.import_module("torch")
        self._dist = dist = importlib.import_module("torch.distributed")
        engine.init()
        self.name, self.rank, self.size = "PyTorch's Gloo", engine.rank(), engine.size()
        self._folder = tempfile.TemporaryDirectory()
        if engine.local_size() == self.size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store = dist.FileStore(engine.broadcast_object(f"{self._folder.name}/store"), self.size)
        else:
            host = engine.broadcast_object(chosen_address(os.environ) or socket.gethostname())
            store = dist.TCPStore(host, 0, None, True) if self.rank == 0 else None
            port = engine.broadcast_object(None if store is None else store.port)
            store = dist.TCPStore(host, port) if store is None else store
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)

    def call(self, collective: str, given: Any, output: Any) -> Call:
        dist, given, output = self._dist, self._torch.from_numpy(given), self._torch.from_numpy(output)
        return {
            "allreduce": partial(dist.all_reduce, given),
            "broadcast": partial(dist.broadcast, given, 0),
            "allgather": partial(dist.all_gather, list(output.chunk(self.size)), given),
            "alltoall": partial(dist.all_to_all_single, output, given),
            "reducescatter": partial(dist.reduce_scatter, output, list(given.chunk(self.size))),
        }[collective]

    def close(self) -> None:
        self._dist.destroy_process_group()
        sys.modules["engine"].barrier()
        self._folder.cleanup()


class EngineInJax(Engine):
    """Each call is a function under `jit`, whose result is awaited."""

    needs = ("engine", "jax")

    def __init__(self) -> None:
        super().__init__()
        self.name, self._jax = "engine.jax", importlib.import_module("jax")
        self._jax.config.update("jax_platforms", "cpu")

    def call(self, collective: str, given: Any, output: Any) -> Call:
        api = importlib.import_module("engine.jax")
        options = {"broadcast": {"root_rank": 0}, "allgather": {}, "alltoall": {}}.get(
            collective, {"op": api.Sum}
        )
        function, array = (
            self._jax.jit(partial(getattr(api, collective), **options)),
            self._jax.numpy.array(given),
        )
        return lambda: function(array).block_until_ready()

    def adder(self, given: Any) -> Call:
        return super().call("allreduce", given, given)


class JaxGloo(EngineInJax):
    """JAX's own collectives for CPUs, under `shard_map`. Its ranks find each other through the engine."""

    def __init__(self) -> None:
        from engine.net._addresses import is_ipv6, with_number
        from engine.net._interfaces import chosen_address, loopback

        super().__init__()
        api, jax, self.name = self._api, self._jax, "JAX's Gloo"
        host = (
            loopback()
            if api.local_size() == self.size
            else chosen_address(os.environ) or socket.gethostname()
        )
        with socket.create_server(
            (host, 0), family=socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
        ) as probe:
            address = api.broadcast_object(with_number(host, probe.getsockname()[1]))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]  # gRPC would use it
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(address, self.size, self.rank, coordinator_bind_address=address)
        self.mesh = jax.sharding.Mesh(jax.devices("cpu"), ("ranks",))

    def call(self, collective: str, given: Any, output: Any) -> Call:
        jax, lax, rows = self._jax, self._jax.lax, self._jax.sharding.PartitionSpec("ranks")
        body = {
            "allreduce": partial(lax.psum, axis_name="ranks"),
            "broadcast": lambda each: lax.psum(each * (lax.axis_index("ranks") == 0), "ranks"),
            "allgather": partial(lax.all_gather, axis_name="ranks", tiled=True),
            "alltoall": partial(lax.all_to_all, axis_name="ranks", split_axis=0, concat_axis=0, tiled=True),
            "reducescatter": partial(lax.psum_scatter, axis_name="ranks", tiled=True),
        }[collective]
        shard_map = (
            getattr(jax, "shard_map", None) or importlib.import_module("jax.experimental.shard_map").shard_map
        )
        function = jax.jit(shard_map(body, mesh=self.mesh, in_specs=rows, out_specs=rows))
        array = jax.make_array_from_process_local_data(jax.NamedSharding(self.mesh, rows), given.copy())
        return lambda: function(array).block_until_ready().addressable_data(0)


# For each kind of array, the engine and its peers.
LIBRARIES: dict[str, dict[str, type[Library]]] = {
    "numpy": {"engine": Engine, "mpi": Mpi, "gloo": Gloo, "horovod": Horovod},
    "jax": {"engine": EngineInJax, "gloo": JaxGloo},
}


def installed(arrays: str = "numpy") -> list[str]:
    return [key for key, each in LIBRARIES[arrays].items() if all(map(importlib.util.find_spec, each.needs))]


def _values(rank: int, start: int, end: int) -> Any:
    return (numpy.arange(start, end, dtype=numpy.uint32) % 251 + rank).astype(numpy.float32)


def _expected(collective: str, count: int, rank: int, size: int) -> Any:
    """The right result when each rank contributes `count` values."""
    if collective == "broadcast":
        return _values(0, 0, count)
    is_split = collective in ("alltoall", "reducescatter")
    start, end = (rank * count // size, (rank + 1) * count // size) if is_split else (0, count)
    if collective in ("allreduce", "reducescatter"):
        return _values(0, start, end) * size + size * (size - 1) // 2
    return numpy.concatenate([_values(each, start, end) for each in range(size)])


def _slowest(library: Library) -> Callable[[float], float]:
    """A function that gives the highest of the ranks' times. It is a barrier too."""
    times = numpy.empty(library.size, numpy.float32)
    add_up = library.adder(times)

    def slowest(seconds: float) -> float:
        times.fill(0)
        times[library.rank] = seconds
        add_up()
        return float(times.max())

    return slowest


def _time(call: Call, slowest: Callable[[float], float], samples: int) -> float:
    def seconds_for(calls: int) -> float:
        slowest(0)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return slowest(time.perf_counter() - start) / calls

    seconds_for(2)
    calls = max(1, min(int(_SAMPLE_SECONDS / seconds_for(2)), _MOST_CALLS))
    return statistics.median(seconds_for(calls) for _ in range(samples))


def _measure_int8(library: Library, nbytes: int, samples: int) -> dict[str, float]:
    if (call := library.int8_call(_values(library.rank, 0, nbytes // 4))) is None:
        return {}
    slowest, expected = _slowest(library), _expected("allreduce", nbytes // 4, library.rank, library.size)
    if slowest(not numpy.allclose(call(), expected, rtol=0, atol=0.02 * expected.max())):
        raise ValueError(f"{library.name} gave a wrong allreduce of {nbytes} bytes in int8")
    return {"int8_seconds": _time(call, slowest, samples)}


def _measure(library: Library, collective: str, nbytes: int, samples: int) -> dict[str, Any]:
    """`nbytes` is the larger of a rank's input and output. It is rounded up to divide among the ranks."""
    rank, size, slowest = library.rank, library.size, _slowest(library)
    in_place = collective in ("allreduce", "broadcast")
    parts = 1 if in_place else size
    share = -(-nbytes // (4 * parts))
    count = share if collective == "allgather" else share * parts
    given, expected = _values(rank, 0, count), _expected(collective, count, rank, size)
    output = given if in_place else numpy.empty_like(expected)
    call = library.call(collective, given, output)

    seconds = _time(call, slowest, samples)
    output.fill(-1)
    given[:] = _values(rank, 0, count)
    result = call()
    if slowest(not numpy.array_equal(output if result is None else result, expected)):
        raise ValueError(f"{library.name} gave a wrong {collective} of {nbytes} bytes")
    return {"bytes": 4 * share * parts, "seconds": seconds}


def sweep(
    key: str, arrays: str, collective: str, samples: int, sizes: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """Rank 0 gets an event for each size, and the others none."""
    library = LIBRARIES[arrays][key]()
    for nbytes in sizes:
        event = _measure(library, collective, nbytes, samples)
        if collective == "allreduce" and nbytes == max(sizes) >= _LEAST_INT8_BYTES:
            event |= _measure_int8(library, event["bytes"], samples)
        if library.rank == 0:
            yield {"name": library.name, "ranks": library.size, **event}
    library.close()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*installed())
    else:
        samples, *sizes = map(int, sys.argv[4:])
        for each in sweep(sys.argv[1], sys.argv[2], sys.argv[3], samples, sizes):
            print(f"{MARK}{json.dumps(each)}\n", end="", flush=True)
