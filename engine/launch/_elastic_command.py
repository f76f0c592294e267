"""The arguments of `engine run` that make a job elastic."""

import argparse
from typing import Any

from engine.launch._remote import Reach


def configure(parser: argparse.ArgumentParser) -> None:
    """Add them."""


def read(options: argparse.Namespace) -> Any:
    """None if the job is not elastic. A bad argument raises ValueError."""
    return None


def run(elastic: Any, command: list[str], environment: dict[str, str], reach: Reach) -> int:
    raise NotImplementedError
