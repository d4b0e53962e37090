"""What to log where there is no learning rate.

Each function returns `{leaf path: scalar}` for the leaves that a coin-betting optimizer trains.
Only weights that have seen a gradient count, so pruned and unused ones dilute nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from cocob_optax._betting import BettingState
from cocob_optax._plus import PlusState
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

    It starts at 1 (`initial_wealth` for `kt`), and grows while gradients keep their sign. For
    `cocob_plus` it is the step size times the number of steps.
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
    states = find_nodes(opt_state, (BettingState, PlusState))
    if not states:
        raise ValueError(
            "This optimizer state holds no coin-betting state. Pass the state of cocob, "
            "cocob_plus, cocob_bounded or kt, or of a chain or wrapper around one."
        )
    results = {}
    for state in states:
        anchors = leaves_by_path(state.anchor)
        describe = _own_gambler if isinstance(state, BettingState) else _shared_gambler
        arrays = {name: leaves_by_path(field) for name, field in state._asdict().items()}
        for path, weight in matching_params(anchors, leaves_by_path(params)).items():
            distance = jnp.abs(weight.astype(anchors[path].dtype) - anchors[path])
            # A field that is one array for the whole model has the empty path.
            fields = {name: leaves.get(path, leaves.get(())) for name, leaves in arrays.items()}
            results[path_name(path)] = measure(describe(state._make(fields.values()), distance))
    return results


def _own_gambler(state: Any, distance: Array) -> _Leaf:
    gradient_sum = jnp.abs(state.coin_sum) * state.scale
    return _Leaf(state.abs_coin_sum != 0, distance, state.wealth, gradient_sum)


def _shared_gambler(state: Any, distance: Array) -> _Leaf:
    """A weight's distance is about `step_size` times the sum of its gradients over their scale."""
    step_size, count = (x.astype(distance.dtype) for x in (state.step_size, state.count))
    reach = jnp.full_like(distance, step_size * count)
    return _Leaf(state.scale != 0, distance, reach, _ratio(distance * state.scale, step_size))
