"""What to log where there is no learning rate.

Each function returns `{leaf path: scalar}` for the leaves that a coin-betting optimizer trains.
Only weights that have seen a gradient count, so pruned and unused ones dilute nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cocob_optax._betting import BettingState
from cocob_optax._trees import PyTree, find_nodes, leaves_by_path, matching_params, path_name


class _Leaf(NamedTuple):
    playing: Array
    distance: Array  # |w - w1|
    wealth: Array
    gradient_sum: Array  # |theta|

    def total(self, x: Array) -> Array:
        return jnp.sum(jnp.where(self.playing, x, 0))

    def mean(self, x: Array) -> Array:
        return _ratio(self.total(x), self.total(jnp.ones_like(x)))


def wealth(opt_state: PyTree, params: PyTree) -> dict[str, Array]:
    """Each leaf's mean wealth, `(L + reward) / L`: how far a weight could go from its start.

    It starts at 1 (`initial_wealth` for `kt`), and grows while gradients keep their sign.
    """
    return _per_leaf(
        lambda leaf: jnp.where(leaf.playing.any(), leaf.mean(leaf.wealth), leaf.wealth.mean()),
        opt_state,
        params,
    )


def betting_fraction(opt_state: PyTree, params: PyTree) -> dict[str, Array]:
    """Each leaf's mean share of wealth at stake, `|w - w1| / wealth`, from 0 to 1."""
    return _per_leaf(lambda leaf: leaf.mean(_ratio(leaf.distance, leaf.wealth)), opt_state, params)


def effective_step_size(opt_state: PyTree, params: PyTree) -> dict[str, Array]:
    """For each leaf, the constant rate at which SGD would have gone as far on the same gradients.

    That is `sum |w - w1| / sum |theta|`, where `theta` is the sum of a weight's gradients.
    """
    return _per_leaf(
        lambda leaf: _ratio(leaf.total(leaf.distance), leaf.total(leaf.gradient_sum)),
        opt_state,
        params,
    )


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def _per_leaf(
    measure: Callable[[_Leaf], Array], opt_state: PyTree, params: PyTree
) -> dict[str, Array]:
    states = find_nodes(opt_state, BettingState)
    if not states:
        raise ValueError(
            "This optimizer state holds no coin-betting state. Pass the state of cocob, "
            "cocob_bounded or kt, or of a chain or wrapper around one."
        )
    results = {}
    for state in states:
        anchor, scale, coin_sum, abs_coin_sum, wealth = map(leaves_by_path, state[1:])
        for path, weight in matching_params(anchor, leaves_by_path(params)).items():
            leaf = _Leaf(
                playing=abs_coin_sum[path] != 0,
                distance=jnp.abs(weight.astype(anchor[path].dtype) - anchor[path]),
                wealth=wealth[path],
                gradient_sum=jnp.abs(coin_sum[path]) * scale[path],
            )
            results[path_name(path)] = measure(leaf)
    return results
