"""Which parameters an optimizer holds, and which other optimizers hold them too."""

cimport cython

import itertools
import weakref

from torch.nn.parameter import is_lazy

from engine.training.adapter import Average, Namespace, keyed, split_evenly


@cython.final
cdef class ParameterRecord:
    """The state of one parameter, which is shared by all the optimizers that hold it."""

    def __init__(self, parameter):
        self.parameter = parameter
        self.reducers = weakref.WeakSet()
        self.guard = GradientGuard(parameter)

    cdef bint is_shared(self) except -1:
        """Whether several live optimizers hold it, or will once they have reread their groups."""
        if _listed_twice and id(self.parameter) in _listed_twice:
            return True
        return self._was_shared and len(self.reducers) > 1


# The key is id(parameter). A record keeps its parameter alive, so no id here is stale.
_records = weakref.WeakValueDictionary()
_numbers = itertools.count()
cdef set _listed_twice = set()  # the ids of parameters, when `note_changes` was last called


def note_changes(tables):
    """Find the parameters that several optimizers list, and those that have left one.

    An optimizer rereads its groups only when a pass reaches it, which may happen late, or only on some ranks.
    By then, another might have sent the gradient of a parameter that the program has just given to it.
    """
    cdef ParameterTable table
    cdef set seen = set(), listed
    _listed_twice.clear()
    for table in tables:
        if table.options.op == Average and table._lost is None:
            listed = set(map(id, table._listed()))
            _listed_twice.update(listed & seen)
            seen |= listed
            table.drop_unless_sent([table._indices[each] for each in table._indices.keys() - listed])


def _remove_hooks(hooks):
    for hook in itertools.chain(*hooks.values()):
        hook.remove()
    hooks.clear()


