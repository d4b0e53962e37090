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


class Design(NamedTuple):
    """The method's constants. Only the ablation in benchmarks/ changes them."""

    first_step: float = 1e-4  # times the weights' typical size
    recency: float = 8.0  # step t has weight about t ** recency in every average
    interpolation: float = 0.75  # how far towards the average the gradient is taken
    largest_step: float = 3.0  # a scale rises at once to keep `grad / scale` within this
    rank: int = 8  # directions evened out in each matrix
    bets: bool = True
    mean_bet: bool = True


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


class _Leaf(NamedTuple):
    param: Array
    raw_grad: Array
    weight_decay: Array | None
    anchor: Array
    bet: Array
    iterate: Array
    scale: Array

    def widen(self, x: Any) -> Array:
        return jnp.asarray(x).astype(self.anchor.dtype)

    def with_decay(self, x: Array, unit: ArrayLike) -> Array:
        if self.weight_decay is None:
            return x
        return x + unit * self.widen(self.weight_decay) * self.widen(self.param)

    def between(self, design: Design) -> Array:
        return self.bet + design.interpolation * (self.iterate - self.bet)

    def displacement(self, design: Design) -> Array:
        """How far something other than rounding has moved the weight from where it was put."""
        moved = self.widen(self.param) - self.between(design)
        limits = jnp.finfo(self.param.dtype)
        size = jnp.abs(self.bet) + jnp.abs(self.iterate)
        rounding = 2 * float(limits.eps) * size + float(limits.smallest_subnormal)
        return jnp.where(jnp.abs(moved) <= rounding, 0, moved)


# Compiled here so that a call outside jit does not compile its conditionals each time.
@functools.partial(jax.jit, static_argnums=0)
def _step(
    design: Design, grads: PyTree, state: PlusState, params: PyTree, weight_decays: list[Any]
) -> tuple[PyTree, PlusState]:
    matching_params(leaves_by_path(state.anchor), leaves_by_path(params))
    weights, structure = jax.tree.flatten(params)
    grads, *arrays, scales = map(structure.flatten_up_to, (grads, *state[6:10]))
    wide = state.step_size.dtype

    def as_leaves(arrays: list[list[Array]]) -> list[_Leaf]:
        rows = zip(weights, grads, weight_decays, *arrays, scales, strict=True)
        return list(itertools.starmap(_Leaf, rows))

    # Anchoring at the first update, not in `init`, keeps weights that were loaded in between.
    def first() -> tuple[list[list[Array]], Array, Array]:
        anchors = [x.widen(x.param) for x in as_leaves(arrays)]
        return [anchors] * 3, design.first_step * _typical_size(anchors, wide), state.all_altered

    # A projection may have made weights feasible since, and that jump was no bet.
    def second() -> tuple[list[list[Array]], Array, Array]:
        leaves = as_leaves(arrays)
        moves = [(x.displacement(design) != 0, x.widen(x.param)) for x in leaves]
        new = [[jnp.where(*move, x) for move, x in zip(moves, xs, strict=True)] for xs in arrays]
        altered = [moved & (w != x.anchor) for (moved, w), x in zip(moves, leaves, strict=True)]
        return new, state.first_step_size, _count(altered, wide) > 0.9 * optax.tree.size(params)

    arrays, first_step_size, all_altered = lax.switch(
        state.count, [first, second, lambda: (arrays, state.first_step_size, state.all_altered)]
    )
    step_size = jnp.where(state.count == 0, first_step_size, state.step_size)
    count = jnp.asarray(optax.safe_increment(state.count))
    newest = (design.recency + 1) / (count.astype(wide) + design.recency)

    leaves = []
    for path, leaf in zip(leaves_by_path(params), as_leaves(arrays), strict=True):
        limit = math.inf if _is_lookup_table(path, leaf.param) else design.largest_step
        leaves.append(leaf._replace(scale=_next_scale(leaf, leaf.widen(newest), limit)))
    normalized = [x.widen(x.raw_grad) / jnp.where(x.scale == 0, 1, x.scale) for x in leaves]
    directions, whitening = whiten(
        normalized, state.whitening, _layouts(design, params), state.count
    )

    mean_step_size = state.mean_step_size + newest * (step_size - state.mean_step_size)
    coin = sum(_winnings(design, x, all_altered).astype(wide) for x in leaves) / mean_step_size
    growth, coin_norm = _settle(coin * float(design.bets), state.coin_norm)
    growth = jnp.maximum(growth, _LEAST_STEP * first_step_size / step_size)
    step_size = growth * step_size

    def advanced(leaf: _Leaf, direction: Array) -> _Leaf:
        # Whitening mixes rows, but a pruned or unused weight must stay where it is.
        direction = leaf.with_decay(jnp.where(leaf.scale == 0, 0, direction), 1)
        share = leaf.widen(newest if design.mean_bet else 1)
        # Take back as much of the last step as explains where the weight really is.
        refused = leaf.displacement(design) / (1 - design.interpolation * (1 - share))
        bet, iterate = leaf.bet + refused, leaf.iterate + share * refused
        bet += leaf.widen(growth - 1) * (bet - leaf.anchor) - leaf.widen(step_size) * direction
        return leaf._replace(bet=bet, iterate=iterate + share * (bet - iterate))

    leaves = list(map(advanced, leaves, directions))
    updates = [(x.between(design) - x.widen(x.param)).astype(x.param.dtype) for x in leaves]
    trees = map(structure.unflatten, zip(*(leaf[3:] for leaf in leaves), strict=True))
    scalars = count, step_size, first_step_size, mean_step_size, coin_norm, all_altered
    return structure.unflatten(updates), PlusState._make([*scalars, *trees, whitening])


