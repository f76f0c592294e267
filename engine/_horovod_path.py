"""The folder that makes `import horovod` give the engine, and how child processes come to search it."""

import os
from collections.abc import MutableMapping
from pathlib import Path

FOLDER = str(Path(__file__).parent / "horovod" / "_path")


def add_to(environ: MutableMapping[str, str]) -> None:
    """Ahead of everything else, a real Horovod included."""
    others = [each for each in environ.get("PYTHONPATH", "").split(os.pathsep) if each != FOLDER]
    environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *(others if others != [""] else [])])
