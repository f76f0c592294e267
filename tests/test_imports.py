"""Imports point one way, and adapters build on one module."""

import graphlib
import re

import pytest

from support.ranks import ROOT

_BASE = "_clock _cores _errors _horovod_path _horovod_variables _python_path _settings _threads"
_BASE += " _topology __version__"
# What each part of the package may import, beside itself and the base. "engine" is the public package.
USES = {
    **dict.fromkeys(_BASE.split(), ""),
    "net": "",
    "backends": "net",
    "core": "net backends",
    "training": "net backends core",
    "elastic": "training",
    "_pickle_paths": "core training",
    "_api": "training",
    "engine": "_api _pickle_paths elastic",
    "launch": "net engine",
    "horovod": "",
    "diagnostics": "net backends core training launch engine",
    "__main__": "launch diagnostics",
    "jax": "training",
    "torch": "training",
    "mxnet": "training",
    "tensorflow": "training",
    "keras": "training jax torch tensorflow",
    "ray": "launch horovod",
    "spark": "launch",
    "entry_points": "torch",
}
# docs/architecture.md gives the reasons.
EXCEPTIONS = {
    ("engine/_settings.py", "core"),
    ("engine/__init__.py", "launch"),
    ("engine/diagnostics/bench/_sweep.py", "jax"),
    ("adapters/tensorflow/__init__.py", "keras"),
    ("adapters/tensorflow/_optimizer.py", "keras"),
    ("adapters/tensorflow/elastic.py", "keras"),
}
ADAPTERS = {path.name for path in (ROOT / "adapters").iterdir()}
FRAMEWORKS = {"jax", "keras", "mxnet", "pyspark", "ray", "tensorflow", "tf_keras", "torch"}
# Ray and Spark start jobs and reduce nothing, so they build on the launcher's module instead.
FOR_CLUSTERS = ("engine.launch._external", "engine.horovod")
# The session chooses the back ends. The rest of the core sees only their interface, but for these imports.
CONCRETE_BACK_ENDS = {
    ("engine/core/execution/_gpus.pyx", "nccl"),  # loaded at the first GPU tensor
    ("engine/core/negotiation/_simulation.pyx", "network"),  # it simulates negotiation between hosts too
}


def sources(*folders):
    paths = [path for folder in folders for path in ROOT.glob(f"{folder}/**/*.p[yx]*")]
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in paths if path.suffix != ".pyc"}


def names_imported(source):
    """Dotted names. That of `from a import b` is a.b, whether b is a module or not."""
    names = set(re.findall(r"""import_module\(f?["']([\w.]+)""", source))
    for module, listed in re.findall(r"^\s*(?:from ([\w.]+) )?c?import (\([^)]*|.*)", source, re.M):
        for item in re.sub(r"#.*|\(", "", listed).split(","):
            names.update(f"{module}.{first}" if module else first for first in item.split()[:1])
    return names


def engine_names(source):
    return {name for name in names_imported(source) if name.partition(".")[0] == "engine"}


def parts_imported(source):
    return {[*name.split("."), "engine"][1] for name in engine_names(source)} - {""}


def test_imports_point_one_way():
    graphlib.TopologicalSorter({part: uses.split() for part, uses in USES.items()}).prepare()
    upward = set()
    for name, source in sources("engine", "adapters").items():
        part = name.split("/")[1].removesuffix(".py").replace("__init__", "engine")
        part = "keras" if name.startswith("adapters/tensorflow/keras/") else part
        allowed = {part, *_BASE.split(), *USES[part].split()}
        upward |= {(name, each) for each in parts_imported(source) - allowed}
    assert upward == EXCEPTIONS


def test_adapters_import_one_module_of_the_engine():
    allowed = re.compile(rf"engine\.(training\.adapter|{'|'.join(ADAPTERS)})(\.|$)")
    assert not {
        (name, imported)
        for name, source in sources("adapters").items()
        for imported in engine_names(source)
        if not allowed.match(imported)
        and not (name.startswith(("adapters/ray/", "adapters/spark/")) and imported.startswith(FOR_CLUSTERS))
    }


def test_the_adapter_module_has_no_name_that_no_adapter_uses():
    offered = re.findall(r"import \w+ as ([A-Za-z]\w*)", (ROOT / "engine/training/adapter.py").read_text())
    used = set(re.findall(r"\w+", " ".join(sources("adapters").values())))
    assert offered
    assert [name for name in offered if name not in used] == []


def test_nothing_in_the_engine_imports_a_framework():
    """The exception is the program with which `engine bench` measures JAX and torch.distributed."""
    assert {
        (name, package)
        for name, source in sources("engine").items()
        for imported in names_imported(source)
        if (package := imported.partition(".")[0]) in FRAMEWORKS
    } == {("engine/diagnostics/bench/_sweep.py", each) for each in ("jax", "torch")}


def test_the_core_imports_only_the_interface_of_the_back_ends():
    assert {
        (name, match[1])
        for name, source in sources("engine/core").items()
        for imported in engine_names(source)
        if (match := re.match(r"engine\.backends\.([a-z]\w*)", imported))
        and not name.startswith("engine/core/session/")
    } == CONCRETE_BACK_ENDS


def test_nothing_needs_what_condas_python_lacks():
    """It is built against an old C library."""
    lacking = re.compile(
        r"\b(os|signal|fcntl)\.(memfd_create\(|MFD_|pidfd_|F_\w*SEAL|getrandom|copy_file_range)"
    )
    assert [name for name, source in sources("engine", "adapters").items() if lacking.search(source)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from engine.core.execution._communicator cimport Communicator",
        "def f():\n    import engine.core.execution._communicator as comm",
        "import os, engine.core",
        "from engine import (\n    core,  # a comment, with a comma\n)",
        'importlib.import_module(f"engine.core.{name}")',
    ],
)
def test_every_way_to_import_is_seen(source):
    assert parts_imported(source) == {"core"}
