"""The nodes of a Ray cluster, as the hosts of an elastic job."""

from engine.ray._library import ray

_hosts: dict[str, str] = {}  # maps the id of each node that has been seen to its name as a host


def _host_of(node: dict[str, str]) -> str:
    """Its address, unless that has named another node. So a node that is replaced is not taken for failed."""
    identity, address = node["NodeID"], node["NodeManagerAddress"]
    return _hosts.setdefault(identity, f"{identity[:8]}@{address}" if address in _hosts.values() else address)


def node_of(host: str) -> str:
    """The id of a live node. A program's own discovery may also name it by its address or host name."""
    nodes = [each for each in ray.nodes() if each["Alive"]]
    found = [each for each in nodes if _host_of(each) == host]
    found += [each for each in nodes if host in (each["NodeManagerAddress"], each["NodeManagerHostname"])]
    if not found:
        raise ValueError(f"Ray has no live node {host}")
    return str(found[0]["NodeID"])


class RayHostDiscovery:
    """Offers all of the cluster's CPUs and GPUs to the job. A subclass may offer less."""

    __module__ = "engine.ray"

    def __init__(self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float = 1) -> None:
        self.use_gpu, self.cpus_per_slot, self.gpus_per_slot = use_gpu, cpus_per_slot, gpus_per_slot

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        needs = {"CPU": self.cpus_per_slot, "GPU": self.gpus_per_slot * self.use_gpu}
        slots = {
            _host_of(node): min(
                node["Resources"].get(name, 0) // each for name, each in needs.items() if each
            )
            for node in ray.nodes()
            if node["Alive"]
        }
        return {host: int(count) for host, count in slots.items() if count}
