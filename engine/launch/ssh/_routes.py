"""Deciding which hosts probe which addresses, and choosing each host's interface from the results."""

from collections.abc import Mapping
from typing import Any

Endpoints = Mapping[str, Any]  # where a host answers probes: its "addresses" by interface, and its "port"
Target = tuple[str, str, int]  # a host, one of its addresses, and its port
# Maps (prober, target host, target address) to the prober's own address on that route, or to None.
Routes = Mapping[tuple[str, str, str], str | None]


def plan(hosts: Mapping[str, Endpoints]) -> dict[str, list[Target]]:
    """What each host is to probe. The first tries all others, and each of those the first and the next."""
    names = list(hosts)
    return {
        name: [
            (target, address, hosts[target]["port"])
            for target in (names[1:] if index == 0 else [names[0], *names[index + 1 : index + 2]])
            for address in hosts[target]["addresses"].values()
        ]
        for index, name in enumerate(names)
    }


def choose(hosts: Mapping[str, Endpoints], routes: Routes) -> dict[str, str]:
    """An interface for each host. Where several work, it is the one from which the host reaches the first."""
    failed = {
        (target, address): name
        for name, targets in plan(hosts).items()
        for target, address, _ in targets
        if routes[name, target, address] is None
    }
    first = next(iter(hosts))
    chosen: dict[str, str] = {}
    for name, endpoints in hosts.items():
        addresses = endpoints["addresses"]
        working = [each for each, address in addresses.items() if (name, address) not in failed]
        if not working:
            tried = [f"{each} ({at}) from {failed[name, at]}" for each, at in addresses.items()]
            why = f"no answer on {', '.join(tried)}" if tried else "it has no such interface with an address"
            raise ValueError(f"the other hosts cannot reach {name}: {why}")
        route = routes.get((name, first, hosts[first]["addresses"][chosen[first]])) if chosen else None
        chosen[name] = next((each for each in working if addresses[each] == route), working[0])
    return chosen
