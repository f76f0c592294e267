"""The `engine` command."""

import argparse
import sys
from collections.abc import Sequence

from engine import __version__
from engine.launch.cli import _run


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] == "run":  # it has its own parser, since a whole command follows its flags
        return _run.main(arguments[1:])
    # These load NumPy and the core, which a job's start should not wait for.
    from engine.diagnostics import _doctor, _status
    from engine.diagnostics.bench import _command as _bench

    parser = argparse.ArgumentParser(prog="engine", description="Collective communication for training.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="start the ranks of a job")  # only for the list in --help
    _doctor.configure(commands.add_parser("doctor", help="check what works here", allow_abbrev=False))
    _status.configure(commands.add_parser("status", help="look into running jobs", allow_abbrev=False))
    _bench.configure(commands.add_parser("bench", help="time this machine or cluster", allow_abbrev=False))
    options = parser.parse_args(arguments)
    return int(options.handler(options))


if __name__ == "__main__":
    sys.exit(main())
