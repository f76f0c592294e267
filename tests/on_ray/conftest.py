import os
import tempfile

import pytest
import ray
from ray.cluster_utils import Cluster

from engine.net._interfaces import interfaces

NODE = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}


@pytest.fixture(scope="session", autouse=True)
def cluster():
    """A real cluster of two nodes on this machine."""
    assert list(interfaces()) == ["lo"], "run `make suite-ray`"
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # pytest's are too long for a socket
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR=folder.name)
    nodes = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    try:
        nodes.add_node(**NODE)
        ray.init(nodes.address)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
        folder.cleanup()
