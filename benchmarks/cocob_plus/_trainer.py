"""One training loop for every task and optimizer."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from _tasks import Task
from jax import Array

import cocob_optax

PyTree = Any
MakeOptimizer = Callable[[Any, int], optax.GradientTransformation]  # from a rate and a length


class Run(NamedTuple):
    losses: list[float]  # held out, after half of the steps and after all
    seconds: float  # of training alone
    state_bytes: float  # a parameter


class Trainer:
    """The rate is an argument of the compiled step, so a sweep compiles once."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._train, self._held_out = jax.tree.map(jnp.asarray, (task.train, task.held_out))
        self._gradient = jax.jit(self._gradient_at)
        self._evaluate = jax.jit(lambda *args: self._loss(*args, None)[0])
        self._init = jax.jit(lambda key: task.network.init(key, task.train[0][:1], False))

    def _loss(self, params: PyTree, stats: PyTree, batch: Any, key: Array | None) -> tuple:
        weights = optax.tree.scale(1 / self.task.weight_scale, params)
        outputs, stats = self.task.network.apply(
            {"params": weights, **stats}, batch[0], key is not None, rngs=key, mutable=list(stats)
        )
        return self.task.loss(outputs, batch[1]).mean(), stats

    def _gradient_at(self, params: PyTree, stats: PyTree, data: Any, seed: int, step: int) -> tuple:
        rows_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
        if size := self.task.batch_size:
            rows = jax.random.randint(rows_key, (size,), 0, len(data[0]))
            data = [x[rows] for x in data]
        return jax.grad(self._loss, has_aux=True)(params, stats, data, key)

    @functools.cached_property
    def _pretrained(self) -> PyTree:
        assert self.task.pretraining
        params = Trainer(self.task.pretraining).run(_pretraining_adam, 3e-3, seed=99)[1]
        return optax.tree.scale(self.task.weight_scale, params)

    def start(self, seed: int) -> tuple[PyTree, PyTree]:
        stats = self._init(jax.random.key(seed))
        params = stats.pop("params")
        return jax.tree.map(jnp.copy, self._pretrained) if self.task.pretraining else params, stats

    def run(self, make: MakeOptimizer, rate: float | None, seed: int) -> tuple[Run, PyTree]:
        steps, (params, stats) = self.task.steps, self.start(seed)
        state = jax.tree.map(jnp.array, make(rate, steps).init(params))
        losses, seconds = [], 0.0
        for step in range(steps):
            grads, stats = self._gradient(params, stats, self._train, seed, step)
            params, state = _update(make, steps, rate, grads, params, state)
            if step == 1:  # compiled by now
                jax.block_until_ready(params)
                seconds -= time.process_time()
            if step + 1 in (steps // 2, steps):
                jax.block_until_ready(params)
                seconds += time.process_time()
                weights = jax.jit(cocob_optax.eval_params)(state, params)
                losses.append(float(self._evaluate(weights, stats, self._held_out)))
                seconds -= time.process_time()
        state_bytes = sum(x.nbytes for x in jax.tree.leaves(state)) / optax.tree.size(params)
        return Run(losses, seconds + time.process_time(), state_bytes), weights

    def loss_with_own_statistics(self, weights: PyTree, seed: int) -> float:
        """The held-out loss once BatchNorm has seen the run's last batches at these weights."""
        stats = self.start(seed)[1]
        for step in range(self.task.steps - 100, self.task.steps):
            stats = self._gradient(weights, stats, self._train, seed, step)[1]
        return float(self._evaluate(weights, stats, self._held_out))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(4, 5))
def _update(
    make: MakeOptimizer, steps: int, rate: Any, grads: PyTree, params: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    updates, state = make(rate, steps).update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _pretraining_adam(rate: float, steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(rate, steps))
