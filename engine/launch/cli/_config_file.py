"""Reading the YAML file of `--config-file`."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from engine._errors import nearest
from engine.launch.cli._setting_flags import SETTING_FLAGS, SettingValue

_BY_KEY = {setting.key: setting for setting in SETTING_FLAGS}
_SECTIONS = {key.partition(".")[0] for key in _BY_KEY}
_CONTROLLERS = ("gloo", "mpi")
_YAML = "tag:yaml.org,2002:"


class Config(NamedTuple):
    controller: str | None
    settings: list[SettingValue]


def read(path: str) -> Config:
    """Values are taken as they are written, so that they mean what they would after a flag."""
    controller, settings = None, []
    for key, where, node in _entries(path, _compose(path), "", ["controller", *_SECTIONS]):
        if key == "controller":
            controller = _text(node, where).lower()
            if controller not in _CONTROLLERS:
                raise ValueError(f"{where} is {node.value!r}, but must be gloo or mpi")
        else:
            own = [each for each in _BY_KEY if each.startswith(f"{key}.")]
            settings += [
                SettingValue(_BY_KEY[name], _text(value, at), at)
                for name, at, value in _entries(path, node, f"{key}.", own)
            ]
    return Config(controller, settings)


def _compose(path: str) -> Any:
    import yaml  # imported here, since most jobs have no such file

    try:
        data = Path(path).expanduser().read_bytes()
        # YAML forbids tabs, which editors put in all the same.
        return yaml.compose(data.decode(json.detect_encoding(data), "replace").expandtabs(), yaml.SafeLoader)
    except OSError as error:
        raise ValueError(f"the config file {path} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{path}, line {error.problem_mark.line + 1}: not YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None


def _entries(path: str, node: Any, section: str, known: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """Yields (key, where it stands, value's node) for each key of a mapping that has a value."""
    if node is None or node.tag == f"{_YAML}null":
        return
    if node.id != "mapping":
        what = section[:-1] or "the file"
        raise ValueError(f"{path}, line {node.start_mark.line + 1}: {what} must hold `key: value` lines")
    seen = set()
    for name, value in node.value:
        line = f"{path}, line {name.start_mark.line + 1}"
        key = section + _text(name, f"{line}: a key").lower().replace("-", "_")
        if key not in known:
            raise ValueError(f"{line}: {section}{name.value} is not a key; {_advice(key, known)}")
        if key in seen:
            raise ValueError(f"{line}: {key} is given a second time")
        seen.add(key)
        if value.tag != f"{_YAML}null":
            yield key, f"{line}: {key}", value


def _advice(key: str, known: Collection[str]) -> str:
    """The key may be misspelt, or in the wrong section."""
    by_last_part = {each.rpartition(".")[2]: each for each in [*_BY_KEY, "controller", *_SECTIONS, *known]}
    if meant := nearest(key.rpartition(".")[2], by_last_part):
        section, _, name = by_last_part[meant].rpartition(".")
        if by_last_part[meant] in known:
            return f"did you mean {name}?"
        return f"did you mean {name}, {f'indented under {section}' if section else 'not indented'}?"
    return f"the keys there are {', '.join(sorted(each.rpartition('.')[2] for each in known))}"


def _text(node: Any, where: str) -> str:
    if node.id != "scalar":
        raise ValueError(f"{where} must be a single value")
    if node.tag in (f"{_YAML}int", f"{_YAML}float") and re.fullmatch(r"[0-9_]+(\.0*)?", node.value):
        return str(node.value).replace("_", "").partition(".")[0]  # as in 65_536, or 10.0 from a program
    return str(node.value)
