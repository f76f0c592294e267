"""The exchange of announcements between hosts, with no network."""

import random
import re
import sys

import pytest

from engine.core.negotiation._simulation import SimulatedHost
from support.programs import output_of


@pytest.mark.parametrize("count", [*range(1, 20), 64, 65])
def test_every_host_gets_every_message_in_logarithmic_steps(count):
    generator = random.Random(count)
    places = [*range(count), *generator.choices(range(count), k=2 * count)]
    generator.shuffle(places)
    members = [[rank for rank, place in enumerate(places) if place == host] for host in range(count)]
    messages = [
        generator.choice([b"", b"same", generator.randbytes(generator.randrange(40))]) for _ in places
    ]
    hosts = [SimulatedHost(members, host) for host in range(count)]
    assert 2 ** hosts[0].steps < 2 * count
    for host, own in zip(hosts, members, strict=True):
        host.begin([messages[rank] for rank in own])
    for step in range(hosts[0].steps):
        for target, packet in [host.send(step) for host in hosts]:
            hosts[target].receive(step, packet)
    assert all(host.messages() == messages for host in hosts)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data * 2, lambda data: b"\xff" * 16])
def test_a_malformed_packet_is_refused(damage):
    host = SimulatedHost([[0], [1]], 0)
    host.begin([b"message"])
    with pytest.raises(ValueError, match="malformed packet"):
        host.receive(0, damage(host.send(0)[1]))


@pytest.mark.slow
def test_1024_ranks_plan_alike_and_cached_steps_send_little():
    output = output_of(sys.executable, "benchmarks/scale.py", "--per-host", "8", "--tensors", "16")
    hops, rounds, messages, sent = map(
        int, re.search(r"128 +(\d+) +cached +(\d+) +(\d+) +(\d+)", output).groups()
    )
    assert (hops, rounds, messages, sent) == (7, 8, 8 * (7 + 6), 8 * (7 * 48 + 6 * 8))
    assert int(re.search(r"cached, skewed +\d+ +\d+ +(\d+)", output)[1]) <= sent
