"""Running trials and branches at once, where that is both faster and safe."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import jax

from cocob_optax._trees import PyTree
from lottery._placement import on_one_cpu

# A lane is a thread with a default device. None leaves the choice to JAX.
type Lanes = Sequence[Any]
# Called now and then by a task, and raises if the task should give up.
type Check = Callable[[], None]
type Task = Callable[[Lanes, Check], None]

_MOST_TASKS_IN_A_LEVEL = 4


def choose_lanes(
    devices: Sequence[Any] | None, params: PyTree, others: PyTree, *, threads_safe: bool
) -> Lanes:
    """`others` are the rest of the arrays that a training reads."""
    if devices is not None and len(devices) != 1:
        placed = any(leaf.committed for leaf in jax.tree.leaves((params, others)))
        if not devices or placed or not threads_safe or jax.process_count() > 1:
            raise ValueError(
                "`devices` trains one model on each, so it needs one device or more, one process, "
                "and weights and data that are arrays which you have not placed or sharded."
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

    After a failure no task starts, but those under way finish, so that no work is lost. An
    interrupt stops them all.
    """
    interrupted, count = threading.Event(), min(len(tasks), len(shares))
    errors: dict[int, BaseException] = {}

    def check() -> None:
        outer_check()
        if interrupted.is_set():
            raise CancelledError

    def work(first: int) -> None:
        device = shares[first][0]
        with jax.default_device(device) if device else contextlib.nullcontext():
            for index in range(first, len(tasks), count):
                if errors and index != first:
                    return
                try:
                    tasks[index](shares[first], check)
                except Exception as error:
                    errors[index] = error

    with ThreadPoolExecutor(count) as pool:
        try:
            futures = [pool.submit(work, first) for first in range(1, count)]
            work(0)
            for future in futures:
                future.result()
        finally:
            interrupted.set()
    if errors:
        raise errors[min(errors)]
