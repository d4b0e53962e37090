"""The training loop that every experiment shares."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from lottery.recipes import Examples

# Makes an optimizer from a learning rate. COCOB's ignores it, and is given None.
MakeOptimizer = Callable[[Any], optax.GradientTransformation]


class Task(NamedTuple):
    """A model at its initial weights, and the data to train it on.

    `model(inputs, memory, key)` returns logits and the next memory, and applies dropout only when
    it is given a key. `memory` is a recurrent model's state at the start of an epoch. Its batches
    continue one another, so they are shuffled only when there is none.
    """

    model: nnx.Module
    train: Examples
    test: Examples
    batch_size: int
    memory: Any = None
    max_gradient_norm: float | None = None


class Epoch(NamedTuple):
    """Measures after `epoch` passes. A cost is a mean cross-entropy, in nats, without dropout."""

    epoch: int
    training_cost: float
    test_cost: float
    test_error: float
    cpu_seconds: float


def _losses(graph, params, memory, batch: Examples, key=None):
    logits, memory = nnx.merge(graph, params)(batch.inputs, memory, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels), logits, memory


@functools.partial(jax.jit, static_argnames=["graph", "max_norm"])
def _gradients(graph, max_norm: float | None, params, memory, batch: Examples, key):
    key, dropout_key = jax.random.split(key)

    def loss(params):
        losses, _, next_memory = _losses(graph, params, memory, batch, dropout_key)
        # A sequence's losses add up, as in Zaremba et al., whose clipping norm assumes it.
        return losses.sum() / len(losses), next_memory

    grads, next_memory = jax.grad(loss, has_aux=True)(params)
    if max_norm is not None:
        grads, _ = optax.clip_by_global_norm(max_norm).update(grads, optax.EmptyState())
    return grads, next_memory, key


# Compiled apart from the model, with the rate traced: a whole sweep compiles the model once and
# each optimizer once.
@functools.partial(jax.jit, static_argnames="make", donate_argnames=["params", "opt_state"])
def _update(make: MakeOptimizer, rate: float | None, params, opt_state, grads):
    updates, opt_state = make(rate).update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


@functools.partial(jax.jit, static_argnames="graph")
def _score(graph, params, memory, batch: Examples):
    losses, logits, memory = _losses(graph, params, memory, batch)
    return (losses.sum(), (logits.argmax(-1) != batch.labels).sum()), memory


def _take(examples: Examples, rows: np.ndarray | slice) -> Examples:
    return Examples(examples.inputs[rows], examples.labels[rows])


def _evaluate(task: Task, graph, params, examples: Examples) -> tuple[float, float]:
    """The mean cost and the error rate."""
    memory, totals = task.memory, []
    for start in range(0, len(examples.labels), task.batch_size):
        batch = _take(examples, slice(start, start + task.batch_size))
        total, memory = _score(graph, params, memory, batch)
        totals.append(total)
    cost, errors = np.array(jax.device_get(totals), np.float64).sum(0) / examples.labels.size
    return float(cost), float(errors)


def train(
    task: Task,
    make: MakeOptimizer,
    rate: float | None,
    *,
    epochs: int,
    seed: int,
    on_progress: Callable[[float], None] = lambda epochs_done: None,
) -> list[Epoch]:
    """Trains a copy of the model, and measures it after each epoch. Stops if it diverges.

    The seed alone fixes the batches and the dropout, so all optimizers see the same ones.
    """
    started = time.process_time()
    graph, params = nnx.split(task.model)
    params = jax.tree.map(jax.numpy.copy, nnx.to_pure_dict(params))
    opt_state = make(rate).init(params)
    shuffler, key = np.random.default_rng(seed), jax.random.key(seed)
    count = len(task.train.labels)
    steps = count // task.batch_size
    history = []
    for epoch in range(1, epochs + 1):
        order = shuffler.permutation(count) if task.memory is None else np.arange(count)
        memory = task.memory
        # Not a `lax.scan`: inside one, XLA's CPU convolutions are about ten times slower.
        for step, rows in enumerate(order[: steps * task.batch_size].reshape(steps, -1), start=1):
            batch = _take(task.train, rows)
            grads, memory, key = _gradients(
                graph, task.max_gradient_norm, params, memory, batch, key
            )
            params, opt_state = _update(make, rate, params, opt_state, grads)
            on_progress(epoch - 1 + step / steps)
        cost, _ = _evaluate(task, graph, params, task.train)
        test_cost, test_error = _evaluate(task, graph, params, task.test)
        history.append(Epoch(epoch, cost, test_cost, test_error, time.process_time() - started))
        if not math.isfinite(cost):
            break
    return history
