"""An elastic job on a Ray cluster. An actor on each node holds its resources, and runs an agent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.launch import _external
from engine.ray._discovery import RayHostDiscovery, node_of
from engine.ray._library import ray

Callbacks = Iterable[Callable[[Any], object]] | None


@dataclass
class ElasticSettings:
    """What `ElasticRayExecutor.create_settings` returns."""

    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    timeout_s: float = 30
    nics: Iterable[str] | None = None
    cooldown_range: Sequence[float] | None = None
    verbose: int = 0
    discovery: Any = None  # anything that has `find_available_hosts_and_slots`

    def flags(self) -> list[str]:
        values = {
            "min-np": self.min_num_proc,
            "max-np": self.max_num_proc,
            "reset-limit": self.reset_limit,
            "elastic-timeout": self.elastic_timeout,
            "start-timeout": self.timeout_s,
        }
        flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
        flags += ["--blacklist-cooldown-range", *map(str, self.cooldown_range)] if self.cooldown_range else []
        return flags + ["--verbose"] * bool(self.verbose)


class _Agent:
    def __init__(self, host: str, cpus: float, gpus: float) -> None:
        where = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_of(host), soft=False)
        options = {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": where, "max_concurrency": 2}
        self._actor = ray.remote(_external.AgentProcess).options(**options).remote()

    def write(self, data: bytes) -> None:
        ray.get(self._actor.write.remote(data))

    def read(self) -> bytes:
        return bytes(ray.get(self._actor.read.remote()))

    def kill(self) -> None:
        ray.kill(self._actor)


class ElasticRayExecutor:
    """Runs a function on as many of the cluster's slots as there are, while nodes come and go."""

    __module__ = "engine.ray"

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        """`cooldown_range`, `verbose` and `discovery` may follow. Horovod's other settings have no effect."""
        if (min_np, max_np) != (None, None):
            _external.warn(
                "min_np and max_np are deprecated; use min_num_proc and max_num_proc", DeprecationWarning
            )
        own = {name: kwargs.pop(name) for name in kwargs.keys() & {"cooldown_range", "verbose", "discovery"}}
        if kwargs:
            _external.warn(f"these settings have no effect: {', '.join(kwargs)}")
        sizes = min_np or min_num_proc, max_np or max_num_proc
        return ElasticSettings(*sizes, reset_limit, elastic_timeout, timeout_s, nics, **own)

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        if gpus_per_slot and not use_gpu:
            raise ValueError("gpus_per_slot needs use_gpu=True")
        self.cpus_per_slot, self.gpus_per_slot = cpus_per_slot, (gpus_per_slot or 1) * use_gpu
        if min(cpus_per_slot, self.gpus_per_slot) < 0 or not cpus_per_slot + self.gpus_per_slot:
            raise ValueError(f"a slot cannot have {cpus_per_slot} CPUs and {self.gpus_per_slot} GPUs")
        if self.gpus_per_slot % 1:
            raise ValueError(f"an elastic job needs whole GPUs for each slot, not {self.gpus_per_slot}")
        least, most = settings.min_num_proc, settings.max_num_proc
        if not isinstance(least, int) or not 1 <= least <= (most or least):
            raise ValueError(f"an elastic job cannot have from {least!r} to {most!r} ranks")
        if override_discovery:
            settings.discovery = RayHostDiscovery(use_gpu, cpus_per_slot, self.gpus_per_slot)
        if not hasattr(settings.discovery, "find_available_hosts_and_slots"):
            raise ValueError("override_discovery=False needs settings.discovery, such as a RayHostDiscovery")
        self.settings, self.use_gpu, self.env_vars = settings, use_gpu, dict(env_vars or {})
        self._slots: dict[str, int] = {}

    def start(self) -> None:
        """Check the connection to the cluster. The ranks start in `run`, which waits for enough slots."""
        self._find_hosts()

    def run(self, worker_fn: Callable[[], Any], callbacks: Callbacks = None) -> list[Any]:
        """Call `worker_fn()` on every rank, and return the results of those that finish, in rank order.

        Each of the `callbacks` is called in this process with each value that a rank gives `ray_logger.log`.
        """
        if not callable(worker_fn):
            raise TypeError(f"worker_fn must be callable, not {type(worker_fn).__name__}")
        return _external.run_elastic_function(
            worker_fn,
            self.settings.flags(),
            _external.settings_with(self.env_vars),
            _external.interface_list(self.settings.nics),
            self._find_hosts,
            self._start_agent,
            list(callbacks or ()),
        )

    def _find_hosts(self) -> dict[str, int]:
        found = self.settings.discovery.find_available_hosts_and_slots()
        hosts = {host: min(slots, self.settings.max_num_proc or slots) for host, slots in found.items()}
        self._slots |= hosts
        return hosts

    def _start_agent(self, host: str) -> _Agent:
        return _Agent(host, self._slots[host] * self.cpus_per_slot, self._slots[host] * self.gpus_per_slot)
