"""The lottery paper's figures, for one run or for several side by side."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from lottery.recipes._runs import Run, band, share_text

_LINES = {"ticket": "o-", "reinit": "s--", "random_mask": "^:", "continued": "d-."}
_LEVELS_SHOWN = 5
# Names come from users, so a dollar sign in one is not the start of a formula.
_STYLE = {"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3, "lines.markersize": 3.5}


def save_figures(runs: list[Run], folder: Path) -> list[Path]:
    with matplotlib.rc_context(_STYLE):  # pyright: ignore[reportArgumentType]
        figures = {"tickets": _tickets(runs), "curves": _curves(runs), "layers": _layers(runs)}
        files = {folder / f"{name}.png": figure for name, figure in figures.items() if figure}
        for file, figure in files.items():
            figure.savefig(file, dpi=110)
    return list(files)


def _tickets(runs: list[Run]) -> Figure | None:
    """Each measure against the weights left: the mean over trials, in a band from least to most."""
    measures = list(dict.fromkeys(measure for run in runs for measure in run.measures()))
    if not measures:
        return None
    figure, panels = _row_of_panels(len(measures), width=4.2)
    lines = {}
    for axes, measure in zip(panels, measures, strict=True):
        for r, run in enumerate(runs):
            if measure not in run.results[0].metrics:
                continue
            for b, branch in enumerate(run.branches):
                levels = run.by_level(branch).values()
                shares = [results[0].remaining for results in levels]
                mean, low, high = np.transpose([band(results, measure) for results in levels])
                color = f"C{r if len(runs) > 1 else b}"
                label = f"{run.name}: {branch}" if len(runs) > 1 else branch
                (lines[label],) = axes.plot(shares, mean, _LINES[branch], color=color)
                axes.fill_between(shares, low, high, color=color, alpha=0.15, linewidth=0)
                if branch == "ticket":
                    axes.axhline(mean[0], color=color, linewidth=0.6, alpha=0.7)
        axes.set(xscale="log", xlabel="weights left (thin line: the dense network)")
        axes.invert_xaxis()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(lambda share, _: share_text(share))
        axes.xaxis.set_minor_formatter(NullFormatter())
        _label_measure(axes, measure)
    figure.legend(
        lines.values(),
        lines.keys(),
        loc="outside upper center",
        ncols=min(4, len(lines)),
        frameon=False,
    )
    return figure


def _curves(runs: list[Run]) -> Figure | None:
    """Validation through training, at a few levels: tickets solid, reinitialised dashed."""
    runs = [
        run for run in runs if {"step", f"validation_{run.metric}"} <= run.results[0].curves.keys()
    ]
    if not runs:
        return None
    figure, panels = _row_of_panels(len(runs), width=6.4)
    for axes, run in zip(panels, runs, strict=True):
        measure, settled = f"validation_{run.metric}", []
        for level, color in _some_levels(run).items():
            for branch, style in (("ticket", "-"), ("reinit", "--")):
                if results := run.by_level(branch).get(level):
                    length = min(len(result.curves["step"]) for result in results)
                    values = np.mean(
                        [result.curves[measure][:length] for result in results], axis=0
                    )
                    label = share_text(results[0].remaining) + (
                        "" if branch == "ticket" else " reinit"
                    )
                    steps = results[0].curves["step"][:length]
                    axes.plot(
                        steps,
                        values,
                        style,
                        color=color,
                        label=label,
                        linewidth=1,
                        marker="o" if length == 1 else None,
                    )
                    settled.extend(values[length // 20 :])
        # The first steps are far worse than the rest, and would flatten what matters.
        low, high = float(np.nanmin(settled)), float(np.nanmax(settled))
        if low < high < np.inf:
            axes.set_ylim(low - (high - low) / 10, high + (high - low) / 10)
        axes.set(xlabel="step", title=run.name)
        axes.legend(title="weights left", fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
        _label_measure(axes, measure)
    return figure


def _layers(runs: list[Run]) -> Figure:
    """The share that each leaf keeps, at a few levels."""
    figure, panels = _row_of_panels(len(runs), width=6.4)
    for axes, run in zip(panels, runs, strict=True):
        names = list(run.results[0].leaves)
        for level, color in _some_levels(run).items():
            results = run.by_level("ticket")[level]
            kept, total = np.sum([list(result.leaves.values()) for result in results], axis=0).T
            axes.plot(
                kept / np.maximum(total, 1),
                "o-",
                color=color,
                label=share_text(results[0].remaining),
            )
        ticks = range(0, len(names), 1 + len(names) // 40)
        labels = [names[i].removesuffix("/kernel")[-30:] for i in ticks]
        axes.set_xticks(ticks, labels, rotation=45, ha="right", fontsize="small")
        axes.set(ylabel="weights left in the layer", ylim=(0, 1.03), title=run.name)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(title="in all", fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _row_of_panels(count: int, width: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * count, 3.9), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _some_levels(run: Run) -> dict[int, tuple]:
    """Evenly spread levels, each with a colour. Those with controls come first."""
    levels = (
        [0, *run.by_level("reinit")]
        if len(run.by_level("reinit")) > 2
        else list(run.by_level("ticket"))
    )
    levels = [level for level in levels if level in run.by_level("ticket")]
    picks = np.unique(np.linspace(0, len(levels) - 1, _LEVELS_SHOWN).round().astype(int))
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(picks)))
    return {levels[i]: tuple(color) for i, color in zip(picks, colors, strict=True)}


def _label_measure(axes: Axes, measure: str) -> None:
    axes.set_ylabel(measure.replace("early_stop", "early-stop").replace("_", " "))
    if measure.endswith("accuracy") and axes.dataLim.y1 <= 1:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
