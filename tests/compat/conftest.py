from collections import Counter

import pytest

_steps = Counter()


@pytest.fixture
def tally():
    return _steps


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        "Steps: " + ", ".join(f"{count} {verdict}" for verdict, count in _steps.items())
    )
