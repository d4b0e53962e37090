import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from references import replay

import cocob_optax as co
import lottery

pytestmark = pytest.mark.usefixtures("strict_promotion")


@jax.jit
def readings(state, params):
    return [
        f(state, params)["kernel"] for f in (co.wealth, co.betting_fraction, co.effective_step_size)
    ]


def after(tx, grads):
    iterates, state = replay(tx, {"kernel": jnp.ones(len(grads[0]))}, {"kernel": np.float32(grads)})
    return readings(state, {"kernel": iterates["kernel"][-1]})


def test_two_steps_by_hand():
    # Bet 0.01, win 0.01 * L, then bet 2/100 of 1.01. SGD goes as far at a rate of 0.0202 / 8.
    np.testing.assert_allclose(after(co.cocob(), [[4], [4]]), [1.01, 0.02, 0.0202 / 8], 1e-4)
    # Bet 1/2, win it, then bet 2/3 of 1.5.
    np.testing.assert_allclose(after(co.kt(), [[1], [1]]), [1.5, 2 / 3, 1 / 2], 1e-5)


@pytest.mark.parametrize("tx", [co.cocob(), co.kt(), co.cocob_bounded(2.0)])
def test_finite_at_step_zero_and_for_unused_weights(tx):
    params = {"kernel": jnp.full(2, 3.0)}
    assert readings(tx.init(params), params) == [1, 0, 0]
    assert after(tx, [[0, 0], [0, 0]]) == [1, 0, 0]


@pytest.mark.parametrize("tx", [co.cocob(), co.kt()])
def test_over_survivors_only(tx):
    masked = optax.chain(optax.clip(9.0), lottery.masked(tx, {"kernel": jnp.array([True, False])}))
    np.testing.assert_allclose(after(masked, [[1, 5], [1, 5]]), after(tx, [[1], [1]]), 1e-6)


def test_other_optimizers_leaves_are_left_out():
    params = {"a": {"b": jnp.ones(2)}, "c": jnp.ones(2)}
    tx = optax.partition({"ours": co.cocob(), "adam": optax.adam(0.1)}, {"a": "ours", "c": "adam"})
    assert list(co.wealth(tx.init(params), params)) == ["a/b"]
    with pytest.raises(ValueError, match="no coin-betting state"):
        co.wealth(optax.adam(0.1).init(params), params)