cdef class ParameterTable(Gradients):
    """Keeps the gradient tracker in step with the optimizer's groups, which a program may change in any way.

    A parameter that several live optimizers hold is not sent during backward, because they would all write to
    its gradient at once. Each reduces it when it steps, since averaging twice changes nothing. Summing twice
    does change the result, so with any other op the newest optimizer takes the parameter over.
    """

    def __init__(self, optimizer, named_parameters, options):
        self.optimizer = optimizer
        namespace = Namespace(options.prefix, options.process_set)
        self.tracker = GradientTracker(namespace, options.process_set, options.passes)
        self.options = options
        self.number = next(_numbers)
        self._hooks = {}
        self._groups = []
        self._forget_parameters()
        weakref.finalize(self, _remove_hooks, self._hooks)

        self._named = keyed(() if named_parameters is None else named_parameters)
        # The order is reversed, so that a shared parameter goes by its first name.
        self._keys = {id(each): key for key, each in reversed(self._named.items())}
        unnamed = [each for each in self._listed() if id(each) not in self._keys]
        if named_parameters is not None and unnamed:
            raise ValueError(
                f"named_parameters leaves out {len(unnamed)} of the optimizer's parameters, "
                f"the first of shape {tuple(unnamed[0].shape)}"
            )

    def set_groups(self, groups):
        if isinstance(groups, int):
            trained = [index for index, each in enumerate(self._records) if each.parameter.requires_grad]
            units = split_evenly(trained, groups) if groups else []
        else:  # as in Horovod, parameters that this optimizer does not train are ignored
            held = [[each for each in group if id(each) in self._indices] for group in groups]
            units = [[self._indices[id(each)] for each in group if each.requires_grad] for group in held]
        for unit in units:
            self.tracker.group(unit)
        self._groups = [[self._records[index] for index in unit] for unit in units]

    def check_in_charge(self):
        if self._lost is not None:
            raise RuntimeError(
                f"a newer DistributedOptimizer has taken over the parameter {self._lost!r}; "
                "optimizers can share a parameter only with op=Average"
            )

    def refresh(self):
        """Register new or unfrozen parameters, and return the indices of those that were removed."""
        cdef list listed = []
        cdef Py_ssize_t expected = 0, position
        cdef bint is_in_order = True  # the groups list the parameters by their indices, as is usual
        for group_number, group in enumerate(self.optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                index = len(listed)
                if not (is_in_order := is_in_order and self._is_at(len(listed), parameter)):
                    index = self._indices.get(id(parameter))
                if index is None:
                    index = self._adopt(parameter, f"[{group_number}][{position}]")
                elif index in self._dropped:
                    self._hold(index)
                listed.append(index)
                if parameter.requires_grad:
                    expected += 1
                    if self.communicates and index not in self._hooks and not is_lazy(parameter):
                        self._hooks[index] = self._hook(index)
                elif (<ParameterRecord>self._records[index]).is_shared():
                    expected += 1  # another optimizer's step may give it a gradient
        count = len(self._records)
        removed = [*range(len(listed), count)] if is_in_order else sorted({*range(count)} - {*listed})
        self.tracker.expected = expected + len([index for index in removed if index in self.tracker.begun])
        return removed

    def named(self):
        return ((self.tracker.key(index), each.parameter) for index, each in enumerate(self._records))

    def trained(self):
        """The trained parameters by their requests' names. This is for Adasum, which has no windows."""
        if self.refresh() or self._has_spare_keys:
            self._renumber()
        return {self.tracker.namespace.name(key): each for key, each in self.named() if each.requires_grad}

    def drop_unless_sent(self, indices):
        for index in indices:
            if self.tracker.withdraw(index):
                self._drop(index)

    def release_parameters(self, key):
        self._lost = key
        self.tracker.namespace.release()
        for index in range(len(self._records)):
            self._drop(index)

    cdef bint _is_at(self, Py_ssize_t index, parameter) except -1:
        return index < len(self._records) and (<ParameterRecord>self._records[index]).parameter is parameter

    def _listed(self):
        return itertools.chain.from_iterable([group["params"] for group in self.optimizer.param_groups])

    def _forget_parameters(self):
        _remove_hooks(self._hooks)
        self.tracker.clear()
        self._records = []
        self._indices = {}
        self._dropped = set()
        self._taken_keys = set()
        self._has_spare_keys = False

    def _renumber(self):
        """Give the parameters the indices and keys that a new optimizer would, between two windows."""
        records = self._records  # this reference keeps the records alive meanwhile
        for each in records:
            each.reducers.discard(self)
        self._forget_parameters()
        self.refresh()
        indices = {record: index for index, record in enumerate(self._records)}
        self._groups = [[each for each in group if each in indices] for group in self._groups]
        for group in self._groups:
            self.tracker.group([indices[each] for each in group])

    def _adopt(self, parameter, position):
        key = self._keys.get(id(parameter), position)
        while key in self._taken_keys:  # the previous parameter at this position still has the key
            key, self._has_spare_keys = f"{key}'", True
        nbytes = 0 if is_lazy(parameter) else parameter.nbytes
        index = self._indices[id(parameter)] = self.tracker.add(key, id(parameter), nbytes)
        self._taken_keys.add(key)
        self._records.append(_records.setdefault(id(parameter), ParameterRecord(parameter)))
        self._hold(index)
        return index

    def _hold(self, index):
        cdef ParameterRecord record = self._records[index]
        cdef ParameterTable other
        for other in list(record.reducers):
            record._was_shared = True
            if self.options.op != Average or other.options.op != Average:
                if id(record.parameter) in map(id, other._listed()):
                    other.release_parameters(self.tracker.key(index))
                else:
                    other._drop(other._indices[id(record.parameter)])
        record.reducers.add(self)
        self._dropped.discard(index)

    def _drop(self, index):
        self._dropped.add(index)
        self._records[index].reducers.discard(self)
        for hook in self._hooks.pop(index, ()):
            hook.remove()

    def _hook(self, index):
        """Register the hooks of a parameter that can now get a gradient."""
        raise NotImplementedError
