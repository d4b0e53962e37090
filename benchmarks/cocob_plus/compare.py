"""cocob_plus against tuned and untuned optimizers, as the tables of docs/cocob-plus.md.

Runs are kept in results/, and only missing ones are made. `--fresh cocob_plus` drops that
optimizer's, as after a change to it.
"""

import functools
import math
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from _baselines import TUNED, UNTUNED
from _scores import Scores
from _tasks import SET_ASIDE, TASKS, Sources
from _trainer import MakeOptimizer, Run

import cocob_optax
from cocob_optax._plus import plus_optimizer
from cocob_optax._plus_leaves import Design
from cocob_optax._settings import decay_per_leaf

Table = Literal["losses", "costs", "ablation"]
OURS: dict[str, MakeOptimizer] = {"cocob_plus": lambda *_: cocob_optax.cocob_plus()}
ABLATIONS = {
    "no whitening": Design(rank=0),
    "no limit": Design(largest_step=math.inf),
    "no interpolation": Design(interpolation=0.0),
    "no average": Design(mean_bet=False),
    "no bet": Design(bets=False, first_step=0.05),
    "first step / 100": Design(first_step=1e-6),
    "first step x 100": Design(first_step=1e-2),
}
_ABLATED_TASKS = "mlp", "autoencoder", "transformer", "badly_scaled", "noiseless", "fine_tuning"
_FIRST_RATES = {"fine_tuning": 8e-5}  # where Adam's search starts, if not at 0.008


@functools.cache
def _ablated(design: Design) -> MakeOptimizer:
    return lambda *_: plus_optimizer(design, decay_per_leaf(0, None))


def _rates(task: str, scores: Scores) -> dict[str, float]:
    adam = scores.best_rate("adam", TUNED["adam"], _FIRST_RATES.get(task, 0.008))
    return {name: scores.best_rate(name, make, adam) for name, make in TUNED.items()}


def _all_runs(task: str, scores: Scores) -> dict[str, list[Run]]:
    rates = _rates(task, scores)
    optimizers = OURS | TUNED | UNTUNED
    return {name: scores.runs(name, make, rates.get(name)) for name, make in optimizers.items()}


def _mean_and_spread(runs: list[Run], at: int = -1) -> str:
    losses = [run.losses[at] for run in runs]
    if not all(map(math.isfinite, losses)):
        return "diverged"
    mean = np.mean(losses)
    return f"{mean:.0e}" if mean < 1e-4 else f"{mean:#.4g} ± {np.std(losses, ddof=1):.1g}"


def losses(task: str, scores: Scores) -> dict[str, str]:
    return {name: _mean_and_spread(runs) for name, runs in _all_runs(task, scores).items()}


def costs(task: str, scores: Scores) -> dict[str, str]:
    runs = _all_runs(task, scores)
    row = {"cocob_plus halfway": _mean_and_spread(runs["cocob_plus"], at=0)}
    row |= {f"{name} rate": f"{rate:g}" for name, rate in _rates(task, scores).items()}
    for name in ("cocob_plus", "adam", "muon"):
        row[f"{name} seconds"] = f"{np.median([run.seconds for run in runs[name]]):.1f}"
    return row | {"cocob_plus bytes": f"{runs['cocob_plus'][0].state_bytes:.1f}"}


def ablation(task: str, scores: Scores) -> dict[str, str]:
    optimizers = OURS | {f"cocob_plus, {name}": _ablated(x) for name, x in ABLATIONS.items()}
    return {
        name.removeprefix("cocob_plus, "): f"{scores.run(name, make, None, 0).losses[-1]:#.4g}"
        for name, make in optimizers.items()
    }


def main(
    tables: tuple[Table, ...] = ("losses", "costs", "ablation"),
    tasks: tuple[str, ...] = tuple(TASKS),
    fresh: tuple[str, ...] = (),
    data: Sources = Sources(),  # noqa: B008
    results: Path = Path(__file__).parent / "results",
) -> None:
    scores = {task: Scores(task, data, results, fresh) for task in tasks}
    for table in tables:
        make_row = {"losses": losses, "costs": costs, "ablation": ablation}[table]
        chosen = [task for task in tasks if table != "ablation" or task in _ABLATED_TASKS]
        for task in chosen:
            row = {"task": task + " (set aside)" * (task in SET_ASIDE)}
            row |= make_row(task, scores[task])
            if task == chosen[0]:
                print("\n| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
            print("| " + " | ".join(row.values()) + " |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
