"""A small process that kills the launcher's children, and theirs, if the launcher is killed.

Each child leads a session, and writes "KEY ID" to the reaper before it runs its command. So there is no
moment at which it could be missed. The launcher writes "KEY" alone when that session is over. The end of
the input is the end of the launcher. This file is run as a script while the ranks start, and so imports
nothing that the interpreter would have to load.
"""

import os
import sys

_SIGKILL = 9


def in_sessions(sessions: set[int]) -> dict[int, int]:
    """Maps the id of each process in those sessions to its session."""
    found = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc") if sessions else ())):
        try:
            if (session := os.getsid(pid)) in sessions:
                found[pid] = session
        except OSError:
            continue
    return found


def _kill(target: int) -> None:
    try:
        os.kill(target, _SIGKILL)
    except OSError:
        return


def kill_sessions(sessions: set[int]) -> None:
    """Kill by session, because a wrapper such as `timeout` leaves its process group."""
    for session in sessions:
        _kill(-session)
    killed: set[int] = set()
    while left := in_sessions(sessions).keys() - killed:
        killed |= left
        for pid in left:
            _kill(pid)


def main() -> None:
    sessions: dict[str, int] = {}
    for key, *session in map(str.split, sys.stdin):
        if session:
            sessions[key] = int(session[0])
        else:
            sessions.pop(key, None)
    kill_sessions(set(sessions.values()))


if __name__ == "__main__":
    main()
