"""An experiment as a command: its settings, its runs and the files it writes."""

import csv
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import rich
import tyro
from _output import exiting_on_bad_input, make_empty_folder
from _report import TestMeasure, describe, plot, summary
from _sweep import LADDERS, OPTIMIZERS, Baseline, Grid, Run, first_rates, tune
from _training import Epoch, Task, train
from rich.progress import Progress


@dataclasses.dataclass(frozen=True)
class Setting:
    data: str
    """A data set's name, which is downloaded once, or its path."""
    width: int
    """The size of the first layer. The other layers keep their proportion to it."""
    epochs: int
    """Passes over the training data in each run."""
    train_size: int | None = None
    """Train on only the first so many examples, or tokens of a text."""
    grid: Grid = "paper"
    """Start from the paper's 17 rates, or from 3. Either grows until its best rate is inside."""
    baselines: tuple[Baseline, ...] = get_args(Baseline)
    """The optimizers to tune. With none, COCOB runs alone."""
    seed: int = 0
    """Fixes the initial weights, the order of the batches and the dropout."""
    out: Path | None = None
    """A new folder for the results. By default, runs/EXPERIMENT."""


class Experiment(NamedTuple):
    name: str
    make_task: Callable[[Any], Task]
    paper: Setting
    reduced: Setting
    test_measure: TestMeasure = "error"


def _check_numbers(setting: Setting) -> None:
    for name, value in vars(setting).items():
        least = 0 if name == "seed" else 1
        if isinstance(value, int) and not least <= value < 2**31:
            option = name.replace("_", "-")
            raise ValueError(f"--{option} is {value}, and must be from {least} to {2**31 - 1:,}.")


def _append_rows(path: Path, rows: Sequence[Sequence[object]]) -> None:
    with path.open("a", newline="") as file:
        csv.writer(file).writerows(rows)


def _compare(task: Task, setting: Setting, measure: TestMeasure, results: Path) -> list[list[Run]]:
    """Each optimizer's runs, COCOB's first. They are saved one by one, as sweeps are long."""
    _append_rows(results, [("optimizer", "rate", *Epoch._fields)])
    with Progress(transient=True) as progress:
        bar = progress.add_task("", total=setting.epochs)

        def run_at(optimizer: str, rate: float | None) -> Run:
            progress.reset(bar, description=optimizer if rate is None else f"{optimizer} {rate:g}")
            history = train(
                task,
                OPTIMIZERS[optimizer],
                rate,
                epochs=setting.epochs,
                seed=setting.seed,
                on_progress=lambda epochs_done: progress.update(bar, completed=epochs_done),
            )
            _append_rows(results, [(optimizer, rate, *epoch) for epoch in history])
            run = Run(optimizer, rate, history)
            progress.console.print(describe(run, measure))
            return run

        sweeps = [[run_at("cocob", None)]]
        for baseline in dict.fromkeys(setting.baselines):
            rates = first_rates(baseline, setting.grid)
            sweeps.append(tune(functools.partial(run_at, baseline), rates, LADDERS[setting.grid]))
    return sweeps


def _title(experiment: Experiment, setting: Setting) -> str:
    paper = experiment.paper
    smaller = setting.width < paper.width or setting.epochs < paper.epochs or setting.train_size
    return f"{experiment.name}, width {setting.width}{' (reduced)' if smaller else ''}"


def main(experiment: Experiment, description: str | None, args: list[str] | None = None) -> None:
    setting = tyro.extras.overridable_config_cli(
        {
            "paper": ("The paper's network, data and grid.", experiment.paper),
            "reduced": ("Smaller, for 10 to 30 minutes on one CPU core.", experiment.reduced),
        },
        description=description,
        args=args,
    )
    out = setting.out or Path("runs", experiment.name)
    with exiting_on_bad_input():
        _check_numbers(setting)
        task = experiment.make_task(setting)
        make_empty_folder(out)
        (out / "setting.json").write_text(json.dumps(vars(setting), indent=2, default=str) + "\n")
        sweeps = _compare(task, setting, experiment.test_measure, out / "results.csv")
        title = _title(experiment, setting)
        plot(sweeps, experiment.test_measure, title).savefig(out / "curves.png")
    rich.print(summary(sweeps, experiment.test_measure))
    print(f"Wrote results.csv, curves.png and setting.json in {out}")
