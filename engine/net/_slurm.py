"""What a job needs under srun, which has no channel for a secret and names its hosts in a shorthand."""

import itertools
import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

_SECRET_VERSION = 1


def host_names(nodes: str) -> list[str]:
    """Expand a host list in Slurm's form, such as "gpu[08-10,12],login1"."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        numbers += [str(each).zfill(len(first)) for each in range(int(first), int(last or first) + 1)]
    return numbers


def user_secret() -> bytes:
    """Read the secret from the home folder, which a cluster's hosts share. The first rank creates it."""
    path = Path.home() / ".config/engine/secret.json"
    advice = "or set ENGINE_JOB_SECRET to one random value for all ranks"
    try:
        if not path.exists():
            import tempfile  # only a user's first job waits for it to load

            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                json.dump({"version": _SECRET_VERSION, "secret": secrets.token_hex(32)}, draft)
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)  # this is atomic, and only one rank succeeds
        with path.open("rb") as file:
            status, text = os.fstat(file.fileno()), file.read()
    except OSError as error:
        raise ValueError(f"{path} cannot be used ({error.strerror}); mend that, {advice}") from None
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise ValueError(f"other users may know the secret in {path}; delete it, {advice}")
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(text)
        if stored["version"] == _SECRET_VERSION and stored["secret"]:
            return bytes(stored["secret"].encode())
    raise ValueError(f"{path} is damaged, or from a later release; delete it, {advice}")
