"""Count what negotiation sends between hosts, with the real planner on simulated ranks.

    python benchmarks/scale.py [--ranks 1024] [--per-host 8 1] [--tensors 161]

The messages and bytes are those that a host's leader sends in one training step.
A step's gradients become ready in eight bursts. When they are "skewed", each rank's bursts end at
random places. Every rank's plan is checked against the others'.
"""

import argparse
import random
from collections import Counter

from engine.backends._interface import Kind
from engine.core.negotiation._simulation import SimulatedHost, SimulatedRank

BURSTS = 8
FLOAT32 = 11
HEADER_BYTES, WAKEUP_BYTES = 16, 8  # every step of an exchange but the first has a wakeup too


class Cluster:
    def __init__(self, size: int, per_host: int) -> None:
        self.ranks = [SimulatedRank(rank, size, 16384, 0, 0, 128 << 20) for rank in range(size)]
        self.members = [list(range(first, min(first + per_host, size))) for first in range(0, size, per_host)]
        self.hosts = [SimulatedHost(self.members, host, True) for host in range(len(self.members))]

    def step(self, tensors: int, skew: int, generator: random.Random) -> Counter[str]:
        counts: Counter[str] = Counter()
        submitted = [0] * len(self.ranks)
        for burst in range(1, BURSTS + 1):
            for index, rank in enumerate(self.ranks):
                end = tensors * burst // BURSTS - (generator.randint(0, skew) if burst < BURSTS else 0)
                for tensor in range(submitted[index], end):
                    rank.submit(tensor, Kind.ALLREDUCE, f"#0/layer{tensor}.conv.weight", [(FLOAT32, 9000)])
                submitted[index] = max(submitted[index], end)
            while self._round(counts):
                pass
        if counts["tensors"] != tensors:
            raise AssertionError("not every tensor was planned")
        return counts

    def _round(self, counts: Counter[str]) -> bool:
        if any(rank.is_idle for rank in self.ranks):
            return False
        news = [rank.announce(False) for rank in self.ranks]
        if not any(news):
            return False
        messages = [message or rank.announce(True) for message, rank in zip(news, self.ranks, strict=True)]
        for host, members in zip(self.hosts, self.members, strict=True):
            host.begin([messages[member] for member in members])
        for step in range(self.hosts[0].steps):
            sent = [host.send(step) for host in self.hosts]
            for target, bundle in sent:
                self.hosts[target].receive(step, bundle)
            counts["messages"] += 1 + (step > 0)
            counts["bytes"] += (
                HEADER_BYTES + WAKEUP_BYTES * (step > 0) + max(len(bundle) for _, bundle in sent)
            )
        plans = []
        for host, members in zip(self.hosts, self.members, strict=True):
            heard = host.messages()
            plans += [self.ranks[member].decide(heard) for member in members]
        if any(plan != plans[0] for plan in plans):
            raise AssertionError("the ranks made different plans")
        counts.update(rounds=1, tensors=len(plans[0][1]))
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--per-host", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--tensors", type=int, default=161)
    options = parser.parse_args()
    print(f"{'hosts':>6}{'hops':>6}  {'step':<16}{'rounds':>8}{'messages':>10}{'bytes':>12}")
    for per_host in options.per_host:
        cluster, generator = Cluster(options.ranks, per_host), random.Random(0)
        for label, skew in (("first", 0), ("cached", 0), ("cached, skewed", options.tensors // BURSTS - 1)):
            counts = cluster.step(options.tensors, skew, generator)
            shape = f"{len(cluster.hosts):>6}{cluster.hosts[0].steps:>6}"
            print(
                f"{shape}  {label:<16}{counts['rounds']:>8}{counts['messages']:>10}{counts['bytes']:>12}",
                flush=True,
            )
