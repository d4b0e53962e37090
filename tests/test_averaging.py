import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from references import replay

import cocob_optax as co
import lottery

START = np.float32([[1, 2]])
GRADS = np.random.default_rng(0).uniform(-1, 1, (20, 1, 2)).astype(np.float32)


def mean_of_visited(start, iterates):
    return np.mean([start, *iterates[:-1]], axis=0)


@pytest.mark.parametrize(
    "tx",
    [
        co.kt(),
        optax.chain(optax.clip(0.5), optax.apply_if_finite(co.cocob_bounded(1.0), 1)),
        co.with_mean_iterate(co.cocob()),
        co.with_mean_iterate(optax.adam(0.1)),
    ],
)
def test_eval_params_is_the_mean_of_the_visited_weights(tx):
    np.testing.assert_array_equal(co.eval_params(tx.init(START), START), START)
    iterates, state = replay(tx, START, GRADS)
    np.testing.assert_allclose(
        co.eval_params(state, iterates[-1]), mean_of_visited(START, iterates), 1e-5
    )


@pytest.mark.parametrize("tx", [co.cocob(), optax.adam(0.1)])
def test_eval_params_is_params_without_an_average(tx):
    assert co.eval_params(replay(tx, START, GRADS)[1], START) is START


def test_each_leaf_gets_its_own_optimizers_answer():
    free = optax.contrib.schedule_free_sgd(0.1)
    names = ("kt", "free", "cocob")
    tx = optax.partition({"kt": co.kt(), "free": free, "cocob": co.cocob()}, {n: n for n in names})
    iterates, state = replay(tx, {n: [START] for n in names}, {n: [GRADS] for n in names})
    answer = co.eval_params(state, jax.tree.map(lambda w: w[-1], iterates))
    alone, free_state = replay(free, START, GRADS)
    expected = optax.contrib.schedule_free_eval_params(free_state, alone[-1])
    np.testing.assert_allclose(answer["free"][0], expected, 1e-5)
    np.testing.assert_allclose(answer["kt"][0], mean_of_visited(START, iterates["kt"][0]), 1e-5)
    np.testing.assert_array_equal(answer["cocob"][0], iterates["cocob"][0][-1])


def test_the_drawn_iterate_is_uniform_and_whole():
    def drawn(key):
        # From 0, each step adds 1, so a weight's value says which iterate it is.
        tx = co.with_random_iterate(co.with_mean_iterate(optax.sgd(1.0)), key)
        _, state = replay(tx, [0.0, 0.0], [-np.ones(5, np.float32)] * 2)
        return co.eval_params(state, [0.0, 0.0])

    first, second = jax.vmap(drawn)(jax.random.split(jax.random.key(0), 5000))
    np.testing.assert_array_equal(first, second)
    counts = [np.sum(first == t) for t in range(5)]
    assert sum(counts) == 5000
    assert np.all(np.abs(np.array(counts) - 1000) < 4 * np.sqrt(5000 * 0.2 * 0.8))


def test_the_mean_inside_a_mask_is_zero_where_pruned():
    tx = lottery.masked(co.kt(), {"kernel": jnp.array([[True, False]])})
    iterates, state = replay(tx, {"kernel": START}, {"kernel": GRADS})
    mean = co.eval_params(state, {"kernel": iterates["kernel"][-1]})["kernel"]
    np.testing.assert_allclose(mean, mean_of_visited(START, iterates["kernel"]) * [1, 0], 1e-5)


def test_another_models_parameters_are_refused():
    with pytest.raises(ValueError, match=r"a leaf a of shape \(1, 2\)"):
        co.eval_params(co.kt().init({"a": START}), {"b": START})
    with pytest.raises(ValueError, match=r"Call eval_params\(opt_state, params\)"):
        co.eval_params(START, co.kt().init(START))


def test_a_float32_mean_keeps_moving_in_a_long_run():
    tx = co.with_mean_iterate(optax.identity())
    weights = jnp.repeat(jnp.array([10, 10.04]), 100_000)
    state, _ = jax.lax.scan(lambda s, w: (tx.update(w, s, w)[1], None), tx.init(0.0), weights)
    assert co.eval_params(state, 0.0) == pytest.approx(10.02, abs=2e-6)


@pytest.mark.parametrize("tx", [co.kt(), optax.contrib.schedule_free_sgd(0.1)])
def test_eval_params_of_a_batch_of_runs(tx):
    iterates, states = jax.vmap(lambda start: replay(tx, start, GRADS))(jnp.stack([START, -START]))
    expected = jax.vmap(co.eval_params)(states, iterates[:, -1])
    np.testing.assert_allclose(co.eval_params(states, iterates[:, -1]), expected, 1e-6, strict=True)


def test_nnx_with_a_bound_for_each_variable_and_its_state_as_a_dict():
    model = nnx.Dict(w=nnx.Param(jnp.zeros(1)))
    bound = jax.tree.map(jnp.ones_like, nnx.state(model))
    optimizer = nnx.Optimizer(model, co.cocob_bounded(bound), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.negative, bound))
    mean = co.eval_params(nnx.state(optimizer), nnx.state(model))["w"][...]
    np.testing.assert_allclose(mean, np.tanh(1 / 3) / 2, 1e-6)
