"""The optimizers of Orabona and Tommasi (2017), each as a betting strategy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from cocob_optax._averaging import with_mean_iterate
from cocob_optax._betting import Gambler, Strategy, betting_optimizer
from cocob_optax._trees import PyTree, leaves_by_path

_BACKPROP = Strategy(
    next_scale=lambda g: jnp.maximum(g.scale, jnp.abs(g.grad)),
    fraction=lambda g: g.coin_sum / jnp.maximum(g.abs_coin_sum + 1, g.widen(g.setting)),
    settle=lambda g, winnings, _, rescale: 1 + jnp.maximum((g.wealth - 1) * rescale + winnings, 0),
)


def _lose_at_most_the_bet(gambler: Gambler, winnings: Array, at_risk: Array, _: Array) -> Array:
    # The limit binds only when something else has moved the weight beyond its bet.
    return gambler.wealth + jnp.maximum(winnings, -at_risk)


_BOUNDED = Strategy(
    next_scale=lambda g: jnp.full_like(g.scale, g.widen(g.setting)),
    fraction=lambda g: jnp.tanh(g.coin_sum / (g.abs_coin_sum + 2)),
    settle=_lose_at_most_the_bet,
)
_KT = _BOUNDED._replace(fraction=lambda g: g.coin_sum / (g.widen(g.count) + 1))


def cocob(
    *,
    alpha: ArrayLike = 100.0,
    weight_decay: ArrayLike = 0.0,
    mask: PyTree | Callable[[PyTree], PyTree] = None,
) -> optax.GradientTransformationExtraArgs:
    """COCOB-Backprop (Algorithm 2): trains networks with no learning rate.

    For each weight, with the coin `c = -grad` and `w1` the weight at the first update:

        L      = max(L, |c|)
        G     += |c|
        reward = max(reward + (w - w1) * c, 0)
        theta += c
        w      = w1 + theta / (L * max(G + L, alpha * L)) * (L + reward)

    The state belongs to its weights: new weights need a new state, and a scaling after this
    optimizer in a chain is no learning rate.

    Args:
        alpha: The first step moves each weight by `1 / alpha`.
        weight_decay: An L2 penalty: `weight_decay * w` is added to the gradient.
        mask: The leaves to decay: a prefix tree of booleans, or a function from the parameters
            to one. All leaves by default.

    >>> tx = cocob()
    >>> w = jnp.array([5.0])
    >>> updates, state = tx.update(jnp.array([123.0]), tx.init(w), w)
    >>> print(optax.apply_updates(w, updates))
    [4.99]
    """
    _check_range("alpha", alpha)
    _check_range("weight_decay", weight_decay, zero_allowed=True)
    if any(np.ndim(flag) for flag in jax.tree.leaves(mask)):
        raise ValueError(
            "mask holds arrays, but it chooses the leaves to decay, with one boolean for each. "
            "To keep pruned weights at zero, use lottery.masked(cocob(), mask)."
        )

    def decay_by_leaf(params: PyTree) -> PyTree:
        if isinstance(weight_decay, int | float) and weight_decay == 0:
            return None
        if mask is None:
            return weight_decay
        # An Equinox module of booleans is callable too, but it is not a leaf.
        decayed = mask(params) if callable(mask) and jax.tree_util.all_leaves([mask]) else mask
        return jax.tree.map(lambda flag: weight_decay if flag else None, decayed)

    return betting_optimizer(_BACKPROP, "alpha", alpha, weight_decay=decay_by_leaf)


def cocob_bounded(bound: PyTree) -> optax.GradientTransformationExtraArgs:
    """COCOB (Algorithm 1), for convex problems with a known bound on the gradient.

    For each weight, with `c = -grad`, `L = bound` and `G` starting at `L`:

        G      += |c|
        reward += (w - w1) * c
        theta  += c
        w       = w1 + tanh(theta / (G + L)) / L * (L + reward)

    A gradient beyond the bound is clipped to it, which keeps the wealth positive. The answer
    is the mean iterate: read it with `eval_params`.

    Args:
        bound: A number, or a prefix tree of numbers or arrays, no smaller than `|grad|`.

    >>> tx = cocob_bounded(1.0)
    >>> updates, state = tx.update(-1.0, tx.init(0.0), 0.0)
    >>> print(f"{updates:.2f}")
    0.32
    """
    _check_range("bound", bound)
    return with_mean_iterate(betting_optimizer(_BOUNDED, "bound", bound))


def kt(*, initial_wealth: ArrayLike = 1.0) -> optax.GradientTransformationExtraArgs:
    """The Krichevsky-Trofimov bettor, for convex problems whose gradients lie in [-1, 1].

    For each weight, with `c = -grad`, at step `t`:

        wealth += (w - w1) * c
        w       = w1 + wealth * (c_1 + ... + c_t) / (t + 1)

    A gradient outside [-1, 1] is clipped, which keeps the wealth positive. The answer is the
    mean iterate: read it with `eval_params`.

    >>> tx = kt()
    >>> updates, state = tx.update(-1.0, tx.init(0.0), 0.0)
    >>> print(updates)
    0.5
    """
    _check_range("initial_wealth", initial_wealth)
    return with_mean_iterate(betting_optimizer(_KT, "bound", 1.0, initial_wealth=initial_wealth))


def _check_range(name: str, setting: Any, *, zero_allowed: bool = False) -> None:
    wanted = "zero or positive" if zero_allowed else "positive"
    for path, leaf in leaves_by_path(setting, is_leaf=lambda node: node is None).items():
        if isinstance(leaf, Tracer):
            continue
        where = "/".join((name, *path))
        if callable(leaf):
            raise TypeError(
                f"{where} must be a number. For a schedule, use optax.inject_hyperparams."
            )
        value = np.asarray(leaf, float)
        if not np.all(np.isfinite(value) & (value >= 0 if zero_allowed else value > 0)):
            raise ValueError(f"{where} must be finite and {wanted}, but is {leaf}.")
