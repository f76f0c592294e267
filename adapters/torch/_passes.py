"""Where a backward pass ends.

Autograd runs each call of `backward()` as a *graph task*. Reentrant checkpointing makes further calls
from within the first, and those belong to its pass. PyTorch has no public way to tell, so this uses the
functions that its own DistributedDataParallel and FSDP use.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from engine.torch._compiler import is_in_compiled_autograd, not_compiled

current_task: Callable[[], int] = torch._C._current_graph_task_id
NO_TASK = -1


def call_at_end(method: Callable[[], None]) -> None:
    """Call a bound method when the current backward pass ends, if its object is still alive.

    It is not called if the pass fails.
    """
    if is_in_compiled_autograd():
        raise RuntimeError(
            "DistributedOptimizer does not work with compiled autograd, which does not say when a backward "
            "pass ends; leave torch._dynamo.config.compiled_autograd off"
        )
    if current_task() != NO_TASK:
        _after_task(weakref.WeakMethod(method))


def _after_task(reference: "weakref.WeakMethod[Callable[[], None]]") -> None:
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_task_is_over, reference))


@not_compiled
def _task_is_over(reference: "weakref.WeakMethod[Callable[[], None]]") -> None:
    node: Any = torch._C._current_autograd_node()
    if node is None:
        if (method := reference()) is not None:
            method()
        return

    # This task is nested in a node of an outer task. A callback can be queued only on the current task,
    # so queue it again from a pre-hook of the next node, which runs in the outer task.
    @not_compiled
    def in_outer_task(_: object) -> None:
        for hook in hooks:
            hook.remove()
        _after_task(reference)

    following = [each for each, _ in node.next_functions if each is not None]
    hooks = [each.register_prehook(in_outer_task) for each in following[:1]]
