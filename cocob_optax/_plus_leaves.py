"""What `cocob_plus` does to each weight, once the step size is settled for all."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Design(NamedTuple):
    """The method's constants. Only the ablation in benchmarks/ changes them."""

    first_step: float = 1e-4  # times the weights' typical size
    recency: float = 8.0  # step t has weight about t ** recency in every average
    interpolation: float = 0.75  # how far towards the average the gradient is taken
    largest_step: float = 3.0  # a scale rises at once to keep `grad / scale` within this
    rank: int = 8  # directions evened out in each matrix
    bets: bool = True
    mean_bet: bool = True


class Leaf(NamedTuple):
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


def next_scale(leaf: Leaf, newest: Array, limit: float) -> Array:
    """In units of the larger part, so that no size of gradient overflows or needs an epsilon."""
    size = jnp.abs(leaf.widen(leaf.raw_grad))
    larger = jnp.maximum(size, leaf.scale)
    ratio = jnp.minimum(size, leaf.scale) / jnp.where(larger == 0, 1, larger)
    share = jnp.where(size >= leaf.scale, newest, 1 - newest)
    return jnp.maximum(larger * jnp.sqrt(share + (1 - share) * ratio**2), size / limit)


def winnings(design: Design, leaf: Leaf, all_altered: Array) -> Array:
    """How fast the loss falls as the average goes further from the anchor."""
    # Decay joins the gradient here, or the gambler would bet more to undo it.
    grad = leaf.with_decay(leaf.widen(leaf.raw_grad), leaf.scale)
    # A weight that a projection holds back would win for ever on a bet that it never takes.
    counts = (leaf.displacement(design) == 0) | all_altered
    return jnp.sum(grad * jnp.where(counts, leaf.anchor - leaf.iterate, 0))


def advanced(
    design: Design, leaf: Leaf, direction: Array, newest: Array, growth: Array, step_size: Array
) -> Leaf:
    # Whitening mixes rows, but a pruned or unused weight must stay where it is.
    direction = leaf.with_decay(jnp.where(leaf.scale == 0, 0, direction), 1)
    share = leaf.widen(newest if design.mean_bet else 1)
    # Take back as much of the last step as explains where the weight really is.
    refused = leaf.displacement(design) / (1 - design.interpolation * (1 - share))
    bet, iterate = leaf.bet + refused, leaf.iterate + share * refused
    bet += leaf.widen(growth - 1) * (bet - leaf.anchor) - leaf.widen(step_size) * direction
    return leaf._replace(bet=bet, iterate=iterate + share * (bet - iterate))
