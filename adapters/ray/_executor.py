"""A job whose ranks are actors on a Ray cluster."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from engine.launch._external import job_variables, rank_variables, visible_gpus
from engine.ray._elastic import Callbacks, ElasticRayExecutor, ElasticSettings
from engine.ray._library import ray
from engine.ray._placement import ResourceRequest, start_workers

_GRACE_SECONDS = 3.0  # for the other ranks to finish, after one has failed or the job has ended


@dataclass
class MiniSettings:
    """What `RayExecutor.create_settings` returns."""

    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None
    ssh_identity_file: str | None = None
    discovery: Any = None  # for an elastic job with override_discovery=False


def _count(name: str, value: object) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r}")
    return value


class RayExecutor:
    """Runs `num_workers` ranks packed together, or `num_workers_per_host` on each of `num_hosts` nodes.

    With `min_workers` or `max_workers` the job is elastic, and each call starts its ranks anew.
    """

    __module__ = "engine.ray"

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> MiniSettings:
        """`timeout_s` is how long `init()` waits for the other ranks. The ssh arguments have no effect."""
        return MiniSettings(timeout_s, placement_group_timeout_s, nics, ssh_identity_file)

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        is_elastic = min_workers is not None or max_workers is not None
        if is_elastic and (num_workers, num_hosts) != (None, None):
            raise ValueError(
                "an elastic job has min_workers and max_workers, and no num_workers or num_hosts"
            )
        if not is_elastic and (num_workers is None) == (num_hosts is None):
            raise ValueError("give either num_workers or num_hosts")
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        if use_gpu and gpus_per_worker is not None and gpus_per_worker <= 0:
            raise ValueError(f"use_gpu needs gpus_per_worker above 0, not {gpus_per_worker!r}")
        self._elastic: ElasticRayExecutor | None = None
        self._make_executable: Callable[[], Any] | None = None  # set while an elastic executor is started
        if is_elastic:
            num_workers = 1 if min_workers is None else _count("min_workers", min_workers)
            limits = num_workers, max_workers, reset_limit, elastic_timeout, settings.timeout_s
            chosen = ElasticSettings(*limits, settings.nics, cooldown_range, discovery=settings.discovery)
            self._elastic = ElasticRayExecutor(
                chosen, use_gpu, cpus_per_worker, gpus_per_worker, None, override_discovery
            )
        shape = (
            (_count("num_workers", num_workers), 1, "PACK")
            if num_hosts is None
            else (
                _count("num_hosts", num_hosts),
                _count("num_workers_per_host", num_workers_per_host),
                "STRICT_SPREAD",
            )
        )
        gpus = (gpus_per_worker or 1) if use_gpu else 0
        self._resources = ResourceRequest(*shape, cpus_per_worker, gpus, use_current_placement_group)
        self._undo = ExitStack()
        self.settings = settings
        self.workers: list[Any] = []  # the actors, in rank order

    @property
    def num_workers(self) -> int:
        return self._resources.bundles * self._resources.workers_per_bundle

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the actors, and make an `executable_cls` in each, for `execute` to call functions on."""
        if self.workers or self._make_executable:
            raise ValueError("the executor has been started already; call shutdown() first")
        given = {name: str(value) for name, value in (extra_env_vars or {}).items()}
        shared = job_variables("engine.ray", self.settings.timeout_s, self.settings.nics, given)
        if self._elastic is not None:
            self._elastic.env_vars = dict(given)
            self._elastic.start()
            make = executable_cls or type(None)
            self._make_executable = functools.partial(make, *executable_args or (), **executable_kwargs or {})
            return
        with ExitStack() as undo:
            by_node = start_workers(self._resources, self.settings.placement_group_timeout_s, undo)
            undo.callback(self._forget_workers)
            self.workers = [worker for each in by_node.values() for worker in each]
            self._assign_ranks(by_node, shared)
            if "engine.horovod" in sys.modules:  # this must precede unpickling any user code
                ray.get([worker.alias_horovod.remote() for worker in self.workers])
            arguments = executable_cls, executable_args, executable_kwargs
            self._results([worker.start_executable.remote(*arguments) for worker in self.workers])
            self._undo = undo.pop_all()

    def execute(self, fn: Callable[[Any], Any], callbacks: Callbacks = None) -> list[Any]:
        """Call `fn(executable)` on every rank. As in Horovod, only an elastic job uses `callbacks`."""
        if self._elastic is not None and (make := self._make_executable):
            return self._elastic.run(lambda: fn(make()), callbacks)
        return self._results([worker.execute.remote(fn) for worker in self._started()])

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """Call `fn(executable)` on rank 0."""
        return ray.get(self._started()[0].execute.remote(fn))

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Any]:
        """Call `fn(*args, **kwargs)` on every rank, and return the results in rank order."""
        if self._make_executable:
            return self.execute(lambda _: fn(*(() if args is None else args), **kwargs or {}), callbacks)
        return self._results(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Start `run`, and return references for `ray.get`."""
        positional, named = () if args is None else args, kwargs or {}
        workers, call = self._started(), ray.put(lambda _: fn(*positional, **named))  # pickled once for all
        return [worker.execute.remote(call) for worker in workers]

    def shutdown(self) -> None:
        """End the actors, and release their resources. `start` may follow."""
        self._make_executable = None
        with self._undo:
            if leaving := [worker.leave.remote() for worker in self.workers]:  # this closes any timeline
                ray.wait(leaving, num_returns=len(leaving), timeout=_GRACE_SECONDS)

    def _forget_workers(self) -> None:
        self.workers = []

    def _started(self) -> list[Any]:
        if self._make_executable:
            raise ValueError("an elastic job has no lasting workers; call run() or execute()")
        if not self.workers:
            raise ValueError("the executor has no workers; call start() first")
        return self.workers

    def _assign_ranks(self, by_node: dict[str, list[Any]], shared: dict[str, str]) -> None:
        root_address = ray.get(self.workers[0].address.remote()) if len(by_node) > 1 else ""
        counts = {node: len(workers) for node, workers in by_node.items()}
        updates = []
        for node, ranks in rank_variables(counts, root_address, shared).items():
            with_gpus = by_node[node] if self._resources.gpus else []
            gpus = visible_gpus(ray.get([worker.get_gpu_ids.remote() for worker in with_gpus]))
            updates += [self.workers[rank].update_env_vars.remote(gpus | own) for rank, own in ranks.items()]
        ray.get(updates)

    def _results(self, calls: list[Any]) -> list[Any]:
        """Returns the results, or raises the first failure.

        An actor survives an exception in its function, so the other ranks could wait for it for ever.
        """
        results, pending = {}, calls
        while pending:
            (done,), pending = ray.wait(pending)
            try:
                results[done] = ray.get(done)
            except Exception:
                if self._any_still_running(pending):
                    for worker in self.workers:  # the failed rank shuts down first, unblocking the rest
                        worker.leave.remote()
                    self._any_still_running(pending)
                raise
        return [results[call] for call in calls]

    def _any_still_running(self, calls: list[Any]) -> bool:
        """Give the calls a grace period, and return whether any is still running.

        The results of the finished calls are fetched, because Ray would otherwise log their failures.
        """
        over, running = ray.wait(calls, num_returns=len(calls), timeout=_GRACE_SECONDS) if calls else ((), ())
        for call in over:
            with suppress(Exception):
                ray.get(call)
        return bool(running)
