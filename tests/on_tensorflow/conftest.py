import pytest

from support.ranks import Job

VARIABLES = {"TF_NUM_INTEROP_THREADS": 2, "TF_NUM_INTRAOP_THREADS": 1, "TF_CPP_MIN_LOG_LEVEL": 2}


@pytest.fixture(scope="session")
def pair():
    """For all modules, since importing TensorFlow takes longer than most of them."""
    with Job(2, **VARIABLES) as job:
        yield job
