import re

import pytest

from support.ranks import Job
from support.requirements import Unavailable, record, require
from support.slow_links import move_to_hosts
from support.zygote import importing


def pytest_addoption(parser, pluginmanager):
    """ci/gpu-check limits the time itself, since its machine may lack pytest-timeout."""
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")


@pytest.fixture(scope="module")
def pair():
    with Job(2) as job:
        yield job


@pytest.fixture(scope="module")
def trio():
    with Job(3) as job:
        yield job


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make quick` keeps to shared memory, so that it needs no system package and no second environment."""
    for item in items:
        parameters = item.name.partition("[")[2]
        is_elsewhere = re.search("gloo|tls|mpi|nccl|rccl|ipc|staged", parameters)
        if is_elsewhere or item.get_closest_marker("extended"):
            item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = _forbid_skipping((yield))
    if call.excinfo and call.excinfo.errisinstance(Unavailable):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(call.excinfo.value))
    return report


def pytest_terminal_summary(terminalreporter, config):
    lines = sorted(f"{each.nodeid} {each.longrepr[2]}" for each in terminalreporter.stats.get("skipped", []))
    if lines and not hasattr(config, "workerinput"):  # xdist's workers report to the main process
        terminalreporter.section("left out", yellow=True)
        terminalreporter.line("\n".join(lines))
        record(lines)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skipping((yield))


def _forbid_skipping(report):
    """Only `require` may leave a test out, since any other skip could hide a fault."""
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture
def on_hosts():
    """Spreads a job that other tests share over hosts, for one test."""
    moved = []

    def move(job, hosts):
        require("gloo")
        move_to_hosts(job, hosts)
        moved.append(job)
        return job

    yield move
    for job in moved:
        if job.processes:  # a failure ends them
            move_to_hosts(job, None)
