"""Running a level's branches at once, where that is both faster and safe."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor

import jax

from cocob_optax._trees import PyTree

# A task calls its argument now and then, which raises if the task should give up.
Task = Callable[[Callable[[], None]], None]


def _devices(tree: PyTree) -> set:
    return {device for leaf in jax.tree.leaves(tree) for device in leaf.devices()}


def on_cpu(tree: PyTree) -> bool:
    return all(device.platform == "cpu" for device in _devices(tree))


def on_one_cpu(tree: PyTree) -> bool:
    return len(_devices(tree)) == 1 and on_cpu(tree)


def threads_help(tree: PyTree) -> bool:
    """True on one CPU device, where a small network's step cannot keep all the cores busy."""
    if not on_one_cpu(tree):
        return False

    def settings() -> tuple:
        return dict(jax.config.values), jax.sharding.get_abstract_mesh()

    # A context such as jax.default_matmul_precision would not reach another thread.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(settings).result() == settings()


def run_tasks(tasks: Sequence[Task], *, side_by_side: bool) -> None:
    """Runs the first task in this thread. If it fails or is interrupted, the others stop."""
    abandoned = threading.Event()

    def check() -> None:
        if abandoned.is_set():
            raise CancelledError

    here, elsewhere = (tasks[:1], tasks[1:]) if side_by_side else (tasks, [])
    with ThreadPoolExecutor(len(elsewhere) or 1) as pool:
        try:
            futures = [pool.submit(task, check) for task in elsewhere]
            for task in here:
                task(check)
            for future in futures:
                future.exception()  # let all finish, so that one's failure loses no other's work
        finally:
            abandoned.set()
    for future in futures:
        future.result()
