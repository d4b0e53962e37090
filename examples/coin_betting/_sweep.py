"""The optimizers that the paper compares, and the search for each baseline's best rate."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import optax
from _training import Epoch, MakeOptimizer

from cocob_optax import cocob

Baseline = Literal["adagrad", "rmsprop", "adadelta", "adam"]
Grid = Literal["paper", "coarse"]

OPTIMIZERS: dict[str, MakeOptimizer] = {
    "cocob": lambda no_rate: cocob(),
    "adagrad": optax.adagrad,
    "rmsprop": optax.rmsprop,
    "adadelta": optax.adadelta,
    "adam": optax.adam,
}
_USUAL_RATES = {"adagrad": 0.1, "rmsprop": 1e-3, "adadelta": 1.0, "adam": 2.5e-3}


def _ladder(mantissas: Sequence[float], exponents: range) -> list[float]:
    return [float(f"{mantissa}e{exponent}") for exponent in exponents for mantissa in mantissas]


PAPER_RATES = [*_ladder([1, 2.5, 5, 7.5], range(-5, -2)), 0.01, 0.02, 0.05, 0.075, 0.1]
# The rates that a grid may be extended to.
LADDERS = {
    "paper": _ladder([1, 2.5, 5, 7.5], range(-8, 3)),
    "coarse": _ladder([1, 2.5, 5], range(-8, 3)),
}


class Run(NamedTuple):
    optimizer: str
    rate: float | None
    history: list[Epoch]

    @property
    def best(self) -> Epoch:
        """The epoch of least training cost, so that a late spike does not count against a rate."""
        return min(self.history, key=lambda epoch: _nan_last(epoch.training_cost))

    @property
    def cost(self) -> float:
        return _nan_last(self.best.training_cost)


def _nan_last(cost: float) -> float:
    return math.inf if math.isnan(cost) else cost


def first_rates(baseline: Baseline, grid: Grid) -> list[float]:
    """The paper's 17 rates, or a usual rate for this optimizer and its two coarse neighbours."""
    if grid == "paper":
        return PAPER_RATES
    middle = LADDERS[grid].index(_USUAL_RATES[baseline])
    return LADDERS[grid][middle - 1 : middle + 2]


def best_run(runs: Sequence[Run]) -> Run:
    return min(runs, key=lambda run: run.cost)


def is_bracketed(runs: Sequence[Run]) -> bool:
    """Whether an inner run, of runs in order of rate, has the least cost."""
    return best_run(runs).cost in [run.cost for run in runs[1:-1] if run.cost < math.inf]


def tune(
    run_at: Callable[[float], Run], rates: Sequence[float], ladder: Sequence[float]
) -> list[Run]:
    """Runs all `rates`, then steps along `ladder` until the best is inside, or the ladder ends.

    Both are ascending, and so are the runs returned.
    """
    runs = [run_at(rate) for rate in rates]
    lower = [rate for rate in ladder if rate < rates[0]]
    higher = [rate for rate in ladder if rate > rates[-1]]
    while not is_bracketed(runs):
        # If every run diverged, the first counts as the best, and the search goes down.
        go_down = best_run(runs) is runs[0]
        if not (lower if go_down else higher):
            break
        runs = [run_at(lower.pop()), *runs] if go_down else [*runs, run_at(higher.pop(0))]
    return runs
