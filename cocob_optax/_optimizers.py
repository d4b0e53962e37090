"""The optimizers of Orabona and Tommasi (2017), each as a betting strategy."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from cocob_optax._averaging import with_mean_iterate
from cocob_optax._betting import Gambler, Strategy, betting_optimizer
from cocob_optax._settings import check_range, decay_per_leaf
from cocob_optax._trees import PyTree

_BACKPROP = Strategy(
    next_scale=lambda g: jnp.maximum(g.scale, jnp.abs(g.grad)),
    fraction=lambda g: g.coin_sum / jnp.maximum(g.abs_coin_sum + 1, g.widen(g.setting)),
    settle=lambda g, winnings, _, rescale: 1 + jnp.maximum((g.wealth - 1) * rescale + winnings, 0),
)


def _lose_at_most_the_bet(gambler: Gambler, winnings: Array, at_risk: Array, _: Array) -> Array:
    # The limit binds only when something else has moved the weight beyond its bet.
    return gambler.wealth + jnp.maximum(winnings, -at_risk)


_BOUNDED = Strategy(
    # A constant alone would come out replicated on a mesh with automatic axes.
    next_scale=lambda g: 0 * g.scale + jnp.full_like(g.scale, g.widen(g.setting)),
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
    check_range("alpha", alpha)
    decays = decay_per_leaf(weight_decay, mask)
    return betting_optimizer(_BACKPROP, "alpha", alpha, weight_decays=decays)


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
    check_range("bound", bound)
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
    check_range("initial_wealth", initial_wealth)
    return with_mean_iterate(betting_optimizer(_KT, "bound", 1.0, initial_wealth=initial_wealth))
