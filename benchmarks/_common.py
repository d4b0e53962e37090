"""Timing and reporting that the benchmarks share."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version


def print_machine(*packages: str) -> None:
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, Python {platform.python_version()}, {versions}\n")


def race(
    contenders: dict[str, Callable[[], object]], repeats: int, *, warm_up: bool = True
) -> dict[str, list[float]]:
    """Seconds for each call. The contenders take turns, so that a noisy spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + warm_up):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: seconds[warm_up:] for name, seconds in times.items()}


def print_race(
    title: str, times: dict[str, list[float]], unit: str = "ms", scale: float = 1e3
) -> None:
    """The median and range of each contender, and its ratio to the first."""
    print(title)
    ours = statistics.median(next(iter(times.values())))
    for name, seconds in times.items():
        median = statistics.median(seconds)
        spread = f"({scale * min(seconds):.4g} to {scale * max(seconds):.4g})"
        print(
            f"  {name:<28} {scale * median:8.4g} {unit} {spread:<22} {median / ours:5.1f}x",
            flush=True,
        )
