"""How a search gets from one mask to the next, for each kind of score."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cocob_optax._trees import Path, PyTree, map_by_path
from lottery._batches import Arrays, Stream
from lottery._loss import Loss, call_with_named
from lottery._masks import apply_mask
from lottery._pruning import prune
from lottery._results import Weights
from lottery._scores import random_scores, snip_scores, synflow_scores
from lottery._settings import Procedure
from lottery._training import seed_from

# (mask, the trained weights to score, the dense level, the trial's key, the level) -> mask
NextMask = Callable[[PyTree, PyTree, Weights, Array, int], PyTree]

_SNIP_BATCHES = 10
_SYNFLOW_STEPS = 20  # a round


def mask_chooser(
    procedure: Procedure, loss: Loss | None, data: Arrays | Stream | None, forward: Callable | None
) -> NextMask:
    score = procedure.score
    if score == "snip" and (loss is None or data is None):
        raise ValueError('score="snip" needs `loss` and `train_data`.')
    if score == "synflow" and (forward is None or data is None):
        raise ValueError(
            'score="synflow" needs `train_data`, and `forward(params, batch)`, which returns the '
            "network's outputs in evaluation mode."
        )
    drop = functools.partial(
        prune, scope=procedure.scope, layer_axis=procedure.layer_axis, strict=False
    )

    @jax.jit
    def snip(dense: Weights, batches: list[PyTree], key: Array) -> PyTree:
        assert loss is not None
        return snip_scores(
            lambda p: sum(loss(p, b, dense.state, key, True)[0] for b in batches), dense.params
        )

    @jax.jit
    def synflow(dense: Weights, mask: PyTree, batch: PyTree) -> PyTree:
        assert forward is not None
        ones = jax.tree.map(lambda x: jnp.ones_like(x[:1] if x.ndim else x), batch)
        params = apply_mask(dense.params, mask)
        return synflow_scores(
            lambda p: call_with_named(forward, p, ones, state=dense.state), params
        )

    def next_mask(mask: PyTree, trained: PyTree, dense: Weights, key: Array, level: int) -> PyTree:
        scores = None
        if callable(score):
            scores = score(trained, apply_mask(dense.params, mask), jax.random.fold_in(key, level))
        elif score == "random":
            scores = random_scores(jax.random.fold_in(key, level), trained)
        elif score == "snip" and data:
            # The same batches at every level: SNIP scores the dense network once.
            scores = snip(
                dense, list(itertools.islice(data.endless(seed_from(key)), _SNIP_BATCHES)), key
            )
        elif score == "synflow" and data:
            # Each step prunes `mask` afresh, a little further, so the last count is exact. What
            # earlier steps removed carries no flow, and so goes again.
            batch, so_far = next(data.endless(0)), mask
            for step in range(1, _SYNFLOW_STEPS):
                part = jax.tree.map(
                    lambda f, step=step: 1 - (1 - f) ** (step / _SYNFLOW_STEPS), procedure.fraction
                )
                so_far = drop(trained, mask, part, scores=synflow(dense, so_far, batch))
            scores = synflow(dense, so_far, batch)
        return drop(trained, mask, procedure.fraction, scores=scores)

    return next_mask


def shuffled_mask(key: Array, mask: PyTree, layer_axes: dict[Path, int | None]) -> PyTree:
    """A random mask with the same count in each layer."""
    rng = np.random.default_rng(seed_from(key))

    def shuffle(path: Path, keep: Array) -> Array:
        shuffled, axis = np.array(keep), layer_axes.get(path)
        for layer in [shuffled] if axis is None else np.moveaxis(shuffled, axis, 0):
            layer[...] = rng.permutation(layer.ravel()).reshape(layer.shape)
        return jax.device_put(shuffled, keep.sharding if keep.committed else None)

    return map_by_path(shuffle, mask)
