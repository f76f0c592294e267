"""The arguments of `engine run` that say how a job is shown. Like logging's, they hold for the process."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Display:
    folder: Path | None = None
    with_time: bool = False
    is_verbose: bool = False


chosen = Display()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="start each line with the time",
    )
    add("--verbose", action="store_true", help="say what the launcher does")


def choose(options: argparse.Namespace) -> None:
    """A bad argument raises ValueError."""
    global chosen
    folder = None
    if options.output_filename is not None:
        folder = Path(options.output_filename).absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"the output folder {folder} cannot be made: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise ValueError(f"the output folder {folder} cannot be written to")
    chosen = Display(folder, options.prefix_output_with_timestamp, options.verbose)
