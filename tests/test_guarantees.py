"""What the coin-betting paper proves, as properties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from references import replay, run

import cocob_optax as co

ZERO = np.float32(0)
# Any sequence in [-1, 1]. Eighty steps cannot double the wealth out of float32's range.
coins = arrays(np.float32, 80, elements=st.integers(-64, 64).map(lambda n: n / 64))
scales = st.floats(-25, 25).map(lambda power: np.float32(10**power))
seeds = st.integers(0, 2**31)


@jax.jit
def play(coins, scale):
    """Each bettor's iterates and last wealth, when the gradients and the bound are scaled."""
    bettors = {
        "cocob": (co.cocob(), scale),
        "bounded": (co.cocob_bounded(scale), scale),
        "kt": (co.kt(), 1),
    }
    results = {}
    for name, (tx, size) in bettors.items():
        iterates, state = replay(tx, ZERO, -coins * size)
        results[name] = iterates, co.wealth(state, iterates[-1])["<root>"]
    return results


def wealth_from_bets(iterates, coins):
    """(L + reward) / L after each step, from the definition."""
    return 1 + np.cumsum(np.append(0, np.asarray(iterates[:-1], float)) * coins)


@given(coins, scales, st.sampled_from(["cocob", "bounded"]))
def test_scale_freedom(coins, scale, name):
    scaled, plain = (np.asarray(play(coins, s)[name][0]) for s in (scale, np.float32(1)))
    reach = np.maximum.accumulate(abs(plain))
    assert np.all(abs(scaled - plain) <= 1e-4 * reach + 1e-6)


@given(coins, st.sampled_from(["kt", "bounded"]))
def test_wealth_stays_positive(coins, name):
    iterates, wealth = play(coins, np.float32(1))[name]
    expected = wealth_from_bets(iterates, coins)
    assert wealth > 0
    assert np.all(expected > -1e-5 * expected.max())  # the sum cancels float32 bets
    assert abs(wealth - expected[-1]) <= 1e-5 * expected.max()


@given(coins)
def test_cocob_never_owes_its_initial_wealth(coins):
    assert play(coins, np.float32(1))["cocob"][1] >= 1


@given(coins, scales)
def test_wealth_bound(coins, bound):
    theta, total = coins.sum(dtype=float), 1 + abs(coins).sum(dtype=float)  # in units of L
    least = np.exp(theta**2 / (2 * (total + 1)) - np.log(total) / 2)
    assert play(coins, bound)["bounded"][1] >= least * (1 - 1e-5)


@given(scales, st.sampled_from([-1, 1]), st.floats(2, 1000))
def test_first_step_is_one_over_alpha(size, sign, alpha):
    tx = co.cocob(alpha=alpha)
    update, _ = tx.update(np.float32(sign) * size, tx.init(ZERO), np.float32(3))
    assert update == pytest.approx(-sign / alpha, rel=1e-6)


STEPS = 2000


def theorem_1(bound, grads, distance, tau=1.0):
    total = 2 * bound + abs(np.asarray(grads, float)).sum(0)  # G + L
    spread = np.sqrt(bound * total * np.log1p((total * distance / bound) ** 2))
    return np.sum(bound + distance * spread) / (tau * STEPS)


def minimise(objective, start, bound):
    """w_1 ... w_T, their gradients, and the mean as eval_params gives it."""
    tx = co.cocob_bounded(bound)
    iterates, state = run(tx, start, lambda w, _: jax.grad(objective)(w), np.arange(STEPS))
    visited = jnp.concatenate([start[None], iterates[:-1]])
    values = jax.vmap(objective)(visited)
    return (
        values.mean(),
        jax.vmap(jax.grad(objective))(visited),
        objective(co.eval_params(state, start)),
    )


@jax.jit
def minimise_convex(matrix, optimum, start, bound):
    return minimise(lambda w: jnp.abs(matrix @ (w - optimum)).sum(), start, bound)


@given(seeds, st.floats(-2, 4))
def test_theorem_1_on_convex_problems(seed, log_distance):
    rng = np.random.default_rng(seed)
    matrix, start = rng.standard_normal((5, 3), np.float32), rng.standard_normal(3, np.float32)
    optimum = start + rng.standard_normal(3, np.float32) * 10**log_distance
    bound = abs(matrix).sum(0)
    drawn, grads, at_mean = minimise_convex(matrix, optimum, start, bound)
    promised = theorem_1(bound, grads, abs(optimum - start))
    assert drawn <= promised  # the expectation over a uniformly drawn iterate
    assert at_mean <= promised


@jax.jit
def minimise_quasi_convex(optimum):
    return minimise(
        lambda w: jnp.abs(w - optimum) + 0.5 * jnp.tanh(jnp.abs(w - optimum)), ZERO, 1.5
    )


@given(st.floats(-2, 6), st.sampled_from([-1, 1]))
def test_theorem_1_on_a_weakly_quasi_convex_problem(log_distance, sign):
    drawn, grads, _ = minimise_quasi_convex(sign * 10**log_distance)
    assert drawn <= theorem_1(1.5, grads, 10**log_distance, tau=0.8)
