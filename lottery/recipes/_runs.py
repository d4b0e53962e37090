"""A run folder as a report sees it: results grouped over trials, and the measures to show."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lottery._results import Criterion, Result
from lottery._run_folder import RunFolder


class Band(NamedTuple):
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Run:
    name: str
    results: list[Result]
    criterion: Criterion
    finished: bool

    @property
    def branches(self) -> list[str]:
        return list(dict.fromkeys(result.branch for result in self.results))

    def by_level(self, branch: str) -> dict[int, list[Result]]:
        levels: dict[int, list[Result]] = {}
        for result in sorted(self.results, key=lambda result: result.level):
            if result.branch == branch:
                levels.setdefault(result.level, []).append(result)
        return levels

    @property
    def judged_by(self) -> str | None:
        return self.criterion.column(self.results[0])

    @property
    def metric(self) -> str | None:
        return self.judged_by and self.judged_by.partition("validation_")[2]

    def measures(self) -> list[str]:
        """The paper's three, where they exist: when, and how good at that step and at the last."""
        metrics = self.results[0].metrics
        split = (
            "test"
            if any(name.endswith(f"test_{self.metric}") for name in metrics)
            else "validation"
        )
        usual = [f"{stage}{split}_{self.metric}" for stage in ("early_stop_", "final_", "")]
        return [name for name in ("early_stop_step", *usual) if name in metrics] or list(metrics)[
            :3
        ]


def read_runs(folders: list[Path]) -> list[Run]:
    names = [folder.resolve().name for folder in folders]
    runs = []
    for folder, name in zip(folders, names, strict=True):
        run = RunFolder(folder)
        manifest, results = run.manifest(), run.results()
        if not results:
            raise ValueError(f"{folder} has no finished training yet. Try again once it has.")
        name = name if names.count(name) == 1 else str(folder)
        runs.append(Run(name, results, run.criterion(), manifest["finished"]))
    return runs


def band(results: list[Result], measure: str) -> Band:
    values = np.array([result.metrics.get(measure, np.nan) for result in results], float)
    return Band(values.mean(), values.min(), values.max())


def share_text(share: float) -> str:
    return f"{100 * share:.3g}%"
