"""The checks of `engine doctor`. Each runs in processes of its own, so a crash only fails that check."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from engine.backends.gloo import _loading
from engine.backends.nccl._libraries import CUDA, ROCM
from engine.net import _mpi, _security

_SECONDS = 90
_SELF_TEST = [sys.executable, "-m", "engine.diagnostics._self_test"]
_RUN = [sys.executable, "-m", "engine", "run", "-np", "2"]


class CheckResult(NamedTuple):
    works: bool
    detail: str
    remedy: str = ""


def _run_check(command: Sequence[str], remedy: str, detail: str, **variables: str) -> CheckResult:
    """The user's settings are left out, since they may be meant for another back end."""
    environment = {
        key: value for key, value in os.environ.items() if not re.match("ENGINE_|HOROVOD_|GLOO_", key)
    }
    with subprocess.Popen(
        command,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            output = process.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.terminate()
            return CheckResult(False, f"there was no result within {_SECONDS} s", remedy)
    if process.returncode == 0:
        return CheckResult(
            True, ", on ".join(filter(None, [detail, *re.findall(r"library: (.*)", output)[:1]]))
        )
    errors = (
        re.findall(r"\w+(?:Error|Warning): .*", output)
        or output.strip().splitlines()
        or [f"status {process.returncode}"]
    )
    return CheckResult(False, errors[-1], remedy)


def _test_backend(launcher: Sequence[str], network: str, remedy: str, **variables: str) -> CheckResult:
    detail = "an allreduce between 2 ranks was right"
    return _run_check(
        [*launcher, *_SELF_TEST, network, "2"], remedy, detail, ENGINE_BACKEND=network, **variables
    )


def _shm() -> CheckResult:
    return _test_backend(
        _RUN, "shm", "it needs memfd_create, futexes and robust mutexes, which a sandbox may forbid"
    )


def _gloo() -> CheckResult:
    if not _loading.is_built():
        return CheckResult(False, "it is not in this build", _loading.HOW_TO_INSTALL)
    return _test_backend(_RUN, "gloo", _loading.HOW_TO_INSTALL)


def _tls() -> CheckResult:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/throwaway.pem"
        try:
            tls = _security.tls_module()
        except ValueError:
            return CheckResult(
                False, "it is not in this build, or OpenSSL cannot be loaded", _security.HOW_TO_INSTALL
            )
        tls.write_throwaway_certificate(path)
        variables = {_security.TLS_PREFIX + name: path for name in ("PKEY", "CERT", "CA_FILE")}
        variables[_security.TRANSPORT_VARIABLE] = "TCP_TLS"
        return _test_backend(_RUN, "gloo", f"it needs Gloo too: {_loading.HOW_TO_INSTALL}", **variables)


def _mpi_library() -> CheckResult:
    if not _mpi.is_installed():
        return CheckResult(False, "mpi4py is not installed", _mpi.HOW_TO_INSTALL)
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if (mpiexec := shutil.which("mpiexec", path=folders)) is None:
        return CheckResult(False, "there is no mpiexec on the PATH", _mpi.HOW_TO_INSTALL)
    permissions = {  # Open MPI asks for these, and other libraries ignore them
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return _test_backend(
        [mpiexec, "-n", "2"], "mpi", _mpi.HOW_TO_INSTALL, **permissions, **_mpi.PREFER_SYSTEM_V
    )


def _nccl() -> CheckResult:
    """NCCL wants a GPU for each rank, so with only one the job has one rank."""
    counted = _run_check([*_SELF_TEST, "gpus"], "it needs a GPU and its driver", "")
    if not counted.works:
        return counted
    ranks = "1" if counted.detail == "1" else "2"
    detail = f"an allreduce {'on the one GPU' if ranks == '1' else 'between 2 GPUs'} was right"
    remedy = f"{CUDA.remedy}, or {ROCM.remedy}; NCCL_DEBUG=WARN makes it say more"
    return _run_check([*_RUN[:-1], ranks, *_SELF_TEST, "nccl", ranks], remedy, detail)


BACKENDS: dict[str, Callable[[], CheckResult]] = {
    "shm": _shm,
    "gloo": _gloo,
    "tls": _tls,
    "mpi": _mpi_library,
    "nccl": _nccl,
}
FRAMEWORKS = ("torch", "mxnet", "tensorflow", "jax")


def framework(name: str) -> CheckResult:
    remedy = f"install the engine with its {name} extra"
    if importlib.util.find_spec(name) is None:
        return CheckResult(False, "it is not installed", remedy)
    # Its distribution may have another name, such as tensorflow-cpu or mxnet-cu112.
    program = f"import engine.{name}, {name}; print('library:', {name}.__version__)"
    if name == "jax":  # only a compilation shows whether its XLA accepts the engine's custom call
        program += "; engine.init(); assert jax.jit(engine.jax.allreduce)(2.0) == 2"
        return _run_check([*_RUN[:-1], "1", sys.executable, "-c", program], remedy, "")
    return _run_check([sys.executable, "-c", program], remedy, "")
