"""The ENGINE_* variables, read and checked once, at `init()`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

from engine import _horovod_variables
from engine._errors import nearest, warn
from engine.core.execution._kernels import LEVELS

SECRET_VARIABLE = "ENGINE_JOB_SECRET"
RENDEZVOUS_VARIABLE = "ENGINE_RENDEZVOUS"
CHANNEL_VARIABLE = "ENGINE_LAUNCHER"  # holds the name of the rank's own control channel
MAX_RANKS = 4096


def integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(text)

    return parse


def positive_seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1e6:
        raise ValueError("a number of seconds, above 0 and at most 1000000")
    return value


def _seconds_or_never(text: str) -> float:
    try:
        return 0.0 if set(text) <= set("0.") and float(text) == 0 else positive_seconds(text)
    except ValueError as expected:
        raise ValueError(f"0 or {expected}") from None


def _one_of(choices: Sequence[str], note: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}{note}")
        return text.lower()

    return parse


def _flag(text: str) -> bool:
    return _one_of(("0", "1", "false", "true"))(text) in ("1", "true")


def _flag_or_auto(text: str) -> bool | None:
    chosen = _one_of(("auto", "0", "1", "false", "true"))(text)
    return None if chosen == "auto" else _flag(chosen)


def _timeline(text: str) -> str:
    # In Horovod, DYNAMIC enables start_timeline(). Here that call is always allowed.
    return "" if text == "DYNAMIC" else text


class _Rule(NamedTuple):
    parse: Callable[[str], object]
    shared: bool = False
    also: str = ""  # a differently named Horovod variable, which has the lowest priority


def read_variable(
    environ: Mapping[str, str],
    name: str,
    parse: Callable[[str], Any],
    default: Any,
    prefixes: Sequence[str] = ("ENGINE_", "HOROVOD_"),
) -> Any:
    """Parse ENGINE_<name>, else HOROVOD_<name>, else return the default. Empty counts as unset."""
    for variable in (prefix + name for prefix in prefixes):
        if text := environ.get(variable, "").strip():
            try:
                return parse(text)
            except ValueError as expected:
                raise ValueError(f"{variable} is {text!r}, but must be {expected}") from None
    return default


class Settings(NamedTuple):
    """The settings of docs/settings.md. Ranks must agree on the back end and on those marked shared."""

    backend: Annotated[str, _Rule(_one_of(("auto", "shm", "gloo", "mpi")))] = "auto"
    cache_capacity: Annotated[int, _Rule(integer(0, 1 << 20), shared=True)] = 16384
    check_replicas: Annotated[int, _Rule(integer(0, 1 << 30), shared=True)] = 0
    chunk_bytes: Annotated[int, _Rule(integer(0, 1 << 26), shared=True)] = 0
    deadlock_timeout: Annotated[float, _Rule(_seconds_or_never)] = 10.0
    deterministic: Annotated[bool, _Rule(_flag)] = False
    fusion_threshold: Annotated[int, _Rule(integer(0, 1 << 62), shared=True)] = 128 << 20
    gpu_half_sums: Annotated[bool, _Rule(_flag)] = False
    gpu_ipc: Annotated[bool, _Rule(_flag)] = True
    host_id: Annotated[str, _Rule(str)] = ""
    non_temporal: Annotated[bool | None, _Rule(_flag_or_auto, shared=True)] = None
    peer_timeout: Annotated[float, _Rule(positive_seconds, also="HOROVOD_GLOO_TIMEOUT_SECONDS")] = 30.0
    record_dir: Annotated[str, _Rule(str)] = ""
    simd: Annotated[str, _Rule(_one_of(LEVELS, " (the levels that this processor runs)"))] = LEVELS[-1]
    single_copy: Annotated[bool | None, _Rule(_flag_or_auto, shared=True)] = None
    stall_check_disable: Annotated[bool, _Rule(_flag)] = False
    stall_check_time_seconds: Annotated[float, _Rule(positive_seconds)] = 60.0
    stall_shutdown_time_seconds: Annotated[float, _Rule(_seconds_or_never)] = 0.0
    start_timeout: Annotated[float, _Rule(positive_seconds)] = 120.0
    tensorflow_gpu: Annotated[bool, _Rule(_flag)] = True
    timeline: Annotated[str, _Rule(_timeline)] = ""
    timeline_all_ranks: Annotated[bool, _Rule(_flag)] = False
    timeline_mark_cycles: Annotated[bool, _Rule(_flag)] = False

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Settings":
        _warn_of_near_misses(environ)
        given = {}
        for setting, rule in _RULES.items():
            if found := [each for each in _variables_of(setting) if environ.get(each, "").strip()]:
                given[setting] = read_variable(environ, found[0], rule.parse, None, [""])
        _horovod_variables.notice_on_the_first_rank(environ)
        return cls(**given)

    def shared(self) -> dict[str, str]:
        return {"ENGINE_BACKEND": "auto" if self.backend == "shm" else self.backend} | {
            f"ENGINE_{setting.upper()}": repr(getattr(self, setting))
            for setting, rule in _RULES.items()
            if rule.shared
        }


_RULES: dict[str, _Rule] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Settings, include_extras=True).items()
}


def _variables_of(setting: str) -> list[str]:
    """The variables that can give a setting, in order of priority."""
    name = setting.upper()
    return [f"ENGINE_{name}", f"HOROVOD_{name}", *filter(None, [_RULES[setting].also])]


def set_variable(environ: dict[str, str], variable: str, text: str) -> None:
    """Set a variable, and unset its aliases. For a bad value, the ValueError says what it must be."""
    for setting in _RULES:
        if variable in _variables_of(setting):
            _RULES[setting].parse(text)
            for other in _variables_of(setting):
                environ.pop(other, None)
    environ[variable] = text


def _warn_of_near_misses(environ: Mapping[str, str]) -> None:
    """Warn of likely misspellings.

    Other unknown variables are ignored, because other programs use these prefixes too.
    """
    known = [variable for setting in _RULES for variable in _variables_of(setting)]
    known += [SECRET_VARIABLE, RENDEZVOUS_VARIABLE, CHANNEL_VARIABLE, *_horovod_variables.KNOWN]
    for variable in environ:
        is_for_building = variable.startswith(_horovod_variables.FOR_BUILDING)
        if variable.startswith(("ENGINE_", "HOROVOD_")) and variable not in known and not is_for_building:
            prefix = variable[: variable.index("_") + 1]
            names = [each.removeprefix(prefix) for each in known if each.startswith(prefix)]
            if meant := nearest(variable.removeprefix(prefix), names, 0.8):
                warn(f"{variable} is not a setting; did you mean {prefix}{meant}?")
