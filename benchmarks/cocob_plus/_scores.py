"""Each optimizer's runs on a task, tuned where it has a rate, and kept in a file."""

import functools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path

from _tasks import TASKS, Sources
from _trainer import MakeOptimizer, Run, Trainer

SEEDS = (0, 1, 2)


class Scores:
    def __init__(self, task: str, data: Sources, folder: Path, fresh: tuple[str, ...] = ()) -> None:
        self._task, self._data, self._file = task, data, folder / f"{task}.json"
        folder.mkdir(parents=True, exist_ok=True)
        kept = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._runs = {
            key: run for key, run in kept.items() if re.split("[ ,]", key)[0] not in fresh
        }

    @functools.cached_property
    def _trainer(self) -> Trainer:
        return Trainer(TASKS[self._task](self._data))

    def run(self, name: str, make: MakeOptimizer, rate: float | None, seed: int) -> Run:
        key = f"{name} rate={rate} seed={seed}"
        if key not in self._runs:
            self._runs[key] = self._trainer.run(make, rate, seed)[0]
            rows = (f"{json.dumps(k)}: {json.dumps(run)}" for k, run in sorted(self._runs.items()))
            self._file.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        return Run(*self._runs[key])

    def runs(self, name: str, make: MakeOptimizer, rate: float | None = None) -> list[Run]:
        return [self.run(name, make, rate, seed) for seed in SEEDS]

    def best_rate(self, name: str, make: MakeOptimizer, guess: float) -> float:
        return bracketed_minimum(
            lambda rate: self.run(name, make, rate, SEEDS[0]).losses[-1], guess
        )


def bracketed_minimum(loss_at: Callable[[float], float], rate: float) -> float:
    """Walks by factors of two to a rate that neither neighbour beats."""

    def loss(rate: float) -> float:
        return math.inf if math.isnan(value := loss_at(rate)) else value

    while loss(2 * rate) < loss(rate):
        rate *= 2
    while loss(rate / 2) < loss(rate) or (loss(rate) == math.inf and rate > 1e-12):
        rate /= 2
    return rate
