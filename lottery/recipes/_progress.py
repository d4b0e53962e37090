"""What `lottery run` shows while it trains."""

import contextlib
from collections.abc import Callable, Iterator

import rich.progress

from lottery._search import Progress
from lottery.recipes._runs import share_text


@contextlib.contextmanager
def progress_bars(steps: int) -> Iterator[Callable[[Progress], None]]:
    """A bar for each training under way, and a line for each finished one."""
    tasks: dict[str, rich.progress.TaskID] = {}
    with rich.progress.Progress(transient=True, refresh_per_second=4) as bars:

        def show(progress: Progress) -> None:
            name = f"trial {progress.trial}  level {progress.level:>2}  {progress.branch:<11}"
            if name not in tasks:
                tasks[name] = bars.add_task(name, total=steps)
            bars.update(tasks[name], completed=progress.step)
            if result := progress.result:
                bars.remove_task(tasks.pop(name))
                accuracy = result.metrics["early_stop_validation_accuracy"]
                left = share_text(result.remaining)
                bars.console.print(
                    f"{name} {left:>6} left  validation accuracy {accuracy:.2%}", highlight=False
                )

        yield show
