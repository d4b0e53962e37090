"""Between weights and the tiles that selection ranks in their place."""

import jax.numpy as jnp
from jax import Array

from cocob_optax._trees import Path
from lottery._chains import along, input_axis, unit_of_each_input
from lottery._structures import Tiling

type Leaves = dict[Path, Array]


def split_into_tiles(x: Array, tile: tuple[int, ...]) -> Array:
    """Even axes run over the tiles, and odd ones within a tile."""
    return x.reshape(
        [n for size, part in zip(x.shape, tile, strict=True) for n in (size // part, part)]
    )


def _tile_sums(x: Array, tile: tuple[int, ...]) -> Array:
    return split_into_tiles(x, tile).sum(range(1, 2 * x.ndim, 2))


def _ranked(score: Array, magnitude: bool) -> Array:
    score = score if score.dtype == jnp.float64 else score.astype(jnp.float32)
    return jnp.abs(score) if magnitude else score


def live_tiles(masks: Leaves, tilings: tuple[Tiling, ...]) -> Leaves:
    """Under each tiling's first path, the tiles that hold a survivor."""
    return {
        x.paths[0]: jnp.asarray(sum(_tile_sums(masks[path], x.tile) for path in x.paths)) > 0
        for x in tilings
    }


def tile_scores(
    scores: Leaves, masks: Leaves, tilings: tuple[Tiling, ...], magnitude: bool
) -> Leaves:
    """The mean over each tile's survivors, so that pruning a layer does not mark down the next."""

    def means(x: Tiling) -> Array:
        kept = (jnp.where(masks[path], _ranked(scores[path], magnitude), 0) for path in x.paths)
        total = jnp.asarray(sum(_tile_sums(values, x.tile) for values in kept))
        count = sum(_tile_sums(masks[path], x.tile) for path in x.paths)
        return total / jnp.maximum(count, 1).astype(total.dtype)

    return {x.paths[0]: means(x) for x in tilings}


def without_dead_tiles(masks: Leaves, live: Leaves, tilings: tuple[Tiling, ...]) -> Leaves:
    masks = dict(masks)
    for x in tilings:
        tiles = live[x.paths[0]]
        for path in x.paths:
            spread = jnp.expand_dims(tiles, range(1, 2 * tiles.ndim, 2))
            masks[path] = (split_into_tiles(masks[path], x.tile) & spread).reshape(
                masks[path].shape
            )
        for path in x.readers:
            keep = masks[path]
            read = tiles.ravel()[unit_of_each_input(path, keep.shape, tiles.size)]
            masks[path] = keep & along(read, input_axis(path, keep.ndim), keep.ndim)
    return masks


def spare_highest(
    scores: Leaves, masks: Leaves, tilings: tuple[Tiling, ...], magnitude: bool, count: int
) -> tuple[Leaves, Leaves]:
    """Scores in which each tile's `count` highest survivors are infinite, and where those are."""
    raised, spared = {}, {}
    for (path,), tile, _ in tilings:
        score = _ranked(scores[path], magnitude)
        values, keep = (split_into_tiles(x, tile) for x in (score, masks[path]))
        size = max(tile)
        axis = 2 * tile.index(size) + 1
        index = along(jnp.arange(size), axis, values.ndim)
        higher = jnp.zeros_like(keep, jnp.int8)
        for shift in range(1, size):
            other, other_kept = (jnp.roll(x, shift, axis) for x in (values, keep))
            # As in selection, the earlier of two equals goes first.
            wins = jnp.where(index < shift, other >= values, other > values)
            higher += (other_kept & wins).astype(jnp.int8)
        spared[path] = (keep & (higher < count)).reshape(score.shape)
        broken = ~jnp.isfinite(score) if magnitude else jnp.isnan(score)
        raised[path] = jnp.where(broken, jnp.nan, jnp.where(spared[path], jnp.inf, score))
    return raised, spared
