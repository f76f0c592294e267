"""What `engine bench` shows: its progress, a table, and a plot."""

import importlib
import shutil
import sys
from typing import Any

Report = dict[str, Any]
_LEAST_GAIN = 1.3  # for which int8 is worth its rounding
_UNITS = ("B", "KiB", "MiB", "GiB")


def size_label(nbytes: float) -> str:
    power = min((int(nbytes).bit_length() - 1) // 10, len(_UNITS) - 1)
    return f"{nbytes / 1024**power:.4g} {_UNITS[power]}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def bus_bytes(collective: str, nbytes: int, ranks: int) -> float:
    """The least that a rank must send or receive. Over the time, that compares with a link's rate."""
    if collective == "broadcast":
        return nbytes * (ranks > 1)
    return nbytes * (ranks - 1) / ranks * (2 if collective == "allreduce" else 1)


def show_progress(done: int, total: int, label: str) -> None:
    """On a terminal only. An empty label clears the line."""
    if sys.stderr.isatty():
        filled = 30 * done // total
        line = f"[{'#' * filled:.<30}] {done}/{total} {label}" if label else ""
        sys.stderr.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()


def _title(report: Report) -> str:
    return f"{report['collective']} of float32 on {report['ranks']} rank{'s' * (report['ranks'] > 1)}"


def table(report: Report) -> str:
    ours, *peers = report["contenders"]
    rows = [["Size", ours["name"], "Bus GB/s", *(word for peer in peers for word in (peer["name"], ""))]]
    for point, *others in zip(*(each["points"] for each in report["contenders"]), strict=True):
        bandwidth = point["bus_bytes_per_second"] / 1e9
        rows.append([size_label(point["bytes"]), duration(point["seconds"]), f"{bandwidth:.3f}"])
        for other in others:
            rows[-1] += [duration(other["seconds"]), f"{other['seconds'] / point['seconds']:.2f}x"]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    ratios = " A ratio is the peer's time over ours." if peers else ""
    return "\n".join(
        [_title(report), *lines, f"Results were checked at every size.{ratios}", *advice(report)]
    )


def advice(report: Report) -> list[str]:
    """When int8 and local steps are worth using, if the job's link has been measured.

    Gradients travel while the next ones are computed, so a link costs little until it takes longer than that.
    """
    point = report["contenders"][0]["points"][-1]
    if "int8_seconds" not in point:
        return []
    exact, int8 = (point[key] * 4e8 / point["bytes"] for key in ("seconds", "int8_seconds"))
    pays = exact > _LEAST_GAIN * int8
    verdict = (
        f"Use it if a step computes for less than {duration(exact)}." if pays else "It does not pay here."
    )
    least = int8 if pays else exact
    return [
        "",
        f"Between these hosts, a step's gradients take {duration(exact)} for each 100 million parameters.",
        f"With Compression.int8 they take {duration(int8)} ({exact / int8:.1f}x). {verdict}",
        f"LocalStepsOptimizer is worth trying if a step computes for less than {duration(least)}. "
        f"The link then costs under a tenth if its `every` steps take {duration(10 * least)}.",
    ]


def new_figure() -> Any:
    try:
        return importlib.import_module("matplotlib.figure").Figure((10, 3.8), layout="constrained")
    except ImportError:
        raise ValueError("--plot needs Matplotlib: pip install matplotlib") from None


def plot(report: Report, path: str) -> None:
    figure = new_figure()
    latency, bandwidth = figure.subplots(1, 2)
    for index, library in enumerate(report["contenders"]):
        points = library["points"]
        sizes = [each["bytes"] for each in points]
        style = {"label": library["name"], "marker": "osD^vP"[index % 6], "markersize": 4}
        style |= {"linewidth": 1} if index else {"linewidth": 2.5, "color": "black", "zorder": 3}
        latency.loglog(sizes, [each["seconds"] * 1e6 for each in points], **style)
        bandwidth.semilogx(sizes, [each["bus_bytes_per_second"] / 1e9 for each in points], **style)
    ticks = sizes[:: -(-len(sizes) // 7)]
    for axes, label in ((latency, "Time for a call (µs)"), (bandwidth, "Bus bandwidth (GB/s)")):
        axes.set_xticks(ticks, [size_label(each) for each in ticks])
        axes.minorticks_off()
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
    bandwidth.legend()
    figure.suptitle(f"{_title(report)}; {report['processor']}, {report['cores']} cores")
    with sys.modules["matplotlib"].rc_context({"svg.fonttype": "none"}):  # so that its words stay text
        figure.savefig(path, dpi=110)
