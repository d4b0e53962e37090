"""How a search gets from one mask to the next, for each kind of score."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cocob_optax._trees import PyTree
from lottery._batches import Arrays, Stream
from lottery._loss import Loss, call_with_named
from lottery._masks import apply_mask
from lottery._pruning import prune
from lottery._results import Weights
from lottery._scores import random_scores, sensitivity, synflow_scores
from lottery._settings import Procedure
from lottery._training import seed_from

_SNIP_BATCHES = 10
_SYNFLOW_STEPS = 20  # a round


class Round(NamedTuple):
    """What a round of pruning may look at."""

    level: int
    mask: PyTree
    trained_params: PyTree
    dense: Weights
    key: Array  # the trial's, the same at every level

    @property
    def own_key(self) -> Array:
        return jax.random.fold_in(self.key, self.level)


type Scorer = Callable[[Round], PyTree]


def mask_chooser(
    procedure: Procedure, loss: Loss | None, data: Arrays | Stream | None, forward: Callable | None
) -> Callable[[Round], PyTree]:
    def drop(now: Round, fraction: PyTree, scores: PyTree) -> PyTree:
        options = {"scope": procedure.scope, "layer_axis": procedure.layer_axis, "strict": False}
        options["structure"] = procedure.structure
        return prune(now.trained_params, now.mask, fraction, scores=scores, **options)

    def choose_scorer() -> Scorer:
        match procedure.score:
            case "magnitude":
                return lambda now: None
            case "random":
                return lambda now: random_scores(now.own_key, now.trained_params)
            case "snip":
                return _snip(loss, data)
            case "synflow":
                return _synflow(forward, data, procedure.fraction, drop)
            case own:
                return functools.partial(_own_scores, own)

    scorer = choose_scorer()
    return lambda now: drop(now, procedure.fraction, scorer(now))


def _own_scores(score: Callable, now: Round) -> PyTree:
    scores = score(now.trained_params, apply_mask(now.dense.params, now.mask), now.own_key)
    if scores is None:
        raise ValueError("The score function returned None. Return a tree like the parameters.")
    return scores


def _snip(loss: Loss | None, data: Arrays | Stream | None) -> Scorer:
    if loss is None or data is None:
        raise ValueError('score="snip" needs `loss` and `train_data`.')
    gradient = jax.jit(jax.grad(lambda *args: loss(*args, training=True)[0]))

    def scorer(now: Round) -> PyTree:
        # The same batches at every level: SNIP scores the dense network once.
        batches = itertools.islice(data.endless(seed_from(now.key)), _SNIP_BATCHES)
        grads = (gradient(now.dense.params, b, now.dense.state, now.key) for b in batches)
        return sensitivity(now.dense.params, functools.reduce(optax.tree.add, grads))

    return scorer


def _synflow(
    forward: Callable | None, data: Arrays | Stream | None, fraction: PyTree, drop: Callable
) -> Scorer:
    if forward is None or data is None:
        raise ValueError(
            'score="synflow" needs `train_data`, and `forward(params, batch)`, which returns the '
            "network's outputs in evaluation mode."
        )

    @jax.jit
    def flow(dense: Weights, mask: PyTree, batch: PyTree) -> PyTree:
        ones = jax.tree.map(lambda x: jnp.ones_like(x[:1] if x.ndim else x), batch)
        params = apply_mask(dense.params, mask)
        return synflow_scores(
            lambda p: call_with_named(forward, p, ones, state=dense.state), params
        )

    def scorer(now: Round) -> PyTree:
        # Each step prunes the round's mask afresh, a little further, so the last count is exact.
        # What earlier steps removed carries no flow, and so goes again.
        batch, mask = next(data.endless(0)), now.mask
        for done in np.arange(1, _SYNFLOW_STEPS) / _SYNFLOW_STEPS:
            part = jax.tree.map(lambda f, done=done: 1 - (1 - f) ** done, fraction)
            mask = drop(now, part, flow(now.dense, mask, batch))
        return flow(now.dense, mask, batch)

    return scorer
