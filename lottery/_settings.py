"""A search's settings, checked before any training starts."""

import numbers
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, get_args

from cocob_optax._trees import PyTree
from lottery._pruning import Scope
from lottery._structures import Structure

Method = Literal["reset", "one_shot", "continue", "lr_rewind"]
Score = Literal["magnitude", "random", "snip", "synflow"]
Control = Literal["reinit", "random_mask"]


@dataclass(frozen=True)
class Procedure:
    """What decides each level's result. A run folder keeps to one procedure."""

    method: Method
    rewind_step: int
    fraction: PyTree
    scope: Scope
    layer_axis: PyTree
    score: Score | Callable
    seed: int
    structure: Structure | None

    def __post_init__(self) -> None:
        check_choice("method", self.method, get_args(Method))
        if not callable(self.score):
            check_choice("score", self.score, get_args(Score))
        check_count("rewind_step", self.rewind_step, 0)
        check_count("seed", self.seed, 0, below=2**31)


@dataclass(frozen=True)
class Extent:
    """Which trainings to run. It may change from one call on a run folder to the next."""

    rounds: int | None
    sparsity: float | None
    stop_below_dense: bool
    trials: int
    controls: tuple[Control, ...]
    control_levels: tuple[int, ...] | None

    def __post_init__(self) -> None:
        if self.rounds is not None:
            check_count("rounds", self.rounds, 0)
        check_count("trials", self.trials, 1)
        if self.sparsity is not None and not 0 < self.sparsity < 1:
            raise ValueError(
                f"sparsity must lie between 0 and 1, but is {self.sparsity}. "
                "To leave 5% of the weights, pass 0.95."
            )
        for control in self.controls:
            check_choice("A control", control, get_args(Control))
        for level in self.control_levels or ():
            check_count(
                "A control level", level, 1, None if self.rounds is None else self.rounds + 1
            )

    def controls_at(self, level: int) -> tuple[Control, ...]:
        chosen = self.control_levels is None or level in self.control_levels
        return self.controls if level > 0 and chosen else ()


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")


def check_count(name: str, value: Any, least: int, below: int | None = None) -> None:
    whole = isinstance(value, numbers.Integral)
    if not whole or int(value) < least or (below is not None and int(value) >= below):
        span = f"{least} or more" if below is None else f"from {least} to {below - 1}"
        raise ValueError(f"{name} must be a whole number, {span}, but is {value!r}.")
