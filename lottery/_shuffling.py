"""The random-mask control: the same count in each layer, and the same structure."""

import functools

import jax
import numpy as np
from jax import Array

from cocob_optax._sharding import with_automatic_axes
from cocob_optax._trees import PyTree, leaves_by_path, map_by_path, sharded_like
from lottery._counting import digit_rows
from lottery._grouping import split_into_tiles
from lottery._round import Plan, pruning_round
from lottery._scores import random_scores


def shuffled_mask(plan: Plan, key: Array, mask: PyTree) -> PyTree:
    """Prunes the dense layers at random, which needs no layer in one place as a shuffle would."""
    masks = {path: keep for path, keep in leaves_by_path(mask).items() if keep.size}
    if plan.spared is not None:
        new = {
            path: _shuffled_runs(jax.random.fold_in(key, i), masks[path], tile)
            for i, ((path,), tile, _) in enumerate(plan.tiles)
        }
        return map_by_path(new.get, mask)
    prune = functools.partial(pruning_round, plan, masks, random_scores(key, masks))
    full = {path: keep | True for path, keep in masks.items()}
    # A round that removes nothing counts each layer's weights, or its tiles.
    nothing = plan.fraction_rows(masks, lambda path: 0.0)
    kept, total = (np.asarray(prune(x, nothing).findings.survivors) for x in (masks, full))
    return map_by_path(prune(full, digit_rows((1 - kept / total).tolist())).masks.get, mask)


@functools.partial(jax.jit, static_argnums=2)
def _shuffled_runs(key: Array, keep: Array, tile: tuple[int, ...]) -> Array:
    def shuffle(key: Array, keep: Array) -> Array:
        runs, axis = split_into_tiles(keep, tile), 2 * tile.index(max(tile)) + 1
        shuffled = jax.random.permutation(key, runs, axis, independent=True)
        return sharded_like(shuffled.reshape(keep.shape), keep)

    return with_automatic_axes(shuffle, key, keep, out_like=keep)
