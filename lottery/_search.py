"""The loop over trials, levels and branches.

Each level starts from what the store holds, never from what is still in memory, so a resumed
search takes the same path as one that was left alone.
"""

import enum
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cocob_optax._trees import PyTree
from lottery._jobs import Job, Trained
from lottery._masks import apply_mask
from lottery._next_mask import Round
from lottery._outcomes import checked_outcome, to_result
from lottery._results import Criterion, Level, Result, Weights
from lottery._settings import Extent, Procedure
from lottery._side_by_side import Check, Lanes, Task, run_tasks
from lottery._stores import Address, Like, Store
from lottery._summary import summary


class Progress(NamedTuple):
    """Where a training has got to. `result` is set once it is finished and saved."""

    trial: int
    level: int
    branch: str
    step: int
    result: Result | None = None


class Draw(enum.IntEnum):
    """What a key is for. Run folders rely on these numbers."""

    INIT = 0
    TRAINING = 1
    SCORES = 2
    RANDOM_MASK = 3


def key_for(seed: int, trial: int, draw: Draw, level: int = 0) -> Array:
    return functools.reduce(jax.random.fold_in, (trial, int(draw), level), jax.random.key(seed))


@dataclass(frozen=True)
class Search:
    init: Callable[[Array], tuple[PyTree, PyTree]]
    like: Like
    dense_mask: PyTree
    shuffled: Callable[[Array, PyTree], PyTree]
    train: Callable[[Job], Trained]
    next_mask: Callable[[Round], PyTree]
    procedure: Procedure
    extent: Extent
    criterion: Criterion
    store: Store
    on_progress: Callable[[Progress], None]
    lanes: Lanes

    def run(self, keep: Callable[[Level], None]) -> None:
        """Hands each finished level to `keep`. Trials on different devices run at once."""
        tasks = [functools.partial(self._trial, trial, keep) for trial in range(self.extent.trials)]
        count = min(len(tasks), len(set(self.lanes)))
        run_tasks(tasks, [self.lanes[i::count] for i in range(count)], lambda: None)

    def _trial(self, trial: int, keep: Callable[[Level], None], lanes: Lanes, check: Check) -> None:
        dense = None
        for number in itertools.count():
            level = self._level(trial, number, lanes, check)
            if level is None:
                return
            keep(level)
            dense = dense or level
            if self._is_last(level, dense):
                return

    def _is_last(self, level: Level, dense: Level) -> bool:
        extent = self.extent
        tickets = level.branches["ticket"], dense.branches["ticket"]
        if extent.stop_below_dense and not self.criterion.margin(*tickets) >= 0:
            return True
        sparse_enough = (
            extent.sparsity is not None and 1 - level.remaining >= extent.sparsity - 1e-12
        )
        return sparse_enough or level.level == extent.rounds

    def _level(self, trial: int, level: int, lanes: Lanes, check: Check) -> Level | None:
        """Trains whichever branches the store lacks. None if the round would remove nothing."""
        continued = ["continued"] * (self.procedure.method == "continue" and level > 0)
        branches = ["ticket", *continued, *self.extent.controls_at(level)]
        addresses = [Address(trial, level, branch) for branch in branches]
        if missing := [address for address in addresses if self.store.result(address) is None]:
            mask = self._mask(trial, level)
            if mask is None:
                return None
            tasks: list[Task] = [functools.partial(self._train_branch, a, mask) for a in missing]
            if trial == level == 0 and lanes[0] in lanes[1:]:
                tasks.append(lambda lanes, check: self._compile_pruning())
            run_tasks(tasks, [[lane] for lane in lanes], check)
        results = {a.branch: result for a in addresses if (result := self.store.result(a))}
        # Not a bound method, which would keep the training data alive as long as the level.
        weights = functools.partial(self.store.weights, addresses[0], self.like)
        return Level(trial, level, results, weights, self.criterion)

    def _compile_pruning(self) -> None:
        """A round whose result is dropped, for the core that the dense training leaves idle."""
        if self.procedure.score == "magnitude" and self.extent.rounds != 0:
            params, state = self.init(self._key(0, Draw.INIT))
            dense = Weights(self.dense_mask, params, state, params, state)
            self.next_mask(Round(1, dense.mask, params, dense, self._key(0, Draw.SCORES)))

    def _weights(self, trial: int, level: int, branch: str = "ticket") -> Weights:
        return self.store.weights(Address(trial, level, branch if level else "ticket"), self.like)

    def _key(self, trial: int, draw: Draw, level: int = 0) -> Array:
        return key_for(self.procedure.seed, trial, draw, level)

    def _mask(self, trial: int, level: int) -> PyTree:
        if level == 0:
            return self.dense_mask
        if self.store.result(Address(trial, level, "ticket")):
            return self._weights(trial, level).mask
        method = self.procedure.method
        dense = self._weights(trial, 0)
        last = self._weights(trial, level - 1, "continued" if method == "continue" else "ticket")
        trained = (dense if method == "one_shot" else last).trained_params
        mask = self.next_mask(
            Round(level, last.mask, trained, dense, self._key(trial, Draw.SCORES))
        )
        return mask if summary(mask).kept < summary(last.mask).kept else None

    def _start(self, address: Address) -> tuple[PyTree, PyTree, int]:
        """A branch's first weights and state, before masking, and its first step."""
        trial, level, branch = address
        if level == 0 or branch == "reinit":
            return *self.init(self._key(trial, Draw.INIT, level)), 0
        if branch == "continued":
            last = self._weights(trial, level - 1, branch)
            return last.trained_params, last.trained_state, 0
        if self.procedure.method == "lr_rewind":
            # A random mask needs weights that the ticket's masks have not zeroed.
            last = self._weights(trial, level - 1 if branch == "ticket" else 0)
            return last.trained_params, last.trained_state, self.procedure.rewind_step
        dense = self._weights(trial, 0)
        return dense.params, dense.state, self.procedure.rewind_step

    def _train_branch(self, address: Address, mask: PyTree, lanes: Lanes, check: Check) -> None:
        trial, level, branch = address
        if branch == "random_mask":
            mask = self.shuffled(self._key(trial, Draw.RANDOM_MASK, level), mask)
        params, state, start_step = self._start(address)
        params = apply_mask(params, mask)

        def report_step(step: int) -> None:
            check()
            self.on_progress(Progress(*address, step))

        # A level's branches see the same batches, which takes noise out of their comparison.
        key = self._key(trial, Draw.TRAINING, level)
        rewinds_here = level == 0 and self.procedure.method != "lr_rewind"
        keep_step = (self.procedure.rewind_step or None) if rewinds_here else None
        own_params, own_state, own_mask = jax.tree.map(jnp.array, (params, state, mask))
        job = Job(
            own_params, own_state, own_mask, key, start_step, keep_step, *address, report_step
        )
        report_step(start_step)
        trained = checked_outcome(self.train(job), job, mask, self.like)
        if keep_step and trained.rewind_point:
            params, state = trained.rewind_point
        result = to_result(address, mask, trained)
        weights = Weights(mask, params, state, trained.params, trained.state)
        self.store.save(result, weights if branch in ("ticket", "continued") else None)
        self.on_progress(Progress(*address, int(result.curves.get("step", [0])[-1]), result))
