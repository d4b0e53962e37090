"""The tables and plots of a comparison. `sweeps` holds each optimizer's runs, COCOB's first."""

import math
from typing import Literal

import numpy as np
from _sweep import Run, best_run, is_bracketed
from _training import Epoch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from rich.table import Table

TestMeasure = Literal["error", "perplexity"]
_TEST_LABELS = {"error": "test error (%)", "perplexity": "test perplexity"}


def _test_value(epoch: Epoch, measure: TestMeasure) -> float:
    with np.errstate(over="ignore"):
        return 100 * epoch.test_error if measure == "error" else float(np.exp(epoch.test_cost))


def _label(run: Run) -> str:
    return run.optimizer if run.rate is None else f"{run.optimizer} {run.rate:g}"


def _late_divergence(run: Run) -> str:
    last = run.history[-1]
    return "" if math.isfinite(last.training_cost) else f" (diverged in epoch {last.epoch})"


def _cpu_seconds(runs: list[Run]) -> float:
    return sum(run.history[-1].cpu_seconds for run in runs)


def describe(run: Run, measure: TestMeasure) -> str:
    if run.cost == math.inf:
        return f"{_label(run)}: diverged"
    test = _test_value(run.best, measure)
    figures = f"training cost {run.cost:.4g}, {_TEST_LABELS[measure]} {test:.2f}"
    return f"{_label(run)}: {figures}{_late_divergence(run)}"


def summary(sweeps: list[list[Run]], measure: TestMeasure) -> Table:
    table = Table("best run", "training cost", _TEST_LABELS[measure], "runs", "CPU seconds")
    table.caption = "Each best run, at its epoch of least training cost."
    for runs in sweeps:
        best = best_run(runs)
        is_settled = best.rate is None or is_bracketed(runs)
        table.add_row(
            _label(best) + _late_divergence(best) + ("" if is_settled else " (at the grid's edge)"),
            f"{best.cost:.4g}",
            f"{_test_value(best.best, measure):.2f}",
            str(len(runs)),
            f"{_cpu_seconds(runs):.0f}",
        )
    return table


def plot(sweeps: list[list[Run]], measure: TestMeasure, title: str) -> Figure:
    """The paper's two panels for each best run, and a third with the cost of every rate tried."""
    (cocob,), *baselines = sweeps
    panels = 3 if baselines else 2
    figure = Figure(figsize=(4 * panels, 3.4), dpi=80, layout="constrained")
    figure.suptitle(title)
    training, test, *rest = figure.subplots(1, panels)
    for best in map(best_run, sweeps):
        style = {"color": "black", "linewidth": 2, "zorder": 3} if best is cocob else {}
        epochs = [epoch.epoch for epoch in best.history]
        costs = [epoch.training_cost for epoch in best.history]
        training.plot(epochs, costs, ".-", label=_label(best), **style)
        test.plot(epochs, [_test_value(epoch, measure) for epoch in best.history], ".-", **style)
    training.set(xlabel="epoch", ylabel="training cost", yscale="log")
    training.legend()
    test.set(xlabel="epoch", ylabel=_TEST_LABELS[measure])
    for axes in (training, test):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in rest:
        for runs in baselines:
            axes.plot([run.rate for run in runs], [run.cost for run in runs], "o-")
        axes.axhline(cocob.cost, color="black", linewidth=2)
        axes.set(xlabel="learning rate", ylabel="least training cost", xscale="log", yscale="log")
    return figure
