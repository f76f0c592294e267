"""What the command line tells the rest of the launcher."""

from pathlib import Path
from typing import NamedTuple

from engine.launch._hosts import Hosts


class OutputOptions(NamedTuple):
    folder: Path | None  # it gets a copy of each rank's output
    with_time: bool
    is_verbose: bool


class SshOptions(NamedTuple):
    """How to reach the other hosts."""

    ssh_port: int | None
    identity_file: str | None
    interfaces: list[str]  # empty if any will do
    start_timeout: float
    agent_socket: str | None = None  # see `_agent_relay.py`


class MpirunOptions(NamedTuple):
    arguments: list[str]
    binding: list[str]
    output_folder: str | None
    timestamps: bool
    for_torch: bool  # whether the ranks get torchrun's variables
    python: str | None = None  # the interpreter whose MPI to use, if not this one


class ElasticOptions(NamedTuple):
    hosts: Hosts  # empty if a script finds them
    script: str | None
    default_slots: int
    start_size: int
    min_size: int
    max_size: int
    timeout: float
    reset_limit: float
    cooldown: tuple[float, float] | None


class NodeOptions(NamedTuple):
    """This launcher's place in a job for which a scheduler starts one on each node."""

    nodes: int
    node_rank: int
    ranks_per_node: int
    master_address: str

    @property
    def hosts(self) -> Hosts:
        return {f"node-{index}": self.ranks_per_node for index in range(self.nodes)}
