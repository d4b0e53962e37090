"""What the search asks of a training function, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jax import Array

from cocob_optax._trees import PyTree


@dataclass(frozen=True)
class Job:
    """One training. The arrays are the training function's own, so it may donate them."""

    params: PyTree  # where to start, already masked
    state: PyTree  # BatchNorm statistics and the like, or None
    mask: PyTree
    key: Array  # for the order of the data and for dropout
    start_step: int  # the step that the schedule starts from
    keep_step: int | None  # asks for the weights after this step, as `Trained.rewind_point`
    trial: int
    level: int
    branch: str
    report_step: Callable[[int], None]  # passes the current step to `on_progress`

    def __str__(self) -> str:
        return f"trial {self.trial}, level {self.level}, branch {self.branch}"

    def diverged(self, evidence: str) -> DivergedError:
        advice = "Look for NaNs in the data, and lower the learning rate if there is one."
        if self.branch in ("reinit", "random_mask"):
            advice = "To go on without this control, choose other controls or control levels."
        return DivergedError(f"Training diverged in {self}: {evidence}. {advice}")


@dataclass(frozen=True)
class Trained:
    """The end of one training.

    Each of `metrics` becomes a column of results.csv. `curves` holds lists of equal length,
    one of them named "step".
    """

    params: PyTree
    state: PyTree = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    rewind_point: tuple[PyTree, PyTree] | None = None  # params and state at `Job.keep_step`


class DivergedError(ValueError):
    """Training reached a NaN or an infinity. `levels` holds the levels that had finished."""

    levels: Sequence = ()
