"""The exceptions that operations raise, and the pieces of their messages."""

import errno
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

_MOST_RANKS_LISTED = 16
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOSPC)
RESOURCE_ERRORS = (OSError, MemoryError, RuntimeError)  # a thread that cannot start raises RuntimeError
FORKED = "the engine belongs to the process that called init(), and this is a forked child"


class EngineError(RuntimeError):
    """An operation could not complete, for a reason that this rank could not see alone."""

    __module__ = "engine"


class MismatchError(EngineError):
    """The ranks disagree about one operation. It fails on all of them, and the engine stays usable."""

    __module__ = "engine"


class PeerError(EngineError):
    """A rank is lost, and `rank` says which. Every operation fails until `init()` is called again."""

    __module__ = "engine"

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank)


class StallError(EngineError):
    """The ranks waited for each other too long. Every operation fails until `init()` is called again."""

    __module__ = "engine"


def is_shortage(error: BaseException) -> bool:
    """Whether this process or its host has run out of something, for which no peer is to blame."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def own_failure(rank: int, error: BaseException) -> str:
    """Format the message for an error inside the engine itself."""
    lacks_descriptors = isinstance(error, OSError) and error.errno == errno.EMFILE
    advice = "; close some files, or raise `ulimit -n`" if lacks_descriptors else ""
    return f"the engine failed on rank {rank}: {error!r}{advice}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called the engine, which is where Python's filters expect it."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "engine":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def log(message: str) -> None:
    """Log a warning that no call of the program caused. Unless logging is set up, it goes to stderr."""
    import logging  # imported late, since most jobs never log

    logging.getLogger("engine").warning("engine: %s", message)


def list_ranks(ranks: Sequence[int]) -> str:
    """Format ranks as "rank 0, rank 2 and rank 3", so that a search of the logs for one rank finds it."""
    words = [f"rank {rank}" for rank in ranks[:_MOST_RANKS_LISTED]]
    if len(ranks) > _MOST_RANKS_LISTED:
        words.append(f"{len(ranks) - _MOST_RANKS_LISTED} more")
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def who_has_what(values: Sequence[tuple[int, str]]) -> str:
    """Format (rank, value) pairs as "rank 0 and rank 2 have float32, rank 1 has int8"."""
    holders: dict[str, list[int]] = {}
    for rank, value in sorted(values):
        holders.setdefault(value, []).append(rank)
    return ", ".join(
        f"{list_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} {value}"
        for value, ranks in holders.items()
    )


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """What a misspelt word may have been meant to be."""
    import difflib  # a job with no such word does not wait for it to load

    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)
