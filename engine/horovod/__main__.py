"""`python -m engine.horovod ARGUMENTS` is `python ARGUMENTS`, with the engine in Horovod's place."""

import os
import sys

if __name__ == "__main__":
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):
        sys.exit("usage: python -m engine.horovod (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]")
    # The package has set PYTHONPATH by now. The interpreter keeps the options that it was given.
    *python, last = sys.orig_argv[: -len(sys.argv[1:])]
    joined = python.pop() if last == "engine.horovod" else last.removesuffix("engine.horovod")  # as -um
    options = [*python[1:], *([joined[:-1]] if joined != "-m" else [])]
    os.execv(sys.executable, [sys.executable, *options, *sys.argv[1:]])
