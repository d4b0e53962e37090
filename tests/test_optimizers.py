"""The update rules against float64 references, and the traps that other versions fall into."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from references import bounded_iterates, cocob_iterates, kt_iterates, replay, run

import cocob_optax as co

pytestmark = pytest.mark.usefixtures("strict_promotion")

START = np.linspace(-1, 1, 6, dtype=np.float32)
GRADS = np.random.default_rng(0).uniform(-0.8, 1, (300, 6)).astype(np.float32)


def assert_close(actual, expected, rtol=2e-4):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=rtol, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-34, 1e-20, 1, 1e20, 3e38])
def test_cocob_is_algorithm_2_at_any_scale(scale):
    grads = GRADS * np.float32(scale)
    grads[:10, 0] = grads[:, 1] = 0
    assert_close(replay(co.cocob(), START, grads)[0], cocob_iterates(START, grads))


def test_cocob_in_float64():
    with jax.enable_x64():
        iterates, _ = replay(co.cocob(alpha=10.0), START.astype(float), GRADS.astype(float) * 1e300)
    np.testing.assert_allclose(iterates, cocob_iterates(START, GRADS, alpha=10), rtol=1e-10)


def test_cocob_bounded_is_algorithm_1_with_a_bound_for_each_weight():
    bound = np.linspace(1, 3, 6, dtype=np.float32)
    tx = co.cocob_bounded({"a": bound, "b": 2.0})
    iterates, _ = replay(tx, {"a": START, "b": [START]}, {"a": GRADS, "b": [GRADS]})
    assert_close(iterates["a"], bounded_iterates(START, GRADS, bound))
    assert_close(iterates["b"][0], bounded_iterates(START, GRADS, 2.0))


def test_cocob_bounded_starts_as_in_figure_1():
    iterates, _ = run(co.cocob_bounded(1.0), 0.0, lambda x, _: jnp.sign(x - 10), np.arange(4))
    np.testing.assert_allclose(iterates, [0.32, 0.61, 1.04, 1.73], atol=0.005)


def test_kt_is_the_krichevsky_trofimov_bettor():
    assert_close(replay(co.kt(initial_wealth=3.0), START, GRADS)[0], kt_iterates(START, GRADS, 3))


@pytest.mark.parametrize("mask", [{"a": True, "b": False}, lambda p: {k: k == "a" for k in p}])
def test_weight_decay_is_added_to_the_chosen_gradients(mask):
    tx = co.cocob(weight_decay=0.5, mask=mask)
    iterates, _ = replay(tx, {"a": START, "b": START}, {"a": GRADS, "b": GRADS})
    assert_close(iterates["a"], cocob_iterates(START, GRADS, weight_decay=0.5))
    assert_close(iterates["b"], cocob_iterates(START, GRADS))


def test_anchor_is_taken_at_the_first_update():
    tx = co.cocob()
    update, _ = tx.update(1.0, tx.init(0.0), 5.0)
    assert 5.0 + update == pytest.approx(4.99)


@pytest.mark.parametrize("tx", [co.cocob(), co.cocob_bounded(4.0), co.kt()])
def test_projection_holds_the_weight_at_the_boundary(tx):
    iterates, _ = run(tx, 1.0, lambda w, _: 2 * (w + 1), np.arange(5000), jax.nn.relu)
    assert not iterates[500:].any()


@pytest.mark.parametrize("start", [0.0, 1.0, 1000.0])
def test_bfloat16_gives_the_float32_result_after_thousands_of_steps(start):
    grads = np.random.default_rng(1).normal(0.04, 1, (5000, 6)).astype(jnp.bfloat16)
    iterates, _ = replay(co.cocob(), jnp.full(6, start, jnp.bfloat16), grads)
    expected = cocob_iterates(np.full(6, start), grads)[-1]
    assert abs(expected - start).max() > 1
    np.testing.assert_allclose(np.asarray(iterates[-1], float), expected, rtol=2**-7, atol=1e-3)


def test_a_large_bfloat16_weight_can_start_to_move():
    target = jnp.bfloat16(2000)
    iterates, _ = run(
        co.cocob(), jnp.bfloat16(1000), lambda w, _: jnp.sign(w - target), np.arange(1000)
    )
    assert abs(float(iterates[-1]) - 2000) < 100


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_shows_rather_than_freezing_the_weight(bad):
    iterates, _ = replay(co.cocob(), 0.0, np.float32([1, bad, 1]))
    assert np.isnan(iterates[1:]).all()


@pytest.mark.parametrize("tx", [co.kt(), co.cocob_bounded(1.0)])
def test_a_gradient_beyond_the_bound_is_clipped(tx):
    wild = np.float32([-1, -1, -1, 1e6, -0.5])
    assert_close(replay(tx, 0.0, wild)[0], replay(tx, 0.0, wild.clip(-1, 1))[0])


@pytest.mark.parametrize("tx", [co.kt(), co.cocob_bounded(1.0)])
def test_moving_the_weight_cannot_bankrupt_the_bettor(tx):
    iterates, state = run(tx, 0.0, lambda _, g: g, np.float32([-1, 1, 1]), lambda w: w + 100)
    assert co.wealth(state, iterates[-1])["<root>"] > 0


@pytest.mark.parametrize("weight_decay", [0.0, 0.01])
def test_state_is_20_bytes_a_parameter_and_a_step_needs_no_scratch(weight_decay):
    tx, params = co.cocob(weight_decay=weight_decay), [jnp.ones((500, 400)), jnp.ones(100_000)]
    state = tx.init(params)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) == 20 * 300_000 + 4
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: co.cocob(alpha=0), "alpha must be finite and positive, but is 0"),
        (lambda: co.cocob(weight_decay=-1.0), "weight_decay must be finite and zero or positive"),
        (lambda: co.cocob_bounded({"a": {"b": np.inf}}), "bound/a/b must be finite"),
        (lambda: co.cocob_bounded(None), "bound must be finite"),
        (lambda: co.kt(initial_wealth=np.nan), "initial_wealth must be finite"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_pruning_mask_is_not_taken_for_the_decay_mask():
    with pytest.raises(ValueError, match=r"use lottery\.masked"):
        co.cocob(mask={"kernel": np.ones((2, 2), bool), "bias": None})


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        ({"b": 1.0}, "bound has no value for a"),
        (np.ones((4, 2)), r"bound has shape \(4, 2\) for a"),
    ],
)
def test_a_bound_that_does_not_fit_is_named(bound, message):
    tx, params = co.cocob_bounded(bound), {"a": jnp.ones(2)}
    with pytest.raises(ValueError, match=message):
        tx.update(params, tx.init(params), params)