def _count(flags: list[Array], dtype: Any) -> Array:
    return jnp.asarray(sum(x.sum(dtype=dtype) for x in flags))


def _typical_size(weights: list[Array], dtype: Any) -> Array:
    """The geometric mean of those that are not zero, which no outlier and no pruning moves."""
    logs = sum(jnp.log2(jnp.where(w == 0, 1, jnp.abs(w))).sum().astype(dtype) for w in weights)
    count = _count([w != 0 for w in weights], dtype)
    return jnp.where(count == 0, _SIZE_OF_ZERO_WEIGHTS, jnp.exp2(logs / jnp.maximum(count, 1)))


def _next_scale(leaf: _Leaf, newest: Array, limit: float) -> Array:
    """In units of the larger part, so that no size of gradient overflows or needs an epsilon."""
    size = jnp.abs(leaf.widen(leaf.raw_grad))
    larger = jnp.maximum(size, leaf.scale)
    ratio = jnp.minimum(size, leaf.scale) / jnp.where(larger == 0, 1, larger)
    share = jnp.where(size >= leaf.scale, newest, 1 - newest)
    return jnp.maximum(larger * jnp.sqrt(share + (1 - share) * ratio**2), size / limit)


def _winnings(design: Design, leaf: _Leaf, all_altered: Array) -> Array:
    """How fast the loss falls as the average goes further from the anchor."""
    # Decay joins the gradient here, or the gambler would bet more to undo it.
    grad = leaf.with_decay(leaf.widen(leaf.raw_grad), leaf.scale)
    # A weight that a projection holds back would win for ever on a bet that it never takes.
    counts = (leaf.displacement(design) == 0) | all_altered
    return jnp.sum(grad * jnp.where(counts, leaf.anchor - leaf.iterate, 0))


def _settle(coin: Array, coin_norm: Array) -> tuple[Array, Array]:
    """The factor on the step size, from 1/2 to the root of 2, and the norm with this coin."""
    # The norm never forgets, so one wild gradient would freeze the step size for good.
    coin = jnp.where(coin_norm == 0, coin, jnp.clip(coin, -10 * coin_norm, 10 * coin_norm))
    new_norm = jnp.hypot(coin_norm, coin)
    growth = jnp.maximum((coin_norm + coin) / new_norm, 0.5)
    return jnp.where(coin_norm == 0, 1, growth), new_norm
