"""`cocob_plus`: one bet on how far the whole model goes along its preconditioned gradients.

docs/cocob-plus.md gives the reason for each part, and what it is worth.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from cocob_optax._plus_leaves import Design, Leaf, advanced, next_scale, winnings
from cocob_optax._settings import decay_per_leaf
from cocob_optax._trees import (
    Path,
    PyTree,
    accumulators,
    leaves_by_path,
    matching_params,
    params_with_gradients,
)
from cocob_optax._whitening import Layout, Whitening, no_whitening_yet, whiten

_SIZE_OF_ZERO_WEIGHTS = 0.01  # stands in for their scale when all weights start at zero
_LEAST_STEP = 0.01  # of the first: any less is lost in rounding, and could never grow again
_TABLE_NAMES = re.compile(r"(?<![a-z])(emb|wte|wpe)")


class PlusState(NamedTuple):
    """The state of `cocob_plus`. `anchor` to `scale` are shaped like the parameters."""

    count: Array
    step_size: Array  # s, which compares with Adam's learning rate
    first_step_size: Array
    mean_step_size: Array
    coin_norm: Array  # the root of the sum of the squared coins
    all_altered: Array  # whether the chain changes every update, so that all must count as taken
    anchor: PyTree  # w1: the weights at the first update
    bet: PyTree  # z
    iterate: PyTree  # x: the average of the bets, which `eval_params` returns
    scale: PyTree  # each gradient's running root mean square
    whitening: Whitening


def cocob_plus(
    *, weight_decay: ArrayLike = 0.0, mask: PyTree | Callable[[PyTree], PyTree] = None
) -> optax.GradientTransformationExtraArgs:
    """Trains networks with no learning rate and no schedule. Evaluate `eval_params`.

    This optimizer is ours, not the coin-betting paper's, and has no proof. With `w1` the weights
    at the first update, and `mean` an average that weights step `t` by about `t ** 8`:

        L  = max(sqrt(mean(grad ** 2)), |grad| / 3)
        u  = whiten(grad / L) + weight_decay * w
        c  = -grad . (x - w1) / mean(s)                  # one coin for the whole model
        f  = (norm of the earlier coins + c) / norm of all coins
        s *= f                                           # wealth over that norm: the step size
        z  = w1 + f * (z - w1) - s * u
        x  = mean(z)                                     # what `eval_params` returns
        w  = 0.75 * x + 0.25 * z                         # where the next gradient is taken

    The state belongs to its weights: new weights need a new state, and a scaling after this
    optimizer in a chain is no learning rate.

    Args:
        weight_decay: As in AdamW: each step takes `s * weight_decay` of a weight away.
        mask: The leaves to decay: a prefix tree of booleans, or a function from the parameters
            to one. All leaves by default.

    >>> from cocob_optax import eval_params
    >>> tx, w = cocob_plus(), jnp.ones(1)
    >>> state = tx.init(w)
    >>> for _ in range(300):
    ...     updates, state = tx.update(w - 5, state, w)
    ...     w = optax.apply_updates(w, updates)
    >>> print(f"{eval_params(state, w)[0]:.1f}")
    5.0
    """
    return plus_optimizer(Design(), decay_per_leaf(weight_decay, mask))


def plus_optimizer(
    design: Design, weight_decays: Callable[[PyTree], list[Any]]
) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> PlusState:
        arrays = [accumulators(params) for _ in range(4)]
        dtype = max((x.dtype for x in jax.tree.leaves(arrays[0])), default=jnp.float32)
        scalars = [jnp.zeros((), dtype) for _ in range(4)] + [jnp.zeros((), bool)]
        whitening = no_whitening_yet(_layouts(design, params))
        return PlusState._make([jnp.zeros((), jnp.int32), *scalars, *arrays, whitening])

    def update(
        updates: PyTree, state: PlusState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PlusState]:
        params = params_with_gradients(updates, params, "A coin-betting optimizer")
        if not jax.tree.leaves(params):  # as when optax.partition has no leaf for it
            return updates, state
        return _step(design, updates, state, params, weight_decays(params))

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _is_lookup_table(path: Path, weight: Any) -> bool:
    """Its rows are rarely used and unrelated, so they need large steps and no whitening."""
    named = _TABLE_NAMES.search("/".join(path[-2:]).lower())
    return bool(named) and path[-1] != "kernel" and jnp.ndim(weight) == 2


def _layouts(design: Design, params: PyTree) -> list[Layout]:
    return [
        Layout.of(path, jnp.shape(w), 0 if _is_lookup_table(path, w) else design.rank)
        for path, w in leaves_by_path(params).items()
    ]


# Compiled here so that a call outside jit does not compile its conditionals each time.
@functools.partial(jax.jit, static_argnums=0)
def _step(
    design: Design, grads: PyTree, state: PlusState, params: PyTree, weight_decays: list[Any]
) -> tuple[PyTree, PlusState]:
    matching_params(leaves_by_path(state.anchor), leaves_by_path(params))
    weights, structure = jax.tree.flatten(params)
    grads, *arrays = map(structure.flatten_up_to, (grads, *state[6:10]))
    rows = zip(weights, grads, weight_decays, *arrays, strict=True)
    leaves, state = _anchored(design, list(itertools.starmap(Leaf, rows)), state)
    count, wide = jnp.asarray(optax.safe_increment(state.count)), state.step_size.dtype
    newest = (design.recency + 1) / (count.astype(wide) + design.recency)

    for i, (path, leaf) in enumerate(zip(leaves_by_path(params), leaves, strict=True)):
        limit = math.inf if _is_lookup_table(path, leaf.param) else design.largest_step
        leaves[i] = leaf._replace(scale=next_scale(leaf, leaf.widen(newest), limit))
    normalized = [x.widen(x.raw_grad) / jnp.where(x.scale == 0, 1, x.scale) for x in leaves]
    directions, whitening = whiten(
        normalized, state.whitening, _layouts(design, params), state.count
    )

    mean_step_size = state.mean_step_size + newest * (state.step_size - state.mean_step_size)
    won = sum(winnings(design, leaf, state.all_altered).astype(wide) for leaf in leaves)
    growth, coin_norm = _settle(won / mean_step_size * float(design.bets), state.coin_norm)
    growth = jnp.maximum(growth, _LEAST_STEP * state.first_step_size / state.step_size)
    step_size = growth * state.step_size

    leaves = [
        advanced(design, leaf, direction, newest, growth, step_size)
        for leaf, direction in zip(leaves, directions, strict=True)
    ]
    updates = [(x.between(design) - x.widen(x.param)).astype(x.param.dtype) for x in leaves]
    trees = map(structure.unflatten, zip(*(leaf[3:] for leaf in leaves), strict=True))
    scalars = step_size, state.first_step_size, mean_step_size, coin_norm, state.all_altered
    return structure.unflatten(updates), PlusState._make([count, *scalars, *trees, whitening])


def _anchored(design: Design, leaves: list[Leaf], state: PlusState) -> tuple[list[Leaf], PlusState]:
    """Anchors at the first update, not in `init`, to keep weights that were loaded in between.

    The second anchors again any weight that a projection has made feasible: that jump was no bet.
    """
    first, wide = state.count == 0, state.step_size.dtype

    def alters_all() -> Array:
        altered = [(x.displacement(design) != 0) & (x.widen(x.param) != x.anchor) for x in leaves]
        return _count(altered, wide) > 0.9 * sum(x.param.size for x in leaves)

    def new_anchors() -> tuple[list[Array], Array]:
        anchors = [
            jnp.where(first | (x.displacement(design) != 0), x.widen(x.param), x.anchor)
            for x in leaves
        ]
        size = design.first_step * _typical_size(anchors, wide)
        return anchors, jnp.where(first, size, state.first_step_size)

    def restarted() -> list[list[Array]]:
        return [
            [jnp.where(anchor == x.widen(x.param), anchor, old) for old in (x.bet, x.iterate)]
            for x, anchor in zip(leaves, anchors, strict=True)
        ]

    # Each conditional feeds the next. As one, they would make XLA copy the state at every step.
    early, all_altered = lax.cond(
        state.count == 1, lambda: (True, alters_all()), lambda: (first, state.all_altered)
    )
    anchors, first_step_size = lax.cond(
        early, new_anchors, lambda: ([x.anchor for x in leaves], state.first_step_size)
    )
    bets = lax.cond(early, restarted, lambda: [[x.bet, x.iterate] for x in leaves])
    leaves = [
        leaf._replace(anchor=anchor, bet=bet, iterate=iterate)
        for leaf, anchor, (bet, iterate) in zip(leaves, anchors, bets, strict=True)
    ]
    step_size = jnp.where(first, first_step_size, state.step_size)
    return leaves, state._replace(
        step_size=step_size, first_step_size=first_step_size, all_altered=all_altered
    )


def _count(flags: list[Array], dtype: Any) -> Array:
    return jnp.asarray(sum(x.sum(dtype=dtype) for x in flags))


def _typical_size(weights: list[Array], dtype: Any) -> Array:
    """The geometric mean of those that are not zero, which no outlier and no pruning moves."""
    logs = sum(jnp.log2(jnp.where(w == 0, 1, jnp.abs(w))).sum().astype(dtype) for w in weights)
    count = _count([w != 0 for w in weights], dtype)
    return jnp.where(count == 0, _SIZE_OF_ZERO_WEIGHTS, jnp.exp2(logs / jnp.maximum(count, 1)))


def _settle(coin: Array, coin_norm: Array) -> tuple[Array, Array]:
    """The factor on the step size, from 1/2 to the root of 2, and the norm with this coin."""
    # The norm never forgets, so one wild gradient would freeze the step size for good.
    coin = jnp.where(coin_norm == 0, coin, jnp.clip(coin, -10 * coin_norm, 10 * coin_norm))
    new_norm = jnp.hypot(coin_norm, coin)
    growth = jnp.maximum((coin_norm + coin) / new_norm, 0.5)
    return jnp.where(coin_norm == 0, 1, growth), new_norm
