"""Exact selection of the lowest scores, with no sort and no copy of a large leaf.

Survivors are ordered by (score, layer, index). A root search finds the score at which enough of
them lie below, and a second one the index at which to cut that score's ties. Each guess costs
one streaming count, and the same code serves jit, vmap and every device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lottery._counting import Total, count_true
from lottery._layers import Layers
from lottery._roots import Bracket, find_root


class Findings(NamedTuple):
    """For each layer, what the caller needs to tell whether the new masks are sound."""

    survivors: Array  # before pruning
    lowest: Array  # the range of the survivors' scores, which shows any NaN
    highest: Array
    unmet: Array  # whether the count is more than can go (one flag if pooled)


def drop_lowest(
    scores: list[Array],
    masks: list[Array],
    fractions: Array,
    layer_axes: tuple[int | None, ...],
    *,
    pooled: bool,
    magnitude: bool,
) -> tuple[list[Array], Findings]:
    """Removes `round(fraction * survivors)` weights, but never a layer's highest survivor.

    Args:
        scores: One array a leaf.
        masks: One array a leaf.
        fractions: A row of `digits` for each layer.
        layer_axes: For each leaf, the axis along which it stacks layers, if any.
        pooled: Rank all layers together, at the first fraction.
        magnitude: Rank by absolute value. Taking it inside each pass saves a copy.
    """
    layers, dtype = Layers(scores, masks, layer_axes), _common_dtype(scores)

    def as_ranked(function: Callable[..., Any]) -> Callable[..., Any]:
        def on_layer(score: Array, mask: Array, *args: Array) -> Any:
            # Tied to the guess, or XLA would rank the scores once, outside the loop, in a copy.
            score, args = lax.optimization_barrier((score, args))
            return function((jnp.abs(score) if magnitude else score).astype(dtype), mask, *args)

        return on_layer

    def each_layer(function: Callable[..., Any], *per_layer: Array) -> Any:
        return layers.measure(as_ranked(function), *per_layer)

    def pool(counts: Array) -> Total:
        return Total.of(counts).sum() if pooled else Total.of(counts)

    survivors, lowest, highest, score_sum, sizes = each_layer(_describe)
    removable = jnp.maximum(survivors, 1) - 1
    wanted = pool(survivors).times(fractions[0] if pooled else fractions)

    def count_up_to(threshold: Array) -> Array:
        thresholds = jnp.broadcast_to(threshold, survivors.shape)
        counts = each_layer(lambda s, mask, t: count_true(mask & (_rank(s) <= t)), thresholds)
        return jnp.minimum(counts, removable)

    def across_pool(reduce: Callable[..., Array], x: Array) -> Array:
        return reduce(x, keepdims=True) if pooled else x

    low, high = across_pool(jnp.min, lowest), across_pool(jnp.max, highest)
    mean = across_pool(jnp.sum, score_sum) / pool(survivors).to_float().astype(score_sum.dtype)
    by_score = find_root(
        count_up_to,
        lambda counts: pool(counts).minus(wanted).to_float(),
        Bracket(low - 1, high, jnp.zeros_like(removable), removable),
        to_real=lambda rank: _score(rank, dtype),
        from_real=lambda x: _rank(x.astype(dtype)),
        # The highest score may be an outlier, so first aim as if the scores were spread evenly.
        first_high=2 * mean - _score(low, dtype),
    )

    # Ties at the threshold go in order of layer, then of index.
    ties = by_score.high_counts - by_score.low_counts
    short = wanted.minus(pool(by_score.low_counts))
    short = short.minus(Total.of(ties).sum_of_earlier()) if pooled else short
    quota = by_score.low_counts + jnp.minimum(short.to_count(), ties)
    threshold = jnp.minimum(by_score.high, highest)
    # The counts so far spare each layer's highest survivor. Where the threshold reaches it, they
    # no longer bracket the ties, so the search by index starts from nothing and everything.
    reached = threshold == highest
    by_index = find_root(
        lambda cut: each_layer(lambda *args: count_true(_dropped(*args)), threshold, cut),
        lambda counts: Total.of(counts).minus(Total.of(quota)).to_float(),
        Bracket(
            jnp.zeros_like(sizes),
            sizes,
            jnp.where(reached, 0, by_score.low_counts),
            jnp.where(reached, survivors, by_score.high_counts),
        ),
        to_real=lambda index: index.astype(jnp.float32),
        from_real=lambda x: x.astype(jnp.uint32),
    )
    new_masks = layers.new_masks(
        as_ranked(lambda s, mask, *cut: mask & ~_dropped(s, mask, *cut)), threshold, by_index.low
    )
    unmet = wanted.minus(pool(removable)).to_float() > 0
    return new_masks, Findings(survivors, _score(lowest, dtype), _score(highest, dtype), unmet)


def _common_dtype(scores: list[Array]) -> np.dtype:
    dtypes = {score.dtype for score in scores}
    if len(dtypes) == 1 and (dtype := scores[0].dtype) in (jnp.float16, jnp.bfloat16):
        return dtype  # 16-bit ranks leave fewer values to search
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def _rank(score: Array) -> Array:
    """Integers in the same order as the floats, with no gaps."""
    integers = np.iinfo(f"int{8 * score.dtype.itemsize}")
    bits = lax.bitcast_convert_type(score, integers.dtype)
    return jnp.where(bits < 0, -(bits & integers.max), bits)


def _score(rank: Array, dtype: np.dtype) -> Array:
    """The inverse of `_rank`, in float32 or wider."""
    size = _widened(lax.bitcast_convert_type(jnp.abs(rank), dtype))
    return jnp.where(rank < 0, -size, size)


def _widened(x: Array) -> Array:
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def _describe(score: Array, mask: Array) -> tuple[Array, ...]:
    """In one pass: the survivors' count, lowest and highest rank and sum; and the layer's size."""
    rank, score = _rank(score), _widened(score)
    top = np.array(np.iinfo(rank.dtype).max, rank.dtype)
    blanks = (np.uint32(0), top, -top, np.zeros((), score.dtype))
    values = (jnp.ones_like(mask, jnp.uint32), rank, rank, score)
    described = lax.reduce(
        tuple(jnp.where(mask, value, blank) for value, blank in zip(values, blanks, strict=True)),
        blanks,
        lambda a, b: (a[0] + b[0], jnp.minimum(a[1], b[1]), jnp.maximum(a[2], b[2]), a[3] + b[3]),
        range(mask.ndim),
    )
    return *described, jnp.asarray(np.uint32(mask.size))


def _dropped(score: Array, mask: Array, threshold: Array, cut: Array) -> Array:
    """The survivors below the threshold, and those at it whose flat index is below `cut`."""
    index, cut = lax.optimization_barrier((np.uint32(0), cut))  # likewise never stored
    for axis, size in enumerate(mask.shape):
        index = index * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, mask.shape, axis)
    rank = _rank(score)
    return mask & ((rank < threshold) | ((rank == threshold) & (index < cut)))
