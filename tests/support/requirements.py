"""What some tests need of the machine, and a user who is not root may be unable to install.

`requirements.py SUITE NAME,... COMMAND...` runs the command, or leaves the suite out if one is missing.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

IS_ROOT = os.geteuid() == 0


def _has_gloo():
    import engine

    return engine.gloo_built()


def _has_jemalloc():
    import ctypes.util

    return ctypes.util.find_library("jemalloc")


def _has_namespaces():
    command = [Path(__file__).with_name("only-loopback"), "true"]
    return subprocess.run(command, capture_output=True).returncode == 0


REQUIREMENTS = {  # how to name each to the user, and how to find it
    "gloo": ("Gloo (libgloo-dev)", _has_gloo),
    "hip": ("HIP (libamdhip64-dev)", Path("/usr/include/hip/hip_runtime_api.h").exists),
    "java": ("Java (default-jre-headless)", lambda: shutil.which("java")),
    "jemalloc": ("jemalloc (libjemalloc2)", _has_jemalloc),
    "namespaces": ("unprivileged user namespaces and `ip` (iproute2)", _has_namespaces),
    "sshd": ("sshd (openssh-server)", Path("/usr/sbin/sshd").exists),
    "tls": (
        "OpenSSL (libssl-dev, openssl)",
        lambda: Path("/usr/include/openssl/ssl.h").exists() and shutil.which("openssl"),
    ),
}


class Unavailable(Exception):
    """The test is left out, and is named at the end of the run."""


@functools.cache
def _is_present(name):
    return REQUIREMENTS[name][1]()


def require(*names):
    """Root can install everything, so for root a test goes on, and fails if something is missing."""
    for name in names:
        if not IS_ROOT and not _is_present(name):
            raise Unavailable(f"needs {REQUIREMENTS[name][0]}")


def require_for_variables(variables):
    """Ranks use Gloo when they are asked to, or take themselves to be on several hosts."""
    if variables.get("ENGINE_BACKEND") == "gloo" or {"ENGINE_HOST_ID", "ENGINE_RENDEZVOUS"} & set(variables):
        require("gloo")


def record(lines):
    """`make test` prints this file after its last suite."""
    if path := os.environ.get("TESTS_LEFT_OUT"):
        with open(path, "a") as file:
            file.writelines(f"{line}\n" for line in lines)


if __name__ == "__main__":
    suite, names, *command = sys.argv[1:]
    try:
        require(*names.split(","))
    except Unavailable as reason:
        print(f"Left out: {suite} {reason}")
        record([f"{suite} {reason}"])
    else:
        os.execvp(command[0], command)
