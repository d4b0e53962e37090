"""What a search returns, and how tickets are judged."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cocob_optax._trees import PyTree


@dataclass(frozen=True)
class Result:
    """One finished training: a row of results.csv, with its curves and its counts by leaf."""

    trial: int
    branch: str
    level: int
    remaining: float
    metrics: dict[str, float]
    curves: dict[str, list[float]] = field(repr=False)
    leaves: dict[str, list[int]] = field(repr=False)  # kept and total


class Weights(NamedTuple):
    mask: PyTree
    params: PyTree
    state: PyTree
    trained_params: PyTree
    trained_state: PyTree


@dataclass(frozen=True)
class Criterion:
    """When a ticket matches the dense network. It reads validation data only."""

    metric: str | None = None  # by default accuracy, if it is measured, and otherwise loss
    higher_is_better: bool | None = None
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        if self.metric not in (None, "accuracy", "loss") and self.higher_is_better is None:
            raise ValueError(f"Say which way {self.metric!r} improves: pass higher_is_better.")
        if not 0 <= self.tolerance < float("inf"):
            raise ValueError(f"tolerance must be zero or positive, but is {self.tolerance}.")

    def column(self, result: Result) -> str | None:
        """The validation measure to judge by, if the result has one."""
        metrics = [self.metric] if self.metric else ["accuracy", "loss"]
        stages = ("early_stop_", "final_", "")
        columns = (f"{stage}validation_{metric}" for metric in metrics for stage in stages)
        return next((column for column in columns if column in result.metrics), None)

    def required_column(self, result: Result) -> str:
        if column := self.column(result):
            return column
        raise ValueError(
            f"Tickets are judged by validation_{self.metric or 'accuracy'}, but training measured "
            f"{', '.join(result.metrics) or 'nothing'}. Return that metric, or choose another."
        )

    def margin(self, ticket: Result, dense: Result) -> float:
        """Zero or more if the ticket matches."""
        column = self.required_column(dense)
        higher = self.higher_is_better
        higher = column.endswith("accuracy") if higher is None else higher
        gain = ticket.metrics[column] - dense.metrics[column]
        # The slack keeps float32 rounding from splitting two equal counts of right answers.
        return (gain if higher else -gain) + self.tolerance + 1e-6 * abs(dense.metrics[column])

    def smallest_match(self, results: Iterable[Result]) -> Result:
        """The best ticket of the deepest level at which the trials match on average.

        Only levels that every trial reached count, or stopping early would leave the lucky ones.
        """
        tickets = [result for result in results if result.branch == "ticket"]
        dense = {result.trial: result for result in tickets if result.level == 0}

        def margin(ticket: Result) -> float:
            return self.margin(ticket, dense[ticket.trial])

        for level in sorted({result.level for result in tickets}, reverse=True):
            at_level = [result for result in tickets if result.level == level]
            if len(at_level) == len(dense) and statistics.fmean(map(margin, at_level)) >= 0:
                return max(at_level, key=margin)
        raise ValueError("No level matches, not even the dense one. Is level 0 missing, or NaN?")


@dataclass(frozen=True)
class Level:
    """One level of one trial. Its arrays are fetched each time that they are read."""

    trial: int
    level: int
    branches: dict[str, Result]  # "ticket", and any of "reinit", "random_mask" and "continued"
    weights: Callable[[], Weights] = field(repr=False, compare=False)
    criterion: Criterion = field(repr=False, compare=False)

    @property
    def remaining(self) -> float:
        """The share of the prunable weights that is left."""
        return self.branches["ticket"].remaining

    @property
    def metrics(self) -> dict[str, float]:
        """The ticket's measures, such as "early_stop_step" and "final_test_accuracy"."""
        return self.branches["ticket"].metrics

    @property
    def mask(self) -> PyTree:
        return self.weights().mask

    @property
    def params(self) -> PyTree:
        """The ticket: the rewound weights, masked."""
        return self.weights().params

    @property
    def state(self) -> PyTree:
        return self.weights().state

    @property
    def trained_params(self) -> PyTree:
        """The ticket after its last step of training."""
        return self.weights().trained_params

    @property
    def trained_state(self) -> PyTree:
        return self.weights().trained_state


def winning_ticket(
    levels: Sequence[Level],
    *,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    tolerance: float | None = None,
) -> Level:
    """The smallest ticket that matches the dense network on validation data, or else level 0.

    Several trials are judged by their mean, and the best of them is returned. The options are
    those of `find_tickets`, and default to what the search was given.
    """
    if not isinstance(next(iter(levels), None), Level):
        raise ValueError("Pass a list of levels, from find_tickets or from load_level.")
    criterion = levels[0].criterion
    if metric is not None and metric != criterion.metric:
        criterion = Criterion(metric, higher_is_better, criterion.tolerance)
    options = {"higher_is_better": higher_is_better, "tolerance": tolerance}
    criterion = replace(criterion, **{name: x for name, x in options.items() if x is not None})
    winner = criterion.smallest_match(level.branches["ticket"] for level in levels)
    return next(level for level in levels if level.branches["ticket"] is winner)
