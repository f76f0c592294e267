"""A group's collectives and messages, under the names and with the overloads that `ProcessGroup` has."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.torch._sparse import start_sparse_allreduce
from engine.torch.c10d import _collectives as collectives
from engine.torch.c10d._dynamo import hide_from_dynamo
from engine.torch.c10d._ordering import late_writers, note_work, wait_for_users
from engine.torch.c10d._tensors import TENSORS
from engine.torch.c10d._work import Finished, Work, all_of, side_stream
from engine.torch.c10d._world import World
from engine.training.adapter import Average, CallbackThread, GroupRanks, Sum, calls, start_thread, synchronize

Tensors = Sequence[Tensor]
Timeout = timedelta | None  # the argument is ignored, since the group's time-out applies
_ProcessGroup: Any = dist.ProcessGroup  # typed as Any, since Python cannot express its stubs' overloads
_BLOCKING_IN_PLACE = calls.BLOCKING | calls.IN_PLACE | calls.FLAT


def _only(items: Any) -> Any:
    if type(items) is not list and isinstance(items, Tensor):  # test the type first, as isinstance is slow
        return items
    if len(items) != 1:
        raise ValueError(f"a rank gives one tensor to this call, not {len(items)}")
    return items[0]


def _only_list(lists: Any) -> Tensors:
    """Return the tensor list. A call's long overload wraps it in another list, and its short one does not."""
    return lists if not lists or isinstance(lists[0], Tensor) else _only(lists)  # type: ignore[no-any-return]


def _op(opts: Any, op: Any = None) -> Any:
    """Return the ReduceOp. A short overload passes it in place of the options, or after the root."""
    if op is None:
        op = getattr(opts, "reduceOp", opts)
    return dist.ReduceOp.SUM if op is None or type(op) is int else op


def _gpu_of(results: Tensors, arguments: Sequence[Any]) -> int:
    """The call's GPU, or -1. The arguments count too, since only the root of a gather has results."""
    tensors = results or [each for each in arguments if isinstance(each, Tensor)]
    return tensors[0].get_device() if tensors else -1


