"""The machine's caches and NUMA nodes, as Linux describes them."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_SYSTEM = Path("/sys/devices/system")


def _read(path: Path, default: str) -> str:
    with suppress(OSError):  # a container or a virtual machine may hide it
        return path.read_text().strip()
    return default


def _cache(cpu: int, level: int) -> Path:
    """The first level has two caches, so the others' indices equal their levels."""
    return _SYSTEM / f"cpu/cpu{cpu}/cache/index{level}"


def cache_kibibytes() -> tuple[int, int]:
    """The sizes of a core's own cache and of one last-level cache. glibc adds up all of the latter."""
    core, last = (_read(_cache(0, level) / "size", size) for level, size in ((2, "1024K"), (3, "32768K")))
    return int(core.removesuffix("K")), int(last.removesuffix("K"))


def has_several_numa_nodes() -> bool:
    return (_SYSTEM / "node/node1").exists()


def _first_in(path: Path, default: int) -> int:
    """The first number of a list of CPUs such as 0-3,8-11."""
    return int(_read(path, str(default)).partition(",")[0].partition("-")[0])


def cores_in_order(cpus: Collection[int]) -> list[list[int]]:
    """Group the CPUs by physical core. Cores of one NUMA node, and of one last-level cache, are adjacent."""
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(cpus):
        folder = _SYSTEM / f"cpu/cpu{cpu}"
        node = next((int(each.name.removeprefix("node")) for each in folder.glob("node[0-9]*")), 0)
        cache = _first_in(_cache(cpu, 3) / "shared_cpu_list", 0)
        cores.setdefault((node, cache, _first_in(folder / "topology/thread_siblings_list", cpu)), []).append(
            cpu
        )
    return [cores[place] for place in sorted(cores)]
