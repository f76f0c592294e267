"""Our Gloo and PyTorch's never meet."""

import re
import sys
from pathlib import Path

import pytest

import engine.core.calls._calls
from engine.backends.gloo import _loading
from support.programs import RUN, output_of, run

pytestmark = pytest.mark.slow

ORDERS = {
    "torch first": "import torch; import engine; engine.init()",
    "engine first": "import engine; engine.init(); import torch",
}
BESIDE_TORCH = """
import numpy as np, torch.distributed as dist
dist.init_process_group("gloo", "file://" + sys.argv[1], rank=engine.rank(), world_size=engine.size())
for length in (1, 1000, 500_000) * 3:
    theirs = torch.ones(length)
    work = dist.all_reduce(theirs, async_op=True)
    assert (engine.allreduce(np.ones(length), op=engine.Sum) == 3).all()
    assert engine.broadcast(np.full(length, engine.rank()), 1).min() == 1
    assert len(engine.allgather(np.ones(length))) == 3 * length
    work.wait()
    assert (theirs == 3).all()
dist.destroy_process_group()
"""
LOAD = "from engine.backends.gloo import _loading as gloo"
UNPROTECTED = "gloo.binding_flags = lambda is_static: os.RTLD_NOW"


@pytest.mark.needs("gloo", "tls")
def test_compiled_modules_export_only_their_init_functions():
    modules = list(Path(engine.core.calls._calls.__file__).parents[2].glob("**/*.so"))
    assert {"_groups", "_tls", "_native"} <= {each.name.partition(".")[0] for each in modules}
    for module in modules:
        assert re.fullmatch(r"\w+ T PyInit_\w+\n", output_of("nm", "--dynamic", "--defined-only", module))


@pytest.mark.parametrize("order", ORDERS)
def test_beside_a_live_gloo_group_of_pytorch(order, tmp_path):
    launch = [word if word != "2" else "3" for word in RUN]
    program = f"import sys; {ORDERS[order]}{BESIDE_TORCH}"
    variables = {"TORCH_USE_RTLD_GLOBAL": 1, "ENGINE_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    output_of(*launch, "-c", program, tmp_path / "store", **variables)


def crossed_bindings(program, folder):
    """The dynamic linker's own record of Gloo's symbols that one side has taken from the other."""
    variables = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": folder / "log", "LD_BIND_NOW": 1}
    run(sys.executable, "-c", f"import os, sys; {program}; os._exit(0)", TORCH_USE_RTLD_GLOBAL=1, **variables)
    ours, crossed = re.compile(r"/libgloo(-\w+)?\.so|/_groups\."), []
    log = "".join(path.read_text() for path in folder.glob("log.*"))
    bindings = re.findall(r"binding file (\S+) \[\d+\] to (\S+) .*`(\w*4gloo\w*)'", log)
    assert any(ours.search(user) for user, _, _ in bindings)
    assert any("libtorch" in user for user, _, _ in bindings)
    for user, provider, symbol in bindings:
        if bool(ours.search(user)) != bool(ours.search(provider)):
            crossed.append(symbol)
    return crossed


@pytest.mark.parametrize(
    ("program", "is_safe"),
    [
        (f"import torch; {LOAD}; gloo.gloo_module()", True),
        (
            f"{LOAD}; sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_LAZY); gloo.gloo_module(); import torch",
            True,
        ),
        (f"import torch; {LOAD}; {UNPROTECTED}; gloo.gloo_module()", False),
        (f"{LOAD}; {UNPROTECTED} | os.RTLD_GLOBAL; gloo.gloo_module(); import torch", False),
    ],
    ids=["torch first", "engine first", "torch first, unprotected", "engine first, unprotected"],
)
@pytest.mark.needs("gloo")
def test_no_gloo_symbol_crosses_over_unless_the_protection_is_removed(program, is_safe, tmp_path):
    assert (crossed_bindings(program, tmp_path) == []) == is_safe


@pytest.mark.needs("jemalloc")
@pytest.mark.extended
def test_a_preloaded_allocator_works_alone_and_is_refused_beside_a_global_gloo():
    program = f"{ORDERS['torch first']}; print(engine.allgather_object(1))"
    variables = {"LD_PRELOAD": "libjemalloc.so.2", "ENGINE_BACKEND": "gloo"}
    assert output_of(*RUN, "-c", program, **variables).count("[1, 1]") == 2
    assert (
        "beside a preloaded allocator"
        in run(*RUN, "-c", program, TORCH_USE_RTLD_GLOBAL=1, **variables).stderr
    )


@pytest.mark.needs("jemalloc")
@pytest.mark.parametrize(
    "python", [each for each in (sys.executable, "/usr/bin/python3") if Path(each).exists()]
)
def test_an_allocator_is_found_only_if_it_is_preloaded(python):
    """Debian's Python has its own stubs for malloc and free, because it is not position-independent."""
    program = f"import runpy; print(runpy.run_path({_loading.__file__!r})['has_other_allocator']())"
    assert output_of(python, "-c", program) == "False\n"
    assert output_of(python, "-c", program, LD_PRELOAD="libjemalloc.so.2") == "True\n"