@hide_from_dynamo
class GroupMethods(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, world: World, members: GroupRanks, scope: str) -> None:
        """`scope` keeps the group's messages apart from other groups'."""
        super().__init__(members.ranks.index(world.rank), len(members.ranks))
        self.world = world
        self._members, self._scope, self._rank = members, scope, self.rank()
        self._callbacks = CallbackThread("torch.distributed")
        self._finished = Finished([])
        self._collectives: deque[Work] = deque()  # unfinished works, which the program may never wait for
        self._messages: list[Work] = []
        self._coalesced: list[Work] | None = None
        self._listing = threading.Lock()
        world.on_close(self._callbacks.stop)

    # Collectives

    def allreduce(self, tensors: Tensors, opts: Any = None, timeout: Timeout = None, op: Any = None) -> Work:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, collectives.op_name(_op(opts, op)))
        # The usual blocking call goes straight to the core, since `_start` would cost more than the call.
        if not getattr(opts, "asyncOp", True) and not tensor.is_meta and not late_writers:
            code = collectives.UNSCALED_OPS.get(opts.reduceOp.op.value)
            if code is not None:
                calls.allreduce(TENSORS, _BLOCKING_IN_PLACE, tensor, None, self._members, None, code, 1, 1)
                return self._finished
        return self._start(opts, [tensor], collectives.all_reduce, [tensor], _op(opts, op))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._start(opts, tensors, collectives.all_reduce, tensors, _op(opts))

    def reduce(
        self, tensors: Tensors, opts: Any = None, op: Any = None, timeout: Timeout = None, root: int = 0
    ) -> Work:
        tensor, root = _only(tensors), self._root(opts, root)
        is_root = root == self.world.rank
        return self._start(opts, [tensor], collectives.reduce, tensor, _op(opts, op), root, is_root)

    def broadcast(self, tensors: Tensors, opts: Any = None, timeout: Timeout = None, root: int = 0) -> Work:
        tensor = _only(tensors)
        return self._start(opts, [tensor], collectives.broadcast, tensor, self._root(opts, root))

    def allgather(self, outputs: Any, inputs: Tensors, opts: Any = None, timeout: Timeout = None) -> Work:
        parts = _only_list(outputs)
        return self._start(opts, parts, collectives.all_gather, [[each] for each in parts], [_only(inputs)])

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        parts = [tensor for each in outputs for tensor in each]
        return self._start(opts, parts, collectives.all_gather, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(opts, [output], collectives.all_gather_single, [output], [input])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(opts, outputs, collectives.all_gather_single, outputs, inputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Any, opts: Any = None, timeout: Timeout = None, op: Any = None
    ) -> Work:
        output, parts = _only(outputs), _only_list(inputs)
        return self._start(
            opts, [output], collectives.reduce_scatter, output, parts, _op(opts, op), self._rank
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start(opts, [output], collectives.reduce_scatter_single, [output], [input], _op(opts))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(opts, outputs, collectives.reduce_scatter_single, outputs, inputs, _op(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(opts, outputs, collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Timeout = None,
    ) -> Work:
        splits = output_split_sizes, input_split_sizes
        return self._start(opts, [output], collectives.all_to_all_single, output, input, *splits)

    def gather(
        self, outputs: Any, inputs: Tensors, opts: Any = None, timeout: Timeout = None, root: int = 0
    ) -> Work:
        root = self._root(opts, root)
        parts = _only_list(outputs) if root == self.world.rank else []
        return self._start(opts, parts, collectives.gather, parts, _only(inputs), root)

    def scatter(
        self, outputs: Tensors, inputs: Any, opts: Any = None, timeout: Timeout = None, root: int = 0
    ) -> Work:
        output, root = _only(outputs), self._root(opts, root)
        parts = _only_list(inputs) if root == self.world.rank else []
        return self._start(opts, [output], collectives.scatter, output, parts, root)

    def barrier(self, opts: Any = None, timeout: Timeout = None) -> Work:
        """Start a barrier that has the guarantees of both Gloo's and NCCL's.

        As on Gloo, it completes after the group's earlier collectives. As on NCCL, it also completes after
        the work on every rank's current stream, on the GPUs that `opts` names or the group has used.
        """
        device = getattr(opts, "device", None)
        gpus = {*getattr(opts, "device_ids", ()), *self._members.gpus_used()}
        if device is not None and device.type == "cuda" and device.index is not None:
            gpus.add(device.index)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        handle, earlier = calls.barrier(self._members, calls.ASYNC), list(self._collectives)

        def finish() -> None:
            for work in earlier:
                work.conclude_on_side_stream()
            for gpu in gpus:
                side_stream(gpu).synchronize()
            synchronize(handle)

        def is_ready() -> bool:
            return calls.is_finished(handle) and all(work.is_completed() for work in earlier)

        return self._keep(Work([], finish, is_ready, self._callbacks))

    # These are the methods' names before PyTorch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = (
        reduce_scatter_single,
        reduce_scatter_single_coalesced,
    )
    alltoall_base = all_to_all_single

    # Calls that are in flight together are fused anyway, so coalescing only joins their handles.

    def _start_coalescing(self, device_type: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device_type: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return all_of(works, self._callbacks)

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing  # the names that native code calls

    # Messages

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message(self.world.point_to_point.send, _only(tensors), dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message(self.world.point_to_point.receive, _only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        """Receive on a separate thread, since the program may wait for something else first."""
        ranks = self._members.checked_ranks()
        gpu = _only(tensors).get_device()
        free = torch.cuda.current_stream(gpu).record_event() if gpu >= 0 else None

        def finish() -> None:
            def receive(sender: int) -> Work:
                return self.recv(tensors, ranks.index(sender), tag)

            if free is not None:  # the caller's stream may still be using the tensor
                torch.cuda.current_stream(gpu).wait_event(free)
            received = self.world.point_to_point.find_sender(ranks, tag, self._scope, receive)
            work.sender = received.sender
            received.wait()

        work = Work([_only(tensors)], finish, lambda: False, gpu=gpu)
        start_thread("engine-receive", work.conclude_on_side_stream)
        return work

    def _message(self, call: Callable[..., int], tensor: Tensor, rank: int, tag: int) -> Work:
        if late_writers:
            wait_for_users([tensor], late_writers)
        handle = call(TENSORS, calls.ASYNC | calls.FLAT, tensor, self._global(rank), tag, self._scope)
        finish, is_ready = (
            functools.partial(synchronize, handle),
            functools.partial(calls.is_finished, handle),
        )
        work = Work([tensor], finish, is_ready, gpu=tensor.get_device())
        work.sender = rank
        note_work(work, [tensor], writes_late=False)
        with self._listing:
            if len(self._messages) % 64 == 63:
                self._messages = [each for each in self._messages if not each.conclude_if_ready()]
            self._messages.append(work)
            if self._coalesced is not None:
                self._coalesced.append(work)
        return work

    # Helpers

    def _global(self, rank: int) -> int:
        ranks = self._members.checked_ranks()
        if not 0 <= rank < len(ranks):
            raise ValueError(f"the group has {len(ranks)} ranks, so it has no rank {rank}")
        return ranks[rank]

    def _root(self, opts: Any, root: int) -> int:
        """Return the root's global rank. A short overload passes the root in place of the options."""
        return self._global(root if opts is None else getattr(opts, "rootRank", opts))

    def _start(
        self, opts: Any, tensors: Tensors, call: Callable[..., collectives.Started], *given: Any
    ) -> Work:
        is_async = getattr(opts, "asyncOp", True)
        if late_writers:
            wait_for_users(given, late_writers)
        try:
            started, conclude = call(calls.ASYNC if is_async else calls.BLOCKING, self._members, *given)
        except ValueError:
            if tensors and tensors[0].is_meta:  # PyTorch's own back ends ignore meta tensors
                return Work(tensors)
            raise
        if not is_async:
            if conclude is not None:
                conclude(started)
            return self._finished

        def finish() -> None:
            result = synchronize(started)
            if conclude is not None:
                conclude(result)

        is_ready = functools.partial(calls.is_finished, started)
        work = Work(tensors, finish, is_ready, self._callbacks, _gpu_of(tensors, given))
        note_work(work, given, conclude is not None and call in (collectives.all_reduce, collectives.reduce))
        return self._keep(work)

    def _allreduce_sparse(self, tensor: Tensor, op: str) -> Work:
        if op not in ("SUM", "AVG"):
            raise ValueError(f"sparse tensors can be reduced with SUM or AVG, not with {op}")
        wait_for_users([tensor])
        handle, wait = start_sparse_allreduce(tensor, None, Sum if op == "SUM" else Average, self._members)

        def finish() -> None:
            tensor.copy_(wait().coalesce())

        is_ready = functools.partial(calls.is_finished, handle)
        work = Work([tensor], finish, is_ready, self._callbacks, tensor.get_device())
        note_work(work, [tensor], writes_late=False)  # only another sparse allreduce can use the tensor
        return self._keep(work)

    def _keep(self, work: Work) -> Work:
        with self._listing:
            while self._collectives and self._collectives[0].conclude_if_ready():
                self._collectives.popleft()
            self._collectives.append(work)
            if self._coalesced is not None:
                self._coalesced.append(work)
        return work

    def _wait_for_pending_works(self) -> None:
        for work in list(self._collectives):
            work.conclude()
