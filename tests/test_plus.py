"""cocob_plus beyond the contract: its rule, its invariances, and that it needs no tuning."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import plus_iterates, replay, run

import cocob_optax as co
import lottery
from cocob_optax._whitening import Layout, no_whitening_yet, whiten

seeds = st.integers(0, 2**31)


def answer(tx, params, grad_of, steps, **options):
    iterates, state = run(tx, params, grad_of, jnp.arange(steps), **options)
    last = jax.tree.map(lambda w: w[-1], iterates)
    return co.eval_params(state, last), state


def noise(step, shape):
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), step), shape)


@jax.jit
def replayed(w1, grads, weight_decay):
    iterates, state = replay(co.cocob_plus(weight_decay=weight_decay), w1, grads)
    return iterates, co.eval_params(state, iterates[-1])


@given(seeds, st.sampled_from([0.0, 0.3]))
def test_agrees_with_the_plain_rule(seed, weight_decay):
    rng = np.random.default_rng(seed)
    w1, grads = rng.normal(size=5), rng.normal(rng.normal(size=5), size=(30, 5))
    with jax.enable_x64():
        iterates, average = map(np.asarray, replayed(w1, grads, weight_decay))
    expected, averages = plus_iterates(w1, grads, weight_decay)
    np.testing.assert_allclose(iterates - w1, expected - w1, rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(average - w1, averages[-1] - w1, rtol=1e-6, atol=1e-12)


@given(seeds, st.integers(-80, 80), st.integers(-20, 20))
def test_the_scales_of_gradients_and_weights_do_not_matter(seed, gradient_power, weight_power):
    rng = np.random.default_rng(seed)
    w1, grads = (rng.normal(0.5, size=s).astype(np.float32) for s in [(6, 5), (20, 6, 5)])
    scaled = replayed(w1 * 2.0**weight_power, grads * 2.0**gradient_power, 0.0)[0]
    np.testing.assert_allclose(scaled / 2.0**weight_power, replayed(w1, grads, 0.0)[0], atol=1e-4)


def test_the_first_step_is_a_ten_thousandth_of_the_weights_size():
    w, grad = jnp.array([1.0, -9.0, 0.0]), jnp.array([7.0, -1e-9, 0.0])
    np.testing.assert_allclose(replayed(w, grad[None], 0.0)[0][0], [0.9997, -8.9997, 0], rtol=1e-6)


@pytest.mark.parametrize(("start", "target"), [(0, 1e-4), (0, 1e4), (1e-3, 2e-3), (100, 101)])
def test_finds_a_noisy_minimum_at_any_distance(start, target):
    gap = target - start
    found, _ = answer(
        co.cocob_plus(),
        jnp.full((8, 4), float(start)),
        lambda w, t: w - target + 0.3 * gap * noise(t, w.shape),
        1000,
    )
    np.testing.assert_allclose(found, target, atol=0.1 * gap)


def test_bfloat16_follows_float32():
    def result(dtype):
        grad_of = lambda w, t: (w.astype(float) - 3 + noise(t, w.shape)).astype(dtype)  # noqa: E731
        return answer(co.cocob_plus(), jnp.ones((8, 4), dtype), grad_of, 3000)[0].astype(float)

    np.testing.assert_allclose(result(jnp.bfloat16), result(jnp.float32), atol=0.04)


def test_a_projection_does_not_feed_the_bet():
    targets = jnp.array([-1.0, 2.0])
    options = {"project": lambda w: jnp.maximum(w, 0)}
    found, _ = answer(co.cocob_plus(), jnp.ones(2), lambda w, _: w - targets, 10_000, **options)
    np.testing.assert_allclose(found, [0, 2], atol=0.005)


def test_a_projection_neither_stalls_nor_inflates_the_step_size():
    start, targets = noise(100_000, (2, 16))  # about half of each are infeasible
    found, _ = answer(
        co.cocob_plus(),
        start,
        lambda w, t: w - targets + 0.3 * noise(t, w.shape),
        30_000,
        project=lambda w: jnp.maximum(w, 0),
    )
    np.testing.assert_allclose(found, np.maximum(targets, 0), atol=0.1)


def test_the_step_size_recovers_from_a_long_stay_at_the_minimum():
    def grad_of(w, t):
        return w - jnp.where(t < 1000, 1, 2) + 0.3 * noise(t, w.shape)

    np.testing.assert_allclose(
        answer(co.cocob_plus(), jnp.ones(100), grad_of, 3000)[0], 2, atol=0.1
    )


def test_one_wild_gradient_does_not_freeze_the_step_size():
    def grad_of(w, t):
        return (w - 3 + 0.3 * noise(t, w.shape)) * jnp.where(t == 3, 1e6, 1)

    np.testing.assert_allclose(answer(co.cocob_plus(), jnp.ones(16), grad_of, 3000)[0], 3, atol=0.1)


def test_still_learns_if_a_chain_alters_every_update():
    tx = optax.chain(co.cocob_plus(), optax.scale(0.5))
    found, _ = answer(tx, jnp.ones((8, 4)), lambda w, t: w - 3 + noise(t, w.shape), 2000)
    np.testing.assert_allclose(found, 3, atol=0.3)


def test_more_decay_gives_smaller_weights():
    def grad_of(params, t):
        return jax.tree.map(lambda w: w - 3 + noise(t, w.shape), params)

    def result(decay):
        tx = co.cocob_plus(weight_decay=decay, mask={"decayed": True, "spared": False})
        found, _ = answer(tx, dict.fromkeys(["decayed", "spared"], jnp.ones(50)), grad_of, 2000)
        return jax.tree.map(jnp.mean, found)

    decays = np.array([0, 0.01, 0.1, 0.3, 1])
    found = jax.vmap(result)(decays)
    assert (np.diff(found["decayed"]) < 0).all()
    # As in AdamW, decay balances the mean gradient over its root mean square.
    pull = found["decayed"][0] - found["decayed"]  # the first is 3 plus the mean of the noise
    np.testing.assert_allclose(pull / np.hypot(pull, 1), decays * found["decayed"], atol=0.03)
    np.testing.assert_allclose(found["spared"], 3, atol=0.05)


def test_pruned_and_unused_weights_stay_put_in_the_average():
    keep = np.random.default_rng(0).random((8, 6)) < 0.5
    used = (np.arange(8) > 0)[:, None]
    tx = lottery.masked(co.cocob_plus(), {"kernel": keep})
    found, _ = answer(
        tx, {"kernel": jnp.ones((8, 6))}, lambda p, _: {"kernel": used * (p["kernel"] - 3)}, 200
    )
    np.testing.assert_array_equal(found["kernel"][~keep], 0)
    np.testing.assert_array_equal(found["kernel"][keep & ~used], 1)
    np.testing.assert_allclose(found["kernel"][keep & used], 3, atol=0.1)


def test_beats_tuned_adam_on_batches_of_correlated_inputs():
    rng = np.random.default_rng(0)
    inputs = jnp.asarray(rng.normal(size=(200, 30)) + 10 * rng.normal(size=(200, 1)), jnp.float32)
    targets = inputs @ rng.normal(size=(30, 5)).astype(np.float32)

    def loss(w, rows=...):
        return jnp.mean((inputs[rows] @ w - targets[rows]) ** 2)

    def batch_gradient(w, step):
        return jax.grad(loss)(w, jax.random.randint(jax.random.key(step), (16,), 0, 200))

    def final_loss(tx):
        return loss(answer(tx, jnp.zeros((30, 5)), batch_gradient, 500)[0])

    shape = optax.warmup_cosine_decay_schedule(0, 1, 25, 500)
    adam = jax.vmap(lambda rate: final_loss(optax.adam(lambda t: rate * shape(t))))
    assert final_loss(co.cocob_plus()) < adam(2.0 ** np.arange(-10, 4)).min()


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("kernel", (784, 300), (1, 784, False, 8)),
        ("kernel", (3, 3, 16, 32), (3, 144, False, 8)),
        ("kernel", (48, 2, 24), (1, 48, False, 8)),
        ("weight", (32, 16, 3, 3), (3, 144, True, 8)),
        ("kernel", (100, 1), (1, 100, False, 2)),
        ("kernel", (1, 100), (1, 1, False, 0)),
        ("bias", (100,), (0, 0, False, 0)),
    ],
)
def test_layouts(name, shape, expected):
    assert Layout.of((name,), shape, 8) == expected


def test_whitening_levels_a_dominant_direction_even_after_zero_gradients():
    rng = np.random.default_rng(0)
    dominant = np.r_[np.zeros(10), np.ones(30)] / np.sqrt(30)
    grads = rng.normal(size=(60, 40, 50)) + 30 * dominant[:, None] * rng.normal(size=(60, 1, 50))
    grads[:10] = grads[:, :10] = 0
    layouts = [Layout(1, 40, False, 2)]

    def step(state, inputs):
        (whitened,), state = whiten([inputs[0]], state, layouts, inputs[1])
        return state, whitened

    last = jax.lax.scan(step, no_whitening_yet(layouts), (grads, jnp.arange(60)))[1][-10:]
    assert np.sum((dominant @ last) ** 2) / np.sum(last**2) < 0.06  # from 0.97
    assert np.sum(last**2) == pytest.approx(np.sum(grads[-10:] ** 2), rel=0.3)


@pytest.mark.parametrize(("name", "expected"), [("members", 3), ("token_embedding", 10)])
def test_a_rare_gradient_takes_a_limited_step_except_in_a_lookup_table(name, expected):
    grads = jnp.zeros((892, 1, 1)).at[-1].set(1)  # its share of the mean square is 9 / 900
    _, state = replay(co.cocob_plus(), {name: jnp.ones((1, 1))}, {name: grads})
    assert 1 - state.bet[name].item() == pytest.approx(expected * 1e-4, rel=1e-3)


def test_both_layouts_train_alike():
    grads = np.random.default_rng(0).normal(1, size=(20, 6, 9)).astype(np.float32)
    flax, _ = replay(co.cocob_plus(), {"kernel": jnp.ones((6, 9))}, {"kernel": grads})
    equinox, _ = replay(co.cocob_plus(), {"weight": jnp.ones((9, 6))}, {"weight": grads.mT})
    np.testing.assert_allclose(flax["kernel"], equinox["weight"].mT, rtol=1e-4)


@given(st.integers(2, 2000), st.integers(1, 2000))
def test_the_state_is_under_28_bytes_a_weight(inputs, outputs):
    state = jax.eval_shape(co.cocob_plus().init, jax.ShapeDtypeStruct((inputs, outputs), "float32"))
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert size <= 24 * inputs * outputs + 57


def test_diagnostics():
    tx, w = co.cocob_plus(), jnp.array([3.0, -3.0, 3.0])
    measures = co.wealth, co.betting_fraction, co.effective_step_size
    assert [measure(tx.init(w), w) for measure in measures] == [{"<root>": 0}] * 3
    updates, state = tx.update(jnp.array([2.0, 2.0, 0.0]), tx.init(w), w)
    values = [measure(state, w + updates)["<root>"] for measure in measures]
    np.testing.assert_allclose(values, [3e-4, 1, 1.5e-4], rtol=2e-3)
