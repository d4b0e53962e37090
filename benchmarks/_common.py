"""Timing and reporting that the benchmarks share."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version

import jax


def print_heading(*packages: str) -> None:
    """The machine, and the head of the table whose rows `print_race` prints."""
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    machine = f"{jax.devices()[0].device_kind}, {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, Python {platform.python_version()}, {versions}\n")
    print("| work | ours | beside | its time | ratio |\n" + "|---" * 5 + "|")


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


def print_race(work: str, times: dict[str, list[float]], steps: int = 1) -> None:
    """A row for each contender after the first, which is ours: medians, and half the range."""

    def shown(seconds: list[float]) -> str:
        median = statistics.median(seconds)
        spread = f" ±{(max(seconds) - min(seconds)) / 2 / median:.0%}" * (len(seconds) > 1)
        each = median / steps
        return (f"{each:.3g} s" if each >= 0.9995 else f"{1e3 * each:.3g} ms") + spread

    (_, ours), *peers = times.items()
    for name, seconds in peers:
        ratio = statistics.median(seconds) / statistics.median(ours)
        print(f"| {work} | {shown(ours)} | {name} | {shown(seconds)} | {ratio:.2f} |", flush=True)
    if not peers:
        print(f"| {work} | {shown(ours)} | | | |", flush=True)


def print_bytes(work: str, sizes: dict[str, float]) -> None:
    (_, ours), (name, theirs) = sizes.items()
    print(f"| {work} | {ours:.1f} B | {name} | {theirs:.1f} B | |", flush=True)
