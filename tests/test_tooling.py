"""The build's own scripts, and the rules for leaving tests out."""

import re
import shutil
import subprocess
import sys

import pytest

from support.programs import output_of, run
from support.ranks import ROOT, TESTS

pytestmark = pytest.mark.slow


def test_the_demo_needs_no_module_that_its_build_leaves_out():
    left_out = re.search(r"^NOT_FOR_DEMO := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    program = """if 1:
        import sys, engine.__main__, engine.torch as hvd
        hvd.init()
        print(*(name for name, module in sys.modules.items() if str(module).endswith(".so'>")))"""
    loaded = [name.replace(".", "/") for name in output_of(sys.executable, "-c", program).split()]
    ours = [name for name in loaded if name.startswith("engine/")]
    assert len(ours) > 20
    assert [name for name in ours if re.search(left_out, name)] == []


@pytest.mark.extended
def test_translating_follows_declarations_repeats_an_error_and_forgets_a_deleted_module(tmp_path):
    package, build = tmp_path / "engine", tmp_path / "build"
    for folder in (package, build, tmp_path / "cmake"):
        folder.mkdir()
    script = shutil.copy(ROOT / "cmake/translate.py", tmp_path / "cmake")
    files = {
        "__init__.py": "",
        "inner.pxd": "ctypedef int Inner",
        "outer.pxd": "from engine cimport inner as renamed\nctypedef renamed.Inner Outer",
        "user.pyx": "from engine.outer cimport Outer\ncdef Outer value",
        "other.pyx": "",
    }
    for name, text in files.items():
        (package / name).write_text(text)

    def translate():
        command = [sys.executable, script, *package.glob("*.pyx")]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True)
        return result.returncode, sorted(re.findall(r"Translating engine\.(\w+)", result.stdout))

    assert [translate(), translate()] == [(0, ["other", "user"]), (0, [])]
    (package / "inner.pxd").write_text("ctypedef long Inner")
    assert translate() == (0, ["user"])
    (package / "inner.pxd").unlink()
    assert [translate(), translate()] == [(1, ["user"])] * 2
    (package / "user.pyx").unlink()
    assert translate() == (0, [])
    assert list(build.glob("engine.user.*")) == []


SAMPLE = """
import pytest
from support import requirements

requirements.IS_ROOT = {is_root}
requirements.REQUIREMENTS["unicorn"] = ("a unicorn", lambda: False)

@pytest.mark.needs("unicorn")
def test_needy(): pass

def test_skipped(): pytest.skip("for no reason")
"""


@pytest.mark.parametrize("is_root", [True, False])
def test_only_a_user_who_is_not_root_has_tests_left_out_and_a_skip_fails(is_root, tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE.format(is_root=is_root))
    (record := tmp_path / "left-out").touch()
    variables = {"PYTHONPATH": TESTS, "TESTS_LEFT_OUT": record}
    output = run(
        sys.executable, "-m", "pytest", "-p", "conftest", "--rootdir", tmp_path, tmp_path, **variables
    ).stdout
    assert ("1 failed, 1 passed" if is_root else "1 failed, 1 skipped") in output
    assert record.read_text().endswith("test_sample.py::test_needy needs a unicorn\n") != is_root
