"""Running trials and branches at once, where that is both faster and safe."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import jax

from cocob_optax._trees import PyTree

# A lane is a thread with a default device. None leaves the choice to JAX.
Lanes = Sequence[Any]
# Called now and then by a task, and raises if the task should give up.
Check = Callable[[], None]
Task = Callable[[Lanes, Check], None]

_MOST_TASKS_IN_A_LEVEL = 4


def devices_of(tree: PyTree) -> frozenset:
    return frozenset(device for leaf in jax.tree.leaves(tree) for device in leaf.devices())


def on_cpu(tree: PyTree) -> bool:
    return all(device.platform == "cpu" for device in devices_of(tree))


def on_one_cpu(tree: PyTree) -> bool:
    return len(devices_of(tree)) == 1 and on_cpu(tree)


def choose_lanes(devices: Sequence[Any] | None, params: PyTree, *, threads_safe: bool) -> Lanes:
    if devices is not None and len(devices) != 1:
        placed = any(leaf.committed for leaf in jax.tree.leaves(params))
        if not devices or placed or not threads_safe or jax.process_count() > 1:
            raise ValueError(
                "`devices` trains one model on each, so it needs one device or more, one process, "
                "data as arrays, and an `init` that does not place or shard its weights."
            )
        if not _settings_reach_threads():
            raise ValueError(
                "`devices` needs threads, which a JAX context such as default_matmul_precision "
                "does not reach. Set that with jax.config.update."
            )
        return devices
    (device,) = devices or [None]
    cpu = device.platform == "cpu" if device else on_one_cpu(params)
    # A small network's step cannot keep all of a CPU's cores busy.
    shared = cpu and threads_safe and jax.process_count() == 1 and _settings_reach_threads()
    return [device] * (_MOST_TASKS_IN_A_LEVEL if shared else 1)


def _settings_reach_threads() -> bool:
    def settings() -> tuple:
        return dict(jax.config.values), jax.sharding.get_abstract_mesh()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(settings).result() == settings()


def run_tasks(tasks: Sequence[Task], shares: Sequence[Lanes], outer_check: Check) -> None:
    """Deals the tasks out among the shares of lanes. The first share works in this thread.

    If that one fails or is interrupted, the others stop.
    """
    abandoned, count = threading.Event(), min(len(tasks), len(shares))

    def check() -> None:
        outer_check()
        if abandoned.is_set():
            raise CancelledError

    def work(first: int) -> None:
        device = shares[first][0]
        with jax.default_device(device) if device else contextlib.nullcontext():
            for task in tasks[first::count]:
                task(shares[first], check)

    with ThreadPoolExecutor(count) as pool:
        try:
            futures = [pool.submit(work, first) for first in range(1, count)]
            work(0)
            for future in futures:
                future.exception()  # let all finish, so that one's failure loses no other's work
        finally:
            abandoned.set()
    for future in futures:
        future.result()
