"""The ENGINE_* variables, read and checked once, at `init()`."""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any

from engine import _horovod_variables
from engine._errors import warn
from engine.core.execution._kernels import LEVELS

SECRET_VARIABLE = "ENGINE_JOB_SECRET"
RENDEZVOUS_VARIABLE = "ENGINE_RENDEZVOUS"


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


def _setting(default: object, parse: Callable[[str], object], *, shared: bool = False, also: str = "") -> Any:
    """Declare a setting. `also` is a differently named Horovod variable, which has the lowest priority."""
    return field(default=default, metadata={"parse": parse, "shared": shared, "also": also})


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


@dataclass(frozen=True)
class Settings:
    """The settings of docs/settings.md. Ranks must agree on the back end and on those marked shared."""

    backend: str = _setting("auto", _one_of(("auto", "shm", "gloo", "mpi")))
    cache_capacity: int = _setting(16384, integer(0, 1 << 20), shared=True)
    check_replicas: int = _setting(0, integer(0, 1 << 30), shared=True)
    chunk_bytes: int = _setting(0, integer(0, 1 << 26), shared=True)
    deadlock_timeout: float = _setting(10.0, _seconds_or_never)
    deterministic: bool = _setting(False, _flag)
    fusion_threshold: int = _setting(128 << 20, integer(0, 1 << 62), shared=True)
    gpu_half_sums: bool = _setting(False, _flag)
    gpu_ipc: bool = _setting(True, _flag)
    host_id: str = _setting("", str)
    non_temporal: bool | None = _setting(None, _flag_or_auto, shared=True)
    peer_timeout: float = _setting(30.0, positive_seconds, also="HOROVOD_GLOO_TIMEOUT_SECONDS")
    record_dir: str = _setting("", str)
    simd: str = _setting(LEVELS[-1], _one_of(LEVELS, " (the levels that this processor runs)"))
    single_copy: bool | None = _setting(None, _flag_or_auto, shared=True)
    stall_check_disable: bool = _setting(False, _flag)
    stall_check_time_seconds: float = _setting(60.0, positive_seconds)
    stall_shutdown_time_seconds: float = _setting(0.0, _seconds_or_never)
    start_timeout: float = _setting(120.0, positive_seconds)
    tensorflow_gpu: bool = _setting(True, _flag)
    timeline: str = _setting("", _timeline)
    timeline_all_ranks: bool = _setting(False, _flag)
    timeline_mark_cycles: bool = _setting(False, _flag)

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Settings":
        _warn_of_near_misses(environ)
        given = {}
        for setting in _SETTINGS:
            if found := [each for each in _variables_of(setting) if environ.get(each, "").strip()]:
                given[setting.name] = read_variable(environ, found[0], setting.metadata["parse"], None, [""])
        _horovod_variables.notice_on_the_first_rank(environ)
        return cls(**given)

    def shared(self) -> dict[str, str]:
        return {"ENGINE_BACKEND": "auto" if self.backend == "shm" else self.backend} | {
            f"ENGINE_{setting.name.upper()}": repr(getattr(self, setting.name))
            for setting in _SETTINGS
            if setting.metadata["shared"]
        }


_SETTINGS = fields(Settings)


def _variables_of(setting: "Field[Any]") -> list[str]:
    """The variables that can give a setting, in order of priority."""
    name = setting.name.upper()
    return [f"ENGINE_{name}", f"HOROVOD_{name}", *filter(None, [setting.metadata["also"]])]


def set_variable(environ: dict[str, str], variable: str, text: str) -> None:
    """Set a variable, and unset its aliases. For a bad value, the ValueError says what it must be."""
    for setting in _SETTINGS:
        if variable in _variables_of(setting):
            setting.metadata["parse"](text)
            for other in _variables_of(setting):
                environ.pop(other, None)
    environ[variable] = text


def _warn_of_near_misses(environ: Mapping[str, str]) -> None:
    """Warn of likely misspellings.

    Other unknown variables are ignored, because other programs use these prefixes too.
    """
    known = [variable for setting in _SETTINGS for variable in _variables_of(setting)]
    known += [SECRET_VARIABLE, RENDEZVOUS_VARIABLE, *_horovod_variables.KNOWN]
    for variable in environ:
        is_for_building = variable.startswith(_horovod_variables.FOR_BUILDING)
        if variable.startswith(("ENGINE_", "HOROVOD_")) and variable not in known and not is_for_building:
            prefix = variable[: variable.index("_") + 1]
            names = [each.removeprefix(prefix) for each in known if each.startswith(prefix)]
            for meant in difflib.get_close_matches(variable.removeprefix(prefix), names, n=1, cutoff=0.8):
                warn(f"{variable} is not a setting; did you mean {prefix}{meant}?")
